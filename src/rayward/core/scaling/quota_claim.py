"""What a cluster requests from its quotas, and what it can release to them."""

from collections.abc import Iterator, Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from rayward.api import kinds, well_known
from rayward.core.packing.planner import pack_demand
from rayward.core.packing.types import PackingResult
from rayward.core.plan import ActionFailure
from rayward.core.quota.amounts import Amounts, add_amounts
from rayward.core.quota.selection import get_priority
from rayward.core.quota.types import Purpose, QuotaClaim, QuotaRequest, ReplicaOffer
from rayward.core.ray.state import GangRequest, ResourceDemand
from rayward.core.scaling.disruption import Disruption
from rayward.core.scaling.inputs import QUOTA_LIMIT_PREFIX, ScalingInput, WorkerGroup
from rayward.core.scaling.limits import (
    compute_policy_limits,
    count_missing_hosts,
    count_required_replicas,
    is_provisioned,
    is_starting_job,
    reserve_replicas,
)
from rayward.core.scaling.packing_input import (
    build_node_type,
    build_non_worker_hosts,
    build_planned_hosts,
    build_replica_hosts,
)
from rayward.core.scaling.results import Target

_MAX_PLANNED_REPLICAS = 5000
_MAX_TRANSIENT_FAILURES = 2


class BlockedLaunches(Struct, frozen=True, kw_only=True):
    """The replicas, by group name, that the planner would add without the quotas."""

    gang: Mapping[str, int] = frozendict()
    """Those for the first waiting placement group."""
    others: Mapping[str, int] = frozendict()


def pack_blocked_demand(
    inputs: ScalingInput, targets: Sequence[Target], packing: PackingResult | None
) -> BlockedLaunches:
    state = inputs.ray_state
    unmet = [
        entry
        for entry in (packing.unmet if packing else ())
        if entry.blocking_limit.startswith(QUOTA_LIMIT_PREFIX) and not entry.needs_enlarged_pod
    ]
    if not (state and unmet):
        return BlockedLaunches()
    limits = compute_policy_limits(inputs, targets)
    targets = [target for target in targets if target.group.index is not None]
    pending_counts = {target.group.name: min(target.pending_count, _MAX_PLANNED_REPLICAS) for target in targets}
    for target in targets:
        limits = reserve_replicas(limits, target.group, pending_counts[target.group.name]).remaining_limits
    replicas = ((target.group, replica) for target in targets for replica in target.selection.active)
    hosts = [
        *build_non_worker_hosts(inputs, state)[0],
        *build_replica_hosts(inputs, replicas)[0],
        *build_planned_hosts(inputs, (target.group for target in targets), pending_counts, "pending"),
    ]
    node_types = [build_node_type(target.group, target.compute_headroom()) for target in targets]
    gangs = [entry.request for entry in unmet if isinstance(entry.request, GangRequest)]
    if gangs and (launch := pack_demand(ResourceDemand(gangs=(gangs[0],)), hosts, node_types, limits).launch):
        if len(gangs) == len(unmet):
            return BlockedLaunches(gang=launch)
        others = pack_demand(replace(state.demand, gangs=()), hosts, node_types, limits).launch
        return BlockedLaunches(gang=launch, others=others)
    # Without a launch, the request needs a trial of a group whose shape is unknown.
    return BlockedLaunches(
        others=pack_demand(state.demand, hosts, node_types, limits).launch or dict.fromkeys(unmet[0].groups[:1], 1)
    )


def build_claim(
    inputs: ScalingInput, disruptions: Sequence[Disruption], blocked: BlockedLaunches, *, can_create: bool
) -> QuotaClaim:
    """Build the claim for the workers. Its requests have no `since` yet."""
    targets = [disruption.target for disruption in disruptions]
    minimum = dict(inputs.head_quota_amounts) if inputs.head else {}
    for target in targets:
        active_count = len(target.selection.active)
        retained_count = active_count if inputs.mode == "Off" else min(active_count, target.group.min_replicas)
        add_amounts(minimum, target.group.quota_amounts, retained_count * target.group.host_count)
    is_head_ready = inputs.head is not None and inputs.head.ready
    return QuotaClaim(
        requests=tuple(_list_requests(inputs, disruptions, blocked)) if can_create and inputs.head else (),
        idle=tuple(_build_offer(target, target.reclaimable_count) for target in targets if target.reclaimable_count),
        preemptible=tuple(
            _build_offer(target, target.preemptible_count) for target in targets if target.preemptible_count
        ),
        minimum=minimum,
        pod_amounts={group.name: group.quota_amounts for group in inputs.groups}
        | {group.size_key: group.quota_amounts for target in targets if (group := target.enlarged_group)}
        | {well_known.HEAD_GROUP: inputs.head_quota_amounts},
        priority=get_priority(inputs.cluster.metadata),
        awaits_ray_state=inputs.mode == "BuiltIn" and is_head_ready and not (inputs.ray_state or inputs.ray.error),
    )


def is_persistent(failure: ActionFailure | None) -> bool:
    """Return whether `failure` has recurred so often that its pods must not withhold capacity from other clusters."""
    return failure is not None and failure.count > _MAX_TRANSIENT_FAILURES


def apply_backoff(purpose: Purpose, failure: ActionFailure | None, now: float) -> Purpose:
    """Return the purpose of a creation with `failure`. A due retry has `purpose` again, so that it is not starved."""
    return Purpose.OPTIONAL if failure and is_persistent(failure) and now <= failure.retry_at else purpose


def _list_requests(
    inputs: ScalingInput, disruptions: Sequence[Disruption], blocked: BlockedLaunches
) -> Iterator[QuotaRequest]:
    limits = compute_policy_limits(inputs, [disruption.target for disruption in disruptions])
    gang_amounts: dict[str, float] = {}
    for disruption in disruptions:
        target, group = disruption.target, disruption.target.launch_group
        if target.selection.blocker or group.index is None:
            continue
        failure = inputs.find_creation_failure(group)
        is_rejected = is_persistent(failure)
        add_amounts(gang_amounts, _compute_replica_amounts(group), blocked.gang.get(group.name, 0))
        if missing_count := min(count_missing_hosts(target), group.pod_headroom):
            amounts = add_amounts({}, group.quota_amounts, missing_count)
            yield QuotaRequest(purpose=Purpose.COMPLETION, amounts=amounts, groups=(group.name,))
        headroom = (group.pod_headroom - missing_count) // group.host_count
        for purpose, desired_count in _count_replicas_by_purpose(inputs, disruption, blocked):
            reservation = reserve_replicas(limits, group, min(desired_count, headroom, 1 if is_rejected else headroom))
            if replica_count := reservation.replica_count:
                limits, headroom = reservation.remaining_limits, 0 if is_rejected else headroom - replica_count
                yield QuotaRequest(
                    purpose=apply_backoff(purpose, failure, inputs.now),
                    amounts=_compute_replica_amounts(group),
                    count=replica_count,
                    groups=(group.name,),
                )
    if blocked.gang and any(gang_amounts.values()):
        yield QuotaRequest(purpose=Purpose.DEMAND, amounts=gang_amounts, groups=tuple(blocked.gang), is_gang=True)


def _count_replicas_by_purpose(
    inputs: ScalingInput, disruption: Disruption, blocked: BlockedLaunches
) -> list[tuple[Purpose, int]]:
    target = disruption.target
    group, selection = target.group, target.selection
    existing_count = len(selection.active) + selection.backed_off_count
    desired_count = max(target.replicas + disruption.surge - existing_count, 0)
    if target.enlarged_group:
        return [(Purpose.DEMAND, min(desired_count, target.annotated_count) + target.blocked_enlarged_count)]
    optional_count = target.pending_spare_count + target.pending_replacement_count
    regular_count = min(max(target.replicas - existing_count - optional_count, 0), desired_count)
    required_count = min(max(count_required_replicas(inputs, group) - existing_count, 0), regular_count)
    owner = inputs.cluster.metadata.controller
    is_service = owner is not None and owner.kind == kinds.RAY_SERVICE.name
    # The replacement of a lost worker must not wait behind an admission, which may be waiting for this cluster to end.
    required_purpose = Purpose.DEMAND if is_provisioned(inputs) else Purpose.ADMISSION
    fixed_size_purpose = required_purpose if is_service else Purpose.ADMISSION
    return [
        (Purpose.COMPLETION if is_starting_job(inputs) else required_purpose, required_count),
        (
            fixed_size_purpose if inputs.mode == "Off" else Purpose.DEMAND,
            regular_count - required_count + blocked.others.get(group.name, 0),
        ),
        (Purpose.OPTIONAL, desired_count - regular_count + target.missing_spare_count),
    ]


def _build_offer(target: Target, replica_count: int) -> ReplicaOffer:
    return ReplicaOffer(group=target.group.name, amounts=_compute_replica_amounts(target.group), count=replica_count)


def _compute_replica_amounts(group: WorkerGroup) -> Amounts:
    return add_amounts({}, group.quota_amounts, group.host_count)
