"""One cluster's part of a quota decision. Its messages name no other cluster, namespace or team."""

from collections.abc import Mapping

from rayward.core.plan import Cause
from rayward.core.quota.amounts import NO_AMOUNTS, PODS, format_amount, subtract_amounts
from rayward.core.quota.types import EXCEEDS_QUOTA, Member, Quota, QuotaAllocation, QuotaDecision

# Each change of a message costs a status write, so those of a long queue's tail are constant.
MAX_REPORTED_POSITION = 50
_UNLIMITED_POD_COUNT = 1e6


def build_allocation(
    member: Member, quotas: Mapping[str, Quota], decision: QuotaDecision | None, gpu_types: tuple[str, ...]
) -> QuotaAllocation:
    """Build the allocation of `member`, whose `granted` is from `decision`. None means that no decision includes it."""
    granted = subtract_amounts(member.granted, member.consumed)
    is_open = decision is not None and not any(quotas[name].blocker for name in member.teams)
    available = {PODS: granted.get(PODS, 0) + _UNLIMITED_POD_COUNT * is_open}
    for quota_name in member.teams:
        free = decision.free[quota_name] if decision and is_open else NO_AMOUNTS
        for name in quotas[quota_name].limits:
            amount = granted.get(name, 0) + max(free.get(name, 0), 0)
            available[name] = min(amount, available.get(name, amount))
    return QuotaAllocation(
        quota_names=tuple(sorted(member.teams)),
        gpu_types=gpu_types,
        is_decided=decision is not None,
        granted=frozendict(granted),
        available=frozendict(available),
        idle_removals=frozendict(decision.idle_removals.get(member.key, {}) if decision else {}),
        preempted_group=decision.preemptions.get(member.key, "") if decision else "",
        blocker=explain_wait(member, quotas, decision) if decision else None,
    )


def explain_wait(member: Member, quotas: Mapping[str, Quota], decision: QuotaDecision) -> Cause | None:
    """Return why `member` waits, as a clause."""
    wait = decision.waits.get(member.key)
    if wait is None:
        return None
    quota, name = quotas[wait.quota], wait.limit_name
    is_reported = wait.position <= MAX_REPORTED_POSITION
    position = f"position {wait.position}" if is_reported else f"a position after {MAX_REPORTED_POSITION}"
    if quota.blocker and not name:
        return Cause(wait.reason, f"{quota.blocker.message}; it waits at {position}")
    limit = f"limits.{name} of RayQuota {quota.name} is {format_amount(name, quota.limits[name])}"
    amount = wait.request.amounts[name]
    if wait.reason == EXCEEDS_QUOTA:
        needed = format_amount(name, amount + member.claim.minimum.get(name, 0))
        return Cause(wait.reason, f"it can never fit: it needs at least {needed}, but {limit}")
    if not is_reported:
        return Cause(wait.reason, f"it waits at {position}: {limit}")
    used = format_amount(name, decision.used[quota.name].get(name, 0))
    needed = format_amount(name, amount * wait.count)
    return Cause(wait.reason, f"it waits at {position} for {needed} more: {limit}, with {used} in use")
