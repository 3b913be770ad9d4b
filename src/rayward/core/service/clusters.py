"""Creates a RayService's RayClusters, compares them with the spec, and updates them in place."""

from collections.abc import Mapping

import msgspec
from msgspec.structs import replace

from rayward.api import kinds, well_known
from rayward.api.cluster import AuthOptions, RayCluster, RayClusterSpec, WorkerGroupSpec
from rayward.api.meta import Manifest
from rayward.core import conditions
from rayward.core.builders import names
from rayward.core.builders.auth import get_inherited_mode, resolve_auth_options
from rayward.core.builders.hashes import OPERATOR_VERSION, compute_spec_hash
from rayward.core.builders.metadata import build_owned_manifest, get_inherited_annotations
from rayward.core.name_conflicts import get_taken_names_annotation
from rayward.core.owned_objects import build_backoff_key
from rayward.core.patches import build_add_operation, build_test_operation, format_annotation_path, patch_object
from rayward.core.plan import Action, Cause, Create, Patch
from rayward.core.records import decode_json_annotation, parse_int_annotation
from rayward.core.service import launch_config, secrets
from rayward.core.service.rolling_record import decode_rolling_record
from rayward.core.service.snapshot import ManagedCluster, ServiceSnapshot
from rayward.core.service.storage_namespace import add_storage_suffix

SPEC_HASH = "ray.io/hash-without-replicas-and-workers-to-delete"
GROUP_COUNT = "ray.io/num-worker-groups"
APPLIED = "rayward.io/applied-in-place"


class _MutableFields(msgspec.Struct, frozen=True):
    """Fields that are updated in place. Only changed values are patched, which preserves direct RayCluster edits."""

    groups: dict[str, Manifest] = msgspec.field(name="groups")
    head_service_annotations: dict[str, str] = msgspec.field(name="head_service_annotations")
    head_service_metadata: Manifest = msgspec.field(name="head_service_metadata")
    suspend: bool = msgspec.field(name="suspend")
    """Never patched, since a queue such as Kueue owns the RayCluster's value. Recorded to detect when it is cleared."""


def matches_spec(snapshot: ServiceSnapshot, managed_cluster: ManagedCluster) -> bool:
    """Return whether `managed_cluster` matches `rayClusterConfig`, apart from fields that are updated in place."""
    spec, annotations = snapshot.service.spec.ray_cluster_config, managed_cluster.cluster.metadata.annotations
    existing_groups_spec = replace(
        spec, worker_group_specs=spec.worker_group_specs[: _get_group_count(managed_cluster)]
    )
    is_unchanged = annotations.get(SPEC_HASH) == _compute_cluster_hash(existing_groups_spec) and _has_same_auth(
        spec, managed_cluster.cluster
    )
    return (
        is_unchanged
        and not _is_suspension_stale(spec, managed_cluster)
        and launch_config.matches_launch_config(snapshot, managed_cluster, _get_group_count(managed_cluster))
    )


def decode_cluster_records(managed_cluster: ManagedCluster) -> None:
    """Raise `RecordError` if an annotation of `managed_cluster` is undecodable."""
    _get_group_count(managed_cluster)
    _decode_applied_fields(managed_cluster)
    decode_rolling_record(managed_cluster.cluster)


def plan_adoption(snapshot: ServiceSnapshot) -> list[Action]:
    """Rewrite the hash annotations of clusters that an operator with a different hash function created."""
    patches: list[Action] = []
    for managed_cluster in filter(None, (snapshot.active, snapshot.pending)):
        annotations, spec = managed_cluster.cluster.metadata.annotations, snapshot.service.spec.ray_cluster_config
        if annotations.get(well_known.OPERATOR_VERSION) != OPERATOR_VERSION:
            new_annotations = _build_hash_annotations(
                spec if _was_current(snapshot, managed_cluster) else managed_cluster.cluster.spec
            )
            new_annotations[APPLIED] = annotations.get(APPLIED) or encode_annotation(_extract_mutable_fields(spec))
            patches.append(
                _plan_cluster_patch(
                    managed_cluster, {"metadata": {"annotations": new_annotations}}, "adopted without a restart"
                )
            )
    return patches


def plan_create_cluster(snapshot: ServiceSnapshot) -> Action:
    service, name = snapshot.service, snapshot.pending_name
    spec = _set_initial_replicas(snapshot, service.spec.ray_cluster_config)
    options, prerequisites = _resolve_auth_options(snapshot, spec), []
    if options and options.mode == "token" and not options.secret_name:
        options, prerequisites = (
            replace(options, secret_name=names.format_token_secret_name(name)),
            secrets.plan_token_secrets(snapshot, name),
        )
    new_annotations = _build_hash_annotations(spec) | {
        APPLIED: encode_annotation(_extract_mutable_fields(service.spec.ray_cluster_config))
    }
    annotations = get_inherited_annotations(service.metadata) | get_taken_names_annotation(service.metadata)
    if snapshot.rolling_limits:
        annotations[well_known.UPGRADE_SIZES] = encode_annotation(build_empty_sizes(spec))
    if snapshot.clusters:
        spec, annotations = add_storage_suffix(spec, annotations, name)
    metadata = {
        "name": name,
        "labels": service.metadata.labels | secrets.build_origin_labels(service),
        "annotations": annotations | new_annotations | launch_config.build_launch_annotations(snapshot),
    }
    body = msgspec.to_builtins(replace(spec, auth_options=options))
    action: Action = Create(
        kind=kinds.RAY_CLUSTER,
        body=build_owned_manifest(kinds.RAY_CLUSTER, kinds.RAY_SERVICE, service.metadata, metadata, spec=body),
        cause=Cause("CreatedRayCluster", f"Created RayCluster {name}"),
        backoff_key=build_backoff_key(kinds.RAY_CLUSTER, name),
        on_failure="FailedToCreateRayCluster",
    )
    for prerequisite in reversed(prerequisites):
        action = replace(prerequisite, follow_up_actions=(action,))
    return action


def edit_in_place(snapshot: ServiceSnapshot, managed_cluster: ManagedCluster) -> list[Action]:
    spec, annotations = snapshot.service.spec.ray_cluster_config, managed_cluster.cluster.metadata.annotations
    desired = _extract_mutable_fields(spec)
    appended = (
        spec.worker_group_specs[_get_group_count(managed_cluster) :] if matches_spec(snapshot, managed_cluster) else ()
    )
    if encode_annotation(desired) == annotations.get(APPLIED) and not appended:
        return []
    applied = _decode_applied_fields(managed_cluster) or desired
    operations = _build_group_operations(managed_cluster.cluster.spec, applied, desired) + _build_service_operations(
        managed_cluster.cluster.spec, applied, desired
    )
    new_annotations = {APPLIED: encode_annotation(desired)}
    if appended:
        operations += _build_append_operations(managed_cluster.cluster, appended)
        new_annotations |= _build_hash_annotations(spec) | launch_config.build_launch_annotations(snapshot)
    operations += [build_add_operation(format_annotation_path(key), value) for key, value in new_annotations.items()]
    return [_plan_cluster_patch(managed_cluster, operations, "edited in place")]


def plan_metadata_update(snapshot: ServiceSnapshot, managed_cluster: ManagedCluster) -> list[Action]:
    update = launch_config.build_metadata_update(snapshot, managed_cluster)
    return (
        [_plan_cluster_patch(managed_cluster, {"metadata": update}, "given the service's metadata")] if update else []
    )


def build_empty_sizes(spec: RayClusterSpec) -> dict[str, int]:
    return {group.group_name: 0 for group in spec.worker_group_specs}


def encode_annotation(value: object) -> str:
    return msgspec.json.encode(value, order="sorted").decode()


def plan_upgrade_annotations(managed_cluster: ManagedCluster, values: Mapping[str, object]) -> list[Action]:
    """Set each annotation in `values` to the JSON of its value, or remove it if that is `None`."""
    stored = managed_cluster.cluster.metadata.annotations
    encoded = {key: None if value is None else encode_annotation(value) for key, value in values.items()}
    if not (changes := {key: value for key, value in encoded.items() if stored.get(key) != value}):
        return []
    patch = _plan_cluster_patch(managed_cluster, {"metadata": {"annotations": changes}}, "resized for the upgrade")
    return [replace(patch, records_event=False)]


def _compute_cluster_hash(spec: RayClusterSpec) -> str:
    head = spec.head_group_spec
    # The presence of `headService` determines whether the head Service has a cluster IP.
    head_service = (
        head.head_service if head.head_service is None else {"spec": head.head_service.get("spec"), "given": True}
    )
    head = replace(head, head_service=head_service)
    return compute_spec_hash(replace(spec, head_group_spec=head, head_service_annotations={}, auth_options=None))


def _build_hash_annotations(spec: RayClusterSpec) -> dict[str, str]:
    return {
        SPEC_HASH: _compute_cluster_hash(spec),
        GROUP_COUNT: str(len(spec.worker_group_specs)),
        well_known.OPERATOR_VERSION: OPERATOR_VERSION,
    }


def _get_group_count(managed_cluster: ManagedCluster) -> int:
    count = parse_int_annotation(
        managed_cluster.cluster.metadata.annotations, GROUP_COUNT, f"RayCluster {managed_cluster.name}"
    )
    return len(managed_cluster.cluster.spec.worker_group_specs) if count is None else count


def _was_current(snapshot: ServiceSnapshot, managed_cluster: ManagedCluster) -> bool:
    """Return whether the previous operator accepted `managed_cluster` for this spec, ignoring webhook mutations."""
    status = snapshot.status
    rejected = any(
        condition.reason.startswith(("ValidationFailed", "InvalidRayService")) for condition in status.conditions
    )
    return (
        status.observed_generation == snapshot.service.metadata.generation
        and managed_cluster.name == (snapshot.pending_name or snapshot.active_name)
        and snapshot.creates_new_clusters
        and not rejected
        and not conditions.is_condition_true(status.conditions, "RollbackInProgress")
    )


def _is_suspension_stale(spec: RayClusterSpec, managed_cluster: ManagedCluster) -> bool:
    """Detect a cluster that an earlier operator created with `suspend`, after that field was cleared in `spec`."""
    applied = (
        _decode_applied_fields(managed_cluster) if managed_cluster.cluster.spec.suspend and not spec.suspend else None
    )
    return applied is not None and applied.suspend


def _has_same_auth(spec: RayClusterSpec, cluster: RayCluster) -> bool:
    """Compare the auth options of `spec` and `cluster`. An unset mode matches any mode."""
    provided, actual = spec.auth_options or AuthOptions(), cluster.spec.auth_options or AuthOptions()
    return provided.mode in ("", actual.mode or "disabled") and provided.secret_name == secrets.get_user_secret_name(
        cluster
    )


def _resolve_auth_options(snapshot: ServiceSnapshot, spec: RayClusterSpec) -> AuthOptions | None:
    settings = snapshot.settings
    if snapshot.active and (mode := get_inherited_mode(snapshot.active.cluster)):
        settings = replace(settings, token_auth_by_default=mode == "token")
    resolved_options = resolve_auth_options(RayCluster(spec=spec), settings, None)
    return msgspec.convert(resolved_options, AuthOptions) if resolved_options else spec.auth_options


def _set_initial_replicas(snapshot: ServiceSnapshot, spec: RayClusterSpec) -> RayClusterSpec:
    """Start a new cluster with the active cluster's worker counts, or with the minimums if it grows in steps."""
    if not snapshot.active or not spec.enable_in_tree_autoscaling:
        return spec
    before = {group.group_name: group.replicas for group in snapshot.active.cluster.spec.worker_group_specs}

    def compute_replicas(group: WorkerGroupSpec) -> int:
        desired = (
            0
            if snapshot.upgrade_options or snapshot.rolling_limits
            else max(group.replicas, before.get(group.group_name, 0))
        )
        return min(max(desired, group.min_replicas), group.max_replicas)

    return replace(
        spec,
        worker_group_specs=tuple(replace(group, replicas=compute_replicas(group)) for group in spec.worker_group_specs),
    )


def _extract_mutable_fields(spec: RayClusterSpec) -> _MutableFields:
    return _MutableFields(
        groups={
            group.group_name: {
                "minReplicas": group.min_replicas,
                "maxReplicas": group.max_replicas,
                "suspend": group.suspend,
            }
            | ({} if spec.enable_in_tree_autoscaling else {"replicas": group.replicas})
            for group in spec.worker_group_specs
        },
        head_service_annotations=spec.head_service_annotations,
        head_service_metadata=(spec.head_group_spec.head_service or {}).get("metadata") or {},
        suspend=spec.suspend,
    )


def _decode_applied_fields(managed_cluster: ManagedCluster) -> _MutableFields | None:
    return decode_json_annotation(
        managed_cluster.cluster.metadata.annotations, APPLIED, _MutableFields, f"RayCluster {managed_cluster.name}"
    )


def _build_group_operations(actual: RayClusterSpec, applied: _MutableFields, desired: _MutableFields) -> list[Manifest]:
    operations = []
    for index, group in enumerate(actual.worker_group_specs):
        before, after = applied.groups.get(group.group_name, {}), desired.groups.get(group.group_name, {})
        edited = {field for field, value in after.items() if before.get(field) != value}
        if edited & {"minReplicas", "maxReplicas"}:  # Patch both, so that minReplicas never exceeds maxReplicas.
            edited |= {"minReplicas", "maxReplicas"}
        if edited:
            path = f"/spec/workerGroupSpecs/{index}"
            operations.append(build_test_operation(f"{path}/groupName", group.group_name))
            operations += [build_add_operation(f"{path}/{field}", after[field]) for field in sorted(edited)]
    return operations


def _build_service_operations(
    actual: RayClusterSpec, applied: _MutableFields, desired: _MutableFields
) -> list[Manifest]:
    operations = []
    if applied.head_service_annotations != desired.head_service_annotations:
        operations.append(build_add_operation("/spec/headServiceAnnotations", desired.head_service_annotations))
    if (
        applied.head_service_metadata != desired.head_service_metadata
        and actual.head_group_spec.head_service is not None
    ):
        operations.append(
            build_add_operation("/spec/headGroupSpec/headService/metadata", desired.head_service_metadata)
        )
    return operations


def _build_append_operations(cluster: RayCluster, groups: tuple[WorkerGroupSpec, ...]) -> list[Manifest]:
    existing_names = {group.group_name for group in cluster.spec.worker_group_specs}
    added = [msgspec.to_builtins(group) for group in groups if group.group_name not in existing_names]
    # The precondition prevents a retry after a lost response from appending the groups twice.
    precondition = build_test_operation(format_annotation_path(SPEC_HASH), cluster.metadata.annotations[SPEC_HASH])
    if not existing_names:
        return [precondition, build_add_operation("/spec/workerGroupSpecs", added)]
    return [precondition, *(build_add_operation("/spec/workerGroupSpecs/-", group) for group in added)]


def _plan_cluster_patch(managed_cluster: ManagedCluster, body: Manifest | list[Manifest], outcome: str) -> Patch:
    return patch_object(
        kinds.RAY_CLUSTER,
        managed_cluster.cluster.metadata,
        body,
        cause=Cause("UpdatedRayCluster", f"RayCluster {managed_cluster.name} was {outcome}"),
        backoff_key=build_backoff_key(kinds.RAY_CLUSTER, managed_cluster.name),
        on_failure="FailedToUpdateRayCluster",
    )
