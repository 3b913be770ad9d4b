"""A RayQuota's status."""

import heapq
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from msgspec import Struct

from rayward.api import kinds
from rayward.api.meta import NamespacedName, OwnerReference, to_timestamp
from rayward.api.quota import (
    BudgetStatus,
    QuotaHolder,
    QuotaReservation,
    QuotaSelection,
    QuotaWaiter,
    RayQuota,
    RayQuotaStatus,
    TeamStatus,
)
from rayward.api.validation import ValidationContext, summarize_errors, validate_object
from rayward.core.conditions import SPEC_VALID, ConditionSet, build_invalid_spec_cause
from rayward.core.plan import Cause
from rayward.core.quota.amounts import Amounts, add_amounts, format_amount, format_amounts, subtract_amounts
from rayward.core.quota.budget import BUDGET_WARNING, SPEND_CURRENT, SpendReport, build_budget_conditions
from rayward.core.quota.creations import PendingCreations
from rayward.core.quota.decide import compute_reserved
from rayward.core.quota.types import BUDGET_EXHAUSTED, QUOTA_UNAVAILABLE, Member, Quota, QuotaDecision

_MAX_HOLDERS, _MAX_WAITERS = 100, 200
_ALWAYS_REPORTED = ("gpu", "cpu", "memory")


class ClusterIdentity(Struct, frozen=True):
    owner: OwnerReference | None = None
    is_managed_by_kueue: bool = False


class StatusInput(Struct, frozen=True, kw_only=True):
    stored: RayQuota
    quota: Quota
    members: Sequence[Member]
    """The members of `quota`, with their current grants."""
    creations: Mapping[NamespacedName, PendingCreations]
    find_expiry: Callable[[NamespacedName], float | None]
    selection: QuotaSelection | None = None
    decision: QuotaDecision
    find_identity: Callable[[NamespacedName], ClusterIdentity | None]
    """Returns None if the cluster no longer exists."""
    budget: BudgetStatus | None = None
    spend_report: SpendReport | None = None
    now: float


def build_quota_status(inputs: StatusInput) -> tuple[RayQuotaStatus, list[Cause]]:
    """Return the status, and the events to record once it is stored."""
    quota, members = inputs.quota, inputs.members
    names = list(dict.fromkeys((*quota.limits, *_ALWAYS_REPORTED)))
    used: dict[str, float] = {}
    for member in members:
        add_amounts(used, member.usage.used)
    conditions, events = _build_conditions(inputs)
    status = RayQuotaStatus(
        observed_generation=inputs.stored.metadata.generation,
        conditions=conditions.to_tuple(),
        limits={name: format_amount(name, limit) for name, limit in quota.limits.items()},
        used={name: format_amount(name, used.get(name, 0)) for name in names},
        cluster_count=sum(inputs.find_identity(member.key) is not None for member in members),
        waiting_count=sum(wait.quota == quota.name for wait in inputs.decision.waits.values()),
        teams=_build_teams(inputs, names),
        holders=_build_holders(inputs, names),
        waiting=_build_waiters(inputs, names),
        reservations=build_reservations(quota, members, inputs.creations, inputs.find_expiry),
        selection=inputs.selection,
        budget=inputs.budget,
    )
    return status, events


def build_reservations(
    quota: Quota,
    members: Iterable[Member],
    creations: Mapping[NamespacedName, PendingCreations],
    find_expiry: Callable[[NamespacedName], float | None],
) -> tuple[QuotaReservation, ...]:
    reservations = []
    for member in members:
        pending = creations.get(member.key)
        if not (member.granted or member.unobserved or pending):
            continue
        reserved = compute_reserved(member, member.granted)
        limit_names = [name for name in quota.limits if reserved.get(name)]
        pods = pending.build_reserved_pods(quota.limits) if pending else ()
        if limit_names or pods:
            total = format_amounts(add_amounts(dict(member.usage.used), reserved), limit_names)
            (namespace, name), expiry = member.key, find_expiry(member.key)
            until = to_timestamp(math.ceil(expiry)) if expiry else None
            reservations.append(QuotaReservation(namespace=namespace, name=name, total=total, pods=pods, until=until))
    return tuple(sorted(reservations, key=lambda reservation: (reservation.namespace, reservation.name)))


def _build_conditions(inputs: StatusInput) -> tuple[ConditionSet, list[Cause]]:
    stored, blocker = inputs.stored, inputs.quota.blocker
    conditions = ConditionSet(stored.status.conditions, stored.metadata.generation, inputs.now)
    errors = validate_object(stored, ValidationContext())
    updates = {SPEC_VALID: (True, Cause(SPEC_VALID, "")), "Ready": (True, Cause("Enforced", ""))}
    if blocking := [error for error in errors if error.is_blocking()]:
        updates[SPEC_VALID] = False, build_invalid_spec_cause(kinds.RAY_QUOTA, blocking, " The limits still apply.")
    elif errors:
        updates[SPEC_VALID] = True, Cause("SpecHasWarnings", summarize_errors(errors), warning=True)
    if blocker and blocker.reason == QUOTA_UNAVAILABLE:
        updates["Ready"] = False, Cause(blocker.reason, f"No pod is created: {blocker.message}", warning=True)
    if inputs.budget:
        updates |= build_budget_conditions(stored, inputs.budget, inputs.spend_report)
    else:
        for condition_type in (BUDGET_WARNING, BUDGET_EXHAUSTED, SPEND_CURRENT):
            conditions.remove(condition_type)
    changed = [cause for name, (value, cause) in updates.items() if conditions.set(name, value, cause)]
    return conditions, [cause for cause in changed if cause.warning]


def _build_teams(inputs: StatusInput, names: Sequence[str]) -> tuple[TeamStatus, ...]:
    quota = inputs.quota
    usage: defaultdict[str, dict[str, float]] = defaultdict(dict)
    for member in inputs.members if quota.shares else ():
        add_amounts(usage[member.teams[quota.name]], member.usage.used)
    return tuple(
        TeamStatus(
            name=team,
            guaranteed={name: format_amount(name, amount) for name, amount in share.items()},
            used=format_amounts(usage[team], names),
            borrowed=format_amounts(subtract_amounts(usage[team], share), share),
        )
        for team, share in sorted(quota.shares.items())
    )


def _build_holders(inputs: StatusInput, names: Sequence[str]) -> tuple[QuotaHolder, ...]:
    def get_size_key(member: Member) -> tuple[list[float], NamespacedName]:
        return [-member.usage.used.get(name, 0) for name in names], member.key

    holders = heapq.nsmallest(_MAX_HOLDERS, (member for member in inputs.members if member.usage.used), get_size_key)
    return tuple(
        QuotaHolder(
            **_describe_cluster(inputs, member),
            used=format_amounts(member.usage.used, names),
            managed_by_kueue=(inputs.find_identity(member.key) or ClusterIdentity()).is_managed_by_kueue,
        )
        for member in holders
    )


def _build_waiters(inputs: StatusInput, names: Sequence[str]) -> tuple[QuotaWaiter, ...]:
    waits = [
        (member, wait)
        for member in inputs.members
        if (wait := inputs.decision.waits.get(member.key)) and wait.quota == inputs.quota.name
    ]
    waits.sort(key=lambda pair: (not pair[1].position, pair[1].position, pair[0].key))
    waiters = []
    for member, wait in waits[:_MAX_WAITERS]:
        requested: Amounts = add_amounts({}, wait.request.amounts, wait.count)
        waiters.append(
            QuotaWaiter(
                **_describe_cluster(inputs, member),
                position=wait.position,
                priority=member.claim.priority,
                since=to_timestamp(wait.request.since),
                requested=format_amounts(requested, names),
                reason=wait.reason,
            )
        )
    return tuple(waiters)


def _describe_cluster(inputs: StatusInput, member: Member) -> dict[str, Any]:
    owner = (inputs.find_identity(member.key) or ClusterIdentity()).owner
    fields = {"namespace": member.key[0], "name": member.key[1], "team": member.teams[inputs.quota.name]}
    return fields | ({"owner_kind": owner.kind[:63], "owner_name": owner.name[:253]} if owner else {})
