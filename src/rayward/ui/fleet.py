"""The live objects that the page shows, and the time series of each cluster."""

import asyncio
import time
from typing import Any

from rayward.api.cluster import RayCluster
from rayward.diagnostics.lookup import RayObject
from rayward.diagnostics.quotas import fetch_quotas
from rayward.diagnostics.summary_cache import ObjectKey, SummaryCache
from rayward.kube.sync_client import SyncKubeClient
from rayward.sdk.kube.errors import KubeError
from rayward.ui.detail import fetch_detail
from rayward.ui.quotas import build_quota_view, list_grants
from rayward.ui.timeseries import ClusterTimeSeries

_PROBE_INTERVAL_SECONDS = 3


class Fleet:
    def __init__(self, client: SyncKubeClient, namespace: str) -> None:
        self.client, self.namespace = client, namespace
        self.summary_cache = SummaryCache(client.config_loader, namespace, on_change=self._on_object_change)
        self._objects: dict[ObjectKey, RayObject] = {}
        self._time_series: dict[ObjectKey, ClusterTimeSeries] = {}

    async def watch_connection(self) -> None:
        """Probe the API server until cancelled, and record each outage as a gap in the time series."""
        was_connected = True
        while True:
            await self.summary_cache.sleep_while_running(_PROBE_INTERVAL_SECONDS)
            probed_at = time.time()
            await self.summary_cache.probe_api_server()
            is_connected = self.summary_cache.is_connected
            if is_connected and not was_connected:
                for key, obj in self._objects.items():
                    self._on_object_change(key, obj)
            elif not is_connected:
                for time_series in self._time_series.values():
                    time_series.record_gap(probed_at)
            was_connected = is_connected

    def check_connection(self) -> None:
        """Raise KubeError during an outage, in which each blocking request would hold a thread until its timeout."""
        if not self.summary_cache.is_connected:
            raise KubeError("the API server does not respond")

    async def fetch_object_view(self, key: ObjectKey) -> dict[str, Any] | None:
        """Fetch the detail and charts of the object at `key`, or return None if there is none. Raises KubeError."""
        if (root_object := self._objects.get(key)) is None:
            return None
        self.check_connection()
        detail = await asyncio.to_thread(fetch_detail, self.client, root_object, time.time())
        names = [explanation.summary.name for explanation in detail.explanation.clusters or [detail.explanation]]
        charts = {
            name: {"samples": list(time_series.samples), "decisions": list(time_series.decisions)}
            for name in names
            if (time_series := self._time_series.get(("RayCluster", root_object.metadata.namespace, name)))
        }
        return {"detail": detail, "charts": charts}

    async def fetch_quota_view(self) -> dict[str, Any]:
        """Fetch the quotas that the user may read, or else what the clusters report about theirs. Raises KubeError."""
        self.check_connection()
        quotas = await asyncio.to_thread(fetch_quotas, self.client, self.namespace)
        clusters = (obj for obj in self._objects.values() if isinstance(obj, RayCluster))
        grants = [] if quotas else list_grants(clusters)
        return {"namespace": self.namespace, "quotas": list(map(build_quota_view, quotas)), "grants": grants}

    def _on_object_change(self, key: ObjectKey, obj: RayObject | None) -> None:
        time_series = self._time_series.pop(key, None)
        if obj is None:
            del self._objects[key]
            return
        self._objects[key] = obj
        if isinstance(obj, RayCluster):
            if not time_series or time_series.uid != obj.metadata.uid:
                time_series = ClusterTimeSeries(obj)
            self._time_series[key] = time_series
            time_series.record_status(obj, time.time())
