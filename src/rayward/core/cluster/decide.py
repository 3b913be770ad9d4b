"""The entry point of the RayCluster decision."""

from collections.abc import Sequence
from functools import partial
from itertools import chain

from msgspec.structs import replace

from rayward.api import kinds
from rayward.api.cluster import RayClusterStatus
from rayward.api.quota import QUOTA_GRANTED
from rayward.api.scaling_status import AutoscalerStatus, UnmetDemand
from rayward.core import owned_objects
from rayward.core.builders import cluster_objects, names, redis_cleanup
from rayward.core.builders.auth import resolve_auth_options
from rayward.core.builders.context import BuildContext
from rayward.core.cluster.adoption import plan_orphan_adoption
from rayward.core.cluster.autoscaler_mode import (
    get_autoscaler_mode,
    get_sidecar_request,
    has_builtin_autoscaler_env,
    imports_credentials,
)
from rayward.core.cluster.conditions import (
    AUTOSCALER_REMOVALS,
    PROVISIONED,
    ConditionChange,
    ConditionRemoval,
    ConditionUpdate,
    build_condition,
    build_connection_conditions,
    build_demand_condition,
    build_failure_conditions,
    build_head_condition,
    build_limit_condition,
    build_ready_conditions,
    build_spec_condition,
    check_head_connection,
    find_write_failure,
    list_unready_causes,
)
from rayward.core.cluster.head import HeadPlan, plan_head, should_recreate_pods
from rayward.core.cluster.head_silence import find_last_response
from rayward.core.cluster.idle_termination import SIDECAR_FINALIZER, plan_idle_termination
from rayward.core.cluster.name_conflicts import is_head_address_foreign, is_pod_dependency, plan_cluster_renames
from rayward.core.cluster.name_generations import advance_name_generations
from rayward.core.cluster.quota import (
    admit_head,
    build_quota_conditions,
    build_standby_offer,
    complete_claim,
    count_running_replicas,
    list_requested_backoff_keys,
    mark_replacements,
    plan_standby_release,
)
from rayward.core.cluster.scaling_input import build_scaling_input
from rayward.core.cluster.snapshot import ClusterPlan, ClusterSnapshot, PodNameState, ReconcileState
from rayward.core.cluster.status import (
    add_desired_counts,
    add_state_transition,
    build_autoscaler_status,
    build_cluster_status,
    build_observed_status,
    find_head_service,
)
from rayward.core.conditions import find_condition, is_condition_true
from rayward.core.formatting import format_count, format_list
from rayward.core.ownership import set_finalizer
from rayward.core.patches import patch_object
from rayward.core.plan import Action, Cause, Create, find_earliest
from rayward.core.pods.actions import (
    build_annotation_patch,
    build_pod_deletion,
    build_protection_annotations,
    merge_crash_counts,
    plan_forced_deletions,
)
from rayward.core.pods.lookup import find_head_pod
from rayward.core.pods.records import list_integer_errors, list_requests_errors
from rayward.core.ray.state import PollRequest
from rayward.core.records import RecordError
from rayward.core.scaling.idle_history import list_tuned_timeouts
from rayward.core.scaling.inputs import ScalingInput
from rayward.core.scaling.pipeline import ScalingResult, decide_scaling
from rayward.core.scaling.ray_status import build_poll_request, compute_backlog
from rayward.core.scaling.replicas_sync import decode_replicas_records
from rayward.core.scaling.results import Effects, merge_effects
from rayward.core.scaling.status import build_group_status, count_waiting_requests, list_unmet_demand
from rayward.core.standby_marks import is_standby

SUSPENDING, SUSPENDED = "RayClusterSuspending", "RayClusterSuspended"
_NOT_SUSPENDED = (build_condition(SUSPENDING, False, SUSPENDING), build_condition(SUSPENDED, False, SUSPENDED))
_MAX_RECORD_ERRORS = 5


def decide_cluster(snapshot: ClusterSnapshot) -> ClusterPlan:
    pod_names = advance_name_generations(snapshot)
    plan = _plan_cluster(snapshot, pod_names)
    return replace(plan, reconcile_state=replace(plan.reconcile_state, pod_names=pod_names))


def decide_workers(snapshot: ClusterSnapshot) -> ClusterPlan:
    """Plan only the workers of a valid cluster whose head runs. A replay needs no status and no owned objects."""
    pod_names = advance_name_generations(snapshot)
    context = _build_context(snapshot, pod_names)
    inputs = build_scaling_input(snapshot, context)
    result = decide_scaling(inputs, context, can_create=True)
    return ClusterPlan(
        stages=[result.effects.actions],
        requeue_at=result.effects.requeue_at,
        poll_request=PollRequest(poll_rate="scaling", backlog=compute_backlog(result)),
        admission_queries=result.admission_queries,
        reconcile_state=replace(_build_scaling_state(result), pod_names=pod_names),
    )


def _build_context(snapshot: ClusterSnapshot, pod_names: PodNameState) -> BuildContext:
    cluster, head = snapshot.cluster, find_head_pod(snapshot.pods)
    imported = imports_credentials(cluster.spec, snapshot.imported_credentials)
    sidecar_request = get_sidecar_request(snapshot.settings, snapshot.policy, head, imports_credentials=imported)
    return BuildContext(
        cluster=cluster,
        settings=snapshot.settings,
        policy=snapshot.policy,
        autoscaler=get_autoscaler_mode(cluster.spec, sidecar_request),
        imports_credentials=imported,
        head=head,
        pods=snapshot.pods,
        owned_objects=snapshot.owned_objects,
        random_source=snapshot.random_source,
        now=snapshot.now,
        name_generations=pod_names.generations,
    )


def _build_scaling_state(result: ScalingResult) -> ReconcileState:
    """Build the part of the reconcile state that the scaling stages own."""
    return ReconcileState(
        backoffs=result.backoffs,
        shapes=result.shapes,
        idle_histories=result.idle_histories,
        timers=result.effects.timers,
    )


def _plan_cluster(snapshot: ClusterSnapshot, pod_names: PodNameState) -> ClusterPlan:
    cluster, context = snapshot.cluster, _build_context(snapshot, pod_names)
    if cluster.metadata.deletion_timestamp:
        return _plan_finalization(snapshot, context)
    spec_condition = build_spec_condition(snapshot)
    if cluster.spec.suspend or cluster.spec.idle_suspend or is_condition_true(cluster.status.conditions, SUSPENDING):
        return _plan_suspension(snapshot, context, spec_condition)
    if not spec_condition.status:
        return _plan_invalid_cluster(snapshot, context, spec_condition)
    stages = _plan_prerequisites(snapshot, context) or _plan_recreation(context)
    if not stages:
        return _plan_running_cluster(snapshot, context, spec_condition)
    if not snapshot.failures:
        return ClusterPlan(stages=stages, reconcile_state=_reset_timers(snapshot))
    changes = [spec_condition, *_NOT_SUSPENDED, *build_failure_conditions(snapshot, deleting_all=True)]
    plan = ClusterPlan(
        stages=stages, requeue_at=_plan_forced_deletions(snapshot).requeue_at, reconcile_state=_reset_timers(snapshot)
    )
    return _add_status(plan, snapshot, context, build_observed_status(snapshot, context.head), changes)


def _plan_finalization(snapshot: ClusterSnapshot, context: BuildContext) -> ClusterPlan:
    """Release the finalizers. Kubernetes' garbage collector then deletes the owned objects."""
    metadata = snapshot.cluster.metadata
    if SIDECAR_FINALIZER in metadata.finalizers:
        return ClusterPlan(stages=[[set_finalizer(kinds.RAY_CLUSTER, metadata, SIDECAR_FINALIZER, present=False)]])
    if redis_cleanup.FINALIZER not in metadata.finalizers:
        return ClusterPlan()
    plan = redis_cleanup.plan_redis_cleanup(context, snapshot.failures, is_storage_shared=snapshot.is_storage_shared)
    return ClusterPlan(stages=plan.stages, status=plan.status, events=plan.events, requeue_at=plan.requeue_at)


def _plan_suspension(snapshot: ClusterSnapshot, context: BuildContext, spec_condition: ConditionUpdate) -> ClusterPlan:
    """Record the suspension before any pod is deleted, so that it completes even if `spec.suspend` is cleared."""
    cluster, pods = snapshot.cluster, snapshot.pods
    forced_deletions = _plan_forced_deletions(snapshot)
    actions = list(forced_deletions.actions)
    if is_condition_true(cluster.status.conditions, SUSPENDING):
        cause = Cause("DeletedPod", "Deleted all pods: the cluster is suspended")
        actions += [build_pod_deletion(pod, cause) for pod in pods if not pod.terminating]
    progress = (
        f"Waiting for {format_count(len(pods), 'pod')} to terminate ({format_list(sorted(pod.name for pod in pods))})"
    )
    idle = cluster.spec.idle_suspend and not cluster.spec.suspend
    message = "It had no driver; remove spec.idleSuspend to resume" if idle else "The cluster is suspended"
    changes: list[ConditionChange] = [
        spec_condition,
        build_condition(SUSPENDING, bool(pods), SUSPENDING, progress if pods else ""),
        build_condition(SUSPENDED, not pods, SUSPENDED),
        build_condition("Ready", False, "Suspended", message),
        build_head_condition(snapshot, context.head),
        *build_failure_conditions(snapshot, deleting_all=True),
        ConditionRemoval(type="ScalingLimited"),
        ConditionRemoval(type=QUOTA_GRANTED),
        *AUTOSCALER_REMOVALS,
    ]
    status = build_observed_status(snapshot, context.head)
    status = replace(status, worker_groups=(), autoscaler=build_autoscaler_status(snapshot, context))
    if not pods:
        changes.append(build_condition(PROVISIONED, False, "RayClusterPodsProvisioning", message))
        status = add_state_transition(status, "suspended", snapshot.now)
    stages, requeue_at = [actions], forced_deletions.requeue_at
    if spec_condition.status:
        groups = build_scaling_input(snapshot, context).groups
        status = add_desired_counts(
            status, snapshot, [(group, group.clamp_replicas(group.spec.replicas)) for group in groups]
        )
        if prerequisites := _plan_prerequisites(snapshot, context):
            stages = [[*actions, *chain(*prerequisites)]]
        else:
            stages = _build_stages(snapshot, context, actions)
            requeue_at = find_earliest(requeue_at, cluster_objects.get_owned_objects_requeue_time(context))
    plan = ClusterPlan(
        stages=stages,
        requeue_at=requeue_at,
        reconcile_state=ReconcileState(backoffs=frozendict(), shapes=snapshot.shapes),
    )
    return _add_status(plan, snapshot, context, status, changes)


def _plan_invalid_cluster(
    snapshot: ClusterSnapshot, context: BuildContext, spec_condition: ConditionUpdate
) -> ClusterPlan:
    """Update only the status and renewable objects: an invalid spec changes no running pod."""
    stored = snapshot.cluster.status
    head_condition = build_head_condition(snapshot, context.head)
    changes: list[ConditionChange] = [spec_condition, *_NOT_SUSPENDED, head_condition]
    pods = [pod for pod in snapshot.pods if not pod.terminating]
    lacks_workers = len(pods) - 1 < stored.desired_worker_replicas
    if not head_condition.status or lacks_workers or not all(pod.ready for pod in pods):
        changes.append(build_condition("Ready", False, "InvalidRayClusterSpec", spec_condition.cause.message))
    changes += [
        build_condition(condition_type, value, "InvalidRayClusterSpec", "Scaling waits for a valid spec")
        for condition_type, value in (("AutoscalerReady", False), ("ScalingLimited", None), ("DemandInfeasible", None))
        if find_condition(stored.conditions, condition_type)
    ]
    changes += build_failure_conditions(snapshot)
    status = build_observed_status(snapshot, context.head)
    if stored.autoscaler:
        status = replace(status, autoscaler=replace(stored.autoscaler, waiting=0, unmet=()))
    plan = ClusterPlan(
        stages=[cluster_objects.plan_owned_object_updates(context)],
        requeue_at=_plan_forced_deletions(snapshot).requeue_at,
        reconcile_state=_reset_timers(snapshot),
    )
    return _add_status(plan, snapshot, context, status, changes)


def _plan_running_cluster(
    snapshot: ClusterSnapshot, context: BuildContext, spec_condition: ConditionUpdate
) -> ClusterPlan:
    inputs = build_scaling_input(snapshot, context)
    admission = admit_head(inputs, snapshot, context, plan_head(snapshot, context))
    head_plan = admission.plan
    can_create = head_plan.blocker is None and not (context.head and context.head.ended)
    can_create = can_create and not is_head_address_foreign(context, snapshot.failures)
    result = decide_scaling(inputs, context, can_create=can_create)
    targets = result.targets

    head_condition = build_head_condition(snapshot, context.head, head_plan.blocker)
    unready_causes = list_unready_causes(inputs, targets, head_condition)
    if (failure := find_write_failure(snapshot)) and not (context.head and find_head_service(snapshot)):
        unready_causes.insert(0, Cause(failure.reason, failure.message))
    autoscaler_status, autoscaler_changes, autoscaler_effects = _evaluate_autoscaler(snapshot, context, inputs, result)
    changes = [
        spec_condition,
        *_NOT_SUSPENDED,
        head_condition,
        *build_failure_conditions(snapshot),
        *build_ready_conditions(snapshot, unready_causes),
        *autoscaler_changes,
        *build_quota_conditions(snapshot, result.quota_claim),
    ]
    group_statuses = tuple(
        build_group_status(inputs, decision, result.backoffs.get(decision.target.group.name))
        for decision in result.decisions
    )
    status = replace(
        build_observed_status(snapshot, context.head), worker_groups=group_statuses, autoscaler=autoscaler_status
    )
    status = add_desired_counts(status, snapshot, [(target.group, target.replicas) for target in targets])
    if not unready_causes:
        status = add_state_transition(status, "ready", snapshot.now)

    head_actions = _build_head_actions(context, head_plan)
    claim, timers = complete_claim(inputs, result.quota_claim, admission.request) if result.quota_claim else (None, [])
    running_counts = count_running_replicas(snapshot, inputs, targets) if claim else None
    if claim and running_counts:
        claim = mark_replacements(claim, targets, running_counts)
    if claim and is_standby(snapshot.cluster.metadata):
        claim = build_standby_offer(inputs, claim)
        head_actions = (*head_actions, *plan_standby_release(inputs))
    effects = merge_effects(
        [*head_actions, _plan_forced_deletions(snapshot), result.effects, autoscaler_effects, *timers]
    )
    stages = _build_stages(snapshot, context, effects.actions)
    crash_counts = {key: count for target in targets for key, count in target.selection.crash_counts.items()}
    if context.head and head_plan.crash_count:
        crash_counts[context.head.group] = head_plan.crash_count
    plan = ClusterPlan(
        stages=stages,
        requeue_at=find_earliest(
            effects.requeue_at, head_plan.requeue_at, cluster_objects.get_owned_objects_requeue_time(context)
        ),
        poll_request=build_poll_request(
            inputs, result, autoscaler_status, was_autoscaled=has_builtin_autoscaler_env(context.head)
        ),
        # A dry run fails until the objects that the pods require exist, which a first stage creates.
        admission_queries=result.admission_queries + (admission.queries if len(stages) == 1 else ()),
        quota_claim=claim,
        deferred_backoff_keys=list_requested_backoff_keys(inputs, claim),
        reconcile_state=replace(
            _build_scaling_state(result),
            crashes=merge_crash_counts(inputs.crashes, crash_counts, snapshot.now),
            timers=effects.timers,
            running_counts=running_counts,
            last_response=find_last_response(snapshot, context.head),
        ),
        # Several stages may query one plug-in about one group. The earliest query has the most candidates.
        queries=tuple({query.key: query for query in reversed(effects.queries)}.values()),
    )
    return _add_status(plan, snapshot, context, status, changes)


def _plan_prerequisites(snapshot: ClusterSnapshot, context: BuildContext) -> list[list[Action]]:
    """Plan what must be stored on the cluster before any object is created from it."""
    cluster, settings, metadata = context.cluster, context.settings, context.cluster.metadata
    if adoptions := plan_orphan_adoption(snapshot, context):
        return [adoptions]
    if (auth_options := resolve_auth_options(cluster, settings, context.head)) is not None:
        patch = patch_object(
            kinds.RAY_CLUSTER,
            metadata,
            {"metadata": {"resourceVersion": metadata.resource_version}, "spec": {"authOptions": auth_options}},
            cause=Cause("UpdatedRayCluster", "Recorded how the cluster authenticates"),
            records_event=False,
            backoff_key="authOptions",
            on_failure="FailedToUpdateRayCluster",
        )
        return [[patch]]
    if redis_cleanup.needs_finalizer(cluster, settings) and redis_cleanup.FINALIZER not in metadata.finalizers:
        return [[set_finalizer(kinds.RAY_CLUSTER, metadata, redis_cleanup.FINALIZER, present=True)]]
    return []


def _plan_recreation(context: BuildContext) -> list[list[Action]]:
    if not should_recreate_pods(context):
        return []
    cause = Cause("DeletedPod", "Deleted all pods: the spec changed, and upgradeStrategy is Recreate")
    # The head holds the old hash, so it is deleted last: after an operator restart in between, recreation resumes.
    return [
        [build_pod_deletion(pod, cause) for pod in context.pods if not pod.terminating and bool(pod.head) == is_head]
        for is_head in (False, True)
    ]


def _plan_forced_deletions(snapshot: ClusterSnapshot) -> Effects:
    timeout_seconds = snapshot.policy.spec.force_delete_after_seconds
    deletions, checks = plan_forced_deletions(snapshot.pods, snapshot.nodes, timeout_seconds, snapshot.now)
    return merge_effects([*deletions, *checks])


def _build_head_actions(context: BuildContext, head_plan: HeadPlan) -> tuple[Action, ...]:
    """Return the actions of `head_plan`, or else complete a running head's protection from node autoscalers."""
    head = context.head
    if head is None or head_plan.actions or head.phase != "Running":
        return head_plan.actions
    annotations = build_protection_annotations(head.metadata.annotations)
    cause = Cause("UpdatedHeadPod", "Updated the annotations for node autoscalers")
    return (build_annotation_patch(head, annotations, cause),) if annotations else ()


def _evaluate_autoscaler(
    snapshot: ClusterSnapshot, context: BuildContext, inputs: ScalingInput, result: ScalingResult
) -> tuple[AutoscalerStatus, list[ConditionChange], Effects]:
    waiting_count, requeue_at = 0, None
    unmet: tuple[UnmetDemand, ...] = ()
    changes: list[ConditionChange] = list(AUTOSCALER_REMOVALS)
    if inputs.mode != "Off":
        loss_cause, requeue_at = check_head_connection(inputs)
        changes = build_connection_conditions(inputs, loss_cause)
        if result.packing is not None and inputs.ray_state is not None:
            waiting_count = count_waiting_requests(inputs.ray_state)
            unmet = list_unmet_demand(inputs, result.decisions, result.packing)
            changes.append(build_demand_condition(inputs, unmet))
        elif loss_cause is None and (stored := snapshot.cluster.status.autoscaler):
            waiting_count, unmet = stored.waiting, stored.unmet
    if inputs.quota is None or inputs.quota.is_decided:
        changes.append(build_limit_condition(inputs, result.targets, unmet))
    no_driver_since, effects = plan_idle_termination(snapshot) if inputs.mode == "BuiltIn" else (None, Effects())
    status = build_autoscaler_status(snapshot, context, waiting_count, unmet, no_driver_since)
    status = replace(
        status, shapes=tuple(result.shapes.values()), idle_timeouts=list_tuned_timeouts(result.idle_histories)
    )
    return status, changes, replace(effects, requeue_at=find_earliest(effects.requeue_at, requeue_at))


def _build_stages(snapshot: ClusterSnapshot, context: BuildContext, actions: Sequence[Action]) -> list[list[Action]]:
    """Add the owned objects' actions to `actions`. Only pod creations wait, for the objects that pods require."""
    desired = cluster_objects.build_owned_objects(context)
    dependencies: list[Action] = []
    independent = [
        *owned_objects.plan_prune(
            desired,
            snapshot.owned_objects,
            cluster_objects.list_pruned_kinds(context),
            partial(names.is_original, context.cluster.metadata),
        ),
        *cluster_objects.plan_owned_object_updates(context),
    ]
    writes = owned_objects.plan_apply(desired, snapshot.owned_objects)
    if renames := plan_cluster_renames(context, writes, snapshot.failures):
        return [*renames, [action for action in actions if not isinstance(action, Create)]]
    for action in writes:
        (dependencies if is_pod_dependency(context, action, snapshot.failures) else independent).append(action)
    creations: list[Action] = [action for action in actions if isinstance(action, Create)]
    independent += [action for action in actions if not isinstance(action, Create)]
    return [[*dependencies, *independent], creations] if dependencies else [[*independent, *creations]]


def _reset_timers(snapshot: ClusterSnapshot) -> ReconcileState:
    return replace(snapshot.reconcile_state, timers=frozendict())


def _list_record_errors(snapshot: ClusterSnapshot, context: BuildContext) -> list[str]:
    errors = [*snapshot.policy.decode_errors, *list_requests_errors(snapshot.pods), *list_integer_errors(snapshot.pods)]
    if context.autoscaler == "BuiltIn":
        try:
            decode_replicas_records(snapshot.cluster)
        except RecordError as error:
            errors.insert(0, str(error))
    return errors[:_MAX_RECORD_ERRORS]


def _add_status(
    plan: ClusterPlan,
    snapshot: ClusterSnapshot,
    context: BuildContext,
    status: RayClusterStatus,
    changes: Sequence[ConditionChange],
) -> ClusterPlan:
    write = build_cluster_status(snapshot, status, changes, _list_record_errors(snapshot, context))
    return replace(
        plan,
        status=write.status,
        status_delay_seconds=write.delay_seconds,
        status_is_routine=write.routine,
        events=list(write.events),
    )
