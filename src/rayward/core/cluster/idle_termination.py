"""Suspending or deleting a cluster that has had no driver, submitted job or Serve application for its idle timeout."""

from datetime import datetime

from rayward.api import kinds
from rayward.api.meta import to_timestamp
from rayward.core.cluster.snapshot import ClusterSnapshot
from rayward.core.patches import delete_object, patch_object
from rayward.core.plan import Cause
from rayward.core.scaling.results import NO_EFFECTS, Effects

SIDECAR_FINALIZER = "ray.io/idle-termination-cleanup-finalizer"
"""Ray's sidecar adds this finalizer before it deletes its own cluster. The operator must remove it."""


def plan_idle_termination(snapshot: ClusterSnapshot) -> tuple[datetime | None, Effects]:
    """Return since when the cluster has been unused, and the suspension or deletion once the timeout has expired."""
    cluster, drivers = snapshot.cluster, snapshot.ray.drivers
    options = cluster.spec.idle_termination_options
    if options is None or options.timeout_seconds is None:
        return None, NO_EFFECTS
    stored = cluster.status.autoscaler.no_driver_since if cluster.status.autoscaler else None
    if drivers is None or snapshot.fresh_state is None or snapshot.ray.drivers_error:
        return stored, NO_EFFECTS
    driverless = snapshot.ray.driverless_work
    if drivers.ips or (driverless and driverless.exists):
        return None, NO_EFFECTS
    if driverless is None:
        return stored, NO_EFFECTS
    no_driver_since = stored or to_timestamp(snapshot.now)
    if drivers.last_ended_at <= snapshot.now:  # A short driver may have started and ended between two polls.
        no_driver_since = max(no_driver_since, to_timestamp(drivers.last_ended_at))
    deadline = no_driver_since.timestamp() + 1 + options.timeout_seconds
    if snapshot.now < deadline:
        return no_driver_since, Effects(requeue_at=deadline)
    drivers_listed_at = snapshot.ray.observed_at - snapshot.ray.drivers_age_seconds
    if min(drivers_listed_at, driverless.requested_at) < deadline:  # A driver or a job may have started since.
        return no_driver_since, Effects(requeue_at=snapshot.now + 1)
    metadata, message = cluster.metadata, f"no driver, job or Serve application has run for {options.timeout_seconds} s"
    if options.policy == "Delete":
        cause = Cause("DeletedIdleCluster", f"Deleted the cluster: {message}")
        deletion = delete_object(
            kinds.RAY_CLUSTER,
            metadata,
            only_if_unchanged=True,
            cause=cause,
            backoff_key="idle",
            on_failure="FailedToDeleteRayCluster",
        )
        return no_driver_since, Effects(actions=(deletion,))
    suspension = patch_object(
        kinds.RAY_CLUSTER,
        metadata,
        {"metadata": {"resourceVersion": metadata.resource_version}, "spec": {"idleSuspend": True}},
        cause=Cause("SuspendedIdleCluster", f"Suspended the cluster: {message}. Remove spec.idleSuspend to resume"),
        backoff_key="idle",
        on_failure="FailedToUpdateRayCluster",
    )
    return no_driver_since, Effects(actions=(suspension,))
