"""Builds the RayJob of a `submit` or `rerun` call, and creates it once."""

from __future__ import annotations

import json
import math
import re
import shlex
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

from . import job_code, kinds, well_known
from .cluster_spec import normalize_cluster_options, resolve_cluster_spec, validate_amount, validate_integer
from .errors import CodeUnavailableError, InvalidSpecError
from .handle import build_manifest, compute_request_hash, create_once, find_same_request, get_annotation
from .head_package import format_package_uri
from .limits import MAX_ARGUMENT_BYTES
from .model import Manifest
from .names import derive_job_name, generate_name
from .package import Package
from .progress import ProgressCallback
from .runtime_env import StrPath, build_runtime_env, encode_yaml, relocate_requirements

if TYPE_CHECKING:
    from .session import Session


_CONTROLLER_KEY_PREFIXES = ("rayward.io/", "ray.io/", "kubectl.kubernetes.io/", "velero.io/")
_USER_KEYS = (
    "ray.io/enable-serve-service",
    "ray.io/external-storage-namespace",
    "ray.io/ft-enabled",
    "ray.io/gang-scheduling-enabled",
    "ray.io/gcs-ft-deletion-timeout",
    "ray.io/overwrite-container-cmd",
    "ray.io/priority-class-name",
    "rayward.io/do-not-disrupt",
    "rayward.io/priority",
)
"""The labels and annotations with a controller's prefix that configure a job, and do not record its state."""
_SCRIPT_NAME = re.compile(r"([\w-]{1,64})\.(?:py|sh)\b|-m ([\w.]{1,64})")


class JobRequest(NamedTuple):
    """The validated arguments of a call. Unlike the manifest, they do not depend on the namespace's state."""

    requested_name: str
    spec: Manifest
    labels: dict[str, str]
    cluster_options: Manifest
    package: Package | None

    @property
    def name(self) -> str:
        return derive_job_name(self.requested_name)

    def compute_hash(self) -> str:
        return compute_request_hash([self.spec, self.labels, self.cluster_options])


class Submission(NamedTuple):
    manifest: Manifest
    created: bool
    unstored_package: Package | None
    """The code, if this client has to upload it to the head."""


async def prepare_request(
    entrypoint: str | Sequence[str], arguments: Manifest, on_progress: ProgressCallback
) -> JobRequest:
    """Validate the keyword `arguments` of `submit`, and package the working directory."""
    options = {name: value for name, value in arguments.items() if value is not None}
    command = _join_entrypoint(entrypoint)
    script = _SCRIPT_NAME.search(command)
    name = options.pop("name", generate_name((script[1] or script[2]) if script else "job"))
    derive_job_name(name)  # Rejects an invalid name before the directory is packaged.
    labels = dict(options.pop("labels", {}))
    if queue := options.pop("queue", None):
        labels[well_known.QUEUE_NAME] = queue
    runtime_env = build_runtime_env(*(options.pop(key, None) for key in ("runtime_env", "working_dir", "pip", "env")))
    spec = {"entrypoint": command, **_extract_spec_fields(options)}
    cluster_options = normalize_cluster_options(options)
    if "clusterSelector" in spec and (unusable := [*cluster_options, *["retries"] * ("backoffLimit" in spec)]):
        raise InvalidSpecError(f"{unusable[0]} applies to a new cluster; remove it, or remove cluster", unusable[0])
    package = None
    if "://" not in runtime_env.get("working_dir", "://"):
        package = await job_code.package_directory(
            runtime_env["working_dir"], runtime_env.get("excludes", ()), on_progress
        )
        runtime_env["working_dir"] = format_package_uri(package.digest)
    relocate_requirements(runtime_env, package)
    if runtime_env:
        spec["runtimeEnvYAML"] = encode_yaml(runtime_env, "runtime_env")
    return JobRequest(name, spec, labels, cluster_options, package)


async def build_job(session: Session, request: JobRequest) -> Manifest:
    # Without the history service, only a submitter pod keeps the driver's log after the cluster is deleted.
    mode = "HTTPMode" if await job_code.is_history_available(session) else "K8sJobMode"
    spec = {**request.spec, "submissionMode": mode}
    if "clusterSelector" in spec:
        await session.get(kinds.RAY_CLUSTER, spec["clusterSelector"][well_known.CLUSTER])
    else:
        spec["rayClusterSpec"] = await resolve_cluster_spec(session, request.cluster_options)
    manifest = build_manifest(kinds.RAY_JOB, session.namespace, request.name, request.compute_hash(), spec)
    metadata = manifest["metadata"]
    _record_requested_name(manifest, request.requested_name)
    if request.labels:
        metadata["labels"] = request.labels
    if request.package:
        metadata["annotations"][well_known.CODE_DIGEST] = request.package.digest
    if well_known.QUEUE_NAME in request.labels and (cluster_spec := spec.get("rayClusterSpec")):
        _adjust_for_kueue(metadata, cluster_spec)
    return manifest


async def submit_job(session: Session, request: JobRequest, on_progress: ProgressCallback) -> Submission:
    existing = await find_same_request(session, kinds.RAY_JOB, request.name, request.compute_hash())
    if existing and (existing.get("status") or {}).get("endTime"):
        return Submission(existing, False, None)
    manifest, package = existing or await build_job(session, request), request.package
    if package and await job_code.store_package(session, package, on_progress):
        package = None
    manifest, created = (existing, False) if existing else await create_once(session, kinds.RAY_JOB, manifest)
    return Submission(manifest, created, package)


async def rerun_job(
    session: Session,
    original: Manifest,
    name: str | None,
    local_code: Package | StrPath,
    on_progress: ProgressCallback,
) -> Submission:
    """Create a copy of the RayJob `original`. `local_code` is used if the history service lacks the job's code."""
    original_name, request_hash = original["metadata"]["name"], compute_request_hash(original["metadata"]["uid"])
    requested_name = generate_name(original_name) if name is None else name
    name = derive_job_name(requested_name)
    if original["spec"].get("submissionMode") == "InteractiveMode":
        message = f"RayJob {original_name} has spec.submissionMode InteractiveMode, so its program is not recorded"
        raise InvalidSpecError(message)
    spec = {key: value for key, value in original["spec"].items() if key not in ("jobId", "suspend")}
    manifest = build_manifest(kinds.RAY_JOB, session.namespace, name, request_hash, spec)
    _record_requested_name(manifest, requested_name)
    for field in ("labels", "annotations"):
        entries = (original["metadata"].get(field) or {}).items()
        user_entries = {
            key: value for key, value in entries if key in _USER_KEYS or not key.startswith(_CONTROLLER_KEY_PREFIXES)
        }
        manifest["metadata"].setdefault(field, {}).update(user_entries)
    existing, package = await find_same_request(session, kinds.RAY_JOB, name, request_hash), None
    if digest := get_annotation(original, well_known.CODE_DIGEST):
        manifest["metadata"]["annotations"][well_known.CODE_DIGEST] = digest
        if not await job_code.is_code_stored(session, digest):
            package = await _recover_package(original, digest, local_code, on_progress)
            package = None if await job_code.store_package(session, package, on_progress) else package
    manifest, created = (existing, False) if existing else await create_once(session, kinds.RAY_JOB, manifest)
    return Submission(manifest, created, package)


async def _recover_package(
    job: Manifest, digest: str, local_code: Package | StrPath, on_progress: ProgressCallback
) -> Package:
    if isinstance(local_code, Package):
        return local_code
    job_name, excludes = job["metadata"]["name"], ()
    with suppress(ValueError):  # `encode_yaml` writes JSON, but the manifest may have been edited.
        excludes = json.loads(job["spec"].get("runtimeEnvYAML", "")).get("excludes", ())
    package = await job_code.package_directory(str(local_code), excludes, on_progress)
    if package.digest != digest:
        raise CodeUnavailableError(
            f"the history service does not have the code of RayJob {job_name}, and the directory {local_code} differs "
            "from it; rerun from a directory with the original files, or submit a new job"
        )
    return package


def _record_requested_name(manifest: Manifest, requested_name: str) -> None:
    if requested_name != manifest["metadata"]["name"]:
        manifest["metadata"]["annotations"][well_known.REQUESTED_NAME] = requested_name


def _join_entrypoint(entrypoint: str | Sequence[str]) -> str:
    command = entrypoint if isinstance(entrypoint, str) else shlex.join(map(str, entrypoint))
    if not command.strip() or re.search("[\0\ud800-\udfff]", command):
        raise InvalidSpecError("entrypoint must be a non-empty command in UTF-8, without NUL characters", "entrypoint")
    if len(command.encode()) >= MAX_ARGUMENT_BYTES:
        message = f"entrypoint exceeds the limit of {MAX_ARGUMENT_BYTES >> 10} KiB; move it into a file in working_dir"
        raise InvalidSpecError(message, "entrypoint")
    return command


def _extract_spec_fields(options: Manifest) -> Manifest:
    """Remove the arguments that map to one field of the spec from `options`, and return those fields."""
    spec: Manifest = {}
    keeps_cluster = options.pop("keep_cluster", False)
    if not isinstance(cluster := options.get("cluster", ""), str):
        raise InvalidSpecError(f"cluster is {cluster!r}; use a RayCluster's name, such as cluster.name", "cluster")
    if "cluster" in options:
        spec["clusterSelector"] = {well_known.CLUSTER: options.pop("cluster")}
    elif not keeps_cluster:
        spec["shutdownAfterJobFinishes"] = True
    if retries := validate_integer("retries", options.pop("retries", 0)):
        spec["backoffLimit"] = retries
    if "timeout" in options:
        spec["activeDeadlineSeconds"] = math.ceil(validate_amount("timeout", options.pop("timeout")))
    for name, field in (("entrypoint_cpus", "entrypointNumCpus"), ("entrypoint_gpus", "entrypointNumGpus")):
        if amount := options.pop(name, 0):
            spec[field] = validate_amount(name, amount)
    return spec


def _adjust_for_kueue(metadata: Manifest, cluster_spec: Mapping[str, object]) -> None:
    """Kueue admits a cluster that autoscales only as an elastic workload."""
    if cluster_spec.get("enableInTreeAutoscaling"):
        metadata["annotations"][well_known.ELASTIC_JOB] = "true"
