"""Polls each head read-only, records its demand when it changes, and passes each sample to listeners."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass

import msgspec

from rayward.api.cluster import RayCluster
from rayward.api.meta import ObjectMeta
from rayward.core.accounting.demand import DemandSample, build_demand_sample
from rayward.core.pods.lookup import find_head_pod
from rayward.core.ray.state import ObservedRayState, PollRequest
from rayward.heads.pollers import PollerManager
from rayward.history.context import HistoryContext
from rayward.history.scaling.tables import DEMAND, JSON_COLUMNS, DemandRow

_SAMPLE_INTERVAL_SECONDS = 1.0
_HEARTBEAT_SECONDS = 300.0
_CLUSTERS_PER_BATCH = 50
_BUFFER_SHARE = 0.5
"""During an outage of the store, the samples leave the rest of its buffer to jobs and decisions."""
_POLL_REQUEST = PollRequest(poll_rate="read-only")
_UNKNOWN_SAMPLE = DemandSample(known=False)


@dataclass(slots=True)
class _ClusterState:
    metadata: ObjectMeta
    observed_at: float = 0.0
    sample: DemandSample = _UNKNOWN_SAMPLE
    recorded_at: float = 0.0


class RaySampler:
    def __init__(self, context: HistoryContext) -> None:
        self._cache, self._store = context.cache, context.store
        self._pollers = PollerManager(context.heads, lambda _: None)
        self._states: dict[str, _ClusterState] = {}
        self._listeners: list[Callable[[RayCluster, ObservedRayState], None]] = []

    def on_sample(self, listener: Callable[[RayCluster, ObservedRayState], None]) -> None:
        self._listeners.append(listener)

    async def run(self) -> None:
        try:
            while True:
                clusters = {cluster.metadata.uid: cluster for cluster in self._cache.clusters.list_all()}
                for uid in self._states.keys() - clusters.keys():
                    self._stop_sampling(self._states.pop(uid))
                for count, cluster in enumerate(clusters.values(), 1):
                    self._sample_cluster(cluster)
                    if count % _CLUSTERS_PER_BATCH == 0:
                        await asyncio.sleep(0)
                await asyncio.sleep(_SAMPLE_INTERVAL_SECONDS)
        finally:
            for state in self._states.values():
                self._stop_sampling(state)
            await self._pollers.close()

    def _sample_cluster(self, cluster: RayCluster) -> None:
        metadata = cluster.metadata
        state = self._states.get(metadata.uid) or self._states.setdefault(metadata.uid, _ClusterState(metadata))
        pods = self._cache.list_owned_pods(cluster)
        head = find_head_pod(pods)
        if head is None or not head.running:
            self._stop_sampling(state)
            return
        self._pollers.poll_head(cluster, head, _POLL_REQUEST)
        ray = self._pollers.get_observed_state(metadata.key, head)
        if ray.state is None:
            self._record_sample(state, _UNKNOWN_SAMPLE, time.time())
        elif ray.observed_at != state.observed_at:
            state.observed_at = ray.observed_at
            self._record_sample(state, build_demand_sample(cluster, pods, ray), ray.observed_at)
            for listener in self._listeners:
                listener(cluster, ray)

    def _stop_sampling(self, state: _ClusterState) -> None:
        self._pollers.stop_polling(state.metadata.key)
        self._record_sample(state, _UNKNOWN_SAMPLE, time.time())

    def _record_sample(self, state: _ClusterState, sample: DemandSample, now: float) -> None:
        # The heartbeat distinguishes an unchanged demand from a service that was killed.
        if sample == state.sample and not (sample.known and now - state.recorded_at >= _HEARTBEAT_SECONDS):
            return
        state.sample, state.recorded_at = sample, now
        fields = msgspec.structs.asdict(sample)
        fields |= {name: msgspec.json.encode(fields[name]).decode() for name in JSON_COLUMNS}
        metadata = state.metadata
        row = DemandRow(
            namespace=metadata.namespace, cluster=metadata.name, cluster_uid=metadata.uid, time=now, **fields
        )
        self._store.enqueue(DEMAND, [row], buffer_share=_BUFFER_SHARE)
