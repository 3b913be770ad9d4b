"""Deletes a retired cluster once its requests finish, between the deletion delay and the drain timeout."""

from typing import NamedTuple

from rayward.api import kinds
from rayward.api.meta import Unstructured, to_timestamp
from rayward.core.owned_objects import build_backoff_key, plan_delete_owned
from rayward.core.patches import patch_object
from rayward.core.plan import Action, Cause, Delete, Patch
from rayward.core.ray.serve import DrainJob, StartDrainJob
from rayward.core.records import parse_int_annotation
from rayward.core.service.snapshot import ManagedCluster, ServiceSnapshot

RETIRED_AT = "rayward.io/retired-at"
DEFAULT_DELAY_SECONDS = 60


class DrainPlan(NamedTuple):
    actions: list[Action]
    message: str
    requeue_at: float | None = None
    drain_job: str = ""


def delete_cluster(managed_cluster: ManagedCluster, cause: str) -> Delete:
    return plan_delete_owned(kinds.RAY_CLUSTER, Unstructured(metadata=managed_cluster.cluster.metadata), cause)


def build_drain_backoff_key(cluster: str) -> str:
    return f"drain/{cluster}"


def get_retired_at(managed_cluster: ManagedCluster) -> float | None:
    annotations = managed_cluster.cluster.metadata.annotations
    milliseconds = parse_int_annotation(annotations, RETIRED_AT, f"RayCluster {managed_cluster.name}")
    return None if milliseconds is None else milliseconds / 1000


def plan_drain(snapshot: ServiceSnapshot, managed_cluster: ManagedCluster, *, routed: bool) -> DrainPlan:
    if routed:
        return DrainPlan([], f"{managed_cluster.name} is retained while a Service or HTTPRoute routes to it")
    retired_at = get_retired_at(managed_cluster)
    delay = snapshot.service.spec.ray_cluster_deletion_delay_seconds
    not_before = (retired_at or snapshot.now) + (DEFAULT_DELAY_SECONDS if delay is None else delay)
    drain_deadline = not_before + snapshot.drain_seconds
    message = (
        f"{managed_cluster.name} will be deleted when its requests have ended, "
        f"between {_format_time(not_before)} and {_format_time(drain_deadline)}"
    )
    if retired_at is None:
        return DrainPlan([_annotate_retired(managed_cluster, snapshot.now)], message)
    if snapshot.now >= drain_deadline:
        return DrainPlan([_delete_after_timeout(managed_cluster, snapshot.drain_seconds)], message)
    job_id = f"rayward-drain-{int(not_before)}"
    job = (
        managed_cluster.serve_state.drain_job
        if managed_cluster.serve_state and managed_cluster.serve_state.drain_job
        else None
    )
    state = job.state if job and job.id == job_id else None
    if state == "done" or not _may_have_requests(managed_cluster):
        is_due = snapshot.now >= not_before
        deletion: list[Action] = [
            delete_cluster(managed_cluster, "it was replaced, and has no request in flight")
        ] * is_due
        return DrainPlan(deletion, message, None if is_due else not_before, job_id)
    if job and state == "failed":
        return DrainPlan([], _describe_drain_job_failure(managed_cluster, job, drain_deadline), drain_deadline, job_id)
    start_actions: list[Action] = [_start_drain_job(managed_cluster, job_id, not_before)] * (
        state == "absent" and snapshot.drain_seconds > 0
    )
    return DrainPlan(start_actions, message, drain_deadline, job_id)


def _may_have_requests(managed_cluster: ManagedCluster) -> bool:
    """Check for possible in-flight requests. A pod that fails its readiness probe under load may still have some."""
    if (applications := managed_cluster.applications) is not None:
        deployments = [entry for application in applications.values() for entry in application.deployments.values()]
        # A rolling upgrade has already drained a cluster whose capacity is 0.
        has_capacity = managed_cluster.serve_state is not None and managed_cluster.serve_state.target_capacity > 0
        return any(has_capacity or entry.running or entry.stopping for entry in deployments)
    return managed_cluster.head_started or managed_cluster.serving


def _format_time(time: float) -> str:
    return f"{to_timestamp(time):%Y-%m-%dT%H:%M:%SZ}"


def _describe_drain_job_failure(managed_cluster: ManagedCluster, job: DrainJob, drain_deadline: float) -> str:
    return (
        f"{managed_cluster.name} is retained until {_format_time(drain_deadline)}, "
        f"since Ray job {job.id} cannot count its requests: {job.message}"
    )


def _annotate_retired(managed_cluster: ManagedCluster, now: float) -> Patch:
    return patch_object(
        kinds.RAY_CLUSTER,
        managed_cluster.cluster.metadata,
        {"metadata": {"annotations": {RETIRED_AT: str(int(now * 1000))}}},
        cause=Cause("RetiredRayCluster", f"RayCluster {managed_cluster.name} receives no new connections"),
        backoff_key=build_backoff_key(kinds.RAY_CLUSTER, managed_cluster.name),
        on_failure="FailedToUpdateRayCluster",
    )


def _delete_after_timeout(managed_cluster: ManagedCluster, drain_seconds: int) -> Delete:
    timeout_clause = f"its requests had {drain_seconds} s more to end (a RayPolicy's scaleDown.drainSeconds)"
    return delete_cluster(managed_cluster, f"it was replaced, and {timeout_clause}")


def _start_drain_job(managed_cluster: ManagedCluster, job_id: str, not_before: float) -> StartDrainJob:
    return StartDrainJob(
        cluster=managed_cluster.name,
        id=job_id,
        not_before=not_before,
        cause=Cause("DrainingRayCluster", f"Started Ray job {job_id} to drain {managed_cluster.name}"),
        backoff_key=build_drain_backoff_key(managed_cluster.name),
        on_failure="FailedToDrainRayCluster",
    )
