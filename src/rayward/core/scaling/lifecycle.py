"""Stage 1: remove failed, named, evicted and drained replicas, whatever the group's desired size."""

from msgspec.structs import replace

from rayward.api import well_known
from rayward.api.cluster import GroupSpec
from rayward.api.ray_version import are_releases_different, format_version, parse_image_release
from rayward.core.plan import Cause
from rayward.core.pods.actions import (
    build_annotation_patch,
    build_protection_annotations,
    build_protection_removal,
    check_crash_backoff,
)
from rayward.core.pods.diagnosis import diagnose_pod
from rayward.core.pods.records import parse_int
from rayward.core.scaling.group_backoff import find_creation_blocker
from rayward.core.scaling.inputs import ScalingInput, WorkerGroup, should_delete_workers
from rayward.core.scaling.removal import (
    RemovalReason,
    build_drain_requests,
    check_ray_observed,
    plan_deletion,
    plan_drain_progress,
    plan_drain_without_deadline,
    plan_graceful_removal,
    plan_idle_removal,
)
from rayward.core.scaling.replica import Replica, format_creation_timer_key
from rayward.core.scaling.results import (
    NO_EFFECTS,
    NO_REMOVAL,
    POLL_RAY,
    Effect,
    Effects,
    Removal,
    Selection,
    Target,
    apply_removals,
    merge_effects,
)
from rayward.core.timers import check_deadline, check_timer

# A worker that is briefly idle between two tasks should not cost two writes.
_UNPROTECT_DELAY_SECONDS = 10
_CLOCK_SKEW_SECONDS = 5
# A container whose raylet crashed exits, and its status then has the cause. A restarted container joins Ray again.
_EXIT_TIMEOUT_SECONDS, _REJOIN_TIMEOUT_SECONDS = 10, 300


def plan_lifecycle(inputs: ScalingInput, group: WorkerGroup) -> tuple[Selection, Effects]:
    """Select as active the replicas that are complete, or being completed, and are not being removed."""
    selection = Selection(active=group.replicas, blocker=_find_version_mismatch(inputs, group))
    effects = []
    # Each step sees only the replicas that the previous steps left active.
    for plan_step in (_plan_requested_deletions, _plan_evictions):
        removal = plan_step(inputs, group, selection)
        selection = apply_removals(selection, [removal])
        effects.append(removal.effects)
    selection, health_effects = _plan_unhealthy_removals(inputs, group, selection)
    effects.append(health_effects)
    for plan_step in (_plan_quota_consolidation, _plan_cordon_removals):
        removal = plan_step(inputs, group, selection)
        selection = apply_removals(selection, [removal])
        effects.append(removal.effects)
    return selection, merge_effects(effects)


def plan_pod_annotations(inputs: ScalingInput, target: Target) -> Effects:
    """Protect only busy workers from node autoscalers, and record the template of pods from another operator."""
    cause = Cause("UpdatedWorkerPod", "Updated the annotations for node autoscalers")
    template_hash = target.group.template.template_hash
    effects: list[Effect] = []
    for replica in target.selection.active:
        protect, unprotect = replica.busy, False
        if replica.idle_since is not None:
            if replica.find_annotation(well_known.PROTECTED) is not None:
                effects.append(delay := check_deadline(inputs.now, replica.idle_since + _UNPROTECT_DELAY_SECONDS))
                unprotect = delay.expired
        elif inputs.ray.error and (started_at := replica.pods[0].ray_started_at):
            # Without Ray's state, a worker that was not observed to be idle may be busy.
            effects.append(delay := check_deadline(inputs.now, started_at + _UNPROTECT_DELAY_SECONDS))
            protect = delay.expired and replica.find_annotation(well_known.PROTECTED) is not None
        for pod in replica.pods:
            annotations = pod.metadata.annotations
            changes: dict[str, str | None] = {}
            if unprotect:
                changes |= build_protection_removal(annotations)
            elif protect:
                changes |= build_protection_annotations(annotations)
            if well_known.TEMPLATE_HASH not in annotations and template_hash:
                changes[well_known.TEMPLATE_HASH] = template_hash
            if changes:
                effects.append(build_annotation_patch(pod, changes, cause))
    return merge_effects(effects)


def _find_version_mismatch(inputs: ScalingInput, group: WorkerGroup) -> Cause | None:
    """Block a group whose Ray version differs from the head's: Ray rejects its workers, which would crash-loop."""
    if not (inputs.head and inputs.head.head):
        return None
    head_version = parse_image_release(
        GroupSpec(template={"spec": {"containers": [{"image": inputs.head.head.image}]}})
    )
    group_version = parse_image_release(group.spec)
    if not are_releases_different(head_version, group_version):
        return None
    return Cause(
        "RayVersionMismatch",
        f"its image has Ray {format_version(group_version)} but the running head has {format_version(head_version)}; "
        "use the head's version, or replace the head too",
    )


def _plan_requested_deletions(inputs: ScalingInput, group: WorkerGroup, selection: Selection) -> Removal:
    if should_delete_workers(inputs.cluster):
        return plan_deletion(group, selection.active, "its job's deletion policy requires it")
    if pod_names := set(group.spec.workers_to_delete):
        named = [replica for replica in selection.active if any(pod.name in pod_names for pod in replica.pods)]
        return plan_deletion(group, named, "named in workersToDelete")
    return NO_REMOVAL


def _plan_evictions(inputs: ScalingInput, group: WorkerGroup, selection: Selection) -> Removal:
    """Deactivate the terminating replicas, and drain the evicted ones during their grace period."""
    terminating = tuple(replica for replica in selection.active if replica.pods[0].terminating and replica.terminating)
    if not terminating:
        return NO_REMOVAL
    effects: list[Effect] = []
    for replica in terminating:
        if replica.disruption:
            deadline = min(time for pod in replica.pods if (time := pod.metadata.deletion_timestamp)).timestamp()
            effects.append(grace_period := check_deadline(inputs.now, deadline))
            if not grace_period.expired:
                effects += [POLL_RAY, *build_drain_requests(replica, replica.nodes, deadline)]
    return Removal(replicas=terminating, effects=merge_effects(effects))


def _plan_unhealthy_removals(
    inputs: ScalingInput, group: WorkerGroup, selection: Selection
) -> tuple[Selection, Effects]:
    removals = []
    crash_counts, crash_causes = {}, []
    for replica in selection.active:
        ended_pods = [pod for pod in replica.pods if pod.ended]
        if replica.find_annotation(well_known.DRAIN_CAUSE) is not None:
            removals.append(plan_drain_progress(inputs, group, replica))
        elif len(ended_pods) < len(replica.pods) and _should_leave_spot_node(inputs, group, replica):
            # A drained host exits, which is no failure of the hosts that are still busy.
            removals.append(plan_drain_without_deadline(inputs, group, replica, "its spot node is being deleted"))
        elif ended_pods:
            pod = ended_pods[0]
            clause = diagnose_pod(pod).clause
            if not group.inactive_reason and group.upgrade_size != 0:
                crash_key = group.format_crash_key(parse_int(pod.metadata.labels.get(well_known.REPLICA_INDEX)))
                backoff, crash_counts[crash_key] = check_crash_backoff(pod, inputs.now)
                if not backoff.expired:
                    crash_causes.append(
                        Cause("WorkersCrashing", f"pod {pod.name} {clause}; it is replaced after a back-off")
                    )
                    removals.append(Removal(replicas=(replica,), effects=Effects(requeue_at=backoff.requeue_at)))
                    continue
            removals.append(plan_deletion(group, [replica], f"it {clause}"))
        elif (removal := _plan_running_replica(inputs, group, replica)) is not NO_REMOVAL:
            removals.append(removal)
    selection = apply_removals(selection, removals)
    if crash_counts:
        selection = replace(selection, crash_counts=frozendict(crash_counts))
    if crash_causes:
        selection = replace(selection, backed_off_count=len(crash_causes), crash_cause=crash_causes[-1])
        # Without a healthy replica the template is the probable cause, and every new pod would crash too.
        if not any(replica.ready or replica.joined for replica in selection.active):
            selection = replace(selection, blocker=selection.crash_cause)
    return selection, merge_effects([removal.effects for removal in removals])


def _plan_running_replica(inputs: ScalingInput, group: WorkerGroup, replica: Replica) -> Removal:
    if replica.disruption:
        observed, effects = check_ray_observed(inputs, replica.name, [replica], needs_actors=False)
        if not observed or _should_stay_on_tainted_node(inputs, group, replica):
            return Removal(effects=effects)
        removal = plan_graceful_removal(inputs, group, [replica], RemovalReason.NODE_DISRUPTION, replica.disruption)
    elif len(replica.pods) != group.host_count and _has_host_count_changed(group, replica):
        observed, effects = check_ray_observed(inputs, replica.name, [replica], needs_actors=False)
        if not observed:
            return Removal(replicas=(replica,), effects=effects)
        message = f"numOfHosts is now {group.host_count}"
        removal = plan_graceful_removal(inputs, group, [replica], RemovalReason.HOST_COUNT_CHANGED, message)
    elif _has_invalid_host_set(inputs, group, replica):
        return plan_deletion(group, [replica], f"its replica does not have {group.host_count} hosts")
    elif replica.joined:
        return NO_REMOVAL
    else:
        return _plan_disconnected_replica(inputs, group, replica)
    return replace(removal, effects=merge_effects([effects, removal.effects]))


def _plan_disconnected_replica(inputs: ScalingInput, group: WorkerGroup, replica: Replica) -> Removal:
    node_stopped, node_effects = _check_node_stopped(inputs, replica)
    if node_stopped:
        removal, head_effects = plan_deletion(group, [replica], "its Ray node has stopped"), NO_EFFECTS
    else:
        head_replaced, head_effects = _check_head_replaced(inputs, replica)
        removal = (
            plan_deletion(group, [replica], "the head that it joined no longer exists") if head_replaced else NO_REMOVAL
        )
    return replace(removal, effects=merge_effects([node_effects, head_effects, removal.effects]))


def _plan_quota_consolidation(inputs: ScalingInput, group: WorkerGroup, selection: Selection) -> Removal:
    """Keep only the largest incomplete replica: hosts are created concurrently, so several can split a quota."""
    blocker = find_creation_blocker(inputs, group, selection)
    if blocker is None or blocker.reason != "QuotaExceeded":
        return NO_REMOVAL
    incomplete = [replica for replica in selection.active if not group.is_complete(replica)]
    incomplete.sort(key=lambda replica: -len(replica.pods))
    unstarted = [replica for replica in incomplete[1:] if not replica.started]
    return plan_idle_removal(group, unstarted, "another replica needs its share of the quota")


def _plan_cordon_removals(inputs: ScalingInput, group: WorkerGroup, selection: Selection) -> Removal:
    """Remove the idle replicas on cordoned nodes, unless their replacements could be scheduled on the same nodes."""
    cordoned = [
        replica
        for replica in selection.active
        if replica.cordon_taints
        and not (replica.do_not_disrupt or all(map(group.has_toleration, replica.cordon_taints)))
    ]
    if not cordoned or inputs.mode == "Sidecar":
        return NO_REMOVAL
    idle = [replica for replica in cordoned if replica.idle_since is not None]
    removal = plan_idle_removal(group, idle, "idle on a node that is cordoned or marked for removal")
    return replace(removal, effects=replace(removal.effects, needs_ray_state=True))


def _should_stay_on_tainted_node(inputs: ScalingInput, group: WorkerGroup, replica: Replica) -> bool:
    """Retain an unused replica whose replacement could be scheduled on the same node, which would repeat forever."""
    unused = not replica.started or (inputs.ray_state is not None and not replica.busy)
    tolerated = bool(replica.interruption_taints) and all(map(group.has_toleration, replica.interruption_taints))
    return unused and tolerated and not replica.has_terminating_pod


def _should_leave_spot_node(inputs: ScalingInput, group: WorkerGroup, replica: Replica) -> bool:
    """Return whether to drain `replica` for Karpenter, which evicts no busy worker even for a spot interruption."""
    if not (replica.on_terminating_spot_node and replica.started) or replica.disruption or inputs.mode == "Sidecar":
        return False
    # A surplus needs a deadline, which the disruption stage sets.
    within_maximum = len(group.pods) <= group.max_replicas * group.host_count
    return within_maximum and not all(map(group.has_toleration, replica.cordon_taints))


def _has_host_count_changed(group: WorkerGroup, replica: Replica) -> bool:
    """Return whether `numOfHosts` was edited after `replica` started."""
    multi_host = well_known.REPLICA_NAME in replica.pods[0].metadata.labels
    inferred_count = max(group.host_count, len(replica.pods)) if multi_host else 1
    original_count = replica.find_int_record(well_known.HOSTS) or inferred_count
    return original_count != group.host_count and group.index is not None and replica.started


def _has_invalid_host_set(inputs: ScalingInput, group: WorkerGroup, replica: Replica) -> bool:
    """Return whether `replica` has surplus or lost hosts. Hosts that have yet to be created are not lost."""
    if group.index is None:
        return False
    if len(replica.pods) > group.host_count or replica.has_terminating_pod:
        return True
    if group.is_complete(replica):
        return False
    replica_name = replica.pods[0].metadata.labels.get(well_known.REPLICA_NAME)
    if replica_name is None:
        return True
    creation_continues = format_creation_timer_key(replica_name) in inputs.timers
    return replica.started and not creation_continues and inputs.find_creation_failure(group) is None


def _check_node_stopped(inputs: ScalingInput, replica: Replica) -> tuple[bool, Effects]:
    """Detect a running pod with a dead Ray node: `ray start --block` outlives a drained raylet and never rejoins."""
    if inputs.ray_state is None or inputs.mode == "Sidecar":
        return False, NO_EFFECTS
    effects: list[Effect] = []
    for pod in replica.pods:
        node = inputs.ray_state.nodes.get(pod.name)
        if node and node.state == "DEAD" and pod.ray and pod.ray.state.running:
            restart_count = pod.ray.restart_count
            seconds = _REJOIN_TIMEOUT_SECONDS if restart_count else _EXIT_TIMEOUT_SECONDS
            timer = check_timer(inputs.now, inputs.timers, f"dead-node/{restart_count}/{pod.name}", seconds)
            effects += [POLL_RAY, timer]
            if timer.expired:
                return True, merge_effects(effects)
    return False, merge_effects(effects)


def _check_head_replaced(inputs: ScalingInput, replica: Replica) -> tuple[bool, Effects]:
    """Detect a worker of a previous head. It would count as starting for the minute that it takes to exit."""
    head, started_at = inputs.head, replica.pods[0].ray_started_at
    # Only the init container guarantees that a worker's Ray container starts after its head's.
    starts_after_head = inputs.settings.inject_init_container
    if replica.nodes or inputs.mode != "BuiltIn" or not starts_after_head or started_at is None:
        return False, NO_EFFECTS
    # The timer is a latch: it is set while no head exists, and carried over for as long as it is checked.
    key = f"outlived-head/{replica.name}/{started_at}"
    outlived_head = head is None or key in inputs.timers
    effects = merge_effects([check_timer(inputs.now, inputs.timers, key, 0)]) if outlived_head else NO_EFFECTS
    if inputs.ray_state is None or not (head and head.ray_started_at):
        return False, effects
    return outlived_head or started_at < head.ray_started_at - _CLOCK_SKEW_SECONDS, effects
