"""Converts a RayCluster's snapshot to the input of the scaling pipeline."""

from collections import Counter

from rayward.api import well_known
from rayward.core.builders.context import BuildContext
from rayward.core.cluster.head_silence import find_last_response
from rayward.core.cluster.snapshot import ClusterSnapshot
from rayward.core.pods.records import list_requests_errors
from rayward.core.quota.amounts import NO_AMOUNTS, build_pod_amounts
from rayward.core.scaling.inputs import ScalingInput, build_worker_groups
from rayward.core.scaling.node_hints import build_node_hints
from rayward.core.scaling.usage import sum_requests


def build_scaling_input(snapshot: ClusterSnapshot, context: BuildContext) -> ScalingInput:
    state, ray_state, analysis = snapshot.reconcile_state, snapshot.fresh_state, snapshot.spec_analysis
    backoffs = state.backoffs
    if backoffs is None:
        stored_groups = snapshot.cluster.status.worker_groups
        backoffs = frozendict({group.name: group.unavailable for group in stored_groups if group.unavailable})
    last_response = find_last_response(snapshot, context.head)
    heads, devices = [pod for pod in snapshot.pods if pod.head], snapshot.devices
    sample, quota = snapshot.admission_samples.get(well_known.HEAD_GROUP), snapshot.quota
    sampled_heads = [sample.pod] if sample and sample.pod else []
    head_requests = sum_requests(heads, devices) if heads else analysis.head.predict_requests(sampled_heads, devices)
    return ScalingInput(
        now=snapshot.now,
        cluster=snapshot.cluster,
        policy=snapshot.policy,
        settings=snapshot.settings,
        mode=context.autoscaler,
        head=context.head,
        head_template=analysis.head,
        head_requests=head_requests,
        groups=build_worker_groups(
            context,
            analysis.groups,
            snapshot.unowned_pods,
            snapshot.ray,
            ray_state,
            snapshot.nodes,
            devices=devices,
            samples=snapshot.admission_samples,
            head_requests=head_requests,
            quota=quota,
        ),
        pod_count=len(snapshot.pods),
        pod_counts_by_node=frozendict(Counter([pod.node for pod in snapshot.pods if not pod.terminating])),
        node_hints=build_node_hints(snapshot.pods, snapshot.node_events),
        has_invalid_requests=snapshot.policy.spec.limits is not None and bool(list_requests_errors(snapshot.pods)),
        ray=snapshot.ray,
        ray_state=ray_state,
        head_silent=bool(last_response and ray_state is None and context.head and context.head.running),
        last_ray=last_response.ray if last_response else None,
        failures=snapshot.failures,
        nodes=snapshot.nodes,
        backoffs=backoffs,
        shapes=snapshot.shapes,
        idle_histories=snapshot.idle_histories,
        crashes=state.crashes,
        timers=state.timers,
        answers=snapshot.answers,
        quota=quota,
        head_quota_amounts=build_pod_amounts(head_requests.compute_amounts(), analysis.head.gpu_type, quota.gpu_types)
        if quota
        else NO_AMOUNTS,
    )
