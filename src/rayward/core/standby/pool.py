"""Keeps `spec.standbyClusters` clusters of a RayClusterTemplate ready."""

import re
from collections.abc import Sequence

import msgspec
from msgspec import Struct

from rayward.api import kinds, well_known
from rayward.api.cluster import RayCluster, RayClusterSpec
from rayward.api.meta import ObjectMeta
from rayward.api.template import STANDBY_READY, RayClusterTemplate, RayClusterTemplateStatus
from rayward.api.validation import FieldError
from rayward.core.builders.hashes import compute_exact_hash
from rayward.core.builders.metadata import build_owned_manifest
from rayward.core.builders.names import truncate_label_value
from rayward.core.conditions import ConditionSet, build_invalid_spec_cause, find_condition, is_condition_true
from rayward.core.ownership import is_orphan, plan_adoption
from rayward.core.patches import delete_object
from rayward.core.plan import Action, ActionFailures, Cause, Create, Plan, find_earliest
from rayward.core.random_source import RandomSource
from rayward.core.settings import Settings
from rayward.core.standby.matching import build_standby_spec, find_ineligibility, is_standby_current, resolve_spec
from rayward.core.standby_marks import STANDBY_HASH, STANDBY_LABEL

MAX_EXPIRY_DELAY_SECONDS = 300
"""How long an expired standby remains while another one starts, so that a pool is not replaced all at once."""
REFILL_DELAY_SECONDS = 5
"""How long after a claim the replacement starts. On a shared node, Ray's start would slow the start of the job."""
_MAX_NAME_PART_LENGTH = 39
_STATUS_DELAY_SECONDS = 0.5
_CREATION_KEY = "standby"


class PoolSnapshot(Struct, frozen=True, kw_only=True):
    template: RayClusterTemplate
    clusters: Sequence[RayCluster] = ()
    """The clusters that the template controls."""
    orphans: Sequence[RayCluster] = ()
    """The clusters of its namespace that were created as standbys and have no owner, as after a restore."""
    claim_times: Sequence[float] = ()
    """When its standbys were last claimed. Losing them only starts their replacements earlier."""
    validation_errors: Sequence[FieldError] = ()
    failures: ActionFailures = frozendict()
    settings: Settings
    random_source: RandomSource
    now: float


def decide_pool(snapshot: PoolSnapshot) -> Plan[RayClusterTemplateStatus]:
    template = snapshot.template
    metadata, desired_count = template.metadata, template.spec.standby_clusters
    if metadata.deletion_timestamp:
        return Plan()
    if adoptions := _plan_adoptions(snapshot):
        return Plan(stages=[adoptions])
    clusters = [cluster for cluster in snapshot.clusters if not cluster.metadata.deletion_timestamp]
    blocker = _find_blocker(snapshot) if desired_count or template.malformed else None
    if blocker or not desired_count:
        reason = "the template keeps no standby clusters"
        status = _build_status(snapshot, [], blocker) if blocker else RayClusterTemplateStatus()
        events = [blocker] if blocker and status != template.status else []
        return Plan(stages=[[_plan_deletion(cluster, reason) for cluster in clusters]], status=status, events=events)
    spec = resolve_spec(template.spec.ray_cluster_spec, snapshot.settings)
    retained, deletions = _select_retained(snapshot, clusters, spec)
    # A deletion fails if a job has claimed the cluster meanwhile. Either way it has left the pool.
    refill_times = [
        due for claimed_at in snapshot.claim_times if (due := claimed_at + REFILL_DELAY_SECONDS) > snapshot.now
    ]
    missing_count = desired_count - len(retained) - len(refill_times)
    creations = [_plan_creation(snapshot, spec, index) for index in range(missing_count)]
    deadlines = (
        _get_expiry(template, cluster) + delay for cluster in retained for delay in (0, MAX_EXPIRY_DELAY_SECONDS)
    )
    return Plan(
        stages=[stage for stage in (deletions, creations) if stage],
        status=_build_status(snapshot, retained, None),
        status_delay_seconds=_STATUS_DELAY_SECONDS,
        requeue_at=find_earliest(*refill_times, *(deadline for deadline in deadlines if deadline > snapshot.now)),
    )


def is_standby_ready(cluster: RayCluster) -> bool:
    status = cluster.status
    return status.state == "ready" and is_condition_true(status.conditions, "Ready")


def build_standby_labels(template: ObjectMeta) -> dict[str, str]:
    """The origin gives the cluster the pods and the network policies of a job's."""
    marks = {well_known.ORIGIN_KIND: kinds.RAY_JOB.name, STANDBY_LABEL: truncate_label_value(template.name)}
    return template.labels | marks


def _find_blocker(snapshot: PoolSnapshot) -> Cause | None:
    template = snapshot.template
    if errors := [error for error in snapshot.validation_errors if error.is_blocking()]:
        return build_invalid_spec_cause(kinds.RAY_CLUSTER_TEMPLATE, errors)
    metadata = ObjectMeta(labels=template.metadata.labels)  # Clusters do not inherit the template's annotations.
    if reason := find_ineligibility(metadata, template.spec.ray_cluster_spec, snapshot.settings):
        return Cause("NotEligible", f"No standby cluster is started, as {reason}", warning=True)
    return None


def _select_retained(
    snapshot: PoolSnapshot, clusters: Sequence[RayCluster], spec: RayClusterSpec
) -> tuple[list[RayCluster], list[Action]]:
    template, now = snapshot.template, snapshot.now
    labels = build_standby_labels(template.metadata)
    retained: list[RayCluster] = []
    expired: list[RayCluster] = []
    deletions: list[Action] = []
    for cluster in sorted(clusters, key=lambda cluster: (cluster.metadata.created_at, cluster.metadata.name)):
        overdue_seconds = now - _get_expiry(template, cluster)
        if not (is_standby_current(cluster, spec) and labels.items() <= cluster.metadata.labels.items()):
            deletions.append(_plan_deletion(cluster, "it differs from the template"))
        elif overdue_seconds >= (MAX_EXPIRY_DELAY_SECONDS if is_standby_ready(cluster) else 0):
            deletions.append(_plan_deletion(cluster, "it has expired"))
        else:
            retained.append(cluster)
            expired += [cluster] * (overdue_seconds >= 0)
    desired_count = template.spec.standby_clusters
    if expired and len(retained) == desired_count and all(map(is_standby_ready, retained)):
        retained.remove(expired[0])
        deletions.append(_plan_deletion(expired[0], "it has expired"))
    retained.sort(key=lambda cluster: (not is_standby_ready(cluster), cluster in expired))
    deletions += [
        _plan_deletion(cluster, "the pool is larger than spec.standbyClusters") for cluster in retained[desired_count:]
    ]
    return retained[:desired_count], deletions


def _get_expiry(template: RayClusterTemplate, cluster: RayCluster) -> float:
    return cluster.metadata.created_at + template.spec.standby_ttl_seconds


def _plan_creation(snapshot: PoolSnapshot, spec: RayClusterSpec, index: int) -> Create:
    owner = snapshot.template.metadata
    # A cluster's name begins a Service's name, which is stricter than a template's.
    name_part = re.sub("[^a-z0-9]+", "-", owner.name)[:_MAX_NAME_PART_LENGTH].strip("-")
    name = f"standby-{name_part}-{snapshot.random_source.derive_suffix(f'standby/{index}')}"
    metadata = {
        "name": name,
        "labels": build_standby_labels(owner),
        "annotations": {STANDBY_HASH: compute_exact_hash(spec)},
    }
    body = msgspec.to_builtins(build_standby_spec(spec))
    return Create(
        kind=kinds.RAY_CLUSTER,
        body=build_owned_manifest(kinds.RAY_CLUSTER, kinds.RAY_CLUSTER_TEMPLATE, owner, metadata, spec=body),
        cause=Cause("CreatedStandbyCluster", f"Created standby RayCluster {name}"),
        backoff_key=_CREATION_KEY,
        on_failure="FailedToCreateRayCluster",
    )


def _plan_deletion(cluster: RayCluster, reason: str) -> Action:
    """The precondition fails once a job has claimed `cluster`."""
    return delete_object(
        kinds.RAY_CLUSTER,
        cluster.metadata,
        only_if_unchanged=True,
        cause=Cause("DeletedStandbyCluster", f"Deleted standby RayCluster {cluster.metadata.name}: {reason}"),
        backoff_key=f"delete/{cluster.metadata.name}",
        on_failure="FailedToDeleteRayCluster",
    )


def _plan_adoptions(snapshot: PoolSnapshot) -> list[Action]:
    owner = snapshot.template.metadata
    return [
        plan_adoption(kinds.RAY_CLUSTER, cluster.metadata, kinds.RAY_CLUSTER_TEMPLATE, owner)
        for cluster in snapshot.orphans
        if is_orphan(cluster.metadata)
        and cluster.metadata.labels.get(STANDBY_LABEL) == truncate_label_value(owner.name)
    ]


def _build_status(
    snapshot: PoolSnapshot, clusters: Sequence[RayCluster], blocker: Cause | None
) -> RayClusterTemplateStatus:
    template = snapshot.template
    unready = [cluster for cluster in clusters if not is_standby_ready(cluster)]
    ready_count, desired_count = len(clusters) - len(unready), template.spec.standby_clusters
    message = f"{ready_count} of {desired_count} standby clusters are ready"
    if failure := snapshot.failures.get(_CREATION_KEY):
        message += f". One cannot be created: {failure.message}"
    elif unready and (ready := find_condition(unready[0].status.conditions, "Ready")):
        message += f". RayCluster {unready[0].metadata.name}: {ready.message}"
    is_ready = blocker is None and ready_count == desired_count
    conditions = ConditionSet(template.status.conditions, template.metadata.generation, snapshot.now)
    conditions.set(STANDBY_READY, is_ready, blocker or Cause(STANDBY_READY if is_ready else "Starting", message))
    return RayClusterTemplateStatus(
        observed_generation=template.metadata.generation,
        conditions=conditions.to_tuple(),
        standby_clusters=len(clusters),
        ready_standby_clusters=ready_count,
    )
