"""Dry-run creations of workers, which show what admission adds to a pod before a limit depends on it."""

import asyncio
from collections.abc import Callable, Iterable

from msgspec.structs import replace

from rayward.api import kinds
from rayward.api.pod import decode_pod
from rayward.core.scaling.usage import AdmissionQuery, AdmissionSample
from rayward.sdk.kube.client import KubeClient
from rayward.sdk.kube.errors import KubeError

# Each size of an enlarged pod has its own sample. One that was dropped is requested again.
_MAX_SAMPLES = 1024


class AdmissionSampler:
    """Holds one cluster's samples. Requests run in the background, so that a slow webhook delays no reconcile."""

    __slots__ = ("_client", "_namespace", "_on_response", "_samples", "_tasks")

    def __init__(self, client: KubeClient, namespace: str, on_response: Callable[[], None]) -> None:
        self._client = client
        self._namespace = namespace
        self._on_response = on_response
        self._samples: dict[str, AdmissionSample] = {}
        self._tasks: dict[str, asyncio.Task[None]] = {}

    def consume_samples(self) -> frozendict[str, AdmissionSample]:
        """Return the samples by group name. They are no longer fresh at the next call."""
        samples = frozendict(self._samples)
        self._samples = {name: replace(sample, fresh=False) for name, sample in samples.items()}
        return samples

    def start_queries(self, queries: Iterable[AdmissionQuery]) -> None:
        for query in queries:
            if query.group_name not in self._tasks:
                self._tasks[query.group_name] = asyncio.create_task(self._fetch_sample(query))

    def cancel_queries(self) -> None:
        for task in self._tasks.values():
            task.cancel()

    async def _fetch_sample(self, query: AdmissionQuery) -> None:
        path = kinds.POD.build_path(self._namespace)
        try:
            pod = decode_pod(await self._client.request("POST", path, query.pod, params={"dryRun": "All"}))
        except KubeError:
            pod = None  # The real creation reports the error.
        finally:
            del self._tasks[query.group_name]
        self._samples[query.group_name] = AdmissionSample(template_hash=query.template_hash, pod=pod)
        if len(self._samples) > _MAX_SAMPLES:
            del self._samples[next(iter(self._samples))]
        self._on_response()
