"""Builds a RayJob's RayCluster, head Service and gang scheduling objects."""

from functools import partial

import msgspec
from msgspec.structs import replace

from rayward.api import kinds, well_known
from rayward.api.cluster import RayCluster, RayClusterSpec
from rayward.api.job import RayJob
from rayward.api.job_states import SubmissionMode
from rayward.api.meta import Manifest, ObjectMeta
from rayward.core.builders import names, services
from rayward.core.builders.auth import resolve_auth_options
from rayward.core.builders.batch_scheduler import build_pod_groups, build_task_group_annotations
from rayward.core.builders.metadata import build_owned_manifest, get_inherited_annotations
from rayward.core.builders.ports import get_dashboard_port
from rayward.core.job import submitter
from rayward.core.job.snapshot import JobSnapshot
from rayward.core.name_conflicts import can_rename, get_taken_names_annotation, list_conflicts, plan_renames
from rayward.core.owned_objects import DesiredObject, plan_apply, plan_prune
from rayward.core.plan import Action, Cause, Create


def plan_create_cluster(snapshot: JobSnapshot) -> list[Action]:
    spec, name = _build_cluster_spec(snapshot), snapshot.job.status.ray_cluster_name
    if spec is None or snapshot.cluster:
        return []
    creation = Create(
        kind=kinds.RAY_CLUSTER,
        body=_build_cluster(snapshot, name, spec),
        cause=Cause("CreatedRayCluster", f"Created RayCluster {name}"),
        backoff_key="cluster",
        on_failure="FailedToCreateRayCluster",
    )
    return [creation]


def plan_job_renames(snapshot: JobSnapshot) -> list[Action]:
    """Give alternative names to the job's objects whose names are taken. The status names its cluster."""
    metadata = snapshot.job.metadata
    keys = [
        conflict.key
        for conflict in list_conflicts(snapshot.failures)
        if conflict.kind != kinds.RAY_CLUSTER and can_rename(conflict, kinds.RAY_JOB, metadata)
    ]
    return plan_renames(kinds.RAY_JOB, metadata, keys, snapshot.failures)


def get_dashboard_address(snapshot: JobSnapshot, cluster: RayCluster) -> str:
    user_ports = ((cluster.spec.head_group_spec.head_service or {}).get("spec") or {}).get("ports") or ()
    port = next(
        (service_port.get("port") for service_port in user_ports if service_port.get("name") == "dashboard"), None
    )
    return (
        f"{names.get_head_host(cluster, snapshot.settings.cluster_domain)}:{port or get_dashboard_port(cluster.spec)}"
    )


def plan_head_service(snapshot: JobSnapshot) -> list[Action]:
    """Apply the Service that gives the current attempt's head a stable name."""
    if snapshot.owned_cluster is None:
        return []
    body = services.build_head_service(kinds.RAY_JOB, snapshot.job.metadata, snapshot.owned_cluster, snapshot.settings)
    desired = services.filter_patchable([DesiredObject(kind=kinds.SERVICE, body=body)], snapshot.owned_objects)
    return plan_apply(desired, snapshot.owned_objects) + plan_prune(
        desired, snapshot.owned_objects, [kinds.SERVICE], partial(names.is_original, snapshot.job.metadata)
    )


def plan_pod_group(snapshot: JobSnapshot) -> list[Action]:
    scheduler = snapshot.settings.batch_scheduler
    if not scheduler or not (
        spec := snapshot.owned_cluster.spec if snapshot.owned_cluster else _build_cluster_spec(snapshot)
    ):
        return []
    desired = build_pod_groups(
        scheduler, kinds.RAY_JOB, snapshot.job.metadata, spec, _build_submitter_pod_spec(snapshot, spec)
    )
    return plan_apply(desired, snapshot.owned_objects)


def plan_pod_group_release(snapshot: JobSnapshot) -> list[Action]:
    emptied = build_pod_groups(snapshot.settings.batch_scheduler, kinds.RAY_JOB, snapshot.job.metadata, None)
    return plan_apply(
        (pod_group for pod_group in emptied if pod_group.key in snapshot.owned_objects), snapshot.owned_objects
    )


def _build_cluster_spec(snapshot: JobSnapshot) -> RayClusterSpec | None:
    spec = None if snapshot.spec.cluster_selector else snapshot.spec.ray_cluster_spec
    if spec is None or snapshot.spec.submission_mode != SubmissionMode.SIDECAR:
        return spec
    head = spec.head_group_spec
    containers = [*head.pod_spec["containers"], submitter.build_sidecar(snapshot, spec)]
    template = head.template | {"spec": head.pod_spec | {"containers": containers, "restartPolicy": "Never"}}
    return replace(spec, head_group_spec=replace(head, template=template))


def build_cluster_labels(job: RayJob) -> dict[str, str]:
    return job.metadata.labels | {
        well_known.ORIGIN_NAME: job.metadata.name,
        well_known.ORIGIN_KIND: kinds.RAY_JOB.name,
        well_known.SUBMISSION_MODE: job.spec.submission_mode,
    }


def build_cluster_metadata(snapshot: JobSnapshot, spec: RayClusterSpec) -> Manifest:
    """Build the labels and the annotations of the job's cluster."""
    owner = snapshot.job.metadata
    annotations = get_inherited_annotations(owner) | get_taken_names_annotation(owner)
    annotations |= build_task_group_annotations(
        snapshot.settings.batch_scheduler, owner, spec, _build_submitter_pod_spec(snapshot, spec)
    )
    if snapshot.spec.submission_mode == SubmissionMode.SIDECAR:
        annotations[well_known.NO_HEAD_RESTART] = "true"
    return {"labels": build_cluster_labels(snapshot.job), "annotations": annotations}


def _build_cluster(snapshot: JobSnapshot, name: str, spec: RayClusterSpec) -> Manifest:
    owner, metadata = snapshot.job.metadata, {"name": name} | build_cluster_metadata(snapshot, spec)
    body = msgspec.to_builtins(spec)
    if auth_options := resolve_auth_options(
        RayCluster(metadata=ObjectMeta(name=name), spec=spec), snapshot.settings, None
    ):
        body["authOptions"] = auth_options
    return build_owned_manifest(kinds.RAY_CLUSTER, kinds.RAY_JOB, owner, metadata, spec=body)


def _build_submitter_pod_spec(snapshot: JobSnapshot, spec: RayClusterSpec) -> Manifest | None:
    return (
        submitter.build_pod_template(snapshot, spec)["spec"]
        if snapshot.spec.submission_mode == SubmissionMode.K8S_JOB
        else None
    )
