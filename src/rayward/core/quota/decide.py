"""The entry point of the quota decision. One decision covers all quotas, since those that overlap all apply."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from rayward.api.meta import NamespacedName
from rayward.core.packing.limits import count_within_limits
from rayward.core.plan import find_earliest
from rayward.core.quota.amounts import (
    NO_AMOUNTS,
    Amounts,
    add_amounts,
    is_exceeded,
    merge_maximums,
    subtract_amounts,
)
from rayward.core.quota.pool import Account, Pool, add_limited
from rayward.core.quota.reclaim import (
    build_idle_replica_index,
    find_preemption_victim,
    is_standby_offered,
    reclaim_idle_replicas,
    sum_own_idle,
)
from rayward.core.quota.types import (
    BUDGET_EXHAUSTED,
    EXCEEDS_QUOTA,
    QUOTA_LIMIT,
    WHOLE_CLUSTER,
    Member,
    Purpose,
    QuotaDecision,
    QuotaRequest,
    QuotaSnapshot,
    Wait,
)

# A running cluster may need one more worker before it can release any. So a hold is suspended for a few seconds after
# this time, and again at each doubling of it, which lets the request outlast work of any finite duration.
FIRST_HOLD_SECONDS = 300
_HOLD_SUSPENSION_SECONDS = 10


@dataclass(slots=True)
class _QueueEntry:
    account: Account
    request: QuotaRequest
    remaining_count: int


class _Deficit(NamedTuple):
    pool: Pool
    limit_name: str
    amount: float


def decide_quotas(snapshot: QuotaSnapshot) -> QuotaDecision:
    """Grant requests in the order: completions, guaranteed shares, borrowing, optional capacity.

    Within each, a higher priority is first, and then the older request.
    """
    pools = {quota.name: Pool(quota) for quota in snapshot.quotas}
    accounts = [_open_account(member, pools) for member in snapshot.members]
    queue = _renew_grants(accounts)
    queue.sort(key=lambda entry: (-entry.account.member.claim.priority, entry.request.since, entry.account.member.key))
    idle_replicas = build_idle_replica_index(accounts) if queue else []
    allocator = _Allocator(snapshot.now)
    for entry in queue:
        if entry.request.purpose is Purpose.COMPLETION:
            allocator.serve_request(entry, entry.remaining_count)
    regular = [entry for entry in queue if entry.request.purpose in (Purpose.ADMISSION, Purpose.DEMAND)]
    for entry in regular:
        if unit_count := _count_within_share(entry):
            allocator.serve_request(entry, unit_count, within_share=True)
        if entry.remaining_count:
            allocator.reserve_share(entry)
    for entry in (*regular, *(entry for entry in queue if entry.request.purpose is Purpose.OPTIONAL)):
        if entry.remaining_count:
            allocator.serve_request(entry, entry.remaining_count)
    idle_removals: dict[NamespacedName, dict[str, int]] = {}
    for replicas in idle_replicas:
        if replica_count := replicas.offer.count - replicas.remaining_count:
            idle_removals.setdefault(replicas.account.member.key, {})[replicas.offer.group] = replica_count
    for pool in pools.values():
        if pool.quota.blocker and pool.quota.blocker.reason == BUDGET_EXHAUSTED:  # No job could claim a standby.
            idle_removals |= {
                account.member.key: {WHOLE_CLUSTER: 1} for account in pool.accounts if is_standby_offered(account)
            }
    return QuotaDecision(
        grants={account.member.key: account.granted for account in accounts if account.granted},
        waits=allocator.waits,
        idle_removals=idle_removals,
        preemptions=allocator.preemptions,
        used={name: pool.used for name, pool in pools.items()},
        free={name: pool.free for name, pool in pools.items()},
        requeue_at=allocator.requeue_at,
    )


def compute_reserved(member: Member, granted: Amounts) -> Amounts:
    """Return what `member` may add to its observed usage, given the grant `granted`."""
    return merge_maximums(subtract_amounts(granted, member.consumed), member.unobserved)


def _open_account(member: Member, pools: dict[str, Pool]) -> Account:
    account, usage = Account(member, [pools[name] for name in member.teams]), member.usage
    for pool in account.pools:
        pool.accounts.append(account)
        pool.is_preempting |= usage.has_preempted_pod
        if usage.used:
            add_amounts(pool.used, usage.used)
            add_limited(pool.free, usage.used, -1)
            add_limited(pool.releasing, usage.releasing)
            add_limited(pool.minimum, member.claim.minimum)
            if member.is_permanent:
                add_limited(pool.permanent, member.claim.minimum)
                add_amounts(pool.team_permanent[pool.get_team(account)], member.claim.minimum)
    if usage.used:
        account.add_team_usage(subtract_amounts(usage.used, usage.releasing), 1)
    return account


def _renew_grants(accounts: list[Account]) -> list[_QueueEntry]:
    """Grant again what members have reserved and still request, and return the remaining requests."""
    reservations = {
        account: compute_reserved(account.member, account.member.granted)
        for account in accounts
        if account.member.granted or account.member.unobserved
    }
    for account, reserved in reservations.items():
        for pool in account.pools:
            add_limited(pool.free, reserved, -1)
    renewable = {account for account, reserved in reservations.items() if _can_renew(account, reserved)}
    queue = []
    for account in accounts:
        member = account.member
        credit = add_amounts(dict(member.consumed), reservations[account]) if account in renewable else None
        for request in member.claim.requests:
            unit_count = 0
            if credit is not None and request.purpose is not Purpose.OPTIONAL:
                limits = frozendict({name: credit.get(name, 0) for pool in account.pools for name in pool.free})
                if unit_count := count_within_limits(limits, request.amounts, request.count)[0]:
                    add_amounts(credit, request.amounts, -unit_count)
                    add_amounts(account.granted, request.amounts, unit_count)
            if unit_count < request.count:
                queue.append(_QueueEntry(account, request, request.count - unit_count))
        if account in reservations:
            reserved = compute_reserved(member, account.granted)
            account.add_team_usage(reserved, 1)
            for pool in account.pools:
                add_limited(pool.free, add_amounts(dict(reservations[account]), reserved, -1))
    return queue


def _can_renew(account: Account, reserved: Amounts) -> bool:
    """Return false if a limit was lowered or a quota was blocked since `reserved` was granted."""
    return not any(
        pool.quota.blocker
        or any(is_exceeded(amount := reserved.get(name, 0), free + amount) for name, free in pool.free.items())
        for pool in account.pools
    )


def _count_within_share(entry: _QueueEntry) -> int:
    """Count the units of `entry` that fit in its team's share of every quota that gives it one."""
    unit_count, has_share = entry.remaining_count, False
    for pool in entry.account.pools:
        if unit_count and pool.quota.shares and (share := pool.get_share(entry.account)):
            has_share, usage = True, pool.get_team_usage(entry.account)
            held = pool.held_shares[pool.get_team(entry.account)]
            unused = frozendict({name: 0.0 if name in held else share[name] - usage.get(name, 0) for name in share})
            unit_count = count_within_limits(unused, entry.request.amounts, unit_count)[0]
    return unit_count if has_share else 0


class _Allocator:
    def __init__(self, now: float) -> None:
        self._now = now
        self.waits: dict[NamespacedName, Wait] = {}
        self.preemptions: dict[NamespacedName, str] = {}
        self.requeue_at: float | None = None

    def serve_request(self, entry: _QueueEntry, unit_count: int, *, within_share: bool = False) -> None:
        """Grant up to `unit_count` units of `entry`, and reclaim or hold capacity for the others."""
        account, request = entry.account, entry.request
        entry.remaining_count -= unit_count
        if not (unit_count := self._apply_blockers(entry, unit_count)):
            return
        granted_count, limiting_pool, limit_name = unit_count, None, ""
        for pool in account.pools:
            available = frozendict(pool.compute_available(request))
            granted_count, name = count_within_limits(available, request.amounts, granted_count)
            if name:
                limiting_pool, limit_name = pool, name
        if granted_count:
            add_amounts(account.granted, request.amounts, granted_count)
            account.add_team_usage(request.amounts, granted_count)
            _reserve_capacity(account.pools, request, granted_count)
        if limiting_pool is None or request.purpose is Purpose.OPTIONAL:
            return
        missing_count = unit_count - granted_count
        for pool in account.pools:
            if name := pool.find_exceeded_limit(request.amounts, account.member.claim.minimum):
                self._record_wait(entry, missing_count, pool, EXCEEDS_QUOTA, name)
                return
        self._record_wait(entry, missing_count, limiting_pool, QUOTA_LIMIT, limit_name)
        if within_share:  # Only as many of the team's requests as fit in its share precede those of others.
            account.add_team_usage(request.amounts, missing_count)
        if limit_name not in limiting_pool.held_limits and _assign_releases(entry, missing_count) < missing_count:
            self._reserve_for_request(entry, within_share=within_share)

    def reserve_share(self, entry: _QueueEntry) -> None:
        """Withhold the rest of the team's share from its later requests, which would otherwise starve `entry`."""
        account, request = entry.account, entry.request
        for pool in account.pools:
            team, usage = pool.get_team(account), pool.get_team_usage(account)
            for name, share in pool.get_share(account).items():
                amount, used = request.amounts.get(name, 0), usage.get(name, 0)
                if used >= share or name in pool.held_shares[team] or not is_exceeded(amount, share - used):
                    continue
                # The team forgoes its share only if the end of its own work would make the request fit.
                attainable = max(share, pool.free[name] + pool.releasing[name] + used)
                retained = max(pool.team_permanent[team].get(name, 0), account.member.claim.minimum.get(name, 0))
                if not (
                    is_exceeded(amount, attainable - retained)
                    or any(other.find_exceeded_limit(request.amounts, other.permanent) for other in account.pools)
                    or self._is_hold_suspended(request)
                ):
                    pool.held_shares[team].add(name)

    def _apply_blockers(self, entry: _QueueEntry, unit_count: int) -> int:
        """Return how many of `unit_count` units no blocked quota rejects."""
        request, requested_count = entry.request, unit_count
        for pool in entry.account.pools:
            if blocker := pool.quota.blocker:
                allowed_count = 0
                if blocker.reason == BUDGET_EXHAUSTED and request.purpose is Purpose.COMPLETION:
                    allowed_count = unit_count
                elif blocker.reason == BUDGET_EXHAUSTED:
                    earlier_count = request.count - entry.remaining_count - requested_count
                    allowed_count = min(max(request.replacement_count - earlier_count, 0), unit_count)
                if allowed_count < unit_count and request.purpose is not Purpose.OPTIONAL:
                    self._record_wait(entry, unit_count - allowed_count, pool, blocker.reason)
                unit_count = allowed_count
        return unit_count

    def _record_wait(self, entry: _QueueEntry, unit_count: int, pool: Pool, reason: str, limit_name: str = "") -> None:
        key = entry.account.member.key
        if key not in self.waits:
            pool.waiting_count += reason != EXCEEDS_QUOTA
            self.waits[key] = Wait(
                quota=pool.quota.name,
                reason=reason,
                request=entry.request,
                count=unit_count + entry.remaining_count,
                limit_name=limit_name,
                position=0 if reason == EXCEEDS_QUOTA else pool.waiting_count,
            )

    def _reserve_for_request(self, entry: _QueueEntry, *, within_share: bool) -> None:
        """Withhold one unit from later requests, so that a stream of small ones cannot starve a large one."""
        account, request = entry.account, entry.request
        deficits = _list_deficits(account, request)
        is_admission = request.purpose is Purpose.ADMISSION
        if not deficits or any(
            name in pool.held_limits or (is_admission and pool.admission_hold[name]) for pool, name, _ in deficits
        ):
            return
        if any(pool.find_exceeded_limit(request.amounts, pool.permanent) for pool in account.pools):
            return  # No wait would end, so it must not stop the queue.
        limiting_pools = list(dict.fromkeys(deficit.pool for deficit in deficits))
        pools = account.pools if request.is_gang else limiting_pools
        is_preempting = within_share and self._plan_preemption(entry)
        # If a cluster must end first, it may need more workers to do so. Then only admissions wait.
        needs_cluster_end = any(pool.find_exceeded_limit(request.amounts, pool.minimum) for pool in account.pools)
        if not is_preempting and (needs_cluster_end or self._is_hold_suspended(request)):
            for pool in pools:
                add_limited(pool.admission_hold, request.amounts, not any(pool.admission_hold.values()))
            return
        if request.is_gang or len(limiting_pools) == 1:
            reclaim_idle_replicas(account, request, 1)
        _reserve_capacity(pools, request, 1)
        for deficit in deficits:
            deficit.pool.held_limits.add(deficit.limit_name)

    def _plan_preemption(self, entry: _QueueEntry) -> bool:
        """Return whether preemption will cover one unit of `entry`. Select a replica unless one is draining."""
        account, victims, is_draining = entry.account, [], False
        own_idle = sum_own_idle(account, entry.request)
        for pool, name, amount in _list_deficits(account, entry.request):
            idle_amount = pool.idle[name] - own_idle.get(name, 0)
            if not is_exceeded(amount, idle_amount):
                continue
            if not (pool.quota.can_preempt and name in pool.get_share(account)):
                return False
            is_draining |= pool.is_preempting
            victim = find_preemption_victim(pool, name, amount - idle_amount)
            if not (victim or pool.is_preempting):
                return False
            if victim and idle_amount <= 0:  # Idle replicas go first, which changes what each team borrows.
                victims.append(victim)
        if victims and not is_draining:
            victim_account, offer = victims[0]
            self.preemptions[victim_account.member.key] = offer.group
            for pool in victim_account.pools:
                pool.is_preempting = True
        return True

    def _is_hold_suspended(self, request: QuotaRequest) -> bool:
        age = self._now - request.since
        doubling_count = math.floor(math.log2(age / FIRST_HOLD_SECONDS)) if age >= FIRST_HOLD_SECONDS else -1
        suspended_at = request.since + FIRST_HOLD_SECONDS * 2**doubling_count
        is_suspended = doubling_count >= 0 and self._now < suspended_at + _HOLD_SUSPENSION_SECONDS
        next_change = suspended_at + (_HOLD_SUSPENSION_SECONDS if is_suspended else suspended_at - request.since)
        self.requeue_at = find_earliest(self.requeue_at, next_change)
        return is_suspended


def _assign_releases(entry: _QueueEntry, unit_count: int) -> int:
    """Hold terminating and idle replicas for up to `unit_count` units of `entry`, and return for how many."""
    account, request = entry.account, entry.request
    own_idle = sum_own_idle(account, request) if account.member.claim.idle else NO_AMOUNTS
    for pool in account.pools:
        available = pool.compute_available(request, with_releases=True)
        add_limited(available, subtract_amounts(pool.idle, own_idle))
        unit_count = count_within_limits(frozendict(available), request.amounts, unit_count)[0]
    if unit_count:
        reclaim_idle_replicas(account, request, unit_count)
        _reserve_capacity(account.pools, request, unit_count)
    return unit_count


def _list_deficits(account: Account, request: QuotaRequest) -> list[_Deficit]:
    return [
        _Deficit(pool, name, amount - available)
        for pool in account.pools
        for name, available in pool.compute_available(request, with_releases=True).items()
        if is_exceeded(amount := request.amounts.get(name, 0), available)
    ]


def _reserve_capacity(pools: list[Pool], request: QuotaRequest, unit_count: int) -> None:
    for pool in pools:
        add_limited(pool.free, request.amounts, -unit_count)
