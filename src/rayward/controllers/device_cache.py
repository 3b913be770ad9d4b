"""Informers for Dynamic Resource Allocation (DRA), which start when a cluster first claims a device."""

import asyncio
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial
from typing import Any

from rayward.api import kinds
from rayward.api.decoding import decode_resource
from rayward.api.kinds import Kind
from rayward.api.meta import KubeObject, NamespacedName
from rayward.api.resource_claim import DeviceClass, PodClaim, ResourceClaim, ResourceClaimTemplate
from rayward.core.pods.devices import DeviceObjects
from rayward.kube.informer import Informer
from rayward.sdk.kube.client import KubeClient


class DeviceCache:
    def __init__(
        self, client: KubeClient, namespaces: Sequence[str], enqueue_key: Callable[[NamespacedName], None]
    ) -> None:
        self._client = client
        self._namespaces = namespaces
        self._enqueue_key = enqueue_key
        self._cluster_keys: set[NamespacedName] = set()
        """The clusters that claim devices."""
        self._requested = asyncio.Event()
        self._informers: list[Informer[Any]] = []
        self._templates = self._create_informer(kinds.RESOURCE_CLAIM_TEMPLATE, ResourceClaimTemplate)
        self._claims = self._create_informer(kinds.RESOURCE_CLAIM, ResourceClaim)
        self._classes = self._create_informer(kinds.DEVICE_CLASS, DeviceClass)

    async def run(self) -> None:
        await self._requested.wait()
        await asyncio.gather(self._enqueue_when_synced(), *(informer.run() for informer in self._informers))

    def get_objects(self, cluster_key: NamespacedName, claims: Iterable[PodClaim]) -> DeviceObjects:
        """Return the objects that `claims` refer to, and enqueue `cluster_key` whenever they may have changed."""
        self._cluster_keys.add(cluster_key)
        self._requested.set()
        if not all(informer.synced.is_set() for informer in self._informers):
            return DeviceObjects(list_error="the objects of resource.k8s.io/v1 are not listed yet")
        namespace = cluster_key[0]
        errors = (
            informer.errors.get(scope) for informer in (self._templates, self._claims) for scope in (namespace, "")
        )
        claim_keys = {(namespace, claim.resource_claim_name or "") for claim in claims}
        return DeviceObjects(
            templates=_map_by_name(self._templates.list_by_index(namespace)),
            claims=_map_by_name(filter(None, map(self._claims.get, claim_keys))),
            classes=_map_by_name(self._classes.list_all()),
            list_error=str(next(filter(None, errors), "")),
        )

    def forget_cluster(self, cluster_key: NamespacedName) -> None:
        self._cluster_keys.discard(cluster_key)

    def _create_informer[T: KubeObject](self, kind: Kind, model: type[T]) -> Informer[T]:
        decode = partial(decode_resource, model)
        informer = Informer[T](
            self._client, kind, decode, namespaces=self._namespaces, index=_get_namespace, optional=True
        )
        informer.on_change(self._on_change)
        self._informers.append(informer)
        return informer

    async def _enqueue_when_synced(self) -> None:
        for informer in self._informers:
            await informer.synced.wait()
        self._enqueue_clusters("")

    def _on_change(self, old: KubeObject | None, new: KubeObject | None) -> None:
        if obj := new or old:
            self._enqueue_clusters(obj.metadata.namespace)

    def _enqueue_clusters(self, namespace: str) -> None:
        for key in self._cluster_keys:
            if namespace in ("", key[0]):
                self._enqueue_key(key)


def _get_namespace(obj: KubeObject) -> Hashable:
    return obj.metadata.namespace


def _map_by_name[T: KubeObject](objects: Iterable[T]) -> frozendict[str, T]:
    return frozendict({obj.metadata.name: obj for obj in objects})
