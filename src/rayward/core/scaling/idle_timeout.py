"""Stage 2, the idle timeout of a group: explicit, the default, or tuned to its demand under a RayPolicy."""

import math
from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from rayward.api.cluster import RayCluster, WorkerGroupSpec
from rayward.core.plan import Cause
from rayward.core.scaling.idle_history import (
    DEFAULT_IDLE_TIMEOUT_SECONDS,
    IdleHistory,
    record_demand,
    record_startups,
    select_timeout,
)
from rayward.core.scaling.inputs import ScalingInput, WorkerGroup
from rayward.core.scaling.replica import Replica
from rayward.core.scaling.results import Target

# Ray spreads tasks over the nodes below this utilization. The work of one such node fits on any other.
_SPREAD_THRESHOLD = 0.5


def find_explicit_idle_timeout(cluster: RayCluster, group: WorkerGroupSpec) -> int | None:
    if group.idle_timeout_seconds is not None:
        return group.idle_timeout_seconds
    options = cluster.spec.autoscaler_options
    return options.idle_timeout_seconds if options else None


def get_idle_timeout(inputs: ScalingInput, group: WorkerGroup) -> int:
    if (seconds := find_explicit_idle_timeout(inputs.cluster, group.spec)) is not None:
        return seconds
    history = inputs.idle_histories.get(group.name)
    return (
        history.record.seconds
        if history and history.record and is_tuned(inputs, group)
        else DEFAULT_IDLE_TIMEOUT_SECONDS
    )


def describe_idle_timeout(cluster: RayCluster, group: WorkerGroupSpec) -> tuple[int, Cause]:
    """Return the timeout of `group` and its cause, from the spec and the status of `cluster`."""
    if (seconds := find_explicit_idle_timeout(cluster, group)) is not None:
        field = "autoscalerOptions." * (group.idle_timeout_seconds is None) + "idleTimeoutSeconds"
        return seconds, Cause("Explicit", f"the value of {field}")
    for record in cluster.status.autoscaler.idle_timeouts if cluster.status.autoscaler else ():
        if record.group == group.group_name:
            return record.seconds, Cause("Adaptive", record.message)
    return DEFAULT_IDLE_TIMEOUT_SECONDS, Cause("Default", "the default")


def is_tuned(inputs: ScalingInput, group: WorkerGroup) -> bool:
    scale_down = inputs.policy.spec.scale_down
    return (
        scale_down is not None
        and scale_down.idle_timeout == "Adaptive"
        and inputs.mode == "BuiltIn"
        and group.index is not None
        and find_explicit_idle_timeout(inputs.cluster, group.spec) is None
    )


def observe_demand(inputs: ScalingInput, target: Target, unneeded: Sequence[Replica], minimum: int) -> Target:
    """Return `target` with its history updated by the replicas that its work requires, if its timeout is tuned."""
    if not is_tuned(inputs, target.group):
        return target
    history = inputs.idle_histories.get(target.group.name) or IdleHistory()
    active, unneeded_names = target.selection.active, {replica.name for replica in unneeded}
    joined = [replica for replica in active if replica.joined]
    # While work waits for the group, it fits on none of the busy replicas.
    is_growing = target.pending_count > 0 or any(
        replica.name in target.retained and not replica.joined for replica in active
    )
    shares, required_until = [], {}
    for replica in joined:
        is_used = replica.name not in unneeded_names
        if is_used and (is_growing or (share := _compute_share(replica)) > _SPREAD_THRESHOLD):
            required_until[replica.name] = math.inf
            continue
        if is_used:
            shares.append(share)
        required_until[replica.name] = min(history.required_until.get(replica.name, -math.inf), inputs.now)
    surplus_count = len(shares) - max(math.ceil(sum(shares)), 1) if shares else 0
    required_count = max(target.replicas - len(unneeded) - surplus_count, minimum)
    history = record_demand(history, inputs.now, required_count, len(joined))
    joined_at = inputs.ray.joined_at
    history = record_startups(
        history,
        (
            (replica.created_at, max(joined_at[pod.name] for pod in replica.pods))
            for replica in joined
            if all(pod.name in joined_at for pod in replica.pods)
        ),
    )
    return replace(target, idle_history=replace(history, required_until=frozendict(required_until)))


def compute_idle_starts(target: Target, unneeded: Iterable[Replica]) -> dict[str, float]:
    """Compute, by the name of each idle replica in `unneeded`, when its timeout started.

    Ray spreads small tasks, which restarts the idle time of replicas that the work does not require. So a tuned timeout
    starts no later than when the demand last required that many replicas.
    """
    starts = {replica.name: replica.idle_since for replica in unneeded if replica.idle_since is not None}
    if (history := target.idle_history) and starts:
        joined_count = sum(replica.joined for replica in target.selection.active)
        for index, name in enumerate(sorted(starts, key=lambda name: (history.required_until[name], starts[name]))):
            gap_start = history.gap_starts.get(joined_count - index, math.inf)
            starts[name] = min(starts[name], max(gap_start, history.required_until[name]))
    return starts


def update_idle_histories(inputs: ScalingInput, targets: Iterable[Target]) -> frozendict[str, IdleHistory]:
    """Tune a group's timeout only when its desired or ready count changes, for which the status is written anyway."""
    histories = {}
    for target in targets:
        name = target.group.name
        if is_tuned(inputs, target.group):
            history = target.idle_history or inputs.idle_histories.get(name) or IdleHistory()
            size = target.replicas, sum(pod.ready for replica in target.selection.active for pod in replica.pods)
            if size != history.size:
                record = history.record if history.size is None else select_timeout(history, name)
                history = replace(history, record=record, size=size)
            histories[name] = history
    return frozendict(histories)


def _compute_share(replica: Replica) -> float:
    """Compute the share of another replica that the work of `replica` would use. 1 if it may not fit there."""
    node = replica.nodes[0]
    if not replica.busy or len(replica.pods) > 1 or replica.size or replica.driver_node_ids or node.placement_groups:
        return 1.0
    return max((amount / node.total[name] for name, amount in replica.compute_used_resources().items()), default=0.0)
