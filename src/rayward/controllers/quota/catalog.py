"""The RayQuotas that apply to this operator, with the namespaces and the spend that they depend on."""

import asyncio
from collections.abc import Callable
from functools import partial

from msgspec.structs import replace

from rayward.api import kinds
from rayward.api.decoding import decode_resource
from rayward.api.meta import KubeObject
from rayward.api.quota import RayQuota
from rayward.controllers.context import ReconcilerContext
from rayward.controllers.quota.spend import SpendPoller
from rayward.core.label_selectors import matches_selector
from rayward.core.plan import Cause
from rayward.core.quota.budget import find_budget_blocker, get_budget_status
from rayward.core.quota.selection import build_quota
from rayward.core.quota.types import QUOTA_UNAVAILABLE, Quota, QuotaAllocation, build_closed_allocation
from rayward.kube.informer import Informer


class QuotaCatalog:
    """`on_change` follows each change of the spend."""

    def __init__(self, context: ReconcilerContext, informer: Informer[RayQuota], on_change: Callable[[], None]) -> None:
        self._cache, self._informer = context.cache, informer
        self.namespaces = Informer[KubeObject](context.client, kinds.NAMESPACE, partial(decode_resource, KubeObject))
        self.spend = SpendPoller(context, self.namespaces, lambda: self.quotas, on_change)
        self.quotas: list[RayQuota] = []
        """The quotas that can select a cluster in a watched namespace, as of the latest `refresh_quotas`."""

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            group.create_task(self.namespaces.run())
            group.create_task(self.spend.run())

    def refresh_quotas(self, now: float) -> list[Quota]:
        """Update `quotas`, and return them as the decision needs them."""
        self.quotas = [quota for quota in self._informer.list_all() if self._is_relevant(quota)]
        return [build_quota(quota, self._find_blocker(quota, now)) for quota in self.quotas]

    def has_budget(self) -> bool:
        return any(quota.spec.budget for quota in self._informer.list_all())

    def check_namespace(self, namespace: str) -> QuotaAllocation | None:
        """Return an allocation without any grant if the labels of `namespace`, which select its quotas, are unknown."""
        is_known = self.namespaces.synced.is_set() and self.namespaces.get(("", namespace))
        if is_known or not self._informer.list_all():
            return None
        error = self.namespaces.errors.get("")
        allocation = build_closed_allocation(f"the namespaces that RayQuotas select cannot be read: {error}")
        return allocation if error else replace(allocation, is_decided=False, blocker=None)

    def _is_relevant(self, quota: RayQuota) -> bool:
        watched = self._cache.namespaces
        return not watched or any(name in watched for name in self._list_selected_namespaces(quota))

    def _list_selected_namespaces(self, quota: RayQuota) -> list[str]:
        selector, namespaces = quota.spec.namespace_selector, self.namespaces.list_all()
        return [entry.metadata.name for entry in namespaces if matches_selector(selector, entry.metadata.labels)]

    def _find_blocker(self, quota: RayQuota, now: float) -> Cause | None:
        name, watched = quota.metadata.name, self._cache.namespaces
        if quota.malformed:
            return Cause(QUOTA_UNAVAILABLE, f"the spec of RayQuota {name} cannot be decoded")
        if watched and any(namespace not in watched for namespace in self._list_selected_namespaces(quota)):
            return Cause(
                QUOTA_UNAVAILABLE,
                f"RayQuota {name} selects namespaces that the operator does not watch, so its usage is unknown; "
                "narrow its namespaceSelector, or add them to --watch-namespace",
            )
        return find_budget_blocker(quota, get_budget_status(quota, self.spend.get_report(quota), now))
