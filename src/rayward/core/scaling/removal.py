"""Removing replicas: immediately, only if idle, or after a drain. No other module drains or deletes a worker."""

from collections import defaultdict
from collections.abc import Sequence
from enum import Enum, auto

from msgspec.structs import replace

from rayward.api import well_known
from rayward.api.meta import to_timestamp
from rayward.api.policy import ScaleDown
from rayward.api.ray_version import format_version, is_head_version_at_least
from rayward.core.formatting import format_count, format_list
from rayward.core.plan import Action, ActionFailure, Cause
from rayward.core.pods.actions import build_annotation_patch, build_pod_deletion
from rayward.core.ray.state import ActorCounts, DrainNode, RayNode, compute_object_bytes
from rayward.core.scaling.inputs import ScalingInput, WorkerGroup
from rayward.core.scaling.replica import Replica
from rayward.core.scaling.results import NO_EFFECTS, NO_REMOVAL, POLL_RAY, Effect, Effects, Removal, merge_effects
from rayward.core.timers import check_deadline, check_timer

ROLLOUT_DRAIN_CAUSE = "its template is out of date"
"""The stored value of the drain-cause annotation for `RemovalReason.ROLLOUT`. It must not change."""

# One poll that times out on a loaded head does not justify deleting busy workers without a drain.
_UNREACHABLE_TIMEOUT_SECONDS = 5
_RESPONSE_TIMEOUT_SECONDS = 30
_ACTOR_LIST_TIMEOUT_SECONDS = 5
_POLL_INTERVAL_SECONDS = 0.1
_MAX_IDLE_STOP_REJECTIONS = 2
_SPOT_NOTICE_SECONDS = 120
# Ray ends nothing at a drain deadline, but Serve stops its replicas then. Its value for "none", 0, is also a past time.
_NO_DEADLINE_SECONDS = 10 * 365 * 86_400
# In earlier releases Serve ignores drains, and its replicas would keep the node forever.
_SERVE_MIGRATION_VERSION = (2, 61)
# A Serve replica's node holds a copy of its constructor's arguments. A drain loses no object: a referenced one only
# keeps the node, which then takes no work.
_MAX_SERVE_ARGUMENT_BYTES = 16 * 2**20


class RemovalReason(Enum):
    """Why a replica must be removed even if it is busy."""

    SCALE_DOWN = auto()
    HOST_COUNT_CHANGED = auto()
    ROLLOUT = auto()
    NODE_DISRUPTION = auto()
    PREEMPTION = auto()

    @property
    def user_requested(self) -> bool:
        """Whether the replica is deleted without a drain if the head never responded or no longer runs."""
        return self in (RemovalReason.SCALE_DOWN, RemovalReason.HOST_COUNT_CHANGED)


def is_draining_for_rollout(replica: Replica) -> bool:
    return replica.find_annotation(well_known.DRAIN_CAUSE) == ROLLOUT_DRAIN_CAUSE and not replica.terminating


def is_returning(replica: Replica) -> bool:
    """Return whether `replica` has work, and drains for the return to a preferred group, without a deadline."""
    is_annotated = replica.find_annotation(well_known.RETURNING_SINCE) is not None
    return is_annotated and replica.busy and replica.drain_deadline is None and not replica.terminating


def get_drain_seconds(inputs: ScalingInput) -> int:
    return (inputs.policy.spec.scale_down or ScaleDown()).drain_seconds


def find_idle_stop_rejection(inputs: ScalingInput, replica: Replica) -> ActionFailure | None:
    return inputs.failures.get(_get_idle_stop_key(replica))


def plan_deletion(group: WorkerGroup, replicas: Sequence[Replica], message: str) -> Removal:
    """Delete the pods of `replicas` immediately."""
    if not replicas:
        return NO_REMOVAL
    cause = _build_cause("Deleted", group, replicas, message)
    actions = [build_pod_deletion(pod, cause) for replica in replicas for pod in replica.pods if not pod.terminating]
    return _build_removal(replicas, actions)


def plan_idle_removal(group: WorkerGroup, replicas: Sequence[Replica], message: str) -> Removal:
    """Remove `replicas`, which are idle or have not started. Ray rejects the stop of one that has received work."""
    if not replicas:
        return NO_REMOVAL
    if len(replicas) > 1:  # The first successful action records one event for all replicas.
        cause = _build_cause("Removing", group, replicas, f"{message}. A worker that becomes busy first is retained")
    else:
        cause = _build_cause("Removed", group, replicas, message)
    actions: list[Action] = []
    for replica in replicas:
        if not replica.started:
            # The precondition fails if the pod has started since it was observed.
            actions += [build_pod_deletion(pod, cause, only_if_unchanged=True) for pod in replica.pods]
        elif len(replica.pods) == 1:
            actions.append(_build_idle_stop(replica, cause))
        else:
            # Hosts stop sequentially. The annotation records for later reconciles that a missing host is not a failure.
            changes = {well_known.DRAIN_CAUSE: message, well_known.DRAIN_DEADLINE: None}
            actions += [build_annotation_patch(pod, changes, cause) for pod in replica.pods]
    return _build_removal(replicas, actions)


def check_ray_observed(
    inputs: ScalingInput, subject_name: str, replicas: Sequence[Replica], *, needs_actors: bool
) -> tuple[bool, Effects]:
    """Check whether Ray's state is recent enough to remove any of `replicas`, or the wait for it has timed out."""
    ray, head, now = inputs.ray, inputs.head, inputs.now
    if head is None or not head.ip or head.ended or not any(replica.started for replica in replicas):
        return True, NO_EFFECTS
    request = check_timer(now, inputs.timers, f"ray-state/{subject_name}", 0)
    effects: list[Effect] = [Effects(needs_ray_state=True, needs_actors=needs_actors), request]
    # A state from before the request may lack a worker that has just joined, or the work that it has just received.
    complete = inputs.ray_state is not None and (ray.actors is not None or not needs_actors)
    if complete and ray.observed_at >= request.started_at:
        return True, merge_effects(effects)
    if ray.error:  # A head that is polled at the background rate may have recovered long ago.
        timeout = check_deadline(now, max(ray.error_since, request.started_at) + _UNREACHABLE_TIMEOUT_SECONDS)
    else:
        effects.append(check_deadline(now, now + _POLL_INTERVAL_SECONDS))
        timeout = check_deadline(now, request.started_at + _RESPONSE_TIMEOUT_SECONDS)
    effects.append(timeout)
    if timeout.expired and inputs.ray_state is not None and not complete:
        # A head that responds again after the timeout has yet to list its actors.
        timeout = check_timer(now, inputs.timers, f"actors/{subject_name}", _ACTOR_LIST_TIMEOUT_SECONDS)
        effects.append(timeout)
    return timeout.expired, merge_effects(effects)


def plan_graceful_removal(
    inputs: ScalingInput, group: WorkerGroup, replicas: Sequence[Replica], reason: RemovalReason, message: str
) -> Removal:
    """Remove `replicas` by the least disruptive method that applies to each. Requires `check_ray_observed`."""
    ray_unknown = inputs.ray_state is None
    unjoined, idle, busy = [], [], []
    for replica in replicas:
        rejection = find_idle_stop_rejection(inputs, replica)
        repeatedly_rejected = rejection is not None and rejection.count >= _MAX_IDLE_STOP_REJECTIONS
        if ray_unknown and replica.started and (inputs.head_silent or not reason.user_requested):
            busy.append(replica)
        elif not replica.nodes:
            unjoined.append(replica)
        elif replica.busy or repeatedly_rejected or len(replica.pods) > 1:
            busy.append(replica)
        else:
            idle.append(replica)
    drain_skipped = ray_unknown and any(replica.started for replica in unjoined)
    removals = (
        plan_deletion(group, unjoined, f"{message}; not drained, as Ray is unreachable" if drain_skipped else message),
        plan_idle_removal(group, idle, message),
        _plan_drain_start(inputs, group, busy, message),
    )
    return Removal(replicas=(*unjoined, *idle, *busy), effects=merge_effects(removal.effects for removal in removals))


def plan_deferred_removal(
    inputs: ScalingInput, group: WorkerGroup, replicas: Sequence[Replica], message: str
) -> Removal:
    """Remove `replicas` while the head is silent: the unstarted ones immediately, the others at a drain deadline.

    Only the deadline is recorded, without a cause, so that the victims are selected again if the head responds.
    """
    unstarted, unrecorded, expired = [], [], []
    effects: list[Effect] = [POLL_RAY]
    for replica in replicas:
        if not replica.started:
            unstarted.append(replica)
        elif (deadline := replica.drain_deadline) is None:
            unrecorded.append(replica)
        else:
            effects.append(timeout := check_deadline(inputs.now, deadline))
            if timeout.expired:
                expired.append(replica)
    effects.append(plan_idle_removal(group, unstarted, message).effects)
    effects.append(plan_deletion(group, expired, f"the drain deadline passed ({message})").effects)
    if unrecorded:
        deadline = int(inputs.now) + get_drain_seconds(inputs)
        details = f"{message}. Ray is not responding, so work may continue until {_format_deadline(deadline)}"
        cause = replace(_build_cause("Deferred the removal of", group, unrecorded, details), reason="DrainingWorkerPod")
        changes = {well_known.DRAIN_DEADLINE: str(deadline)}
        pods = (pod for replica in unrecorded for pod in replica.pods)
        effects += [build_annotation_patch(pod, changes, cause, record_event=True) for pod in pods]
    return Removal(replicas=tuple(replicas), effects=merge_effects(effects))


def cancel_deferred_removals(replicas: Sequence[Replica]) -> Effects:
    """Clear the deadlines that `plan_deferred_removal` recorded on `replicas`, which are no longer victims."""
    return merge_effects(
        build_annotation_patch(
            pod,
            {well_known.DRAIN_DEADLINE: None},
            Cause("KeptWorkerPod", f"Cancelled the removal of {replica.name}"),
            record_event=True,
        )
        for replica in replicas
        for pod in replica.pods
        if well_known.DRAIN_DEADLINE in pod.metadata.annotations
        and well_known.DRAIN_CAUSE not in pod.metadata.annotations
    )


def plan_drain_progress(inputs: ScalingInput, group: WorkerGroup, replica: Replica) -> Removal:
    """Continue the removal that an earlier reconcile recorded in the annotations of `replica`."""
    message = replica.find_annotation(well_known.DRAIN_CAUSE) or ""
    deadline = replica.drain_deadline
    if deadline is None and replica.find_annotation(well_known.DRAIN_DEADLINE) is not None:
        # An undecodable deadline never expires: the replica is deleted once it is drained.
        deadline = int(inputs.now) + max(get_drain_seconds(inputs), 1)
    timeout = None if deadline is None else check_deadline(inputs.now, deadline)
    pods_stopped = all(pod.ended or pod.terminating for pod in replica.pods)
    nodes_stopped = inputs.ray_state is not None and not replica.nodes
    if timeout and timeout.expired:
        removal = plan_deletion(group, [replica], f"the drain deadline passed ({message})")
        # Ray does not count the loss of a draining node against the retries of its tasks and actors.
        removal = replace(
            removal, effects=merge_effects([*build_drain_requests(replica, replica.nodes, inputs.now), removal.effects])
        )
    elif pods_stopped or nodes_stopped:
        removal = plan_deletion(group, [replica], f"drained ({message})")
    elif deadline is not None:
        removal = Removal(
            replicas=(replica,),
            effects=_plan_drain_requests(inputs, replica, deadline, interrupted=bool(replica.disruption)),
        )
    elif replica.find_annotation(well_known.RETURNING_SINCE) is not None:
        removal = _plan_return_progress(inputs, group, replica)
    else:
        removal = _plan_idle_removal_progress(inputs, group, replica, message)
    return replace(removal, effects=merge_effects([POLL_RAY, timeout or NO_EFFECTS, removal.effects]))


def plan_drain_without_deadline(inputs: ScalingInput, group: WorkerGroup, replica: Replica, message: str) -> Removal:
    """Drain `replica`, and delete it only once it is empty. Its node may be lost at any moment, or remain for days."""
    if inputs.ray_state is None:
        return Removal(replicas=(replica,), effects=POLL_RAY)
    if not replica.nodes:
        return plan_deletion(group, [replica], f"drained ({message})")
    requests = _plan_drain_requests(inputs, replica, inputs.now + _SPOT_NOTICE_SECONDS, interrupted=False)
    details = f"{message}. Work may finish while the node exists"
    cause = replace(_build_cause("Draining", group, [replica], details), reason="DrainingWorkerPod")
    actions = tuple(replace(action, cause=cause, records_event=True) for action in requests.actions)
    return Removal(replicas=(replica,), effects=merge_effects([POLL_RAY, replace(requests, actions=actions)]))


def find_return_blocker(inputs: ScalingInput, replica: Replica) -> str:
    """Return why `replica` must not be removed to save cost, or "". Actors count only if they have been listed."""
    actors = [(inputs.ray.actors or {}).get(node.id, ActorCounts()) for node in replica.nodes]
    if replica.do_not_disrupt:
        return f"it is annotated {well_known.DO_NOT_DISRUPT}"
    if replica.driver_node_ids or inputs.ray.drivers_error:
        return "a driver may run on it"
    if any(node.placement_groups for node in replica.nodes):
        return "it holds a placement group"
    if any(counts.has_user_actors for counts in actors):
        return "it has an actor"
    serve_replica_count = sum(counts.serve_replicas for counts in actors)
    if sum(map(compute_object_bytes, replica.nodes)) > serve_replica_count * _MAX_SERVE_ARGUMENT_BYTES:
        return "it holds objects"
    if serve_replica_count and not is_head_version_at_least(inputs.cluster.spec, _SERVE_MIGRATION_VERSION):
        return f"Serve moves no replica before Ray {format_version(_SERVE_MIGRATION_VERSION)}"
    return ""


def plan_return_drain(inputs: ScalingInput, group: WorkerGroup, replica: Replica, message: str) -> Removal:
    """Record a drain without a deadline. The next reconcile checks `replica` again, and only then calls Ray."""
    details = f"{message}. Its running work continues until it ends"
    cause = replace(_build_cause("Draining", group, [replica], details), reason="DrainingWorkerPod")
    annotations = {
        well_known.DRAIN_CAUSE: message,
        well_known.DRAIN_DEADLINE: None,
        well_known.RETURNING_SINCE: str(int(inputs.now)),
    }
    return _build_removal(
        [replica], [build_annotation_patch(pod, annotations, cause, record_event=True) for pod in replica.pods]
    )


def build_drain_requests(replica: Replica, nodes: Sequence[RayNode], deadline: float) -> list[DrainNode]:
    """Build the requests that drain `nodes` of `replica`.

    A draining node exits when it is empty. Ray considers a node with only a driver empty, so that node is skipped.
    """
    cause = Cause("DrainingWorkerPod", f"Requested that Ray drain {replica.name}")
    return [
        DrainNode(node=node, deadline=deadline, cause=cause, records_event=False, backoff_key=f"drain/{node.pod}")
        for node in nodes
        if node.state != "DRAINING" and node.id not in replica.driver_node_ids
    ]


def _plan_drain_requests(inputs: ScalingInput, replica: Replica, deadline: float, *, interrupted: bool) -> Effects:
    """Drain the nodes of `replica`, except those on which a drain would stall a placement group.

    A draining node rejects the tasks of its bundles, and Ray moves a bundle only when its node dies. Serve moves its
    replicas off a draining node, and before an interruption an actor can use the notice to save a checkpoint.
    """
    nodes, needs_actors = [], False
    for node in replica.nodes:
        actors = (inputs.ray.actors or {}).get(node.id, ActorCounts())
        if (
            not node.placement_groups
            or actors.serve_replicas
            or (interrupted and (actors.restartable or actors.unrestartable))
        ):
            nodes.append(node)
        needs_actors = needs_actors or (bool(node.placement_groups) and node.state != "DRAINING")
    return Effects(actions=tuple(build_drain_requests(replica, nodes, deadline)), needs_actors=needs_actors)


def _plan_drain_start(inputs: ScalingInput, group: WorkerGroup, replicas: Sequence[Replica], message: str) -> Removal:
    """Record the drain deadline. Only the next reconcile calls Ray, so an operator restart in between is harmless."""
    if not replicas:
        return NO_REMOVAL
    default_deadline = int(inputs.now) + get_drain_seconds(inputs)
    replicas_by_deadline = defaultdict(list)
    for replica in replicas:  # A deferred removal keeps its deadline.
        replicas_by_deadline[replica.drain_deadline or default_deadline].append(replica)
    actions = []
    for deadline, victims in replicas_by_deadline.items():
        details = f"{message}. Work may finish until {_format_deadline(deadline)}"
        cause = replace(_build_cause("Draining", group, victims, details), reason="DrainingWorkerPod")
        annotations = {well_known.DRAIN_CAUSE: message, well_known.DRAIN_DEADLINE: str(deadline)}
        pods = [pod for replica in victims for pod in replica.pods if not pod.terminating]
        actions += [build_annotation_patch(pod, annotations, cause, record_event=True) for pod in pods]
    return _build_removal(replicas, actions)


def _plan_return_progress(inputs: ScalingInput, group: WorkerGroup, replica: Replica) -> Removal:
    """Drain the nodes of `replica`, or cancel that if it has received state before the first of them is drained."""
    if len(group.pods) > group.max_replicas * group.host_count:
        message = f"the group {group.inactive_reason}" if group.inactive_reason else "it exceeds maxReplicas"
        return _plan_drain_start(inputs, group, [replica], message)
    undrained = [node for node in replica.nodes if node.state != "DRAINING"]
    if not undrained:
        return Removal(replicas=(replica,))
    blocker = find_return_blocker(inputs, replica)
    if blocker and len(undrained) == len(replica.pods):
        cause = Cause("KeptWorkerPod", f"Cancelled the drain of {replica.name}: {blocker}")
        changes = dict.fromkeys((well_known.DRAIN_CAUSE, well_known.RETURNING_SINCE))
        patches = tuple(build_annotation_patch(pod, changes, cause, record_event=True) for pod in replica.pods)
        return Removal(replicas=(replica,), effects=Effects(actions=patches, needs_actors=True))
    nodes = [] if blocker or inputs.ray.actors is None else undrained
    requests = build_drain_requests(replica, nodes, inputs.now + _NO_DEADLINE_SECONDS)
    actions = tuple(replace(request, unless_user_actors=True) for request in requests)
    return Removal(replicas=(replica,), effects=Effects(actions=actions, needs_actors=True))


def _plan_idle_removal_progress(inputs: ScalingInput, group: WorkerGroup, replica: Replica, message: str) -> Removal:
    """Stop a multi-host replica. A host that became busy cancels that, or delays it if another host has stopped."""
    if inputs.ray_state is not None and not replica.busy:
        cause = _build_cause("Removed", group, [replica], message)
        return _build_removal([replica], [_build_idle_stop(replica, cause)])
    if replica.joined:
        cause = Cause("KeptWorkerPod", f"Cancelled the removal of {replica.name}: it became busy")
        changes = {well_known.DRAIN_CAUSE: None}
        return _build_removal(
            [], [build_annotation_patch(pod, changes, cause, record_event=True) for pod in replica.pods]
        )
    if len(group.pods) > group.max_replicas * group.host_count:
        return _plan_drain_start(inputs, group, [replica], message)
    return Removal(replicas=(replica,))


def _build_idle_stop(replica: Replica, cause: Cause) -> Action:
    """Chain the idle drains and the pod deletions, so that the first rejection cancels the remainder."""
    backoff_key = _get_idle_stop_key(replica)
    steps: list[Action] = [
        DrainNode(node=node, cause=cause, records_event=False, backoff_key=backoff_key) for node in replica.nodes
    ]
    steps += [build_pod_deletion(pod, cause) for pod in replica.pods if not pod.terminating]
    return replace(steps[0], follow_up_actions=tuple(steps[1:]))


def _format_deadline(deadline: float) -> str:
    return f"{to_timestamp(deadline):%H:%M:%S} UTC"


def _get_idle_stop_key(replica: Replica) -> str:
    return f"stop/{replica.name}"


def _build_removal(replicas: Sequence[Replica], actions: Sequence[Action]) -> Removal:
    return Removal(replicas=tuple(replicas), effects=Effects(actions=tuple(actions)))


def _build_cause(verb: str, group: WorkerGroup, replicas: Sequence[Replica], message: str) -> Cause:
    names = [pod.name for replica in replicas for pod in replica.pods]
    workers = format_count(len(names), "worker")
    return Cause("DeletedWorkerPod", f"{verb} {workers} of group {group.name} ({format_list(names)}): {message}")
