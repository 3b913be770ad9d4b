"""Runs the informers and reconcilers for one period as leader or standby.

Each period starts with an empty cache and lists all objects again, so it misses no write of the previous leader.
"""

import asyncio
from collections import Counter
from collections.abc import Iterator
from typing import Any

import structlog

from rayward import __version__
from rayward.api import kinds
from rayward.controllers.cluster import ClusterReconciler
from rayward.controllers.context import ReconcilerContext
from rayward.controllers.cron import CronReconciler
from rayward.controllers.job import JobReconciler
from rayward.controllers.limit_informer import LimitInformer
from rayward.controllers.reconciler import Reconciler
from rayward.controllers.service import ServiceReconciler
from rayward.controllers.standby import StandbyReconciler
from rayward.heads.connections import HeadConnections
from rayward.telemetry.families import ControllerStats

log = structlog.get_logger()


class Manager:
    """A standby runs the informers too: its webhook reads them, and its readiness shows that it could lead."""

    def __init__(self, context: ReconcilerContext, *, leading: bool, always_tunnel: bool) -> None:
        self.context = context
        self._cache = cache = context.cache
        self._connections = HeadConnections(
            context.client, cache.pods, cache.child_caches[kinds.SECRET], always_tunnel=always_tunnel
        )
        self._reconcilers = _create_reconcilers(context, self._connections) if leading else []
        self._is_synced = False
        self._limit_informers = [informer for informer in cache.informers if isinstance(informer, LimitInformer)]
        for informer in self._limit_informers:
            informer.on_read_error_change = self.enqueue_all

    async def run(self) -> None:
        """Start the informers, then the reconcilers once the cache is synced. Run until cancelled."""
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(self.context.events.run())
                group.create_task(self._cache.run())
                await self._cache.wait_for_sync()
                self._is_synced = True
                for reconciler in self._reconcilers:
                    group.create_task(reconciler.run())
                if self._reconcilers:
                    log.info("started", version=__version__)
                    self._warn_if_policy_crd_missing()
        finally:
            await self._connections.close()
            self.context.recorder.clusters.clear()
            self.context.recorder.quotas.clear()

    def enqueue_all(self) -> None:
        for reconciler in self._reconcilers:
            for obj in reconciler.objects.list_all():
                reconciler.enqueue_key(obj.metadata.key)

    def iter_readiness_errors(self) -> Iterator[str]:
        for informer in self._cache.informers:
            errors = [error for error in informer.errors.values() if error.code not in (410, 429)]
            if errors and not informer.optional:
                hint = "; install the CRDs: rayward crds --apply" if errors[0].code == 404 else ""
                yield f"cannot watch {informer.kind.plural}: {errors[0]}{hint}"
            elif not informer.synced.is_set() and not self._is_synced:
                yield f"still listing {informer.kind.plural}"
        for informer in self._limit_informers:
            for message in dict.fromkeys(informer.read_errors.values()):
                yield f"cannot read {informer.kind.plural}: {message}"

    def collect_controller_stats(self) -> list[ControllerStats]:
        return [
            ControllerStats(
                kind=reconciler.kind.name,
                queue_depth=reconciler.queue.depth,
                active_workers=reconciler.queue.active,
                objects=list(reconciler.objects.list_all()),
                unmanaged=Counter(filter(None, map(reconciler.get_unmanaged_reason, reconciler.objects.list_all()))),
            )
            for reconciler in self._reconcilers
        ]

    def _warn_if_policy_crd_missing(self) -> None:
        if any(error.code == 404 for error in self._cache.policies.errors.values()):
            log.warning(f"{kinds.RAY_POLICY.name} is not installed, so defaults apply; to add it: rayward crds --apply")


def _create_reconcilers(context: ReconcilerContext, connections: HeadConnections) -> list[Reconciler[Any]]:
    clusters = ClusterReconciler(context, connections)
    standbys = StandbyReconciler(context, clusters.quotas)
    return [
        clusters,
        JobReconciler(context, connections, clusters.quotas, standbys, clusters.pollers.expect_demand),
        ServiceReconciler(context, connections),
        CronReconciler(context),
        standbys,
    ]
