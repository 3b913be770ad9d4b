"""The limits on a whole cluster: those of its RayPolicy, and what its RayQuotas allow."""

from collections.abc import Iterable, Sequence

from msgspec import Struct

from rayward.api import kinds, well_known
from rayward.api.quantity import parse_quantity
from rayward.core.conditions import is_condition_true
from rayward.core.formatting import format_count, format_list
from rayward.core.packing.limits import RemainingLimits, count_within_limits, subtract_usage
from rayward.core.plan import Cause
from rayward.core.quota.types import QUOTA_LIMIT, QuotaAllocation
from rayward.core.scaling.inputs import QUOTA_LIMIT_PREFIX, ScalingInput, WorkerGroup, list_gpu_limits
from rayward.core.scaling.results import Target


class Reservation(Struct, frozen=True, kw_only=True):
    replica_count: int
    exhausted_limit: str
    """The limit that rejected the other replicas, if any."""
    remaining_limits: RemainingLimits


def compute_remaining_limits(
    inputs: ScalingInput, targets: Sequence[Target], *, only_granted: bool = False
) -> RemainingLimits:
    """Return the limits on new replicas. Without `only_granted`, they include what the quotas are likely to grant."""
    limits, quota = compute_policy_limits(inputs, targets), inputs.quota
    if quota is None or not quota.is_enforced:
        return limits
    allowed = quota.granted if only_granted else quota.available
    quota_limits = frozendict({QUOTA_LIMIT_PREFIX + name: allowed.get(name, 0.0) for name in quota.available})
    for target in targets:
        quota_limits = subtract_usage(quota_limits, target.group.pod_usage, count_missing_hosts(target))
    return limits | {name: max(remaining, 0.0) for name, remaining in quota_limits.items()}


def count_missing_hosts(target: Target) -> int:
    return sum(max(target.group.host_count - len(replica.pods), 0) for replica in target.selection.active)


def is_provisioned(inputs: ScalingInput) -> bool:
    return is_condition_true(inputs.cluster.status.conditions, "RayClusterProvisioned")


def is_starting_job(inputs: ScalingInput) -> bool:
    """Return whether the cluster belongs to a RayJob, or will, which it cannot run until all desired pods are ready."""
    return _is_job_cluster(inputs) and not is_provisioned(inputs)


def count_required_replicas(inputs: ScalingInput, group: WorkerGroup) -> int:
    """Count the replicas that a quota never reclaims, and without which a job does not start."""
    if (inputs.mode == "Off" and _is_job_cluster(inputs)) or (inputs.mode == "Sidecar" and is_starting_job(inputs)):
        return group.clamp_replicas(group.spec.replicas)
    return group.min_replicas


def limit_job_size(inputs: ScalingInput, target: Target, replica_count: int) -> int:
    """Lower the initial `replica_count` of a job's group to what its quotas allow, so that the job can start."""
    quota, head, active_count = inputs.quota, inputs.head, len(target.selection.active)
    if not (quota and quota.is_enforced and quota.is_decided and head and head.ready and is_starting_job(inputs)):
        return replica_count
    limits = frozendict({QUOTA_LIMIT_PREFIX + name: amount for name, amount in quota.available.items()})
    allowed_count = reserve_replicas(limits, target.group, max(replica_count - active_count, 0)).replica_count
    return max(min(replica_count, active_count + allowed_count), target.group.min_replicas)


def compute_policy_limits(inputs: ScalingInput, targets: Iterable[Target]) -> RemainingLimits:
    """Subtract every existing pod, and the missing hosts of every active replica, from the policy's limits."""
    spec = inputs.policy.spec.limits
    if spec is None:
        return frozendict()
    quantities = {"cpu": spec.cpu, "memory": spec.memory, "gpu": spec.gpu, "pricePerHour": spec.price_per_hour}
    limits = frozendict({name: float(parse_quantity(text)) for name, text in quantities.items() if text is not None})
    if inputs.has_invalid_requests:
        # Fail closed: the usage is unknown, so no replica is added. Existing pods keep running.
        return frozendict(dict.fromkeys(limits, 0.0))
    limits = subtract_usage(limits, inputs.head_requests.compute_amounts(), 1)
    for target in targets:
        group = target.group
        missing_count = count_missing_hosts(target)
        limits = subtract_usage(subtract_usage(limits, group.total_usage, 1), group.pod_usage, missing_count)
    limits |= {name: 0.0 for name in limits if _find_usage_error(inputs, name)}
    return frozendict({name: max(remaining, 0.0) for name, remaining in limits.items()})


def reserve_replicas(limits: RemainingLimits, group: WorkerGroup, replica_count: int) -> Reservation:
    """Reserve as many of `replica_count` replicas of `group` as `limits` allows."""
    replica_usage = {name: group.pod_usage.get(name, 0) * group.host_count for name in limits}
    replica_count, exhausted_limit = count_within_limits(limits, replica_usage, replica_count)
    return Reservation(
        replica_count=replica_count,
        exhausted_limit=exhausted_limit,
        remaining_limits=subtract_usage(limits, group.pod_usage, replica_count * group.host_count),
    )


def build_limit_cause(inputs: ScalingInput, group: WorkerGroup, limit_name: str) -> Cause:
    if inputs.quota and limit_name.startswith(QUOTA_LIMIT_PREFIX):
        if error := group.next_requests.gpu_error:
            return Cause(QUOTA_LIMIT, f"its use of a RayQuota cannot be evaluated: {error}")
        return build_quota_cause(inputs.quota)
    if inputs.policy.read_error:
        return Cause("PolicyLimit", inputs.policy.read_error)
    limit = f"limits.{limit_name} (RayPolicy {', '.join(inputs.policy.names)})"
    if inputs.has_invalid_requests:
        return Cause(
            "PolicyLimit", f"{limit} cannot be evaluated: a pod's annotation {well_known.REQUESTS} is undecodable"
        )
    fixed_price = inputs.policy.get_group_policy(group.name).price_per_hour
    next_error = group.next_requests.gpu_error if limit_name in list_gpu_limits(fixed_price) else ""
    if error := next_error or _find_usage_error(inputs, limit_name):
        return Cause("PolicyLimit", f"{limit} cannot be evaluated: {error}")
    return Cause("PolicyLimit", f"one more replica would exceed {limit}")


def build_quota_cause(quota: QuotaAllocation) -> Cause:
    return quota.blocker or Cause(QUOTA_LIMIT, f"it waits for RayQuota {format_list(quota.quota_names)}".rstrip())


def build_max_replicas_cause(target: Target) -> Cause:
    group = target.group
    message = f"it is at maxReplicas ({group.spec.max_replicas:,})"
    active_pod_count = sum(len(replica.pods) for replica in target.selection.active)
    if inactive_pod_count := len(group.pods) + group.unowned_pod_count - active_pod_count:
        pods = format_count(inactive_pod_count, "pod")
        return Cause("MaxReplicasReached", f"{message}, counting {pods} still draining or terminating")
    return Cause("MaxReplicasReached", f"{message}; raise it to add replicas")


def _is_job_cluster(inputs: ScalingInput) -> bool:
    owner = inputs.cluster.metadata.controller
    return owner is not None and owner.kind in (kinds.RAY_JOB.name, kinds.RAY_CLUSTER_TEMPLATE.name)


def _find_usage_error(inputs: ScalingInput, limit_name: str) -> str:
    """Return why the existing pods' usage of `limit_name` is unknown, or an empty string."""
    errors = (
        group.total_requests.gpu_error
        for group in inputs.groups
        if group.total_requests.gpu_error
        and limit_name in list_gpu_limits(inputs.policy.get_group_policy(group.name).price_per_hour)
    )
    return next(errors, inputs.head_requests.gpu_error if limit_name == "gpu" else "")
