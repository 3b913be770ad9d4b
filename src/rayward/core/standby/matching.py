"""Whether a cluster that was started early has the pods that a job would have started."""

from typing import Any

import msgspec
from msgspec.structs import replace

from rayward.api import well_known
from rayward.api.cluster import AuthOptions, RayCluster, RayClusterSpec, WorkerGroupSpec
from rayward.api.meta import ObjectMeta
from rayward.core import kueue
from rayward.core.builders.auth import resolve_auth_options
from rayward.core.builders.hashes import compute_exact_hash, normalize_spec
from rayward.core.builders.resources import compute_pod_requests
from rayward.core.builders.services import list_fixed_addresses
from rayward.core.builders.start_command import OVERWRITE
from rayward.core.settings import Settings
from rayward.core.standby_marks import STANDBY_HASH

_START_ANNOTATIONS = (OVERWRITE, well_known.FT_ENABLED)
"""The annotations that a cluster inherits from its job, and that change its pods if they are true."""


def resolve_spec(spec: RayClusterSpec, settings: Settings) -> RayClusterSpec:
    """Return `spec` with the `authOptions` that a new cluster gets."""
    options = resolve_auth_options(RayCluster(spec=spec), settings, None)
    return replace(spec, auth_options=msgspec.convert(options, AuthOptions)) if options else spec


def build_standby_spec(spec: RayClusterSpec) -> RayClusterSpec:
    """Return the spec that a standby for the resolved `spec` has until it is claimed."""
    groups = tuple(replace(group, replicas=_count_standby_replicas(spec, group)) for group in spec.worker_group_specs)
    return replace(spec, worker_group_specs=groups, idle_termination_options=None)


def is_standby_current(cluster: RayCluster, spec: RayClusterSpec) -> bool:
    """Return whether `cluster` was created for the resolved `spec`, and only an autoscaler has edited it since."""
    if cluster.metadata.annotations.get(STANDBY_HASH) != compute_exact_hash(spec):
        return False
    # The first generation can differ too, but only by what an admission webhook would do to the job's own cluster.
    if cluster.metadata.generation <= 1:
        return True
    actual, expected = cluster.spec, build_standby_spec(spec)
    if spec.enable_in_tree_autoscaling:
        actual, expected = _remove_autoscaled_fields(actual), _remove_autoscaled_fields(expected)
    return compute_exact_hash(actual) == compute_exact_hash(expected)


def find_ineligibility(metadata: ObjectMeta, spec: RayClusterSpec, settings: Settings) -> str:
    """Return why a cluster with `spec` cannot start before its owner with `metadata` exists, or an empty string."""
    head = spec.head_group_spec
    service = head.head_service or {}
    start_annotations = [key for key in _START_ANNOTATIONS if metadata.annotations.get(key, "").lower() == "true"]
    reasons = {
        "Kueue must admit the pods": kueue.QUEUE_LABEL in metadata.labels or kueue.is_admitted(head.template),
        f"the batch scheduler {settings.batch_scheduler} must admit the pods": settings.batch_scheduler,
        f"the annotation {', '.join(start_annotations)} changes how Ray starts": start_annotations,
        "with tlsOptions, the head's certificate names the job": spec.tls_enabled,
        "with historyServerOptions, the pods' collectors name the job": spec.history_server_options,
        "with gcsFaultToleranceOptions, clusters can share stored state": spec.gcs_fault_tolerance_options,
        "only one cluster can have the name or the address that headService sets": (
            (service.get("metadata") or {}).get("name") or list_fixed_addresses(service.get("spec") or {})
        ),
    }
    return next((reason for reason, applies in reasons.items() if applies), "")


def find_difference(actual: RayClusterSpec, expected: RayClusterSpec) -> str:
    """Return the path of the first field in which the specs differ. It has no values, which can be credentials."""
    return _find_different_path(normalize_spec(actual), normalize_spec(expected)).removeprefix(".")


def _find_different_path(actual: Any, expected: Any) -> str:
    if isinstance(actual, dict) and isinstance(expected, dict):
        for name in actual | expected:
            if actual.get(name) != expected.get(name):
                return f".{name}{_find_different_path(actual.get(name), expected.get(name))}"
    elif isinstance(actual, list) and isinstance(expected, list) and len(actual) == len(expected):
        for index, pair in enumerate(zip(actual, expected, strict=True)):
            if pair[0] != pair[1]:
                return f"[{index}]{_find_different_path(*pair)}"
    return ""


def _count_standby_replicas(spec: RayClusterSpec, group: WorkerGroupSpec) -> int:
    if spec.enable_in_tree_autoscaling:
        return group.min_replicas
    uses_gpus = compute_pod_requests(group.pod_spec).get("gpu") or group.pod_spec.get("resourceClaims")
    return 0 if uses_gpus and not group.min_replicas else group.replicas


def _remove_autoscaled_fields(spec: RayClusterSpec) -> RayClusterSpec:
    groups = tuple(replace(group, replicas=0, scale_strategy=None) for group in spec.worker_group_specs)
    return replace(spec, worker_group_specs=groups)
