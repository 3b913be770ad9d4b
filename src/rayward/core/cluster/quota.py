"""A cluster under a RayQuota: its usage, the admission of its head, and its QuotaGranted condition."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from rayward.api import kinds, well_known
from rayward.api.cluster import GroupSpec, RayCluster
from rayward.api.node import Node
from rayward.api.pod import Pod
from rayward.api.quota import QUOTA_GRANTED
from rayward.core.builders.accelerators import get_gpu_type, predict_gpu_type
from rayward.core.builders.context import BuildContext
from rayward.core.builders.hashes import compute_template_hash
from rayward.core.builders.pods import build_head_pod
from rayward.core.cluster.conditions import PROVISIONED, ConditionChange, ConditionRemoval, ConditionUpdate
from rayward.core.cluster.head import HEAD_CREATION_KEY, HeadPlan
from rayward.core.cluster.snapshot import ClusterSnapshot
from rayward.core.conditions import find_condition, is_condition_true
from rayward.core.formatting import format_list
from rayward.core.packing.feasibility import estimate_price
from rayward.core.packing.limits import count_within_limits
from rayward.core.patches import delete_object
from rayward.core.plan import Action, Cause
from rayward.core.pods.actions import add_creation_annotations
from rayward.core.pods.devices import DeviceObjects
from rayward.core.pods.sizes import sum_price_factors
from rayward.core.policy import EffectivePolicy
from rayward.core.quota.amounts import NO_AMOUNTS, PODS, add_amounts, build_pod_amounts, is_covered
from rayward.core.quota.types import (
    PREEMPTION_DRAIN_CAUSE,
    QUOTA_LIMIT,
    WHOLE_CLUSTER,
    ClusterUsage,
    Purpose,
    QuotaClaim,
    QuotaRequest,
    ReplicaOffer,
)
from rayward.core.scaling.inputs import ScalingInput
from rayward.core.scaling.launch import build_admission_query
from rayward.core.scaling.limits import build_quota_cause, count_required_replicas, is_starting_job
from rayward.core.scaling.quota_claim import apply_backoff
from rayward.core.scaling.replica import is_pod_outdated
from rayward.core.scaling.results import Target
from rayward.core.scaling.usage import AdmissionQuery, sum_requests
from rayward.core.timers import TimerCheck, check_timer

# A pod that outlasts its grace period by this long is stuck, so idle workers are reclaimed instead.
_BUSY_DRAIN_KEYS = (well_known.DRAIN_DEADLINE, well_known.RETURNING_SINCE)
_STUCK_TERMINATION_SECONDS = 35
_TIMESTAMP_PRECISION_SECONDS = 2


class HeadAdmission(Struct, frozen=True, kw_only=True):
    plan: HeadPlan
    request: QuotaRequest | None = None
    queries: tuple[AdmissionQuery, ...] = ()


def compute_cluster_usage(
    cluster: RayCluster | None,
    pods: Sequence[Pod],
    policy: EffectivePolicy,
    devices: DeviceObjects,
    nodes: Mapping[str, Node | None],
    gpu_types: Sequence[str],
    now: float,
) -> ClusterUsage:
    """Sum the requests of `pods`, as admitted. `cluster` is None if it no longer exists."""
    templates = _collect_gpu_types(cluster) if cluster and gpu_types else {}
    partitions: defaultdict[tuple[str | None, str, bool], list[Pod]] = defaultdict(list)
    release_deadlines, has_preempted_pod = [], False
    for pod in pods:
        annotations, deleted_at = pod.metadata.annotations, pod.metadata.deletion_timestamp
        drain_cause = annotations.get(well_known.DRAIN_CAUSE)
        has_preempted_pod |= drain_cause == PREEMPTION_DRAIN_CAUSE and not deleted_at
        # A cause alone marks the idle removal of a multi-host replica.
        is_releasing = drain_cause is not None and annotations.keys().isdisjoint(_BUSY_DRAIN_KEYS)
        if deleted_at and (is_releasing := now < (deadline := deleted_at.timestamp() + _STUCK_TERMINATION_SECONDS)):
            release_deadlines.append(deadline)
        gpu_type = _get_pod_gpu_type(pod, templates, nodes) if gpu_types else ""
        partitions[None if pod.head else pod.group, gpu_type, is_releasing].append(pod)
    used: dict[str, float] = {}
    releasing: dict[str, float] = {}
    counted_claims: set[str] = set()
    for (group_name, gpu_type, is_releasing), members in sorted(partitions.items(), key=lambda item: item[0][2]):
        requests = sum_requests(members, devices)
        amounts = requests.compute_amounts(counted_claims)
        counted_claims.update(requests.shared_gpus)
        if group_name is not None:
            price = policy.get_group_policy(group_name).price_per_hour
            amounts["pricePerHour"] = estimate_price(amounts) if price is None else price * sum_price_factors(members)
        for total in (used, releasing) if is_releasing else (used,):
            add_amounts(total, build_pod_amounts(amounts, gpu_type, gpu_types, len(members)))
    return ClusterUsage(
        used=used,
        releasing=releasing,
        release_deadline=min(release_deadlines, default=None),
        has_preempted_pod=has_preempted_pod,
    )


def admit_head(inputs: ScalingInput, snapshot: ClusterSnapshot, context: BuildContext, plan: HeadPlan) -> HeadAdmission:
    """Remove the head's creation from `plan` unless it is granted. A job's head is granted only with its minimum."""
    quota = inputs.quota
    if quota is None or not (quota.is_enforced and plan.creates_head):
        return HeadAdmission(plan=plan)
    has_started = bool(snapshot.pods) or is_condition_true(snapshot.cluster.status.conditions, PROVISIONED)
    amounts, unsampled = dict(inputs.head_quota_amounts), []
    for group in inputs.groups if is_starting_job(inputs) else ():
        if (pod_count := count_required_replicas(inputs, group) * group.host_count - len(group.pods)) > 0:
            add_amounts(amounts, group.quota_amounts, pod_count)
            unsampled += [group] * (group.admission_sample is None)
    purpose = Purpose.COMPLETION if has_started else Purpose.ADMISSION
    if not has_started:
        purpose = apply_backoff(purpose, snapshot.failures.get(HEAD_CREATION_KEY), inputs.now)
    request = QuotaRequest(purpose=purpose, amounts=amounts, is_gang=True)
    if not is_covered(amounts, quota.granted, quota.available):
        cause = build_quota_cause(quota)
        blocker = Cause(cause.reason, f"The head is not created, as {cause.message}")
        return HeadAdmission(plan=HeadPlan(blocker=blocker), request=request)
    queries = [build_admission_query(context, group) for group in unsampled]
    template_hash, sample = inputs.head_template.template_hash, snapshot.admission_samples.get(well_known.HEAD_GROUP)
    if sample is None or sample.template_hash != template_hash:
        pod = add_creation_annotations(build_head_pod(context, None), 0)
        queries.append(AdmissionQuery(group_name=well_known.HEAD_GROUP, template_hash=template_hash, pod=pod))
    if queries:  # Admission can raise the requests, which may then no longer fit.
        plan = HeadPlan(blocker=Cause("HeadPodNotFound", "Head Pod not found"))
    return HeadAdmission(plan=plan, request=request, queries=tuple(queries))


def complete_claim(
    inputs: ScalingInput, claim: QuotaClaim, head_request: QuotaRequest | None
) -> tuple[QuotaClaim, list[TimerCheck]]:
    """Add `head_request` to `claim`, and give each request its age, which a restart preserves to the second."""
    requests = (head_request,) if head_request else claim.requests
    if not requests or not (inputs.quota and inputs.quota.is_enforced):
        return replace(claim, requests=()), []
    timer = check_timer(inputs.now, inputs.timers, "quota-request", 0)
    condition = find_condition(inputs.cluster.status.conditions, QUOTA_GRANTED)
    since = timer.started_at
    stored_since = inputs.cluster.metadata.created_at if condition is None and head_request else since
    if condition and condition.status == "False":
        stored_since = condition.last_transition_time.timestamp()
    if since - stored_since > _TIMESTAMP_PRECISION_SECONDS:
        since = stored_since
    # Otherwise a cluster with a permanent backlog would always have the oldest request.
    creation_times = [pod.metadata.created_at + 1 for group in inputs.groups for pod in group.pods]
    last_served_at = max([inputs.timers.get("quota-served", 0), *creation_times])
    aged = (
        replace(request, since=max(since, last_served_at) if request.purpose is Purpose.DEMAND else since)
        for request in requests
    )
    return replace(claim, requests=tuple(aged)), [
        replace(timer, started_at=since),
        replace(timer, key="quota-served", started_at=last_served_at),
    ]


def count_running_replicas(
    snapshot: ClusterSnapshot, inputs: ScalingInput, targets: Sequence[Target]
) -> frozendict[str, int]:
    """Count each group's replicas that have run, including lost ones, until the group shows that it needs fewer."""
    previous = snapshot.reconcile_state.running_counts
    stored = {group.name: group.ready for group in snapshot.cluster.status.worker_groups} if previous is None else {}
    counts = {}
    for target in targets:
        group, active = target.group, target.selection.active
        last_count = stored.get(group.name, 0) // group.host_count if previous is None else previous.get(group.name, 0)
        if target.reclaimable_count:  # An idle replica would run the work of a lost one.
            last_count = 0
        max_count = group.max_replicas if inputs.mode == "BuiltIn" else target.replicas
        counts[group.name] = min(max(last_count, sum(replica.ready or replica.joined for replica in active)), max_count)
    return frozendict(counts)


def mark_replacements(claim: QuotaClaim, targets: Sequence[Target], running_counts: Mapping[str, int]) -> QuotaClaim:
    """Set how many units of each request of `claim` replace lost replicas."""
    lost = {
        target.group.name: add_amounts({}, target.group.quota_amounts, lost_count * target.group.host_count)
        for target in targets
        if (lost_count := running_counts[target.group.name] - len(target.selection.active)) > 0
    }
    requests = list(claim.requests)
    for index, request in enumerate(requests if lost else ()):
        if (
            request.purpose in (Purpose.ADMISSION, Purpose.DEMAND)
            and request.groups
            and lost.keys() >= {*request.groups}
        ):
            total: dict[str, float] = {}
            for name in request.groups:
                add_amounts(total, lost[name])
            if unit_count := count_within_limits(frozendict(total), request.amounts, request.count)[0]:
                requests[index] = replace(request, replacement_count=unit_count)
                add_amounts(lost[request.groups[0]], request.amounts, -unit_count)
    return replace(claim, requests=tuple(requests))


def build_standby_offer(inputs: ScalingInput, claim: QuotaClaim) -> QuotaClaim:
    """Return the claim of a standby cluster, which gets only unrequested capacity and releases all of it at once."""
    amounts = dict(inputs.head_quota_amounts) if inputs.head else {}
    for group in inputs.groups:
        add_amounts(amounts, group.quota_amounts, len(group.pods))
    return replace(
        claim,
        requests=tuple(replace(request, purpose=Purpose.OPTIONAL) for request in claim.requests),
        idle=(ReplicaOffer(group=WHOLE_CLUSTER, amounts=amounts, count=1),) if amounts.get(PODS) else (),
        preemptible=(),
        minimum=NO_AMOUNTS,
    )


def plan_standby_release(inputs: ScalingInput) -> list[Action]:
    """Delete a standby cluster that a quota reclaims. The precondition fails once a job has claimed it."""
    if not (inputs.quota and WHOLE_CLUSTER in inputs.quota.idle_removals):
        return []
    message = f"Deleted the standby cluster: RayQuota {format_list(inputs.quota.quota_names)} reclaims its capacity"
    deletion = delete_object(
        kinds.RAY_CLUSTER,
        inputs.cluster.metadata,
        only_if_unchanged=True,
        cause=Cause("ReclaimedStandbyCluster", message),
        backoff_key="standby",
        on_failure="FailedToDeleteRayCluster",
    )
    return [deletion]


def list_requested_backoff_keys(inputs: ScalingInput, claim: QuotaClaim | None) -> tuple[str, ...]:
    """List the backoff keys of the creations that `claim` requests. A wait for a grant must not reset their backoff."""
    if not (claim and claim.requests and inputs.failures):
        return ()
    group_names = {name for request in claim.requests for name in request.groups}
    groups = [group for group in inputs.groups if group.name in group_names]
    worker_keys = tuple(
        key for group in groups for key in (group.creation_backoff_key, group.enlarged_creation_backoff_key)
    )
    return worker_keys or (HEAD_CREATION_KEY,)


def build_quota_conditions(snapshot: ClusterSnapshot, claim: QuotaClaim | None) -> list[ConditionChange]:
    quota = snapshot.quota
    if quota is None:
        return [ConditionRemoval(type=QUOTA_GRANTED)]
    stored = find_condition(snapshot.cluster.status.conditions, QUOTA_GRANTED)
    # The transition time is the age of the demand, which a restart must not reset.
    if not quota.is_decided or (stored and claim and claim.awaits_ray_state and not quota.blocker):
        return []
    names = format_list(quota.quota_names)
    if not quota.is_enforced:
        cause = Cause("ManagedByKueue", f"Kueue admitted it, so it is only counted in RayQuota {names}")
    elif quota.blocker is None:
        cause = Cause("WithinQuota", f"It counts against RayQuota {names}")
    else:
        message = quota.blocker.message
        cause = Cause(quota.blocker.reason, message[:1].upper() + message[1:], quota.blocker.reason != QUOTA_LIMIT)
        events = () if stored and stored.reason == cause.reason else (cause,)
        return [ConditionUpdate(type=QUOTA_GRANTED, status=False, cause=cause, events=events)]
    return [ConditionUpdate(type=QUOTA_GRANTED, status=True, cause=cause)]


def _collect_gpu_types(cluster: RayCluster) -> dict[str, tuple[str, str]]:
    """Return the GPU type and the template hash of each group that selects a type."""
    groups: dict[str, GroupSpec] = {group.group_name: group for group in cluster.spec.worker_group_specs}
    groups[well_known.HEAD_GROUP] = cluster.spec.head_group_spec
    return {
        name: (gpu_type, compute_template_hash(group))
        for name, group in groups.items()
        if (gpu_type := predict_gpu_type(group))
    }


def _get_pod_gpu_type(pod: Pod, templates: Mapping[str, tuple[str, str]], nodes: Mapping[str, Node | None]) -> str:
    if (node := nodes.get(pod.node)) and (gpu_type := get_gpu_type(node.metadata.labels)):
        return gpu_type
    gpu_type, template_hash = templates.get(pod.group, ("", ""))
    return "" if is_pod_outdated(pod, template_hash) else gpu_type
