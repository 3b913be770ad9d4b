"""Claims a standby cluster for a new attempt.

A claim changes the cluster's owner, with its resource version as a precondition, so at most one succeeds. Only then
does the status name the cluster. A claimed cluster that the status does not name was never used: the next attempt takes
it, or else it is deleted.
"""

from datetime import UTC, datetime

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from rayward.api import kinds
from rayward.api.cluster import RayCluster, RayClusterSpec
from rayward.api.job import STANDBY_CLAIMED
from rayward.api.job_states import SubmissionMode
from rayward.api.meta import Manifest
from rayward.core.builders.hashes import compute_exact_hash
from rayward.core.conditions import find_condition
from rayward.core.job.owned_objects import build_cluster_metadata
from rayward.core.job.snapshot import JobPlan, JobSnapshot, StandbyPool
from rayward.core.job.submission_record import decode_last_attempt_id
from rayward.core.ownership import build_owner_reference
from rayward.core.patches import delete_object, patch_object
from rayward.core.plan import Cause, Patch
from rayward.core.standby.matching import find_difference, find_ineligibility, is_standby_current, resolve_spec
from rayward.core.standby.pool import is_standby_ready
from rayward.core.standby_marks import CLAIMED_AT, STANDBY_HASH

CLAIM_BACKOFF_KEY = "standby-claim"
_MAX_CLAIM_FAILURES = 3


class StandbyChoice(Struct, frozen=True, kw_only=True):
    claim: Patch | None = None
    """If set, it must be executed before the attempt starts."""
    cluster_name: str = ""
    """The cluster that the job has claimed, or empty for a cold start."""
    cause: Cause | None = None
    """The cause of the condition `STANDBY_CLAIMED`. None if the namespace has no standby clusters."""


def choose_standby(snapshot: JobSnapshot) -> StandbyChoice:
    job_spec = snapshot.spec
    if (
        job_spec.cluster_selector
        or not job_spec.ray_cluster_spec
        or not (snapshot.standby_pools or snapshot.claimed_clusters)
    ):
        return StandbyChoice()
    spec = resolve_spec(job_spec.ray_cluster_spec, snapshot.settings)
    if job_spec.submission_mode == SubmissionMode.SIDECAR:
        return _start_cold("NotEligible", "in SidecarMode the head pod contains the job's submitter")
    if reason := find_ineligibility(snapshot.job.metadata, spec, snapshot.settings):
        return _start_cold("NotEligible", reason)
    spec_hash = compute_exact_hash(spec)
    for cluster in _list_unused_claims(snapshot):
        if cluster.metadata.annotations.get(STANDBY_HASH) == spec_hash:
            name = cluster.metadata.name
            return StandbyChoice(
                cluster_name=name, cause=Cause(STANDBY_CLAIMED, f"It claimed standby RayCluster {name}")
            )
    if not snapshot.standby_pools:
        return StandbyChoice()
    failure = snapshot.failures.get(CLAIM_BACKOFF_KEY)
    if failure and failure.count >= _MAX_CLAIM_FAILURES:
        return _start_cold("ClaimFailed", f"the claim failed: {failure.message}")
    return _choose_from_pools(snapshot, spec)


def is_claim_settled(cluster: RayCluster) -> bool:
    """Return false while a fixed-size `cluster` lacks the workers that its claim added."""
    metadata = cluster.metadata
    if CLAIMED_AT not in metadata.annotations or cluster.spec.enable_in_tree_autoscaling:
        return True
    ready = find_condition(cluster.status.conditions, "Ready")
    return ready is not None and ready.status == "True" and ready.observed_generation == metadata.generation


def delete_unused_claims(snapshot: JobSnapshot, plan: JobPlan) -> JobPlan:
    """Add the deletion of claimed clusters that the status does not name, as after a claim that was applied late."""
    if not (unused := _list_unused_claims(snapshot)):
        return plan
    stored = snapshot.job.status
    # A status that names one of them may have been stored, although its response was lost.
    if (
        plan.status is None
        or plan.status.ray_cluster_name != stored.ray_cluster_name
        or not stored.job_deployment_status
    ):
        return plan
    if any(action.backoff_key == CLAIM_BACKOFF_KEY for stage in plan.stages for action in stage):
        return plan
    deletions = [
        delete_object(
            kinds.RAY_CLUSTER,
            cluster.metadata,
            cause=Cause("DeletedRayCluster", f"Deleted RayCluster {cluster.metadata.name}: the job does not use it"),
            backoff_key="unused-claim",
            on_failure="FailedToDeleteRayCluster",
        )
        for cluster in unused
    ]
    return replace(plan, stages=(*plan.stages, tuple(deletions)))


def _list_unused_claims(snapshot: JobSnapshot) -> list[RayCluster]:
    if not snapshot.claimed_clusters:
        return []
    used_names = snapshot.job.status.ray_cluster_name, decode_last_attempt_id(snapshot.job.metadata).partition("/")[2]
    return [
        cluster
        for cluster in sorted(snapshot.claimed_clusters, key=lambda cluster: cluster.metadata.name)
        if cluster.metadata.name not in used_names and not cluster.metadata.deletion_timestamp
    ]


def _choose_from_pools(snapshot: JobSnapshot, spec: RayClusterSpec) -> StandbyChoice:
    def resolve_pool_spec(pool: StandbyPool) -> RayClusterSpec:
        return resolve_spec(pool.template.spec.ray_cluster_spec, snapshot.settings)

    pools = sorted(snapshot.standby_pools, key=lambda pool: pool.template.metadata.name)
    matching = [pool for pool in pools if compute_exact_hash(resolve_pool_spec(pool)) == compute_exact_hash(spec)]
    if not matching:
        differences = (
            f"from RayClusterTemplate {pool.template.metadata.name} in {find_difference(spec, resolve_pool_spec(pool))}"
            for pool in pools
        )
        return _start_cold("NoMatchingTemplate", f"spec.rayClusterSpec differs {', and '.join(differences)}")
    candidates = [
        candidate
        for pool in matching
        for candidate in pool.candidates
        if is_standby_ready(candidate.cluster)
        and not candidate.cluster.metadata.deletion_timestamp
        and is_standby_current(candidate.cluster, spec)
    ]
    blockers = []
    for candidate in sorted(
        candidates, key=lambda entry: (entry.cluster.metadata.created_at, entry.cluster.metadata.name)
    ):
        cluster, blocker = candidate.cluster, candidate.blocker
        if candidate.is_under_quota and not spec.enable_in_tree_autoscaling and _lacks_workers(cluster, spec):
            blocker = blocker or "a RayQuota must grant its workers together with its head"
        if not blocker:
            return StandbyChoice(claim=_plan_claim(snapshot, cluster, spec))
        blockers.append(blocker)
    if blockers:
        return _start_cold("NotEligible", blockers[0])
    return _start_cold(
        "NoStandbyReady", f"no standby of RayClusterTemplate {matching[0].template.metadata.name} was ready"
    )


def _lacks_workers(cluster: RayCluster, spec: RayClusterSpec) -> bool:
    actual = {group.group_name: group.replicas for group in cluster.spec.worker_group_specs}
    return any(actual.get(group.group_name, 0) < group.replicas for group in spec.worker_group_specs)


def _plan_claim(snapshot: JobSnapshot, cluster: RayCluster, spec: RayClusterSpec) -> Patch:
    metadata, inherited = cluster.metadata, build_cluster_metadata(snapshot, spec)
    claimed_at = datetime.fromtimestamp(snapshot.now, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
    body: Manifest = {
        "metadata": {
            "resourceVersion": metadata.resource_version,
            "ownerReferences": [build_owner_reference(kinds.RAY_JOB, snapshot.job.metadata)],
            "labels": dict.fromkeys(metadata.labels) | inherited["labels"],
            "annotations": inherited["annotations"] | {CLAIMED_AT: claimed_at},
        }
    }
    changes: Manifest = {}
    if _lacks_workers(cluster, spec):
        counts = {group.group_name: group.replicas for group in spec.worker_group_specs}
        changes["workerGroupSpecs"] = [
            replace(group, replicas=max(counts.get(group.group_name, 0), group.replicas))
            for group in cluster.spec.worker_group_specs
        ]
    if spec.idle_termination_options:
        changes["idleTerminationOptions"] = spec.idle_termination_options
    return patch_object(
        kinds.RAY_CLUSTER,
        metadata,
        body | ({"spec": msgspec.to_builtins(changes)} if changes else {}),
        cause=Cause("ClaimedStandbyCluster", f"Claimed standby RayCluster {metadata.name}"),
        backoff_key=CLAIM_BACKOFF_KEY,
        on_failure="FailedToClaimStandbyCluster",
    )


def _start_cold(reason: str, explanation: str) -> StandbyChoice:
    return StandbyChoice(cause=Cause(reason, f"It uses no standby cluster, as {explanation}"))
