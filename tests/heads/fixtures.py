"""Helpers that put heads and Secrets into the operator's cache, and that wait inside the event loop."""

import itertools
from base64 import b64encode

import msgspec
from msgspec.structs import replace

from rayward.api import kinds
from rayward.api.cluster import RayCluster
from rayward.api.meta import ObjectMeta, OwnerReference, Unstructured
from rayward.api.pod import HeadRuntimeConfig, Pod
from rayward.heads.connections import HeadConnections

_serial = itertools.count(1)


def create_connections(client, cache, *, always_tunnel=False):
    return HeadConnections(client, cache.pods, cache.child_caches[kinds.SECRET], always_tunnel=always_tunnel)


def add_head(cache, ip, port, *, name="demo", env=(), annotations=None, **fields):
    serial = str(next(_serial))
    entries = [{"name": "RAY_PORT", "value": str(port)}, *env]
    head = Pod(
        metadata=ObjectMeta(
            namespace="default",
            name=f"{name}-head",
            uid=serial,
            resource_version=serial,
            annotations=annotations or {},
            owner_references=(OwnerReference(uid=f"{name}-uid", controller=True),),
        ),
        ip=ip,
        head=HeadRuntimeConfig(image="ray", container_names=("ray",), env={entry["name"]: entry for entry in entries}),
        **{"phase": "Running"} | fields,
    )
    cache.pods.put(head)
    return msgspec.convert({"metadata": {"namespace": "default", "name": name, "uid": f"{name}-uid"}}, RayCluster), head


def update_pod(cache, pod, **fields):
    """Put a newer version of `pod` into `cache`, and return it."""
    metadata = replace(fields.pop("metadata", pod.metadata), resource_version=str(next(_serial)))
    cache.pods.put(updated := replace(pod, metadata=metadata, **fields))
    return updated


def add_secret(cache, name, data):
    metadata = ObjectMeta(namespace="default", name=name, resource_version=str(next(_serial)))
    encoded = {key: b64encode(value).decode() for key, value in data.items()}
    cache.child_caches[kinds.SECRET].put(Unstructured(metadata=metadata, data=encoded))


def build_token_env(secret):
    reference = {"secretKeyRef": {"name": secret, "key": "auth_token"}}
    return [{"name": "RAY_AUTH_MODE", "value": "token"}, {"name": "RAY_AUTH_TOKEN", "valueFrom": reference}]
