"""The state between two quota decisions, and the check before each pod creation."""

from collections.abc import Iterable, Mapping, Set
from math import inf
from typing import Any

from msgspec.structs import replace

from rayward.api.meta import NamespacedName
from rayward.api.quota import QuotaReservation
from rayward.core.plan import Cause, find_earliest
from rayward.core.quota.allocation import build_allocation, explain_wait
from rayward.core.quota.amounts import (
    NO_AMOUNTS,
    PODS,
    Amounts,
    add_amounts,
    is_covered,
    merge_maximums,
    parse_amounts,
    subtract_amounts,
)
from rayward.core.quota.creations import UNCERTAIN_CREATION_SECONDS, PendingCreations, get_name_suffix
from rayward.core.quota.decide import compute_reserved, decide_quotas
from rayward.core.quota.types import (
    NO_CLAIM,
    QUOTA_UNAVAILABLE,
    ClusterUsage,
    Member,
    Quota,
    QuotaAllocation,
    QuotaClaim,
    QuotaDecision,
    QuotaSnapshot,
)

_POSTPONED = Cause(QUOTA_UNAVAILABLE, "")


class QuotaTracker:
    """No limit is exceeded if each pod creation follows `reserve_pod`, and each pod change precedes `decide_grants`."""

    def __init__(self) -> None:
        self.quotas: Mapping[str, Quota] = {}
        self.gpu_types: tuple[str, ...] = ()
        self.members: dict[NamespacedName, Member] = {}
        self.decision: QuotaDecision | None = None
        self.undecided_quotas: set[str] = set()
        """The quotas that have changed since `decision`, or that it postponed."""
        self.is_outdated = False
        """Whether an input has changed since `decision`."""
        self._undecided_keys: set[NamespacedName] = set()
        self.creations: dict[NamespacedName, PendingCreations] = {}
        self._inherited: dict[NamespacedName, tuple[Amounts, float]] = {}
        """The total usage that a previous leader granted, and until when it counts."""
        self._notified: dict[NamespacedName, object] = {}

    @property
    def requeue_at(self) -> float | None:
        deadlines = [creations.find_deadline() for creations in self.creations.values()]
        deadlines += (deadline for _, deadline in self._inherited.values())
        return find_earliest(self.decision.requeue_at if self.decision else None, *deadlines)

    def set_quotas(self, quotas: Iterable[Quota], gpu_types: tuple[str, ...]) -> None:
        """Replace the quotas. The members of a changed one may create no pod until the next decision."""
        by_name = {quota.name: quota for quota in quotas}
        if (by_name, gpu_types) == (self.quotas, self.gpu_types):
            return
        has_new_types = gpu_types != self.gpu_types
        changed_names = {
            name for name in {*by_name, *self.quotas} if has_new_types or by_name.get(name) != self.quotas.get(name)
        }
        self.undecided_quotas |= changed_names
        self.quotas, self.gpu_types, self.is_outdated = by_name, gpu_types, True
        for key, member in self.members.items():
            if changed_names.isdisjoint(member.teams):
                continue
            if has_new_types:  # Its amounts do not count against them.
                member = replace(member, claim=NO_CLAIM, granted=NO_AMOUNTS)
            self.members[key] = replace(member, teams={n: team for n, team in member.teams.items() if n in by_name})
            self._undecided_keys.add(key)

    def inherit_reservations(self, reservations: Iterable[QuotaReservation], now: float) -> None:
        """Count `reservations`, since a creation that the previous leader requested can still be applied."""
        for reservation in reservations:
            key = reservation.namespace, reservation.name
            deadline = min(
                now + UNCERTAIN_CREATION_SECONDS, reservation.until.timestamp() if reservation.until else inf
            )
            total, earlier_deadline = self._inherited.get(key, (NO_AMOUNTS, 0))
            total = merge_maximums(parse_amounts(reservation.total), total)
            self._inherited[key] = total, max(deadline, earlier_deadline)
            self.creations.setdefault(key, PendingCreations()).inherit_pods(reservation.pods, deadline)
            self._update_unobserved(key)

    def find_reservation_expiry(self, key: NamespacedName) -> float | None:
        """Return when the reservation of the member `key` expires, or None while this leader may create a pod for it.

        Without a stored expiry, each further failover would extend the reservation.
        """
        creations = self.creations.get(key) or PendingCreations()
        if self.members[key].granted or creations.planned or creations.started:
            return None
        deadlines = [creation.deadline for creation in creations.uncertain.values()]
        return max(self._inherited.get(key, (NO_AMOUNTS, 0))[1], 0, *deadlines) or None

    def list_reserving_keys(self) -> set[NamespacedName]:
        return self._inherited.keys() | self.creations.keys()

    def has_reservation(self, key: NamespacedName) -> bool:
        return key in self._inherited or key in self.creations

    def update_member(
        self,
        key: NamespacedName,
        teams: Mapping[str, str],
        usage: ClusterUsage,
        *,
        pod_names: Iterable[str] = (),
        is_permanent: bool = False,
    ) -> None:
        """Add or update the member `key`. Without `teams`, remove it. `usage` is that of the pods `pod_names`."""
        member = self.members.get(key)
        if creations := self.creations.get(key):
            creations.observe_pods(pod_names)
        if not teams:
            self.is_outdated |= self.members.pop(key, None) is not None
            self._undecided_keys.discard(key)
            self._notified.pop(key, None)
            return
        if member is None or member.teams != teams:
            self.members[key] = replace(member, teams=teams) if member else Member(key=key, teams=teams)
            self._undecided_keys.add(key)
            self.is_outdated = True
        if member and member.granted and (growth := subtract_amounts(usage.used, member.usage.used)):
            # A pod that `observe_pod` did not account for, such as a previous leader's, may be what was granted.
            self._update_member(key, consumed=add_amounts(dict(member.consumed), growth))
        self._update_member(key, usage=usage, is_permanent=is_permanent)
        self._update_unobserved(key)

    def submit_claim(self, key: NamespacedName, claim: QuotaClaim) -> None:
        self._update_member(key, claim=claim)
        if (creations := self.creations.get(key)) and not claim.requests:
            creations.planned = {}
            self._update_unobserved(key)

    def start_claim(self, key: NamespacedName) -> None:
        """Record that the next claim of `key` is decided from a snapshot with all pods that were observed so far."""
        if (member := self.members.get(key)) and member.consumed:
            self._update_member(key, granted=subtract_amounts(member.granted, member.consumed), consumed=NO_AMOUNTS)

    def get_allocation(self, key: NamespacedName) -> QuotaAllocation | None:
        member = self.members.get(key)
        if member is None:
            return None
        if key in self._undecided_keys:
            return build_allocation(replace(member, granted=NO_AMOUNTS), self.quotas, None, self.gpu_types)
        return build_allocation(member, self.quotas, self.decision, self.gpu_types)

    def has_pending_action(self, key: NamespacedName) -> bool:
        """Return whether the latest decision lets the member `key` create a pod, or makes it remove one."""
        decision = self.decision
        return decision is not None and any(
            key in entries for entries in (decision.grants, decision.idle_removals, decision.preemptions)
        )

    def decide_grants(self, now: float, postponed_quotas: Set[str] = frozenset()) -> set[NamespacedName]:
        """Decide, and return the members whose allocation has changed in a way that their clusters must act on.

        `postponed_quotas` still lack claims. Their members stay undecided, and other quotas are not delayed.
        """
        self._expire_reservations(now)
        members = list(self.members.values())
        quotas = [
            replace(quota, blocker=_POSTPONED) if name in postponed_quotas else quota
            for name, quota in self.quotas.items()
        ]
        decision = decide_quotas(QuotaSnapshot(quotas=quotas, members=members, now=now))
        undecided_keys = {member.key for member in members if not postponed_quotas.isdisjoint(member.teams)}
        changed_keys = self._undecided_keys - undecided_keys
        notified: dict[NamespacedName, object] = {}
        for member in members:
            key = member.key
            granted = decision.grants.get(key, NO_AMOUNTS)
            if granted != member.granted:
                self.members[key] = replace(member, granted=granted)
                changed_keys.add(key)
            if key in undecided_keys:
                continue
            if key in decision.waits or key in decision.idle_removals or key in decision.preemptions:
                blocker = explain_wait(member, self.quotas, decision)
                notified[key] = blocker, decision.idle_removals.get(key), decision.preemptions.get(key)
        changed_keys.update(key for key in notified | self._notified if notified.get(key) != self._notified.get(key))
        self.decision, self.is_outdated, self._notified = decision, False, notified
        self._undecided_keys, self.undecided_quotas = undecided_keys, set(postponed_quotas)
        return changed_keys

    def plan_pods(self, key: NamespacedName, group_names: Mapping[str, str]) -> None:
        """Record the pods that the latest plan of the member `key` creates: their `group_names` by pod name."""
        if (member := self.members.get(key)) and (group_names or key in self.creations):
            self.creations.setdefault(key, PendingCreations()).planned = {
                get_name_suffix(name): member.claim.pod_amounts.get(group_name, NO_AMOUNTS)
                for name, group_name in group_names.items()
            }
            self._update_unobserved(key)

    def reserve_pod(self, key: NamespacedName, pod_name: str, group_name: str, *, is_enforced: bool = True) -> bool:
        """Return whether the member `key` may create the pod. If so, it counts until it is observed or released."""
        member, suffix = self.members[key], get_name_suffix(pod_name)
        amounts = member.claim.pod_amounts.get(group_name, NO_AMOUNTS)
        creations = self.creations.get(key) or PendingCreations()
        if is_enforced and not (amounts and self._is_permitted(member, creations, {suffix: amounts})):
            return False
        creations.start_creation(suffix, amounts)
        self.creations[key] = creations
        self._update_unobserved(key)
        return True

    def observe_pod(self, key: NamespacedName, pod_name: str) -> None:
        """Record that the pod exists. Its predicted usage counts until `update_member` passes the actual one."""
        creations, suffix = self.creations.get(key), get_name_suffix(pod_name)
        if creations is None:
            return
        before = creations.sum_amounts()
        creations.planned.pop(suffix, None)
        creations.started.pop(suffix, None)
        creations.observe_pod(suffix)
        if (member := self.members.get(key)) and (amounts := subtract_amounts(before, creations.sum_amounts())):
            usage = replace(member.usage, used=add_amounts(dict(member.usage.used), amounts))
            self._update_member(key, usage=usage, consumed=add_amounts(dict(member.consumed), amounts))
        self._update_unobserved(key)

    def release_pod(self, key: NamespacedName, pod_name: str) -> None:
        """End the attempt. It no longer counts, unless its result or that of an earlier one is unknown."""
        if (creations := self.creations.get(key)) and creations.started.pop(
            get_name_suffix(pod_name), None
        ) is not None:
            self._update_unobserved(key)

    def retain_pod(self, key: NamespacedName, pod_name: str, now: float) -> None:
        """Keep counting a creation whose result is unknown, since the API server may still apply it."""
        creations, suffix = self.creations.get(key), get_name_suffix(pod_name)
        amounts = creations.started.get(suffix, NO_AMOUNTS) if creations else NO_AMOUNTS
        if creations and any(amounts.get(name) for quota in self.quotas.values() for name in quota.limits):
            creations.add_uncertain(suffix, amounts, now + UNCERTAIN_CREATION_SECONDS)

    def _is_permitted(self, member: Member, creations: PendingCreations, new_pods: Mapping[str, Amounts]) -> bool:
        quotas = [self.quotas[name] for name in member.teams]
        limit_names = (PODS, *(name for quota in quotas for name in quota.limits))

        def is_granted(amounts: Amounts) -> bool:
            return is_covered(add_amounts(dict(member.consumed), amounts), member.granted, limit_names)

        if member.key in self._undecided_keys or not is_granted(creations.sum_amounts(new_pods, with_uncertain=False)):
            return False
        if not creations.uncertain or is_granted(unobserved := creations.sum_amounts(new_pods)):
            return True
        # An uncertain creation has another name, as after the loss of a pod. So both pods must fit in every limit.
        members = (self.members | {member.key: replace(member, unobserved=unobserved)}).values()
        for quota in quotas:
            total: dict[str, float] = {}
            for other in members:
                if quota.name in other.teams:
                    add_amounts(add_amounts(total, other.usage.used), compute_reserved(other, other.granted))
            if not is_covered(total, quota.limits, [name for name in quota.limits if unobserved.get(name)]):
                return False
        return True

    def _expire_reservations(self, now: float) -> None:
        for key, creations in list(self.creations.items()):
            if creations.uncertain:
                creations.expire_uncertain(now)
                self._update_unobserved(key)
        for key in [key for key, (_, deadline) in self._inherited.items() if deadline <= now]:
            del self._inherited[key]
            self._update_unobserved(key)

    def _update_unobserved(self, key: NamespacedName) -> None:
        creations = self.creations.get(key)
        if creations and creations.is_empty():
            del self.creations[key]
        if (member := self.members.get(key)) is None:
            return
        # The rest of an inherited grant keeps the capacity for the pods of a half-created gang that were not planned.
        inherited = subtract_amounts(self._inherited.get(key, (NO_AMOUNTS, 0))[0], member.usage.used)
        if not inherited:
            self._inherited.pop(key, None)
        self._update_member(key, unobserved=merge_maximums(creations.sum_amounts() if creations else {}, inherited))

    def _update_member(self, key: NamespacedName, **fields: Any) -> None:
        member = self.members.get(key)
        if member and any(getattr(member, name) != value for name, value in fields.items()):
            self.members[key], self.is_outdated = replace(member, **fields), True
