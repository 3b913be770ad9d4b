"""The informers that all reconcilers share, and look-ups in them."""

import asyncio
from collections.abc import Collection, Hashable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, override

from rayward.api import kinds, well_known
from rayward.api.cluster import RayCluster
from rayward.api.cron import RayCronJob
from rayward.api.decoding import decode_resource
from rayward.api.endpoint_slice import EndpointSlice
from rayward.api.job import RayJob
from rayward.api.kinds import Kind
from rayward.api.meta import KubeObject, ObjectMeta, Unstructured
from rayward.api.node import Node, NodeProvisioningEvent
from rayward.api.pod import Pod, decode_pod
from rayward.api.policy import RayPolicy
from rayward.api.service import RayService
from rayward.controllers.limit_informer import LimitInformer
from rayward.core.builders.fault_tolerance import get_storage_backend, uses_same_storage
from rayward.core.owned_objects import OwnedObjects
from rayward.core.ownership import ADOPTED_KINDS, is_orphan, is_owned_by
from rayward.core.pods.lookup import find_head_pod
from rayward.core.policy import EffectivePolicy, get_effective_policy
from rayward.kube.informer import Informer, get_controller_uid, get_owner_key
from rayward.sdk.kube.client import KubeClient

_OPTIONAL_SYNC_TIMEOUT_SECONDS = 3
_MANAGED_SELECTOR = f"{well_known.MANAGED}=true"
# A field selector cannot list alternatives, so one watch excludes the components that record events on every pod.
_POD_EVENT_SELECTOR = (
    "involvedObject.kind=Pod,reason!=Scheduled,source!=kubelet,source!=default-scheduler,source!=multus"
)
_REQUIRED_CHILDREN = frozendict(
    {
        kinds.SERVICE: _MANAGED_SELECTOR,
        kinds.SECRET: _MANAGED_SELECTOR,
        kinds.SERVICE_ACCOUNT: _MANAGED_SELECTOR,
        # KubeRay's label, so that a submitter Job that KubeRay created is still watched after a migration.
        kinds.JOB: "app.kubernetes.io/created-by=kuberay-operator",
    }
)
_OPTIONAL_CHILDREN = (
    kinds.ROLE,
    kinds.ROLE_BINDING,
    kinds.VOLUME_CLAIM,
    kinds.INGRESS,
    kinds.NETWORK_POLICY,
    kinds.DISRUPTION_BUDGET,
    kinds.ROUTE,
    kinds.GATEWAY,
    kinds.HTTP_ROUTE,
    kinds.VOLCANO_POD_GROUP,
    kinds.PLUGINS_POD_GROUP,
)


def get_cluster_key(obj: KubeObject) -> tuple[str, str]:
    return obj.metadata.namespace, obj.metadata.labels.get(well_known.CLUSTER, "")


def _get_owner_index_key(child: Unstructured) -> Hashable:
    """Index `child` by owner. For a retained volume claim or an orphan, use the owner that its labels name."""
    if well_known.CLUSTER in child.metadata.labels:
        return get_owner_key(child) or get_cluster_key(child)
    return _get_owner_or_origin_key(child)


def _get_owner_or_origin_key(child: KubeObject) -> Hashable:
    metadata = child.metadata
    return get_owner_key(child) or (
        metadata.namespace,
        metadata.labels.get(well_known.ORIGIN_KIND),
        metadata.labels.get(well_known.ORIGIN_NAME),
    )


class _PodEventInformer(Informer[NodeProvisioningEvent]):
    """The Events of node autoscalers, indexed by pod UID. An Event counts only if it is in the pod's namespace."""

    def __init__(self, client: KubeClient, pods: Informer[Pod], namespaces: Sequence[str]) -> None:
        super().__init__(
            client,
            kinds.CORE_EVENT,
            partial(decode_resource, NodeProvisioningEvent),
            namespaces=namespaces,
            selectors={"fieldSelector": _POD_EVENT_SELECTOR},
            index=lambda event: event.involved_object.uid,
            optional=True,
        )
        self._pods = pods

    @override
    def list_by_index(self, index: Hashable) -> Collection[NodeProvisioningEvent]:
        return [
            event
            for event in super().list_by_index(index)
            if event.provisioning is not None
            and (pod := self._pods.get((event.metadata.namespace, event.involved_object.name)))
            and pod.metadata.uid == index
        ]


class Cache:
    """Informers for `namespaces` (all if empty). The informers of `unused_kinds` never run, so they stay empty."""

    def __init__(
        self,
        client: KubeClient,
        namespaces: Sequence[str] = (),
        unused_kinds: Collection[Kind] = (),
        default_policies: Sequence[RayPolicy] = (),
    ) -> None:
        self.namespaces = namespaces
        self._default_policies = default_policies
        self.informers: list[Informer[Any]] = []
        """The informers that `run` starts."""
        self._client = client
        self._unused_kinds = unused_kinds
        self._informers_by_kind: dict[Kind, Informer[Any]] = {}
        self.clusters = self._create_informer(kinds.RAY_CLUSTER, RayCluster, index=_get_owner_or_origin_key)
        self.jobs = self._create_informer(kinds.RAY_JOB, RayJob)
        self.services = self._create_informer(kinds.RAY_SERVICE, RayService)
        self.cron_jobs = self._create_informer(kinds.RAY_CRON_JOB, RayCronJob, optional=True)
        self.policies = LimitInformer(client, kinds.RAY_POLICY, partial(decode_resource, RayPolicy), namespaces)
        self.add_informer(self.policies)
        self.pods = Informer(
            client,
            kinds.POD,
            decode_pod,
            namespaces=namespaces,
            selectors={"labelSelector": f"{well_known.NODE_TYPE} in (head,worker)"},
            index=get_cluster_key,
        )
        self.add_informer(self.pods)
        self.nodes = self._create_informer(kinds.NODE, Node, optional=True)
        self.node_events = _PodEventInformer(client, self.pods, namespaces)
        self.add_informer(self.node_events)
        self.endpoint_slices = self._create_informer(
            kinds.ENDPOINT_SLICE, EndpointSlice, selectors={"labelSelector": well_known.SERVE}
        )
        self.child_caches = {
            kind: self._create_informer(
                kind,
                Unstructured,
                selectors={"labelSelector": selector},
                index=_get_owner_index_key,
                optional=kind not in _REQUIRED_CHILDREN,
            )
            for kind, selector in (_REQUIRED_CHILDREN | dict.fromkeys(_OPTIONAL_CHILDREN, _MANAGED_SELECTOR)).items()
        }

    def add_informer(self, informer: Informer[Any]) -> None:
        """Register `informer` before `run` is called. `get_informer` returns the first one of each kind."""
        self._informers_by_kind.setdefault(informer.kind, informer)
        if informer.kind not in self._unused_kinds:
            self.informers.append(informer)

    async def run(self) -> None:
        await asyncio.gather(*(informer.run() for informer in self.informers))

    async def wait_for_sync(self) -> None:
        """Wait for the required kinds, and briefly for the optional ones, which must not block the controllers."""
        for informer in self.informers:
            if not informer.optional:
                await informer.synced.wait()
        with suppress(TimeoutError):
            async with asyncio.timeout(_OPTIONAL_SYNC_TIMEOUT_SECONDS):
                for informer in self.informers:
                    await informer.synced.wait()

    def get_informer(self, kind: Kind) -> Informer[Any]:
        return self._informers_by_kind[kind]

    def get_owned_objects(self, owner: ObjectMeta) -> OwnedObjects:
        return {
            (kind, child.metadata.name): child
            for kind, cache in self.child_caches.items()
            if cache.list_all()
            for child in (*cache.list_owned(owner), *cache.list_by_index(owner.key))
            if is_owned_by(child.metadata, owner.uid) or (kind == kinds.VOLUME_CLAIM and not child.metadata.controller)
        }

    def get_orphans(self, owner_kind: Kind, owner: ObjectMeta) -> OwnedObjects:
        """Return the RayClusters, Secrets and Jobs without an owner whose labels name `owner`."""
        key = owner.key if owner_kind == kinds.RAY_CLUSTER else (owner.namespace, owner_kind.name, owner.name)
        return {
            (kind, child.metadata.name): Unstructured(metadata=child.metadata)
            for kind in ADOPTED_KINDS
            for child in self.get_informer(kind).list_by_index(key)
            if is_orphan(child.metadata)
        }

    def is_storage_shared(self, cluster: RayCluster) -> bool:
        """Return whether `cluster` is being deleted, and a remaining cluster of its namespace uses its Redis keys."""
        metadata = cluster.metadata
        return bool(metadata.deletion_timestamp and get_storage_backend(cluster) == "redis") and any(
            other.metadata.namespace == metadata.namespace
            and not other.metadata.deletion_timestamp
            and uses_same_storage(cluster, other)
            for other in self.clusters.list_all()
        )

    def list_owned_pods(self, cluster: RayCluster) -> list[Pod]:
        return [
            pod
            for pod in self.pods.list_by_index(cluster.metadata.key)
            if get_controller_uid(pod) == cluster.metadata.uid
        ]

    def find_head_pod(self, cluster: RayCluster) -> Pod | None:
        return find_head_pod(self.list_owned_pods(cluster))

    def get_effective_policy(self, metadata: ObjectMeta) -> EffectivePolicy:
        """Return the policy for `metadata`. A cluster inherits its owner's labels, and therefore its policy."""
        policies = (*self.policies.list_by_index(metadata.namespace), *self._default_policies)
        return get_effective_policy(metadata.labels, policies, self.policies.get_read_error(metadata.namespace))

    def _create_informer[T: KubeObject](self, kind: Kind, model: type[T], **options: Any) -> Informer[T]:
        informer = Informer[T](
            self._client, kind, partial(decode_resource, model), namespaces=self.namespaces, **options
        )
        self.add_informer(informer)
        return informer
