"""GCS fault tolerance, with the state in Redis or in RocksDB on a volume."""

from fractions import Fraction
from typing import Literal

import msgspec

from rayward.api import well_known
from rayward.api.cluster import GcsEmbeddedStorage, RayCluster, RedisCredential
from rayward.api.kinds import VOLUME_CLAIM
from rayward.api.meta import Manifest
from rayward.api.quantity import parse_quantity
from rayward.core.builders import names
from rayward.core.builders.containers import build_env_vars, force_env, mount_volume, set_default_env
from rayward.core.builders.metadata import build_cluster_owned_manifest
from rayward.core.name_conflicts import resolve_name
from rayward.core.owned_objects import DesiredObject, OwnedObjects
from rayward.core.patches import patch_object
from rayward.core.plan import Action, Cause

STORAGE_NAMESPACE_ENV = "RAY_external_storage_namespace"

_ROCKSDB_PATH = "/data/gcs"


def get_storage_backend(cluster: RayCluster) -> Literal["", "redis", "rocksdb"]:
    if options := cluster.spec.gcs_fault_tolerance_options:
        return options.backend or "redis"
    return "redis" if cluster.metadata.annotations.get(well_known.FT_ENABLED, "").lower() == "true" else ""


def get_storage_namespace(cluster: RayCluster) -> str:
    options = cluster.spec.gcs_fault_tolerance_options
    from_env = cluster.spec.head_group_spec.ray_env.get(STORAGE_NAMESPACE_ENV, {}).get("value")
    configured = from_env or (options and options.external_storage_namespace)
    return configured or cluster.metadata.annotations.get(well_known.STORAGE_NAMESPACE, cluster.metadata.uid)


def uses_same_storage(cluster: RayCluster, other: RayCluster) -> bool:
    """Return whether `cluster` and `other` keep their state under the same keys of one Redis server."""
    is_redis = get_storage_backend(cluster) == get_storage_backend(other) == "redis"
    return is_redis and _get_storage_location(cluster) == _get_storage_location(other)


def build_redis_flags(cluster: RayCluster) -> dict[str, str]:
    """Build the credential flags of `ray start`. They are quoted, because a password may contain spaces."""
    return {name.lower().replace("_", "-"): f'"${name}"' for name in _get_redis_credentials(cluster)}


def configure_head(cluster: RayCluster, pod: Manifest) -> None:
    backend = get_storage_backend(cluster)
    pod["metadata"]["annotations"][well_known.FT_ENABLED] = "true" if backend else "false"
    if backend == "redis":
        _configure_redis(cluster, pod)
    elif backend == "rocksdb":
        _configure_rocksdb(cluster, pod["spec"])


def configure_worker(cluster: RayCluster, ray: Manifest) -> None:
    if get_storage_backend(cluster):
        # Ray's default of 60 s is too short for a new head to be scheduled and started.
        set_default_env(ray, {"RAY_gcs_rpc_server_reconnect_timeout_s": "600"})


def build_gcs_claims(cluster: RayCluster) -> list[DesiredObject]:
    storage = _get_embedded_storage(cluster)
    if get_storage_backend(cluster) != "rocksdb" or storage.claim_name:
        return []
    spec: Manifest = {
        "accessModes": list(storage.access_modes or ("ReadWriteOnce",)),
        "resources": {"requests": {"storage": storage.size or "1Gi"}},
    }
    if storage.storage_class_name is not None:
        spec["storageClassName"] = storage.storage_class_name
    claim = build_cluster_owned_manifest(
        VOLUME_CLAIM, cluster, names.format_gcs_claim_name(cluster.metadata.name), spec=spec
    )
    if storage.deletion_policy == "Retain":
        del claim["metadata"]["ownerReferences"]
    return [DesiredObject(kind=VOLUME_CLAIM, body=claim, update_mode="keep", records_creation_event=True)]


def plan_claim_updates(cluster: RayCluster, owned_objects: OwnedObjects) -> list[Action]:
    """Update the claim's two mutable properties: its owner reference, and its size if that has increased."""
    actions: list[Action] = []
    for desired in build_gcs_claims(cluster):
        claim = owned_objects.get(desired.key)
        if not claim:
            continue
        body: Manifest = {}
        owners = desired.body["metadata"].get("ownerReferences", [])
        if bool(owners) != bool(claim.metadata.controller):
            other_owners = [reference for reference in claim.metadata.owner_references if not reference.controller]
            references = [*msgspec.to_builtins(other_owners), *owners]
            body["metadata"] = {"resourceVersion": claim.metadata.resource_version, "ownerReferences": references}
        elif claim.status.get("phase") == "Bound" and _parse_claim_size(desired.body["spec"]) > _parse_claim_size(
            claim.spec
        ):
            body["spec"] = {"resources": desired.body["spec"]["resources"]}
        if body:
            name = claim.metadata.name
            actions.append(
                patch_object(
                    VOLUME_CLAIM,
                    claim.metadata,
                    body,
                    cause=Cause("UpdatedPVC", f"Updated PersistentVolumeClaim {name} to match the spec"),
                    backoff_key=f"claim/{name}",
                    on_failure="FailedToUpdatePVC",
                )
            )
    return actions


def _get_storage_location(cluster: RayCluster) -> tuple[object, object]:
    options, env = cluster.spec.gcs_fault_tolerance_options, cluster.spec.head_group_spec.ray_env
    address, namespace = env.get("RAY_REDIS_ADDRESS", {}), env.get(STORAGE_NAMESPACE_ENV, {})
    source = namespace.get("valueFrom") or {}
    return (
        options.redis_address if options else address.get("value") or address.get("valueFrom"),
        source.get("secretKeyRef") or source.get("configMapKeyRef") or get_storage_namespace(cluster),
    )


def _parse_claim_size(claim_spec: Manifest) -> Fraction:
    return parse_quantity(claim_spec["resources"]["requests"]["storage"])


def _configure_redis(cluster: RayCluster, pod: Manifest) -> None:
    ray, options = pod["spec"]["containers"][0], cluster.spec.gcs_fault_tolerance_options
    namespace = pod["metadata"]["annotations"][well_known.STORAGE_NAMESPACE] = get_storage_namespace(cluster)
    set_default_env(ray, {STORAGE_NAMESPACE_ENV: namespace})
    if options:
        credentials = [
            {
                "name": name,
                **({"valueFrom": credential.value_from} if credential.value_from else {"value": credential.value}),
            }
            for name, credential in _get_redis_credentials(cluster).items()
        ]
        force_env(ray, [*build_env_vars({"RAY_REDIS_ADDRESS": options.redis_address}), *credentials])
    elif "redis-password" in (params := cluster.spec.head_group_spec.ray_start_params):
        # The cleanup Job reads the password from this variable.
        set_default_env(ray, {"REDIS_PASSWORD": params["redis-password"]})


def _configure_rocksdb(cluster: RayCluster, pod_spec: Manifest) -> None:
    ray, storage = pod_spec["containers"][0], _get_embedded_storage(cluster)
    generated_name = resolve_name(cluster.metadata, VOLUME_CLAIM, names.format_gcs_claim_name(cluster.metadata.name))
    claim = {"claimName": storage.claim_name or generated_name}
    options = {"subPath": storage.sub_path} if storage.sub_path else {}
    set_default_env(ray, {"RAY_gcs_storage": "rocksdb", "RAY_gcs_storage_path": _ROCKSDB_PATH})
    mount_volume(pod_spec, ray, {"name": "gcs-storage", "persistentVolumeClaim": claim}, _ROCKSDB_PATH, **options)


def _get_redis_credentials(cluster: RayCluster) -> dict[str, RedisCredential]:
    options = cluster.spec.gcs_fault_tolerance_options
    provided = {"REDIS_USERNAME": options.redis_username, "REDIS_PASSWORD": options.redis_password} if options else {}
    return {name: credential for name, credential in provided.items() if credential}


def _get_embedded_storage(cluster: RayCluster) -> GcsEmbeddedStorage:
    options = cluster.spec.gcs_fault_tolerance_options
    return (options and options.storage) or GcsEmbeddedStorage()
