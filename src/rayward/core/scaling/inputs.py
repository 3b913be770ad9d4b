"""The observed state that every scaling stage reads."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import Annotated

from msgspec import Meta, Struct

from rayward.api import well_known
from rayward.api.cluster import RayCluster, WorkerGroupSpec
from rayward.api.limits import MAX_PODS_PER_GROUP
from rayward.api.node import Node
from rayward.api.pod import Pod
from rayward.api.resource_claim import PodClaim
from rayward.api.scaling_status import GroupBackoff, RegisteredShape
from rayward.core.builders.context import AutoscalerMode, BuildContext
from rayward.core.builders.undeclared import UndeclaredShape
from rayward.core.packing.feasibility import estimate_price
from rayward.core.plan import ActionFailure, ActionFailures
from rayward.core.pods.actions import CrashRecord
from rayward.core.pods.devices import DeviceObjects
from rayward.core.pods.records import parse_int
from rayward.core.pods.scheduling import tolerates_taint
from rayward.core.pods.sizes import find_pod_size, format_size_key, sum_price_factors
from rayward.core.policy import EffectivePolicy
from rayward.core.quota.amounts import NO_AMOUNTS, Amounts, build_pod_amounts
from rayward.core.quota.types import QuotaAllocation
from rayward.core.ray.state import ClusterResourceState, ObservedRayState
from rayward.core.records import RecordError, decode_json_annotation
from rayward.core.scaling.idle_history import IdleHistory
from rayward.core.scaling.node_hints import NodeHints
from rayward.core.scaling.replica import Replica, build_replica
from rayward.core.scaling.usage import NANOS_PER_UNIT, AdmissionSample, PodRequests, predict_requests, sum_requests
from rayward.core.settings import Settings

# Stands for an unknown GPU count. It exceeds any limit, and is finite for the solver.
_UNKNOWN_AMOUNT = 1e12
QUOTA_LIMIT_PREFIX = "quota/"
"""Distinguishes a quota's limit from the policy's limit on the same resource."""


class GroupTemplate(Struct, frozen=True, kw_only=True):
    """The per-pod values derived from a group's spec."""

    resources: frozendict[str, float] = frozendict()
    first_host_resources: frozendict[str, float] = frozendict()
    labels: frozendict[str, str] = frozendict()
    missing_labels: frozenset[str] = frozenset()
    """The labels that Ray usually adds, but that the group's workers did not register."""
    undeclared: UndeclaredShape = UndeclaredShape()
    """What the workers may register in addition. Empty once one has been observed."""
    request_nanos: frozendict[str, int] = frozendict()
    """Kubernetes requests in billionths, so that sums are exact."""
    claims: tuple[PodClaim, ...] = ()
    gpu_type: str = ""
    template_hash: str = ""

    @property
    def requests(self) -> dict[str, float]:
        return {name: nanos / NANOS_PER_UNIT for name, nanos in self.request_nanos.items()}

    def predict_requests(self, admitted_pods: Iterable[Pod], devices: DeviceObjects) -> PodRequests:
        return predict_requests(self.request_nanos, self.claims, self.template_hash, admitted_pods, devices)


class WorkerGroup(Struct, frozen=True, kw_only=True):
    """A worker group as observed, before any stage has run."""

    name: str
    spec: WorkerGroupSpec
    index: int | None
    """The index in `workerGroupSpecs`, or None for a group that was removed from the spec and still has pods."""
    template: GroupTemplate
    host_count: int
    """Pods per replica."""
    price: float
    """The hourly price of the next pod."""
    next_requests: PodRequests
    pod_usage: frozendict[str, float]
    """What the next pod consumes of each cluster limit."""
    total_requests: PodRequests
    total_usage: frozendict[str, float]
    """What `pods` consume of each cluster limit. A shared claim counts in the first group that has it."""
    admission_sample: AdmissionSample | None
    inactive_reason: str
    """The reason that the group must have no workers, or an empty string."""
    pods: tuple[Pod, ...]
    replicas: tuple[Replica, ...]
    unowned_pod_count: int
    registered_shape: RegisteredShape | None = None
    """The record with which `template` has been corrected, if any."""
    quota_amounts: Amounts = NO_AMOUNTS
    """What the next pod uses of a quota. Empty if none applies."""
    enlarged_pods: tuple[Pod, ...] = ()
    """Those of `pods` that are larger than the template."""
    enlarged_samples: Mapping[str, AdmissionSample] = frozendict()
    """The admission samples by `size_key`."""
    size_annotations: frozendict[str, str] = frozendict()
    """The annotations of the next pod, in a copy of the group whose next pod is enlarged."""
    upgrade_size: int | None = None
    """The replicas that a RayService's rolling upgrade assigns. It replaces `minReplicas` and `replicas`."""

    @property
    def max_replicas(self) -> int:
        return 0 if self.inactive_reason else self.spec.max_replicas

    @property
    def min_replicas(self) -> int:
        return min(self.spec.min_replicas if self.upgrade_size is None else self.upgrade_size, self.max_replicas)

    @property
    def pod_headroom(self) -> int:
        """Pods that fit under the maximum. Every existing pod counts, whatever its phase and owner."""
        max_pods = min(self.max_replicas * self.host_count, MAX_PODS_PER_GROUP)
        return max(max_pods - len(self.pods) - self.unowned_pod_count, 0)

    @property
    def creation_backoff_key(self) -> str:
        return self.enlarged_creation_backoff_key if self.size_annotations else f"create/workers/{self.name}"

    @property
    def enlarged_creation_backoff_key(self) -> str:
        return f"create/enlarged-workers/{self.name}"

    @property
    def size_key(self) -> str:
        return format_size_key(self.name, self.size_annotations)

    def format_crash_key(self, replica_index: int) -> str:
        return f"{self.name}/{replica_index}"

    def clamp_replicas(self, replica_count: int) -> int:
        return max(self.min_replicas, min(replica_count, self.max_replicas))

    def is_complete(self, replica: Replica) -> bool:
        return len(replica.pods) >= self.host_count

    def has_toleration(self, taint_key: str) -> bool:
        """Return whether the group's new pods can be scheduled on a node with the NoSchedule taint `taint_key`."""
        return tolerates_taint(self.spec.pod_spec, taint_key)


class ScalingInput(Struct, frozen=True, kw_only=True):
    now: float
    cluster: RayCluster
    policy: EffectivePolicy
    settings: Settings
    mode: AutoscalerMode
    head: Pod | None
    head_template: GroupTemplate
    head_requests: PodRequests
    """The sum over the existing heads, or the next head's if there is none."""
    groups: tuple[WorkerGroup, ...]
    pod_count: int
    pod_counts_by_node: frozendict[str, int]
    """The number of non-terminating pods by Kubernetes node name."""
    node_hints: NodeHints
    has_invalid_requests: bool
    """Whether a pod's requests record is undecodable, which makes the usage of the cluster limits unknown."""
    ray: ObservedRayState
    ray_state: ClusterResourceState | None
    """The state from `ray`, or None if it is stale or unknown."""
    head_silent: bool
    """Whether `ray_state` is unknown although the head runs and has responded before. Started workers may be busy."""
    last_ray: ObservedRayState | None
    """The latest state that this operator process received from the current head, however old."""
    failures: ActionFailures
    nodes: Mapping[str, Node | None]
    backoffs: frozendict[str, GroupBackoff]
    shapes: frozendict[str, RegisteredShape]
    idle_histories: frozendict[str, IdleHistory] = frozendict()
    crashes: frozendict[str, CrashRecord]
    timers: frozendict[str, float]
    answers: frozendict[str, tuple[str, ...]]
    """Replica names in a plug-in's order, by `RankingQuery.key`."""
    quota: QuotaAllocation | None = None
    head_quota_amounts: Amounts = NO_AMOUNTS

    def find_creation_failure(self, group: WorkerGroup) -> ActionFailure | None:
        return self.failures.get(group.creation_backoff_key) if self.failures else None


def build_worker_groups(
    context: BuildContext,
    templates: Mapping[str, GroupTemplate],
    unowned_pods: Iterable[Pod],
    ray: ObservedRayState,
    ray_state: ClusterResourceState | None,
    nodes: Mapping[str, Node | None],
    *,
    devices: DeviceObjects,
    samples: Mapping[str, AdmissionSample],
    head_requests: PodRequests,
    quota: QuotaAllocation | None = None,
) -> tuple[WorkerGroup, ...]:
    """Build the groups of the spec in order, followed by the removed groups that still have pods."""
    pods_by_group: dict[str, list[Pod]] = defaultdict(list)
    for pod in context.pods:
        if not pod.head:
            pods_by_group[pod.group].append(pod)
    specs: dict[str, tuple[int | None, WorkerGroupSpec]] = {}
    for spec_index, spec in enumerate(context.cluster.spec.worker_group_specs):
        specs.setdefault(spec.group_name, (spec_index, spec))
    for name in sorted(pods_by_group.keys() - specs.keys()):
        specs[name] = None, WorkerGroupSpec(group_name=name)
    unowned_counts = Counter([pod.group for pod in unowned_pods if not pod.head])
    totals = {name: sum_requests(pods_by_group[name], devices) for name in specs}
    counted_claims = set(head_requests.shared_gpus)
    held_claims = counted_claims.union(*(total.shared_gpus for total in totals.values()))
    groups, upgrade_sizes = [], _decode_upgrade_sizes(context.cluster)
    for name, (index, spec) in specs.items():
        template = templates.get(name) or GroupTemplate()
        suspended = spec.suspend or should_delete_workers(context.cluster)
        pods, sample = pods_by_group[name], samples.get(name)
        if sample and sample.template_hash != template.template_hash:
            sample = None
        enlarged_pods = tuple([pod for pod in pods if well_known.POD_SIZE in pod.metadata.annotations])
        template_pods = [pod for pod in pods if not find_pod_size(pod)] if enlarged_pods else pods
        admitted_pods = [sample.pod, *template_pods] if sample and sample.pod else template_pods
        next_requests = template.predict_requests(admitted_pods, devices)
        fixed_price = context.policy.get_group_policy(name).price_per_hour
        price, pod_usage, quota_amounts = build_pod_usage(
            next_requests, held_claims, fixed_price, template.gpu_type, quota
        )
        price_factor = sum_price_factors(pods) if enlarged_pods else len(pods)
        total_usage = _add_price(totals[name].compute_amounts(counted_claims), fixed_price, price_factor)
        counted_claims.update(totals[name].shared_gpus)
        groups.append(
            WorkerGroup(
                name=name,
                spec=spec,
                index=index,
                template=template,
                host_count=max(spec.num_of_hosts, 1),
                price=price,
                next_requests=next_requests,
                pod_usage=pod_usage,
                total_requests=totals[name],
                total_usage=total_usage,
                admission_sample=sample,
                inactive_reason="was removed from the spec" if index is None else "is suspended" if suspended else "",
                pods=tuple(pods),
                replicas=tuple(
                    build_replica(hosts, template.template_hash, ray, ray_state, nodes)
                    for hosts in _collect_pods_by_replica(pods)
                ),
                unowned_pod_count=unowned_counts[name],
                quota_amounts=quota_amounts,
                enlarged_pods=enlarged_pods,
                enlarged_samples=samples,
                upgrade_size=upgrade_sizes.get(name),
            )
        )
    return tuple(groups)


def _decode_upgrade_sizes(cluster: RayCluster) -> dict[str, int]:
    annotations, model = cluster.metadata.annotations, dict[str, Annotated[int, Meta(ge=0)]]
    try:
        return decode_json_annotation(annotations, well_known.UPGRADE_SIZES, model, cluster.metadata.name) or {}
    except RecordError:  # The RayService overwrites it.
        return {}


def build_pod_usage(
    requests: PodRequests,
    held_claims: Iterable[str],
    fixed_price: float | None,
    gpu_type: str,
    quota: QuotaAllocation | None,
) -> tuple[float, frozendict[str, float], Amounts]:
    """Return the price of a pod with `requests`, what it consumes of each limit, and what it uses of a quota."""
    pod_usage = _add_price(requests.compute_amounts(held_claims), fixed_price, 1)
    price = pod_usage["pricePerHour"]
    if requests.gpu_error:
        pod_usage |= dict.fromkeys(list_gpu_limits(fixed_price), _UNKNOWN_AMOUNT)
    quota_amounts = build_pod_amounts(pod_usage, gpu_type, quota.gpu_types) if quota else NO_AMOUNTS
    if quota_amounts:
        pod_usage |= {QUOTA_LIMIT_PREFIX + name: amount for name, amount in quota_amounts.items()}
    return price, pod_usage, quota_amounts


def list_gpu_limits(fixed_price: float | None) -> tuple[str, ...]:
    """List the limits that depend on a group's GPU count. Without a `fixed_price`, its price is estimated."""
    return ("gpu", "pricePerHour") if fixed_price is None else ("gpu",)


def _add_price(amounts: Mapping[str, float], fixed_price: float | None, factor: float) -> frozendict[str, float]:
    return frozendict(amounts, pricePerHour=estimate_price(amounts) if fixed_price is None else fixed_price * factor)


def should_delete_workers(cluster: RayCluster) -> bool:
    return cluster.metadata.annotations.get(well_known.DELETE_WORKERS) == "true"


def get_host_index(pod: Pod) -> int:
    return parse_int(pod.metadata.labels.get(well_known.HOST_INDEX))


def _collect_pods_by_replica(pods: Iterable[Pod]) -> Iterable[list[Pod]]:
    pods_by_replica: dict[str, list[Pod]] = defaultdict(list)
    for pod in sorted(pods, key=lambda pod: (get_host_index(pod), pod.name)):
        pods_by_replica[pod.replica_name].append(pod)
    return pods_by_replica.values()
