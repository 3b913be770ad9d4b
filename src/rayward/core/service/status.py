"""Builds the status of a running RayService and decides how long its write may be delayed."""

from typing import NamedTuple

from msgspec.structs import replace

from rayward.api import kinds, well_known
from rayward.api.cluster import RayClusterStatus
from rayward.api.duration import parse_timeout
from rayward.api.meta import Condition, to_timestamp
from rayward.api.service import AppStatus, RayServiceStatus, ServeClusterStatus, ServeDeploymentStatus
from rayward.api.validation import Severity, summarize_errors
from rayward.core.cluster_status import mirror_cluster_status
from rayward.core.conditions import SPEC_VALID, ConditionSet, build_invalid_spec_cause, find_condition
from rayward.core.plan import Cause
from rayward.core.records import set_records_condition
from rayward.core.service.readiness import NOT_POLLED
from rayward.core.service.snapshot import ManagedCluster, ServiceSnapshot

TIMED_OUT = "InitializingTimeout"
UPGRADE_BLOCKED = "UpgradeBlocked"
STATUS_DELAY_SECONDS = 3.0
_NO_PROXY_REASON = "ProxiesDisabled"


class StatusInput(NamedTuple):
    endpoints: int
    blocker: Cause | None
    """Why the target cluster is not fully ready to serve."""
    rolling_back: bool = False
    progress: str = ""
    """The progress of the traffic migration during an incremental or rolling upgrade."""
    messages: tuple[str, ...] = ()
    """Messages about retired clusters, unapplied spec changes and routing errors."""
    routing_error: str = ""
    """The error of the last failed write to a Service."""
    upgrade_blocker: Cause | None = None
    """Why the upgrade needs a change by the user."""
    is_upgrade_observed: bool = True
    """False while `upgrade_blocker` cannot be determined."""


def has_timed_out(snapshot: ServiceSnapshot) -> bool:
    ready = find_condition(snapshot.status.conditions, "Ready")
    return ready is not None and ready.reason == TIMED_OUT


def get_initializing_deadline(snapshot: ServiceSnapshot) -> float | None:
    ready = find_condition(snapshot.status.conditions, "Ready")
    timeout = snapshot.service.metadata.annotations.get(well_known.INITIALIZING_TIMEOUT)
    if not timeout or not ready or ready.reason != "Initializing" or not snapshot.can_apply_spec:
        return None
    # Add one second because the stored timestamp is truncated to whole seconds.
    return ready.last_transition_time.timestamp() + 1 + parse_timeout(timeout)


def build_timeout_status(snapshot: ServiceSnapshot) -> tuple[RayServiceStatus, list[Cause]]:
    metadata, stored = snapshot.service.metadata, snapshot.status.conditions
    conditions, events = ConditionSet(stored, metadata.generation, snapshot.now), []
    if not has_timed_out(snapshot) and (ready := conditions.get("Ready")):
        message = (
            f"RayService failed to become ready within the configured timeout of "
            f"{metadata.annotations[well_known.INITIALIZING_TIMEOUT]}. "
            f"Suspend and resume it, or recreate it, to try again. Last status: {ready.message}"
        )
        conditions.set("Ready", False, Cause(TIMED_OUT, message))
        conditions.remove("ApplicationsReady")
        events.append(Cause("RayServiceInitializingTimeout", message, warning=True))
    events += set_records_condition(conditions, list(snapshot.record_errors.values()))
    status = RayServiceStatus(conditions=conditions.to_tuple(), observed_generation=metadata.generation)
    return set_last_update_time(snapshot, status), events


def build_service_status(snapshot: ServiceSnapshot, status_input: StatusInput) -> tuple[RayServiceStatus, list[Cause]]:
    conditions = ConditionSet(snapshot.status.conditions, snapshot.service.metadata.generation, snapshot.now)
    events = _set_spec_condition(snapshot, conditions)
    events += set_records_condition(conditions, list(snapshot.record_errors.values()))
    blocker, previous = status_input.blocker, conditions.get("ApplicationsReady")
    if blocker is NOT_POLLED and previous and previous.observed_generation == snapshot.service.metadata.generation:
        blocker = Cause(previous.reason, previous.message) if previous.status != "True" else None
    if snapshot.active_name or snapshot.pending_name:
        running = Cause("ApplicationsRunning", "Every application runs with the replicas that it needs")
        conditions.set("ApplicationsReady", blocker is None, blocker or running)
        if blocker and blocker.warning and (previous is None or previous.reason != blocker.reason):
            events.append(blocker)
    blocker_message = blocker.message if blocker else ""
    _set_ready_condition(snapshot, conditions, status_input.endpoints, status_input.routing_error or blocker_message)
    events += _set_upgrade_conditions(snapshot, conditions, status_input, blocker_message)
    events += _set_blocked_condition(snapshot, conditions, status_input)
    status = RayServiceStatus(
        service_status="Running" if (ready := conditions.get("Ready")) and ready.status == "True" else "",
        conditions=conditions.to_tuple(),
        num_serve_endpoints=status_input.endpoints,
        active_service_status=_build_serve_cluster_status(snapshot.status.active_service_status, snapshot.active),
        pending_service_status=_build_serve_cluster_status(snapshot.status.pending_service_status, snapshot.pending),
        observed_generation=snapshot.service.metadata.generation,
    )
    return status, events


def set_last_update_time(snapshot: ServiceSnapshot, status: RayServiceStatus) -> RayServiceStatus:
    """Set `lastUpdateTime` on `status` if it differs from the stored status."""
    comparable = replace(status, last_update_time=snapshot.status.last_update_time)
    return comparable if comparable == snapshot.status else replace(status, last_update_time=to_timestamp(snapshot.now))


def compute_status_delay(stored: RayServiceStatus, status: RayServiceStatus) -> float:
    """Return 0 if a field that clients wait on changed. Changes to messages and counts are batched."""
    return STATUS_DELAY_SECONDS if _get_significant_fields(stored) == _get_significant_fields(status) else 0.0


def _get_significant_fields(status: RayServiceStatus) -> object:
    condition_states = [
        (condition.type, condition.status, condition.type == "ApplicationsReady" or condition.reason)
        for condition in status.conditions
    ]
    return status.observed_generation, condition_states


def _set_spec_condition(snapshot: ServiceSnapshot, conditions: ConditionSet) -> list[Cause]:
    errors = snapshot.blocking_errors
    reported_errors = errors or [
        error for error in snapshot.validation_errors if error.severity is not Severity.WARNING
    ]
    if not reported_errors:
        warnings = summarize_errors(snapshot.validation_errors)
        conditions.set(SPEC_VALID, True, Cause("Valid", warnings or "The spec is valid"))
        return []
    suffix = " This spec is not applied, and the existing clusters keep running." * bool(
        errors and snapshot.active_name
    )
    cause = build_invalid_spec_cause(kinds.RAY_SERVICE, reported_errors, suffix)
    return [cause] * conditions.set(SPEC_VALID, False, cause)


def _set_ready_condition(
    snapshot: ServiceSnapshot, conditions: ConditionSet, endpoints: int, blocker_message: str
) -> None:
    previous = conditions.get("Ready")
    reason = previous.reason if previous else "Initializing"
    if endpoints:
        conditions.set("Ready", True, Cause("NonZeroServeEndpoints", "The serve Service has ready endpoints"))
    elif _is_ready_without_proxy(snapshot, previous):
        conditions.set("Ready", True, Cause(_NO_PROXY_REASON, "The applications run, and proxy_location is Disabled"))
    elif snapshot.blocking_errors:
        conditions.set("Ready", False, Cause("ValidationFailed", summarize_errors(snapshot.blocking_errors)))
    elif reason == "Initializing" or (reason == "ValidationFailed" and not snapshot.active_name):
        if reason != "Initializing":
            conditions.remove("Ready")  # Time spent with an invalid spec does not count towards the timeout.
        conditions.set(
            "Ready", False, Cause("Initializing", blocker_message or "Waiting for the serve Service's endpoints")
        )
    else:
        message = ". ".join(filter(None, ("The serve Service has no ready endpoint", blocker_message)))
        conditions.set("Ready", False, Cause("ZeroServeEndpoints", message))


def _is_ready_without_proxy(snapshot: ServiceSnapshot, previous: Condition | None) -> bool:
    active = snapshot.active
    if active is None or active.has_proxies or not active.head_started:
        return False
    if active.serve_state is None:
        return previous is not None and previous.reason == _NO_PROXY_REASON
    applications = (active.applications or {}).values()
    return any(deployment.running for entry in applications for deployment in entry.deployments.values())


def _set_upgrade_conditions(
    snapshot: ServiceSnapshot, conditions: ConditionSet, status_input: StatusInput, blocker_message: str
) -> list[Cause]:
    active, pending, ready = snapshot.active_name, snapshot.pending_name, conditions.get("Ready")
    record, upgrade_blocker = snapshot.rolling_record, status_input.upgrade_blocker
    has_failed = bool(record and record.failure)
    rolling_back = status_input.rolling_back and not (record and record.reverted)
    details = ". ".join(
        filter(None, (status_input.progress, upgrade_blocker.message if upgrade_blocker else blocker_message))
    )
    if active and pending:
        direction = f"Going back from {pending} to {active}" if rolling_back else f"Moving from {active} to {pending}"
        cause = Cause("BothActivePendingClustersExist", ". ".join(filter(None, (direction, details))))
        conditions.set("UpgradeInProgress", True, cause)
    elif active:
        cause = Cause("NoPendingCluster", ". ".join((f"RayCluster {active} serves", *status_input.messages)))
        conditions.set("UpgradeInProgress", False, cause)
    elif ready and ready.reason in ("Initializing", "ValidationFailed"):
        conditions.set("UpgradeInProgress", False, Cause("Initializing", "No cluster has served yet"))
    else:
        conditions.set("UpgradeInProgress", None, Cause("NoActiveCluster", "The active cluster was deleted"))
    if not rolling_back:
        conditions.remove("RollbackInProgress")
        return []
    previous_rollback = conditions.get("RollbackInProgress")
    cause = Cause(
        "DesiredClusterSpecChanged", f"The spec no longer describes {pending}, so traffic returns to {active}"
    )
    if has_failed:
        cause = Cause("FirstStepFailed", f"{pending} did not become healthy, so its capacity returns to {active}")
    conditions.set("RollbackInProgress", True, cause)
    return [] if previous_rollback and previous_rollback.status == "True" else [cause]


def _set_blocked_condition(
    snapshot: ServiceSnapshot, conditions: ConditionSet, status_input: StatusInput
) -> list[Cause]:
    """Set UpgradeBlocked. It keeps its reason until the upgrade ends, so that an intermittent cause has one event."""
    previous, blocker = conditions.get(UPGRADE_BLOCKED), status_input.upgrade_blocker
    if not (snapshot.active_name and snapshot.pending_name):
        conditions.remove(UPGRADE_BLOCKED)
    elif blocker:
        conditions.set(UPGRADE_BLOCKED, True, blocker)
        return [] if previous and previous.reason == blocker.reason else [blocker]
    elif previous and status_input.is_upgrade_observed:
        conditions.set(UPGRADE_BLOCKED, False, Cause(previous.reason, "The upgrade is no longer blocked"))
    return []


def _build_serve_cluster_status(
    stored: ServeClusterStatus, managed_cluster: ManagedCluster | None
) -> ServeClusterStatus:
    if managed_cluster is None:
        return replace(stored, application_statuses={}, ray_cluster_status=RayClusterStatus())
    applications = {
        name: AppStatus(
            status=application.status,
            message=application.message,
            serve_deployment_statuses={
                deployment_name: ServeDeploymentStatus(status=deployment.status, message=deployment.message)
                for deployment_name, deployment in application.deployments.items()
            },
        )
        for name, application in (managed_cluster.applications or {}).items()
    }
    not_polled = managed_cluster.head_started and managed_cluster.serve_state is None
    return replace(
        stored,
        application_statuses=stored.application_statuses if not_polled else applications,
        ray_cluster_status=mirror_cluster_status(managed_cluster.cluster.status, stored.ray_cluster_status),
    )
