"""Finds the cluster to replay, in files, on the API server or in its history, and fetches its recorded demand."""

from collections.abc import Sequence
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from rayward.api import kinds
from rayward.api.cluster import RayCluster, RayClusterSpec
from rayward.api.cron import RayCronJob
from rayward.api.decoding import decode_resource
from rayward.api.job import RayJob
from rayward.api.meta import ApiModel, KubeObject, Manifest, ObjectMeta
from rayward.api.policy import RayPolicy
from rayward.api.service import RayService
from rayward.core.accounting.demand import GroupSample
from rayward.core.formatting import format_list
from rayward.kube.sync_client import SyncKubeClient
from rayward.sdk.kube.errors import KubeError
from rayward.simulator.replay.errors import ReplayInputError
from rayward.simulator.replay.recording import MAX_SAMPLE_AGE_SECONDS, RecordedSample
lazy from rayward.sdk.history import HistoryClient
lazy from rayward.sdk.session import Session

MAX_SAMPLES = 1_000_000

_PAGE_SIZE = 10_000
_LIMIT_BY_RESOURCE = frozendict({"CPU": "cpu", "memory": "memory", "GPU": "nvidia.com/gpu", "TPU": "google.com/tpu"})


class ClusterSource(NamedTuple):
    cluster: RayCluster
    policies: list[RayPolicy]
    notes: list[str]


class _DemandPage(ApiModel, frozen=True, kw_only=True):
    samples: list[RecordedSample]
    truncated: bool


def select_cluster(resources: Sequence[KubeObject], name: str | None) -> ClusterSource:
    """Select the only cluster among the objects of the files, or else the one called `name`."""
    clusters = [
        RayCluster(metadata=resource.metadata, spec=spec) for resource in resources if (spec := _find_spec(resource))
    ]
    if not clusters:
        raise ReplayInputError("The files of -f have no RayCluster, and no job or service with a cluster of its own")
    matches = clusters if len(clusters) == 1 else [cluster for cluster in clusters if cluster.metadata.name == name]
    if len(matches) != 1:
        names = format_list([cluster.metadata.name for cluster in clusters], 10)
        raise ReplayInputError(f"The files of -f have several clusters ({names}); pass the NAME of one")
    namespace = matches[0].metadata.namespace
    policies = [
        resource
        for resource in resources
        if isinstance(resource, RayPolicy) and (not namespace or resource.metadata.namespace in ("", namespace))
    ]
    return ClusterSource(matches[0], policies, [])


def _find_spec(resource: KubeObject) -> RayClusterSpec | None:
    match resource:
        case RayCluster():
            return resource.spec
        case RayJob():
            return resource.spec.ray_cluster_spec
        case RayService():
            return resource.spec.ray_cluster_config
        case RayCronJob():
            return resource.spec.job_template.ray_cluster_spec
    return None


def fetch_cluster(
    client: SyncKubeClient, namespace: str, name: str, samples: Sequence[RecordedSample]
) -> ClusterSource:
    """Fetch the RayCluster `name` and its policies. A deleted cluster is rebuilt from `samples`."""
    notes = []
    if raw := client.get(kinds.RAY_CLUSTER, namespace, name):
        cluster = decode_resource(RayCluster, raw)
        if cluster.malformed:
            raise ReplayInputError(f"RayCluster {name} cannot be decoded ({cluster.malformed}); correct that field")
    elif samples:
        cluster = _rebuild_cluster(name, next(sample for sample in reversed(samples) if sample.known))
        notes.append(
            f"RayCluster {name} no longer exists. It is replayed with autoscaling, its last recorded groups, and the "
            "policies that select every cluster. Pass its manifest with -f to be exact."
        )
    else:
        raise ReplayInputError(f"No RayCluster is named {name} in namespace {namespace}")
    try:
        policies = [decode_resource(RayPolicy, raw) for raw in client.list(kinds.RAY_POLICY, namespace)]
    except KubeError as error:
        if error.code not in (403, 404):
            raise
        policies = []
    applied_names = cluster.status.autoscaler.policies if cluster.status.autoscaler else ()
    if missing := sorted(set(applied_names) - {policy.metadata.name for policy in policies}):
        notes.append(f"These policies apply, but could not be read: {format_list(missing)}. Pass them with --policy.")
    return ClusterSource(_reset_replicas(cluster, samples), policies, notes)


def _reset_replicas(cluster: RayCluster, samples: Sequence[RecordedSample]) -> RayCluster:
    """Replace what the autoscaler last wrote to `replicas` with the size at the start of `samples`."""
    if not cluster.spec.enable_in_tree_autoscaling:
        return cluster
    first_groups = next((sample.groups for sample in samples if sample.known), ())
    sizes = {group.name: (group.busy + group.idle) // max(group.hosts, 1) for group in first_groups}
    groups = tuple(replace(group, replicas=sizes.get(group.group_name, 0)) for group in cluster.spec.worker_group_specs)
    return replace(cluster, spec=replace(cluster.spec, worker_group_specs=groups))


def _rebuild_cluster(name: str, sample: RecordedSample) -> RayCluster:
    head = {"rayStartParams": {"num-cpus": "0"}, "template": _build_template({})}
    groups = list(map(_build_group, sample.groups))
    spec = {"enableInTreeAutoscaling": True, "headGroupSpec": head, "workerGroupSpecs": groups}
    return RayCluster(metadata=ObjectMeta(name=name), spec=msgspec.convert(spec, RayClusterSpec))


def _build_group(group: GroupSample) -> Manifest:
    amounts = {name: f"{amount:.4f}".rstrip("0").rstrip(".") for name, amount in group.resources.items()}
    limits = {key: amounts[name] for name, key in _LIMIT_BY_RESOURCE.items() if name in amounts}
    custom = {name: amount for name, amount in group.resources.items() if name not in _LIMIT_BY_RESOURCE}
    return {
        "groupName": group.name,
        "minReplicas": group.min_replicas,
        "maxReplicas": group.max_replicas,
        "numOfHosts": group.hosts,
        "idleTimeoutSeconds": group.idle_timeout_seconds,
        "rayStartParams": {"resources": f"'{msgspec.json.encode(custom).decode()}'"} if custom else {},
        "template": _build_template(limits),
    }


def _build_template(limits: dict[str, str]) -> Manifest:
    return {"spec": {"containers": [{"name": "ray", "image": "rayproject/ray", "resources": {"limits": limits}}]}}


async def fetch_samples(session: Session, name: str, since: float, until: float) -> list[RecordedSample]:
    """Fetch the demand of the cluster `name`, oldest first, from the sample that applies at `since`."""
    client, newest_first = HistoryClient(session), list[RecordedSample]()
    while True:
        parameters = {"cluster": name, "since": since - MAX_SAMPLE_AGE_SECONDS, "until": until, "limit": _PAGE_SIZE}
        page = msgspec.convert(await client.fetch_json("demand", parameters), _DemandPage)
        newest_first += reversed(page.samples)
        if not page.truncated:
            break
        if len(newest_first) >= MAX_SAMPLES:
            raise ReplayInputError(
                f"The period has more than the limit of {MAX_SAMPLES:,} samples; shorten it with --since"
            )
        until = page.samples[0].time
    while len(newest_first) > 1 and newest_first[-2].time <= since:
        newest_first.pop()
    if not any(sample.known for sample in newest_first):
        raise ReplayInputError(
            f"No demand is recorded for a RayCluster {name} in namespace {session.namespace} in that period; "
            "check the name and --since, or pass --trace"
        )
    return newest_first[::-1]
