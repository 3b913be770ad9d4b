"""Looks up the Ray objects that a command's arguments name."""

import re
from contextlib import suppress

import msgspec

from rayward.api import kinds
from rayward.api.cluster import RayCluster
from rayward.api.cron import RayCronJob
from rayward.api.decoding import decode_resource
from rayward.api.job import RayJob
from rayward.api.kinds import Kind
from rayward.api.service import RayService
from rayward.kube.sync_client import SyncKubeClient
from rayward.sdk.errors import InvalidSpecError
from rayward.sdk.kube.errors import KubeError
from rayward.sdk.names import derive_job_name

type RayObject = RayCluster | RayJob | RayService | RayCronJob

MODELS: frozendict[Kind, type[RayObject]] = frozendict(
    {
        kinds.RAY_CLUSTER: RayCluster,
        kinds.RAY_JOB: RayJob,
        kinds.RAY_SERVICE: RayService,
        kinds.RAY_CRON_JOB: RayCronJob,
    }
)
_KINDS = frozendict({model: kind for kind, model in MODELS.items()})
_NAME_PATTERN = re.compile(r"[a-z0-9]([-a-z0-9.]{0,251}[a-z0-9])?")
_NOT_INSTALLED = "this cluster has no Ray CRDs; install them with `rayward crds | kubectl apply --server-side -f -`"


class InvalidTargetError(ValueError):
    """A `[KIND/]NAME` argument has an unknown kind or an invalid name."""


def get_kind(obj: RayObject) -> Kind:
    return _KINDS[type(obj)]


def format_reference(kind: str, name: str) -> str:
    """Format `kind/name` as kubectl prints it and as the commands accept it."""
    return f"{kind.lower()}/{name}"


def decode_object(kind: Kind, raw: bytes | msgspec.Raw) -> RayObject:
    obj: RayObject = decode_resource(MODELS[kind], raw)
    return obj


def parse_kinds(kind_name: str) -> list[Kind]:
    """Return the kind that `kind_name` denotes, or all kinds if it is empty. Raises InvalidTargetError."""
    normalized = kind_name.lower().removesuffix(".ray.io").removeprefix("ray").removesuffix("s")
    matches = [kind for kind in MODELS if not kind_name or kind.name.lower() == f"ray{normalized}"]
    if not matches:
        raise InvalidTargetError(f"{kind_name!r} is not a Ray kind; use raycluster, rayjob, rayservice or raycronjob")
    return matches


def describe_forbidden(kind: Kind, namespace: str, verb: str = "read") -> str:
    scope = f"in namespace {namespace}" if namespace else "across the cluster"
    return f"You may not {verb} {kind.plural} {scope}"


def list_objects(
    client: SyncKubeClient, namespace: str, *, kind_name: str = "", labels: str = "", fields: str = ""
) -> tuple[list[RayObject], list[str]]:
    """Return the matching objects, and a warning per forbidden kind. Raises KubeError if no kind can be listed."""
    objects: list[RayObject] = []
    errors: dict[Kind, KubeError] = {}
    requested_kinds = parse_kinds(kind_name)
    for kind in requested_kinds:
        try:
            listed = client.list(kind, namespace, labelSelector=labels, fieldSelector=fields)
            objects += (decode_object(kind, raw) for raw in listed)
        except KubeError as error:
            if error.code not in (403, 404):
                raise
            errors[kind] = error
    forbidden = [kind for kind, error in errors.items() if error.code == 403]
    if len(errors) == len(requested_kinds):
        raise errors[forbidden[0]] if forbidden else KubeError(_NOT_INSTALLED, 404)
    return objects, [f"{describe_forbidden(kind, namespace)}, so they are omitted." for kind in forbidden]


def resolve_requested_name(target: str) -> str:
    """Return `target`, or the RayJob that is derived from it if no object can have its name, as with a run ID."""
    kind_name, _, name = target.rpartition("/")
    if not _NAME_PATTERN.fullmatch(name) and kinds.RAY_JOB in parse_kinds(kind_name):
        with suppress(InvalidSpecError):
            return format_reference(kinds.RAY_JOB.name, derive_job_name(name))
    return target


def split_name(target: str) -> tuple[str, str]:
    """Split `target` into its kind, which may be empty, and its name. Raises InvalidTargetError."""
    kind_name, _, name = target.rpartition("/")
    if not _NAME_PATTERN.fullmatch(name):
        raise InvalidTargetError(f"{name!r} is not the name of a Kubernetes object")
    return kind_name, name


def find_objects(client: SyncKubeClient, namespace: str, target: str) -> list[RayObject]:
    """Return the objects that match `target`, or raise KubeError. Within a namespace, the `get` verb suffices."""
    kind_name, name = split_name(target)
    if not namespace:
        matches, _ = list_objects(client, "", kind_name=kind_name, fields=f"metadata.name={name}")
    else:
        matches = _get_by_kinds(client, parse_kinds(kind_name), namespace, name)
    if not matches:
        description = parse_kinds(kind_name)[0].name if kind_name else "Ray cluster, job or service"
        raise KubeError(f"no {description} is named {name}" + (f" in namespace {namespace}" if namespace else ""), 404)
    return matches


def find_object(client: SyncKubeClient, namespace: str, target: str) -> RayObject:
    first_match, *other_matches = find_objects(client, namespace, target)
    if other_matches:
        choices = " or ".join(
            format_reference(get_kind(obj).name, obj.metadata.name) for obj in (first_match, *other_matches)
        )
        raise KubeError(f"several objects are named {target}; specify {choices}", 409)
    return first_match


def _get_by_kinds(client: SyncKubeClient, requested_kinds: list[Kind], namespace: str, name: str) -> list[RayObject]:
    matches, forbidden = [], []
    for kind in requested_kinds:
        try:
            if raw := client.get(kind, namespace, name):
                matches.append(decode_object(kind, raw))
        except KubeError as error:
            if error.code != 403:
                raise
            forbidden.append(error)
    if not matches and len(forbidden) == len(requested_kinds):
        raise forbidden[0]
    if not matches and client.get(Kind("", "ray.io/v1", ""), "", "") is None:
        raise KubeError(_NOT_INSTALLED, 404)
    return matches


def list_cluster_names(obj: RayObject) -> list[str]:
    """List the names of the clusters that a job or a service runs on."""
    match obj:
        case RayJob(status=job):
            names = [job.ray_cluster_name]
        case RayService(status=service):
            names = [service.active_service_status.ray_cluster_name, service.pending_service_status.ray_cluster_name]
        case _:
            names = []
    return [name for name in names if _NAME_PATTERN.fullmatch(name)]


def fetch_clusters(client: SyncKubeClient, obj: RayObject) -> tuple[list[RayCluster], list[str]]:
    """Return the existing clusters that `obj` runs on, and a warning if reading them is forbidden."""
    namespace = obj.metadata.namespace
    try:
        matches = [client.get(kinds.RAY_CLUSTER, namespace, name) for name in list_cluster_names(obj)]
    except KubeError as error:
        if error.code != 403:
            raise
        return [], [f"{describe_forbidden(kinds.RAY_CLUSTER, namespace)}, so they are omitted."]
    return [decode_resource(RayCluster, raw) for raw in matches if raw], []
