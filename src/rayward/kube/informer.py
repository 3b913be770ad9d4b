"""Keeps a cache synchronized with the API server, by list and watch."""

import asyncio
import random
import time
from collections import deque
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from contextlib import aclosing

import msgspec
import structlog

from rayward.api.kinds import Kind
from rayward.api.meta import KubeObject, ObjectMeta
from rayward.core.backoff import compute_backoff_seconds
from rayward.kube.store import Indexer, get_resource_version
from rayward.sdk.kube.client import KubeClient, WatchIdleError
from rayward.sdk.kube.errors import KubeError

log = structlog.get_logger()

_INITIAL_RETRY_SECONDS, _MAX_RETRY_SECONDS = 0.1, 5.0
_INITIAL_RELIST_SECONDS, _MAX_RELIST_SECONDS = 1.0, 15.0
_ABSENT_RETRY_SECONDS = 30.0
_HEALTHY_WATCH_SECONDS = 5.0
_WATCH_IDLE_SECONDS = 90.0
"""A watch is reopened after this long without data, before a load balancer drops it without notice."""
_MAX_UNOBSERVED_WRITES = 1000
_decode_metadata = msgspec.json.Decoder(KubeObject).decode


def get_controller_uid(obj: KubeObject) -> Hashable:
    owner = obj.metadata.controller
    return owner and owner.uid


def build_uid_key(namespace: str, uid: str) -> str:
    """Build the index key for a reference to `uid`. It includes `namespace`, because any object can name any UID."""
    return f"{namespace}/{uid}"


def get_owner_key(obj: KubeObject) -> str | None:
    owner = obj.metadata.controller
    return build_uid_key(obj.metadata.namespace, owner.uid) if owner else None


class Informer[T: KubeObject](Indexer[T]):
    """An `optional` kind is treated as empty while it is not installed or listing it is forbidden."""

    def __init__(
        self,
        client: KubeClient,
        kind: Kind,
        decode: Callable[[bytes | msgspec.Raw], T],
        *,
        namespaces: Sequence[str] = (),
        selectors: Mapping[str, str] | None = None,
        index: Callable[[T], Hashable] = get_owner_key,
        optional: bool = False,
    ) -> None:
        super().__init__(index)
        self.kind = kind
        self.synced = asyncio.Event()
        self.errors: dict[str, KubeError] = {}
        """The latest error of each namespace whose list or watch is failing."""
        self._client = client
        self._decode = decode
        self._selectors = selectors or {}
        self.optional = optional
        self._scopes = tuple(namespaces) if namespaces and kind.namespaced else ("",)
        self._resource_versions: dict[str, int] = {}
        self._listed_scopes: set[str] = set()
        self._unobserved_writes: deque[tuple[str, int, float]] = deque(maxlen=_MAX_UNOBSERVED_WRITES)
        """The scope, resource version and monotonic time of recent writes, oldest first."""

    async def run(self) -> None:
        await asyncio.gather(*map(self._list_and_watch, self._scopes))

    def is_current(self, namespace: str = "") -> bool:
        """Return whether the objects of `namespace` were listed, and their watch is not failing."""
        scope = self._get_scope(namespace)
        return scope in self._listed_scopes and scope not in self.errors

    def get_resource_versions(self) -> dict[str, int]:
        """Return, for each watched namespace or "" for all, the version up to which listeners were notified."""
        return dict(self._resource_versions)

    def list_owned(self, owner: ObjectMeta) -> Collection[T]:
        """List the objects in `owner`'s namespace that it controls. The index must be based on `get_owner_key`."""
        return self.list_by_index(build_uid_key(owner.namespace, owner.uid))

    def assume_written(self, reply: bytes) -> T:
        """Cache `reply`, the response to a write, unless the watch has passed its version and may have deleted it."""
        obj = self._decode(reply)
        scope, version = self._get_scope(obj.metadata.namespace), get_resource_version(obj)
        if version > self._resource_versions.get(scope, 0):
            self._discard_observed_writes()
            self._unobserved_writes.append((scope, version, time.monotonic()))
            self.put(obj)
        return obj

    def measure_watch_lag(self) -> float:
        """Return the age in seconds of the oldest write of this process that the watch has not delivered."""
        self._discard_observed_writes()
        return time.monotonic() - self._unobserved_writes[0][2] if self._unobserved_writes else 0.0

    def _discard_observed_writes(self) -> None:
        writes = self._unobserved_writes
        while writes and writes[0][1] <= self._resource_versions.get(writes[0][0], 0):
            writes.popleft()

    def _get_scope(self, namespace: str) -> str:
        return "" if self._scopes == ("",) else namespace

    async def _list_and_watch(self, scope: str) -> None:
        needs_list, was_disconnected, failure_count, list_count = True, False, 0, 0
        while True:
            delay, started_at, version = 0.0, time.monotonic(), None
            try:
                if needs_list or (was_disconnected and await self._is_server_behind(scope)):
                    await self._list_objects(scope)
                    list_count += 1
                needs_list, was_disconnected = False, True
                started_at, version = time.monotonic(), self._resource_versions[scope]
                await self._watch_objects(scope)
            except WatchIdleError:
                failure_count, list_count, was_disconnected = 0, 0, False
                continue
            except (KubeError, ValueError) as error:  # ValueError: the response is not from a Kubernetes API server.
                failure = error if isinstance(error, KubeError) else KubeError(f"the response is malformed: {error}")
                # 410 means that the version has expired. After an outage, etcd may have been restored from a backup.
                needs_list = needs_list or failure.code not in (401, 429)
                delay = self._record_failure(scope, failure)
            # Only a watch that made progress resets the backoff: one can open and fail at once, every time.
            if version is not None and (
                self._resource_versions[scope] != version or time.monotonic() - started_at > _HEALTHY_WATCH_SECONDS
            ):
                failure_count = list_count = 0
            failure_count += 1
            delay = max(
                delay,
                compute_backoff_seconds(failure_count, _INITIAL_RETRY_SECONDS, _MAX_RETRY_SECONDS),
                compute_backoff_seconds(list_count - 1, _INITIAL_RELIST_SECONDS, _MAX_RELIST_SECONDS) * needs_list,
            )
            await asyncio.sleep(delay * random.uniform(0.5, 1))

    def _record_failure(self, scope: str, error: KubeError) -> float:
        """Record `error` for the namespace `scope`, and return the minimum delay in seconds before the next attempt."""
        absent = self.optional and error.code in (403, 404)
        if scope not in self.errors and error.code not in (410, 429) and not (absent and error.code == 404):
            log.warning("cannot watch", kind=self.kind.name, namespace=scope, error=str(error))
        self.errors[scope] = error
        if absent:
            self._mark_synced(scope, self._resource_versions.get(scope, 0))
        return _ABSENT_RETRY_SECONDS if absent else 0

    async def _is_server_behind(self, scope: str) -> bool:
        """Return whether the server's version is below the watched one. A watch from there would wait in silence."""
        # Selecting one name makes this a single read in etcd. RBAC may allow only the name that is watched.
        selector = self._selectors.get("fieldSelector", "")
        params = {"fieldSelector": selector if selector.startswith("metadata.name=") else "metadata.name=none"}
        reply = await self._client.request("GET", self.kind.build_path(scope), params=params)
        return int(_decode_metadata(reply).metadata.resource_version) < self._resource_versions[scope]

    async def _list_objects(self, scope: str) -> None:
        previous = self._list_scope(scope)
        objects: list[T] = []
        async for page in self._client.iter_pages(self.kind.build_path(scope), self._selectors):
            objects += filter(None, map(self._try_decode, page.items or ()))
        # No await below, so that no reader observes a partially replaced cache.
        version = int(page.metadata.resource_version)
        listed_keys = {obj.metadata.key for obj in objects}
        for obj in self._list_scope(scope):
            if obj.metadata.key not in listed_keys:
                self.remove(obj.metadata.key, version)
        self.replace_objects(previous, objects)
        self.errors.pop(scope, None)
        self._listed_scopes.add(scope)
        self._mark_synced(scope, version)

    def _list_scope(self, scope: str) -> list[T]:
        return [obj for obj in self.list_all() if scope in ("", obj.metadata.namespace)]

    def _mark_synced(self, scope: str, version: int) -> None:
        self._resource_versions[scope] = version
        self._unobserved_writes.clear()  # After a restore of etcd, their versions may never be reached.
        if len(self._resource_versions) == len(self._scopes):
            self.synced.set()

    async def _watch_objects(self, scope: str) -> None:
        params = {**self._selectors, "resourceVersion": str(self._resource_versions[scope])}
        watch = self._client.watch(
            self.kind.build_path(scope), params, lambda: self.errors.pop(scope, None), _WATCH_IDLE_SECONDS
        )
        async with aclosing(watch) as events:
            async for event in events:
                obj = self._try_decode(event.object) if event.type in ("ADDED", "MODIFIED") else None
                observed = obj or _decode_metadata(event.object)
                self._resource_versions[scope] = get_resource_version(observed)
                if obj:
                    self.put(obj)
                else:
                    self.remove(observed.metadata.key, get_resource_version(observed))

    def _try_decode(self, raw: msgspec.Raw) -> T | None:
        try:
            return self._decode(raw)
        except msgspec.ValidationError as error:
            name = "/".join(_decode_metadata(raw).metadata.key)
            log.warning("skipping an object that cannot be read", kind=self.kind.name, name=name, error=str(error))
            return None
