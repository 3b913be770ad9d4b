"""Selecting the replicas that other clusters release for a waiting request."""

import math
from collections import defaultdict
from collections.abc import Iterator

from rayward.core.packing.limits import ROUNDING_TOLERANCE
from rayward.core.quota.amounts import Amounts, add_amounts, is_exceeded
from rayward.core.quota.pool import Account, IdleReplicas, Pool, add_limited
from rayward.core.quota.types import WHOLE_CLUSTER, QuotaRequest, ReplicaOffer


def build_idle_replica_index(accounts: list[Account]) -> list[IdleReplicas]:
    """Add the idle offers of `accounts` to their pools: standbys, those of teams that borrow, then by priority."""
    offering = [account for account in accounts if account.member.claim.idle]
    offering.sort(
        key=lambda account: (
            not is_standby_offered(account),
            not _is_borrowing(account),
            account.member.claim.priority,
            account.member.key,
        )
    )
    entries = [IdleReplicas(account, offer, offer.count) for account in offering for offer in account.member.claim.idle]
    for entry in entries:
        for pool in entry.account.pools:
            for name in pool.idle:
                if amount := entry.offer.amounts.get(name):
                    pool.idle[name] += amount * entry.offer.count
                    pool.idle_replicas[name].append(entry)
    return entries


def is_standby_offered(account: Account) -> bool:
    idle = account.member.claim.idle
    return bool(idle) and idle[0].group == WHOLE_CLUSTER


def sum_own_idle(account: Account, request: QuotaRequest) -> Amounts:
    """Sum the idle replicas in the groups of `request`. Removing one would only increase the request."""
    total: dict[str, float] = {}
    for offer in account.member.claim.idle:
        if offer.group in request.groups:
            add_amounts(total, offer.amounts, offer.count)
    return total


def reclaim_idle_replicas(account: Account, request: QuotaRequest, unit_count: int) -> None:
    """Select idle replicas until `unit_count` units of `request` will fit, or no useful one remains."""
    for pool in account.pools:
        for name, entries in pool.idle_replicas.items():
            while entries and not entries[0].remaining_count:
                entries.popleft()
            desired = request.amounts.get(name, 0) * unit_count
            available = pool.compute_available(request, with_releases=True)[name]
            for entry in entries:
                if not is_exceeded(desired, available):
                    break
                if entry.account is not account or entry.offer.group not in request.groups:
                    amount = entry.offer.amounts[name]
                    needed_count = max(math.ceil((desired - available) / amount - ROUNDING_TOLERANCE), 1)
                    available += amount * _release_replicas(entry, needed_count)


def find_preemption_victim(pool: Pool, limit_name: str, deficit: float) -> tuple[Account, ReplicaOffer] | None:
    """Find a borrowed replica that uses `limit_name`, unless all of them together cannot cover `deficit`.

    The team that borrows most is first, then the lowest priority. No team is taken below its share.
    """
    candidates = sorted(
        _list_borrowed_offers(pool, limit_name),
        key=lambda pair: (-pool.compute_borrowed(pair[0], limit_name), pair[0].member.claim.priority),
    )
    reclaimable: defaultdict[str, float] = defaultdict(float)
    total = 0.0
    for account, offer in candidates:
        team, amount = account.member.teams[pool.quota.name], offer.amounts[limit_name]
        borrowed = pool.compute_borrowed(account, limit_name) - reclaimable[team]
        released = amount * min(offer.count, math.floor(borrowed / amount + ROUNDING_TOLERANCE))
        reclaimable[team] += released
        total += released
    return None if is_exceeded(deficit, total) else candidates[0]


def _list_borrowed_offers(pool: Pool, limit_name: str) -> Iterator[tuple[Account, ReplicaOffer]]:
    for account in sorted(pool.accounts, key=lambda account: account.member.key):
        for offer in account.member.claim.preemptible:
            amount = offer.amounts.get(limit_name, 0)
            if amount and not is_exceeded(amount, pool.compute_borrowed(account, limit_name)):
                yield account, offer


def _release_replicas(entry: IdleReplicas, max_count: int) -> int:
    replica_count = min(entry.remaining_count, max_count)
    entry.remaining_count -= replica_count
    entry.account.add_team_usage(entry.offer.amounts, -replica_count)
    for pool in entry.account.pools:
        add_limited(pool.releasing, entry.offer.amounts, replica_count)
        add_limited(pool.idle, entry.offer.amounts, -replica_count)
    return replica_count


def _is_borrowing(account: Account) -> bool:
    return any(
        not (share := pool.get_share(account)) or any(pool.compute_borrowed(account, name) > 0 for name in share)
        for pool in account.pools
        if pool.quota.shares
    )
