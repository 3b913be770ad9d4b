"""Decides when a rolling upgrade starts, how many steps it has, and whether its first step has failed."""

import math
from collections.abc import Mapping

from rayward.api.pod import Pod
from rayward.api.policy import Fallback, ServiceUpgrade
from rayward.core.pods.diagnosis import diagnose_pod
from rayward.core.ray.serve import ServeDeployment
from rayward.core.service import applied_config
from rayward.core.service.desired_config import compute_desired_config
from rayward.core.service.prescaling import count_running_replicas
from rayward.core.service.readiness import find_blocker, has_failed
from rayward.core.service.rolling_record import MAX_STEP_COUNT, RollingRecord
from rayward.core.service.snapshot import ManagedCluster, ServiceSnapshot

# Bounds the wait for the first step: an application may need a worker to be built, or the old cluster may be broken.
_PREPARATION_TIMEOUT_SECONDS = 120
# The kubelet retries a failed image pull or a crashed container several times within this time.
_STALL_SECONDS = Fallback().unschedulable_seconds


def is_pending_prepared(snapshot: ServiceSnapshot, pending: ManagedCluster) -> bool:
    """Return whether `pending` has built its applications. A wrong image or import path thus costs no capacity."""
    desired = compute_desired_config(snapshot, pending, pending)
    if not desired or not applied_config.is_config_applied(snapshot, pending, desired) or has_failed(pending):
        return False
    is_built = all(application.deployments for application in (pending.applications or {}).values())
    return is_built or not is_preparing(snapshot, pending)


def is_preparing(snapshot: ServiceSnapshot, pending: ManagedCluster) -> bool:
    return pending.head is None or snapshot.now < get_preparation_deadline(pending)


def get_preparation_deadline(pending: ManagedCluster) -> float:
    head = pending.head
    return (head.ray_started_at or head.metadata.created_at) + _PREPARATION_TIMEOUT_SECONDS if head else 0.0


def build_rolling_record(snapshot: ServiceSnapshot, active: ManagedCluster, limits: ServiceUpgrade) -> RollingRecord:
    applications, recorded = active.applications or {}, applied_config.decode_applied_config(snapshot, active)
    running = count_running_replicas(applications, recorded.config if recorded else {})
    workers = [pod for pod in active.pods if not (pod.head or pod.terminating)]
    deployments = [deployment for entry in applications.values() for deployment in entry.deployments.values()]
    step_count, hosts = _count_steps(deployments, {pod.ip: pod for pod in workers})
    return RollingRecord(
        step_count=step_count,
        replicas={
            name: {
                key: max(running[name][key] if deployment.autoscaling else 0, deployment.min_replicas)
                for key, deployment in application.deployments.items()
            }
            for name, application in applications.items()
        },
        workers={
            group.group_name: count_worker_replicas([pod for pod in workers if pod.group == group.group_name])
            for group in active.cluster.spec.worker_group_specs
        },
        released_groups=tuple(sorted({pod.group for pod in hosts or workers})),
        started_at=int(snapshot.now),
        limits=limits,
    )


def count_worker_replicas(pods: list[Pod]) -> int:
    return len({pod.replica_name for pod in pods})


def describe_first_step_failure(
    snapshot: ServiceSnapshot, pending: ManagedCluster, record: RollingRecord, limits: ServiceUpgrade, progress: str
) -> str:
    """Describe why the first step of `pending` cannot become healthy. `progress` is what the upgrade waits for."""
    desired = compute_desired_config(snapshot, pending, pending)
    blocker = find_blocker(snapshot, pending, desired)
    if blocker and blocker.reason == "ApplicationFailed":
        return blocker.message
    for pod in pending.pods:
        is_overdue = pod.ended or snapshot.now >= pod.metadata.created_at + _STALL_SECONDS
        if pod.node and not pod.ready and is_overdue and (diagnosis := diagnose_pod(pod)).stalled:
            return f"Pod {pod.name} {diagnosis.clause}"
    if snapshot.now >= record.started_at + limits.progress_deadline_seconds:
        timeout = f"It was not ready within progressDeadlineSeconds ({limits.progress_deadline_seconds:,})"
        return ". ".join(filter(None, (timeout, blocker.message if blocker else progress)))
    return ""


def _count_steps(deployments: list[ServeDeployment], workers_by_ip: Mapping[str, Pod]) -> tuple[int, list[Pod]]:
    """Count the worker replicas that host the main deployment, and return their pods too.

    The main deployment is the one on most workers, among those that use accelerators if there are any.
    """

    def list_hosts(deployment: ServeDeployment) -> list[Pod]:
        return [workers_by_ip[ip] for ip in deployment.node_ips if ip in workers_by_ip]

    def compute_rank(deployment: ServeDeployment) -> tuple[bool, int, int]:
        host_count = count_worker_replicas(list_hosts(deployment))
        return bool(host_count) and deployment.uses_accelerators, host_count, deployment.running

    main = max(deployments, key=compute_rank, default=ServeDeployment())
    hosts = list_hosts(main)
    max_count = min(count_worker_replicas(hosts) or main.running or 1, MAX_STEP_COUNT)
    # `target_capacity` ignores gangs, so every step has to be a whole number of them.
    gang_count = math.gcd(*(entry.running // entry.gang_size for entry in deployments if entry.gang_size > 1))
    return next(count for count in range(max_count, 0, -1) if gang_count % count == 0), hosts
