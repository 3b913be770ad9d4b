"""Factories for decoded clusters and build contexts, and for built objects as the API server returns them."""

import msgspec

from rayward.api.cluster import RayCluster, WorkerGroupSpec
from rayward.api.meta import Unstructured, to_timestamp
from rayward.api.pod import decode_pod
from rayward.core.builders.cluster_objects import build_owned_objects
from rayward.core.builders.context import BuildContext
from rayward.core.builders.pods import build_worker_pod
from rayward.core.policy import EffectivePolicy
from rayward.core.random_source import RandomSource
from rayward.core.settings import Settings
from tests.harness import manifests

NOW = 1_800_000_000.0
UID = "0123abcd-0000-0000-0000-000000000000"


def build_template(pod=None, metadata=None, **container):
    containers = [{"name": "ray", "image": manifests.IMAGE, **container}]
    return {"spec": {"containers": containers, **(pod or {})}, **({"metadata": metadata} if metadata else {})}


def build_group(**fields):
    return msgspec.convert(manifests.build_group("cpu", **{"template": build_template(), **fields}), WorkerGroupSpec)


def build_cluster(head=None, worker=None, metadata=None, **spec):
    manifest = {
        "metadata": {"name": "demo", "namespace": "ml", "uid": UID, **(metadata or {})},
        "spec": {
            "headGroupSpec": {"template": build_template(), **(head or {})},
            "workerGroupSpecs": [{"groupName": "cpu", "replicas": 2, "template": build_template(), **(worker or {})}],
            **spec,
        },
    }
    return msgspec.convert(manifest, RayCluster)


def build_context(cluster, *, head=None, pods=(), settings=None, **fields):
    defaults = {
        "policy": EffectivePolicy(),
        "autoscaler": "BuiltIn" if cluster.spec.enable_in_tree_autoscaling else "Off",
        "owned_objects": {},
        "random_source": RandomSource(b"seed"),
        "now": NOW,
    }
    pods = [*([head] if head else []), *pods]
    return BuildContext(cluster=cluster, settings=settings or Settings(), head=head, pods=pods, **(defaults | fields))


def build_worker(cluster, name="demo-cpu-worker-aaaaa", **fields):
    return build_worker_pod(build_context(cluster, **fields), cluster.spec.worker_group_specs[0], name, 0, "", 0)


def build_running_pod(pod, *, ip="127.1.0.1", ready=True, created=NOW):
    status = {"phase": "Running", "podIP": ip, "conditions": [{"type": "Ready", "status": str(ready)}]}
    metadata = pod["metadata"] | {"uid": f"uid-{pod['metadata']['name']}", "creationTimestamp": to_timestamp(created)}
    return decode_pod(msgspec.json.encode(pod | {"metadata": metadata, "status": status}))


def build_stored_objects(desired_objects, *, created=NOW):
    server_fields = {"uid": "child-uid", "creationTimestamp": to_timestamp(created)}
    return {
        desired.key: msgspec.convert(
            desired.body | {"metadata": desired.body["metadata"] | server_fields}, Unstructured
        )
        for desired in desired_objects
    }


def build_objects_of_kind(cluster, kind, **fields):
    """Return the manifests of the owned objects of `kind`, by name."""
    return {
        desired.key[1]: desired.body
        for desired in build_owned_objects(build_context(cluster, **fields))
        if desired.kind == kind
    }


def get_ray_container(pod):
    return pod["spec"]["containers"][0]


def map_by_name(items):
    items_by_name = {item["name"]: item for item in items}
    assert len(items_by_name) == len(items), "duplicate name"
    return items_by_name


def get_env(container):
    return {
        name: variable.get("value", variable.get("valueFrom"))
        for name, variable in map_by_name(container.get("env", [])).items()
    }
