"""The controllers' access to quotas. Until a RayQuota exists, it consists of one watch."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from functools import partial
from typing import override

import msgspec
import structlog

from rayward.api import kinds
from rayward.api.decoding import decode_resource
from rayward.api.meta import NamespacedName
from rayward.api.quota import RayQuota
from rayward.controllers.context import ReconcilerContext
from rayward.controllers.limit_informer import LimitInformer
from rayward.controllers.quota.clusters import ClusterController
from rayward.core.plan import Action, Cause, Create
from rayward.core.quota.types import QuotaAllocation, QuotaClaim, build_closed_allocation
from rayward.sdk.kube.client import KubeClient
from rayward.sdk.kube.errors import KubeError
lazy from rayward.controllers.quota.coordinator import QuotaCoordinator

log = structlog.get_logger()


class _ApiResource(msgspec.Struct):
    name: str


class _ApiResourceList(msgspec.Struct):
    resources: list[_ApiResource] = []


class _QuotaInformer(LimitInformer[RayQuota]):
    def __init__(self, client: KubeClient, *, is_namespace_scoped: bool) -> None:
        super().__init__(client, kinds.RAY_QUOTA, partial(decode_resource, RayQuota), ())
        self._is_namespace_scoped = is_namespace_scoped
        self._has_warned = False

    @override
    async def _is_in_force(self) -> bool:
        if self._is_namespace_scoped and not self._listed_scopes:
            if not self._has_warned:
                log.warning("RayQuotas do not apply: this operator watches only some namespaces and may not list them")
            self._has_warned = True
            return False
        if not await super()._is_in_force():
            return False
        # Other kinds share the group, so an installation can predate this CRD.
        reply = await self._client.request("GET", f"/apis/{self.kind.api_version}")
        return any(entry.name == self.kind.plural for entry in _decode_resources(reply).resources)


def _decode_resources(reply: bytes) -> _ApiResourceList:
    try:
        return msgspec.json.decode(reply, type=_ApiResourceList)
    except msgspec.DecodeError as error:
        raise KubeError(f"the discovery response is malformed: {error}") from None


class QuotaEnforcer:
    def __init__(self, context: ReconcilerContext, clusters: ClusterController) -> None:
        self._context = context
        self._clusters = clusters
        self.informer = _QuotaInformer(context.client, is_namespace_scoped=bool(context.cache.namespaces))
        self.on_budget_change: Callable[[], None] = lambda: None
        self._coordinator: QuotaCoordinator | None = None
        self._has_coordinator = asyncio.Event()
        self.informer.on_change(self._on_quota_change)
        context.cache.add_informer(self.informer)

    async def run(self) -> None:
        await self._has_coordinator.wait()
        assert self._coordinator
        await self._coordinator.run()

    def start_claim(self, key: NamespacedName) -> QuotaAllocation | None:
        """Return the allocation for a snapshot of the cluster `key` that is taken now, or None if no quota applies."""
        if error := self.informer.get_read_error(""):
            return build_closed_allocation(f"RayQuotas, and so their limits, cannot be read: {error}")
        return self._coordinator.start_claim(key) if self._coordinator else None

    async def submit_claim(
        self, key: NamespacedName, claim: QuotaClaim | None, allocation: QuotaAllocation
    ) -> QuotaAllocation | None:
        """Submit the `claim` that was decided under `allocation`, and return the allocation that results."""
        if self._coordinator is None or self.informer.get_read_error(""):
            return allocation
        return await self._coordinator.submit_claim(key, claim, allocation)

    def plan_pods(self, key: NamespacedName, stages: Sequence[Sequence[Action]]) -> None:
        """Announce the pod creations among `stages`, so that one status write per quota reserves all of them."""
        if self._coordinator:
            self._coordinator.plan_pods(key, stages)

    def forget_cluster(self, key: NamespacedName) -> None:
        if self._coordinator:
            self._coordinator.forget_claim(key)

    def guard_creation(self, key: NamespacedName, action: Create) -> AbstractAsyncContextManager[None]:
        """Return the context in which `action` must be executed. Entering it fails unless the pod is granted."""
        if self._coordinator is None or action.kind != kinds.POD:
            return nullcontext()
        return self._coordinator.guard_creation(key, action)

    def find_budget_blocker(self, key: NamespacedName) -> Cause | None:
        return self._coordinator.find_budget_blocker(key) if self._coordinator else None

    def check_standby_claim(self, key: NamespacedName, labels: Mapping[str, str]) -> tuple[bool, str]:
        """Return whether a quota applies to the standby `key`, and why a job with `labels` cannot claim it."""
        if error := self.informer.get_read_error(""):
            return True, f"RayQuotas cannot be read: {error}"
        return self._coordinator.check_standby_claim(key, labels) if self._coordinator else (False, "")

    def _on_quota_change(self, old: RayQuota | None, new: RayQuota | None) -> None:
        if self._coordinator is None:
            self._coordinator = QuotaCoordinator(
                self._context, self.informer, self._clusters, lambda: self.on_budget_change()
            )
            self._has_coordinator.set()
        self._coordinator.handle_quota_change(old, new)
