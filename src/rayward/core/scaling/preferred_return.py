"""Stage 2, return: moving work from the replicas that a fallback launched to the groups that they stand in for.

A replica is removed only once the preferred group has joined, free capacity for what it uses. Until that group has
provisioned a worker again, it gets one replacement at a time, as a probe, and a failed probe doubles its backoff.
"""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from enum import StrEnum
from functools import cache

from msgspec import Struct
from msgspec.structs import replace

from rayward.api import well_known
from rayward.api.scaling_status import GroupBackoff
from rayward.core.formatting import format_count, format_list
from rayward.core.packing.limits import RemainingLimits
from rayward.core.packing.types import PackingResult
from rayward.core.plan import Cause
from rayward.core.scaling.disruption import resolve_int_or_percent
from rayward.core.scaling.fallback import encode_preferred_names, is_pending_replacement, list_preferred_names
from rayward.core.scaling.group_backoff import (
    StalledReplicas,
    check_backoff,
    compute_backoff_start,
    find_creation_blocker,
    plan_backoff,
)
from rayward.core.scaling.idle import has_replacement_timer, start_replacement_timer
from rayward.core.scaling.idle_timeout import get_idle_timeout
from rayward.core.scaling.inputs import ScalingInput, WorkerGroup
from rayward.core.scaling.limits import reserve_replicas
from rayward.core.scaling.provisioning import limit_to_upscaling_mode
from rayward.core.scaling.ranking import rank_victims
from rayward.core.scaling.removal import find_return_blocker, plan_idle_removal, plan_return_drain
from rayward.core.scaling.replacement_pool import ReplacementPool, is_preferred, is_worth_launching, list_footprint
from rayward.core.scaling.replica import Replica
from rayward.core.scaling.results import Effect, Effects, Target, apply_removals, merge_effects
from rayward.core.timers import check_deadline

_DEFAULT_DISRUPTION_BUDGET = "25%"
# How long an idle replacement waits for the tasks of a draining replica, which may run for days.
_MAX_RETENTION_SECONDS = 3600
# An idle replica whose timeout expires sooner than this is not worth a replacement.
_MIN_REMAINING_IDLE_SECONDS = 120


class _Outcome(StrEnum):
    """What happens to a fallback replica, as a clause of the status message."""

    REMOVING = "being drained or removed"
    AWAITS_REPLACEMENT = "waiting for a replacement to start"
    AWAITS_BUDGET = "waiting for the disruption budget"
    AWAITS_ACTOR_LIST = "waiting for Ray's list of actors"
    TIMING_OUT = "idle, and left to the idle timeout"
    MINIMUM = "retained for the group's minimum or spare workers"
    BACKLOG = "retained for waiting work"
    NOT_PREFERRED = "retained, as no move would save anything"
    NO_HEADROOM = "retained, as maxReplicas, a limit or a quota allows no replacement"


class Returns(Struct, frozen=True, kw_only=True):
    targets: Sequence[Target]
    remaining_limits: RemainingLimits
    backoffs: Mapping[str, GroupBackoff]
    effects: Effects


def plan_returns(
    inputs: ScalingInput,
    sources: Sequence[tuple[WorkerGroup, Replica]],
    targets: Sequence[Target],
    packing: PackingResult,
    limits: RemainingLimits,
    stalled: StalledReplicas,
    backoffs: Mapping[str, GroupBackoff],
    minimums: Mapping[str, int],
) -> Returns:
    """Launch and retain replacements, and remove those of `sources` whose replacements have joined."""
    planner = _ReturnPlanner(inputs, targets, packing, limits, stalled, backoffs, minimums)
    return planner.plan_sources(sources)


class _ReturnPlanner:
    """Holds the intermediate values of one call of `plan_returns`."""

    def __init__(
        self,
        inputs: ScalingInput,
        targets: Sequence[Target],
        packing: PackingResult,
        limits: RemainingLimits,
        stalled: StalledReplicas,
        backoffs: Mapping[str, GroupBackoff],
        minimums: Mapping[str, int],
    ) -> None:
        self._inputs, self._packing, self._stalled, self._minimums = inputs, packing, stalled, minimums
        self._targets = {target.group.name: target for target in targets}
        self._limits, self._backoffs = limits, dict(backoffs)
        self._effects: list[Effect] = []
        self._pools: dict[str, ReplacementPool] = {}
        self._waits: dict[str, str] = {}
        self._outcomes: dict[str, Counter[str]] = {}
        self._budget = _compute_budget(inputs, targets)

    def plan_sources(self, sources: Sequence[tuple[WorkerGroup, Replica]]) -> Returns:
        active_names = {replica.name for target in self._targets.values() for replica in target.selection.active}
        candidates: dict[str, list[Replica]] = {}
        for observed_group, replica in sources:
            group = self._targets[observed_group.name].group
            if replica.name in active_names:
                candidates.setdefault(group.name, []).append(replica)
            elif (since := replica.find_int_record(well_known.RETURNING_SINCE)) is not None:
                self._claim_replacement(group, replica, since)
        for name, replicas in candidates.items():
            self._plan_group(self._targets[name].group, replicas)
        for pool in self._pools.values():
            self._apply_pool(pool)
        for name, outcomes in self._outcomes.items():
            preferred_names = {
                preferred.name
                for group, replica in sources
                if group.name == name
                for preferred in self._list_named_groups(replica)
            }
            clauses = "; ".join(f"{count:,} {outcome}" for outcome, count in sorted(outcomes.items()))
            subject = f"{format_count(outcomes.total(), 'replica')} in place of group"
            message = f"{subject} {format_list(sorted(preferred_names))}: {clauses}"
            self._targets[name] = replace(self._targets[name], return_status=message if preferred_names else "")
        return Returns(
            targets=list(self._targets.values()),
            remaining_limits=self._limits,
            backoffs=self._backoffs,
            effects=merge_effects(self._effects),
        )

    def _claim_replacement(self, group: WorkerGroup, replica: Replica, since: int) -> None:
        """Retain the replacement of the draining `replica`, and keep it from replacing another."""
        self._record_outcome(group, _Outcome.REMOVING)
        self._effects.append(timeout := check_deadline(self._inputs.now, since + _MAX_RETENTION_SECONDS))
        for preferred in self._list_named_groups(replica):
            # Creation times and `since` are both truncated to seconds.
            names = {other.name for other in preferred.replicas if other.joined and other.created_at <= since}
            pool = self._get_pool(preferred)
            if names := pool.claim_among(list_footprint(replica, preferred), names):
                if not timeout.expired:
                    self._effects += (start_replacement_timer(self._inputs, name) for name in names)
                    pool.retained_names.update(names)
                return

    def _plan_group(self, group: WorkerGroup, replicas: Sequence[Replica]) -> None:
        inputs, packing, active = self._inputs, self._packing, self._targets[group.name].selection.active
        surplus_count = sum(replica.joined for replica in active) - self._minimums[group.name]
        spare_count = inputs.policy.get_group_policy(group.name).spare_workers or 0
        idle_surplus_count = sum(replica.idle_since is not None for replica in active) - spare_count
        has_backlog = group.name in packing.launch or any(
            group.name in unmet.groups and not unmet.requested for unmet in packing.unmet
        )
        named_groups = {other.name: other for replica in replicas for other in self._list_named_groups(replica)}
        if any(map(self._can_take_work, named_groups.values())):
            replicas, _ = rank_victims(inputs, group, replicas, None)
            self._effects.append(Effects(needs_actors=any(replica.busy for replica in replicas)))
        is_worthwhile = cache(lambda name: is_worth_launching(self._targets[name].group, group, replicas))
        for replica in sorted(replicas, key=lambda replica: replica.busy):
            groups = [other for other in self._list_named_groups(replica) if is_preferred(other, group, replica)]
            outcome: str
            if not groups:
                outcome = _Outcome.NOT_PREFERRED
            elif surplus_count <= 0 or not (replica.busy or idle_surplus_count > 0):
                outcome = _Outcome.MINIMUM
            elif has_backlog or len(active) > group.max_replicas or self._is_awaiting_work(replica):
                outcome = _Outcome.BACKLOG
            elif blocker := find_return_blocker(inputs, replica):
                outcome = f"retained, as {blocker}"
            elif replica.busy and self._budget <= 0:
                outcome = _Outcome.AWAITS_BUDGET
            else:
                outcome, is_selected = self._plan_replica(group, replica, groups, is_worthwhile)
                if is_selected:
                    surplus_count -= 1
                    if replica.busy:
                        self._budget -= 1
                    else:
                        idle_surplus_count -= 1
            self._record_outcome(group, outcome)
            for preferred in groups:
                self._get_pool(preferred).retains_starting = True

    def _is_awaiting_work(self, replica: Replica) -> bool:
        """Return whether Ray is about to place pending work on the idle `replica`."""
        state = self._inputs.ray_state
        return not replica.busy and replica.name in self._packing.needed and bool(state and state.demand.pending_count)

    def _can_take_work(self, group: WorkerGroup) -> bool:
        return self._get_pool(group).has_capacity or not self._get_wait(group)

    def _plan_replica(
        self, group: WorkerGroup, replica: Replica, groups: Sequence[WorkerGroup], is_worthwhile: Callable[[str], bool]
    ) -> tuple[str, bool]:
        """Return the outcome for `replica`, and whether it has a replacement in one of the preferred `groups`."""
        inputs = self._inputs
        awaits_actors = replica.busy and inputs.ray.actors is None
        footprints = [(self._get_pool(preferred), list_footprint(replica, preferred)) for preferred in groups]
        for pool, footprint in footprints:
            if names := pool.claim_joined(footprint):
                pool.retained_names.update(names)
                if awaits_actors:
                    return _Outcome.AWAITS_ACTOR_LIST, True
                self._effects += (start_replacement_timer(inputs, name) for name in names)
                self._remove_replica(group, replica, pool.group)
                return _Outcome.REMOVING, True
        if replica.idle_since is not None and replica.name not in self._packing.needed:
            expires_at = replica.idle_since + get_idle_timeout(inputs, group)
            if expires_at - inputs.now < _MIN_REMAINING_IDLE_SECONDS:
                return _Outcome.TIMING_OUT, False
        if any(pool.claim_any(footprint, max_launch_count=0) for pool, footprint in footprints):
            return _Outcome.AWAITS_REPLACEMENT, True
        outcomes = []
        for index, (pool, footprint) in enumerate(footprints):
            preferred = pool.group
            if wait := self._get_wait(preferred):
                outcomes.append(wait)
            elif awaits_actors:
                return _Outcome.AWAITS_ACTOR_LIST, False
            elif not is_worthwhile(preferred.name):
                outcomes.append(_Outcome.NOT_PREFERRED)
            elif pool.claim_any(footprint, max_launch_count=self._count_launchable(preferred)):
                # A replacement in the second choice of groups returns to the first in its turn.
                pool.launch_annotations = {
                    well_known.REPLACES_GROUP: group.name,
                    **encode_preferred_names([other.name for other in groups[:index]]),
                }
                return _Outcome.AWAITS_REPLACEMENT, True
            else:
                outcomes.append(_Outcome.NO_HEADROOM)
                pool.missing_count = 1
        return outcomes[0], False

    def _remove_replica(self, group: WorkerGroup, replica: Replica, preferred: WorkerGroup) -> None:
        message = f"its work returns to the preferred group {preferred.name}"
        if replica.busy:
            removal = plan_return_drain(self._inputs, group, replica, message)
        else:
            removal = plan_idle_removal(group, [replica], f"idle, and {message}")
        target = self._targets[group.name]
        selection = apply_removals(target.selection, [removal])
        self._targets[group.name] = replace(target, replicas=target.replicas - 1, selection=selection)
        self._effects.append(removal.effects)

    def _get_wait(self, group: WorkerGroup) -> str:
        if group.name not in self._waits:
            self._waits[group.name] = self._check_health(group)
        return self._waits[group.name]

    def _check_health(self, group: WorkerGroup) -> str:
        """Return why `group` may launch no replacement now, or an empty string."""
        inputs, target = self._inputs, self._targets[group.name]
        blocker = find_creation_blocker(inputs, group, target.selection) or target.selection.crash_cause
        if blocker and not target.pending_count:
            # A rejection is forgotten once the creation is no longer attempted.
            self._backoffs[group.name], _ = plan_backoff(inputs.now, self._backoffs.get(group.name), blocker)
        backoff = self._backoffs.get(group.name)
        in_force, effects = check_backoff(inputs.now, backoff)
        self._effects.append(effects)
        if backoff and in_force:
            return f"waiting for the next probe, at {backoff.until:%H:%M:%S} UTC"
        if blocker or any(replica.name in self._stalled for replica in target.selection.active):
            return "waiting, as the preferred group cannot provision workers"
        return ""

    def _count_launchable(self, group: WorkerGroup) -> int:
        return reserve_replicas(self._limits, group, self._targets[group.name].compute_headroom()).replica_count

    def _apply_pool(self, pool: ReplacementPool) -> None:
        """Retain the claimed replicas of the pool's group, and add the missing ones to its target."""
        name, target = pool.group.name, self._targets[pool.group.name]
        cause = Cause("Replacement", "it is retained for work that returns from a fallback group")
        active = [replica for replica in target.selection.active if replica.name not in self._stalled]
        retained = {
            replica.name: cause
            for replica in active
            if not replica.busy
            and not any(pod.name in self._packing.needed for pod in replica.pods)
            and (
                replica.name in pool.retained_names
                or (pool.retains_starting and is_pending_replacement(target, replica))
            )
        }
        target = replace(target, retained=target.retained | retained)
        launch_count, is_probe = pool.launch_count, name in self._backoffs
        if is_probe:
            launch_count = min(launch_count, int(all(replica.joined for replica in active)))
        # Other launches of this reconcile come first, since the replacements have annotations of their own.
        if not (name in self._packing.launch or target.pending_count):
            launch_count = limit_to_upscaling_mode(self._inputs, target, self._stalled, launch_count)
            reservation = reserve_replicas(self._limits, target.group, launch_count)
            self._limits, launch_count = reservation.remaining_limits, reservation.replica_count
            source_name = pool.launch_annotations.get(well_known.REPLACES_GROUP)
            purpose = "as a probe, to return work" if is_probe else "to return work"
            target = replace(
                target,
                replicas=target.replicas + launch_count,
                cancellable_count=target.cancellable_count + launch_count,
                pending_replacement_count=launch_count,
                missing_spare_count=0 if launch_count or not target.compute_headroom() else pool.missing_count,
                launch_annotations=frozendict(pool.launch_annotations),
                annotated_count=launch_count,
                launch_reason=f"{purpose} from group {source_name}" if launch_count else "",
            )
        self._targets[name] = target

    def _get_pool(self, group: WorkerGroup) -> ReplacementPool:
        if group.name not in self._pools:
            backoff = self._backoffs.get(group.name)
            # A worker from before the failure that is free for a moment does not show that the group can provision.
            failed_at = compute_backoff_start(backoff) if backoff else -math.inf
            replicas = [
                replica
                for replica in self._targets[group.name].selection.active
                if replica.name not in self._stalled
                and not (replica.size or replica.cordon_taints or replica.disruption)
                and not any(pod.name in self._packing.needed for pod in replica.pods)
            ]
            reserved_names = {
                replica.name
                for replica in replicas
                if replica.joined
                and (
                    (replica.pods[0].ray_started_at or math.inf) < failed_at
                    or has_replacement_timer(self._inputs, replica)
                )
            }
            self._pools[group.name] = ReplacementPool(group, replicas, reserved_names)
        return self._pools[group.name]

    def _list_named_groups(self, replica: Replica) -> list[WorkerGroup]:
        """List the active groups in whose place `replica` was launched, the most preferred first."""
        groups = (self._targets[name].group for name in list_preferred_names(replica) if name in self._targets)
        return sorted(
            (group for group in groups if not group.inactive_reason and group.name != replica.pods[0].group),
            key=lambda group: (-group.spec.priority, group.price),
        )

    def _record_outcome(self, group: WorkerGroup, outcome: str) -> None:
        self._outcomes.setdefault(group.name, Counter())[outcome] += 1


def _compute_budget(inputs: ScalingInput, targets: Sequence[Target]) -> int:
    """Count the replicas that may start to drain. A percentage is of the busy replicas, and is rounded up."""
    policy_budget = inputs.policy.spec.disruption_budget
    max_unavailable = policy_budget.max_unavailable if policy_budget else _DEFAULT_DISRUPTION_BUDGET
    busy_count = sum(replica.busy for target in targets for replica in target.group.replicas)
    draining_count = sum(replica.busy for target in targets for replica in target.selection.removed)
    return math.ceil(resolve_int_or_percent(max_unavailable, busy_count)) - draining_count
