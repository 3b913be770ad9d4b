"""Detects a cluster that a quota or the nodes have no capacity for."""

from rayward.api.meta import Condition
from rayward.api.policy import Fallback
from rayward.api.quota import QUOTA_GRANTED
from rayward.core.pods.diagnosis import diagnose_pod
from rayward.core.quota.types import QUOTA_LIMIT
from rayward.core.service.snapshot import ManagedCluster

# A node autoscaler usually provides a node within this time.
_UNSCHEDULABLE_SECONDS = Fallback().unschedulable_seconds
# A RayQuota may be reclaiming idle workers, and a ResourceQuota still counts pods that terminate.
_QUOTA_SECONDS = 10


def describe_shortage(managed_cluster: ManagedCluster, now: float) -> str:
    """Describe why pods of `managed_cluster` cannot start for lack of capacity, or return an empty string."""
    for condition in _list_quota_conditions(managed_cluster):
        if now >= condition.last_transition_time.timestamp() + _QUOTA_SECONDS:
            return condition.message.rstrip(".")
    for pod in managed_cluster.pods:
        is_overdue = now >= pod.metadata.created_at + _UNSCHEDULABLE_SECONDS
        if is_overdue and pod.unscheduled and not pod.node and "Insufficient" in pod.unscheduled.message:
            return f"Pod {pod.name} {diagnose_pod(pod).clause}"
    return ""


def list_shortage_deadlines(managed_cluster: ManagedCluster) -> list[float]:
    deadlines = [pod.metadata.created_at + _UNSCHEDULABLE_SECONDS for pod in managed_cluster.pods if not pod.ready]
    conditions = _list_quota_conditions(managed_cluster)
    return deadlines + [condition.last_transition_time.timestamp() + _QUOTA_SECONDS for condition in conditions]


def _list_quota_conditions(managed_cluster: ManagedCluster) -> list[Condition]:
    # The API server has no reason code for an exceeded ResourceQuota.
    return [
        condition
        for condition in managed_cluster.cluster.status.conditions
        if (condition.type, condition.reason) in ((QUOTA_GRANTED, QUOTA_LIMIT), ("ScalingLimited", "QuotaExceeded"))
        or (condition.type == "ReplicaFailure" and "exceeded quota" in condition.message)
    ]
