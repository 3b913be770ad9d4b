"""Stage 4: create workers, within the group's maximum and the cluster's limits. No other module creates a worker."""

from collections.abc import Iterator, Sequence, Set
from itertools import count, filterfalse, islice

from msgspec import Struct

from rayward.api import kinds, well_known
from rayward.api.pod import Pod
from rayward.core.builders.context import BuildContext
from rayward.core.builders.names import format_replica_name, format_worker_name
from rayward.core.builders.pods import build_worker_pod, create_worker_pod_factory
from rayward.core.formatting import format_count
from rayward.core.message_markers import format_target_group
from rayward.core.packing.limits import RemainingLimits
from rayward.core.plan import Cause, Create, Delete
from rayward.core.pods.actions import add_creation_annotations, get_crash_count
from rayward.core.pods.creation_events import build_worker_creation_cause
from rayward.core.pods.records import encode_requests, parse_int
from rayward.core.quota.amounts import add_amounts, is_covered
from rayward.core.random_source import RandomSource
from rayward.core.scaling.disruption import Disruption
from rayward.core.scaling.inputs import QUOTA_LIMIT_PREFIX, ScalingInput, WorkerGroup, get_host_index
from rayward.core.scaling.limits import build_limit_cause, build_max_replicas_cause, build_quota_cause, reserve_replicas
from rayward.core.scaling.replica import Replica, format_creation_timer_key, is_pod_outdated
from rayward.core.scaling.results import NO_EFFECTS, Effect, Effects, GroupDecision, Target, merge_effects
from rayward.core.scaling.usage import AdmissionQuery
from rayward.core.timers import TimerCheck, check_timer

_TERMINATION_TIMEOUT_SECONDS = 5
_SUFFIX_LENGTH = 5
_MAX_PODS_BEYOND_BATCH = 64


class HostSlot(Struct, frozen=True, kw_only=True):
    """The position of a pod to create."""

    replica_index: int
    replica_name: str
    host_index: int
    cancellable: bool = False
    annotated: bool = False
    """Whether the pod gets `Target.launch_annotations`."""


class Launch(Struct, frozen=True, kw_only=True):
    slots: tuple[HostSlot, ...] = ()
    blocker: Cause | None
    remaining_limits: RemainingLimits
    needs_admission_sample: bool = False
    """Whether new replicas wait for a dry-run creation, which shows what they would consume of the limits."""
    awaits_quota: bool = False
    """Whether new replicas are desired, and a RayQuota grants none."""
    effects: Effects = NO_EFFECTS


def plan_launch(
    inputs: ScalingInput, disruption: Disruption, limits: RemainingLimits, max_pods: int, name_source: RandomSource
) -> Launch:
    """Select the hosts to create: those that active replicas lack, or else new replicas of up to `max_pods` pods."""
    target = disruption.target
    group, selection = target.launch_group, target.selection
    if selection.blocker:
        return Launch(blocker=selection.blocker, remaining_limits=limits)
    failure = inputs.find_creation_failure(group)
    missing_count = min(sum(_count_missing_hosts(group, replica) for replica in selection.active), group.pod_headroom)
    if missing_count and (quota := inputs.quota) and quota.is_enforced:
        missing_amounts = add_amounts({}, group.quota_amounts, missing_count)
        if not is_covered(missing_amounts, quota.granted, quota.available):
            return Launch(blocker=build_quota_cause(quota), remaining_limits=limits)
    # A replica that starts while it is incomplete is deleted, so a plan holds all of its hosts or none. Only a
    # rejected creation is retried with one pod.
    has_budget = max_pods > 0 or (missing_count or group.host_count) <= _MAX_PODS_BEYOND_BATCH
    max_slots = 1 if failure else group.pod_headroom if has_budget else 0
    slots = tuple(islice(_list_missing_hosts(target), min(missing_count, max_slots))) if missing_count else ()
    desired_count = max(target.replicas + disruption.surge - len(selection.active) - selection.backed_off_count, 0)
    if target.enlarged_group:  # The next reconcile launches the group's other replicas.
        desired_count = min(desired_count, target.annotated_count)
    replica_headroom = (group.pod_headroom - missing_count) // group.host_count
    reservation = reserve_replicas(limits, group, min(desired_count, replica_headroom))
    blocker, effects, needs_sample = selection.crash_cause, NO_EFFECTS, False
    if reservation.replica_count < min(target.pending_count - selection.backed_off_count, desired_count):
        limit_name = reservation.exhausted_limit
        blocker = build_limit_cause(inputs, group, limit_name) if limit_name else build_max_replicas_cause(target)
    if reservation.replica_count:
        awaited_pods, effects = _find_awaited_pods(inputs, group)
        if not missing_count:  # New replicas would race with the missing hosts for a quota.
            batch_size = max(max_pods // group.host_count, 1)
            replica_count = min(reservation.replica_count, max(desired_count - len(awaited_pods), 0), batch_size)
            if limits and replica_count and not failure:
                replica_count, needs_sample, latch = _limit_to_known_requests(inputs, group, replica_count)
                effects = merge_effects([effects, latch])
            slots = tuple(islice(_list_new_hosts(target, replica_count, awaited_pods, name_source), max_slots))
    return Launch(
        slots=slots,
        blocker=blocker,
        remaining_limits=reservation.remaining_limits,
        needs_admission_sample=needs_sample,
        awaits_quota=not reservation.replica_count and reservation.exhausted_limit.startswith(QUOTA_LIMIT_PREFIX),
        effects=effects,
    )


def build_admission_query(context: BuildContext, group: WorkerGroup) -> AdmissionQuery:
    suffix = context.random_source.derive_suffix(f"{group.name}/dry-run")
    name = format_worker_name(context.cluster.metadata.name, group.name, suffix)
    replica_name = format_replica_name(group.name, suffix) if group.host_count > 1 else ""
    pod = add_creation_annotations(build_worker_pod(context, group.spec, name, 0, replica_name, 0), 0)
    return AdmissionQuery(group_name=group.size_key, template_hash=group.template.template_hash, pod=pod)


def track_host_creations(inputs: ScalingInput, slots: Sequence[HostSlot]) -> list[TimerCheck]:
    """Mark the multi-host replicas of `slots` as being created: the next reconcile may begin before they all exist."""
    replica_names = {slot.replica_name for slot in slots} - {""}
    return [check_timer(inputs.now, inputs.timers, format_creation_timer_key(name), 0) for name in replica_names]


def collect_name_suffixes(names: Sequence[str]) -> set[str]:
    return {name[-_SUFFIX_LENGTH:] for name in names}


def build_creations(
    inputs: ScalingInput,
    context: BuildContext,
    decision: GroupDecision,
    slots: Sequence[HostSlot],
    pod_suffixes: Set[str],
) -> Iterator[Create]:
    """Yield a pod for each of `slots`, with a name suffix that is not among the existing `pod_suffixes`."""
    target, group = decision.target, decision.target.launch_group
    default_reason = (
        "for its rollout" if decision.rollout_status else f"to reach {format_count(target.replicas, 'replica')}"
    )
    details = f"{format_target_group(group.name)}{target.launch_reason or default_reason}"
    cause = build_worker_creation_cause(len(slots), details)
    build_pod = create_worker_pod_factory(context, group.spec)
    name_source = context.get_name_source("worker", inputs.find_creation_failure(group))
    # A new pod with a name in `workersToDelete` would be deleted by the next reconcile.
    used_suffixes = collect_name_suffixes(group.spec.workers_to_delete) | pod_suffixes
    annotations = encode_requests(group.next_requests.compute_amounts(group.next_requests.shared_gpus))
    if group.host_count > 1:
        annotations[well_known.HOSTS] = str(group.host_count)
    annotations |= group.size_annotations
    cancellable_annotations = annotations | {well_known.LAUNCHED_FOR_DEMAND: "true"}
    for slot in slots:
        suffix = _claim_suffix(name_source, f"{group.name}/{slot.replica_index}/{slot.host_index}", used_suffixes)
        name = format_worker_name(inputs.cluster.metadata.name, group.name, suffix)
        pod = build_pod(name, slot.replica_index, slot.replica_name, slot.host_index)
        crash_key = group.format_crash_key(slot.replica_index)
        crash_count = target.selection.crash_counts.get(
            crash_key, get_crash_count(inputs.crashes, crash_key, inputs.now)
        )
        slot_annotations = cancellable_annotations if slot.cancellable else annotations
        if slot.annotated:
            slot_annotations = {**slot_annotations, **target.launch_annotations}
        yield Create(
            kind=kinds.POD,
            body=add_creation_annotations(pod, crash_count, slot_annotations),
            cause=cause,
            backoff_key=group.creation_backoff_key,
            on_failure="FailedToCreateWorkerPod",
        )


def _limit_to_known_requests(inputs: ScalingInput, group: WorkerGroup, replica_count: int) -> tuple[int, bool, Effect]:
    """Return how many of `replica_count` replicas may be created under limits, and whether a sample is needed.

    Admission can raise the requests of any pod, and it can change at any time, so each launch has its own sample.
    """
    if inputs.head is None:  # Its creation starts the next reconcile.
        return 0, False, NO_EFFECTS
    # The timer is a latch, which carries the sample over for as long as consecutive plans create pods.
    sample, latch_key = group.admission_sample, f"admission-sample/{group.size_key}"
    if sample is None or not (sample.fresh or latch_key in inputs.timers):
        return 0, True, NO_EFFECTS
    return replica_count if sample.pod else 1, False, check_timer(inputs.now, inputs.timers, latch_key, 0)


def _count_missing_hosts(group: WorkerGroup, replica: Replica) -> int:
    return 0 if group.index is None else max(group.host_count - len(replica.pods), 0)


def _find_awaited_pods(inputs: ScalingInput, group: WorkerGroup) -> tuple[list[Pod], Effects]:
    """Find the healthy, externally deleted workers of a fixed-size group whose replacements are briefly delayed.

    Each replacement then finds the replica index and the node's resources free, and triggers no node provisioning.
    One pod is returned for each replica.
    """
    if inputs.mode != "Off":
        return [], NO_EFFECTS
    awaited_pods, timers = {}, []
    for pod in group.pods:
        deadline = pod.metadata.deletion_timestamp
        if deadline is None or deadline.timestamp() <= inputs.now or pod.ended or pod.disruption:
            continue
        if is_pod_outdated(pod, group.template.template_hash) or well_known.DRAIN_CAUSE in pod.metadata.annotations:
            continue
        timers.append(
            timer := check_timer(inputs.now, inputs.timers, f"terminating/{pod.name}", _TERMINATION_TIMEOUT_SECONDS)
        )
        if not timer.expired:
            awaited_pods[pod.replica_name] = pod
    return list(awaited_pods.values()), merge_effects(timers)


def _list_missing_hosts(target: Target) -> Iterator[HostSlot]:
    group = target.group
    for replica in target.selection.active:
        if _count_missing_hosts(group, replica):
            pod_labels = replica.pods[0].metadata.labels
            used_indexes = set(map(get_host_index, replica.pods))
            for host_index in filterfalse(used_indexes.__contains__, range(group.host_count)):
                yield HostSlot(
                    replica_index=parse_int(pod_labels.get(well_known.REPLICA_INDEX)),
                    replica_name=pod_labels[well_known.REPLICA_NAME],
                    host_index=host_index,
                )


def _list_new_hosts(
    target: Target, replica_count: int, awaited_pods: Sequence[Pod], name_source: RandomSource
) -> Iterator[HostSlot]:
    """Yield the hosts of new replicas, each with the lowest index that no remaining or awaited pod has."""
    group = target.group
    # An index that this reconcile's deletions free is reused immediately.
    deleted_names = {action.name for action in target.selection.removal_actions if isinstance(action, Delete)}
    remaining_pods = (pod for pod in group.pods if not pod.terminating and pod.name not in deleted_names)
    used_indexes = {pod.metadata.labels.get(well_known.REPLICA_INDEX) for pod in (*remaining_pods, *awaited_pods)}
    free_indexes = (index for index in count() if str(index) not in used_indexes)
    used_suffixes = collect_name_suffixes([pod.metadata.labels.get(well_known.REPLICA_NAME, "") for pod in group.pods])
    for position, replica_index in enumerate(islice(free_indexes, replica_count)):
        name = ""
        if group.host_count > 1:
            suffix = _claim_suffix(name_source, f"{group.name}/{replica_index}", used_suffixes)
            name = format_replica_name(group.name, suffix)
        cancellable = position >= replica_count - target.cancellable_count
        annotated = cancellable and position >= replica_count - target.annotated_count
        for host_index in range(group.host_count):
            yield HostSlot(
                replica_index=replica_index,
                replica_name=name,
                host_index=host_index,
                cancellable=cancellable,
                annotated=annotated,
            )


def _claim_suffix(name_source: RandomSource, position: str, used_suffixes: set[str]) -> str:
    """Derive a suffix for `position` that is not in `used_suffixes`, and add it. Among thousands, they do collide."""
    candidates = (name_source.derive_suffix(f"{position}/{attempt}") for attempt in count())
    suffix = next(candidate for candidate in candidates if candidate not in used_suffixes)
    used_suffixes.add(suffix)
    return suffix
