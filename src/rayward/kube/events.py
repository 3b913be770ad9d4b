"""Sends Kubernetes Events in the background, so that they never delay or fail a reconcile.

Events past a rate limit are not dropped. They are deferred, and the next Event with their reason lists them.
"""

import asyncio
import socket
import time
from collections import OrderedDict, deque
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Protocol

import msgspec
import structlog

from rayward.api.kinds import EVENT, Kind
from rayward.api.meta import Manifest, ObjectMeta
from rayward.sdk.kube.client import KubeClient
from rayward.sdk.kube.errors import KubeError
from rayward.sdk.kube.rate_limit import TokenBucket
from rayward.sdk.redaction import redact_text

log = structlog.get_logger()

EARLIER_EVENTS = "rayward.io/earlier-events"
"""On an Event: the deferred occurrences of its reason that precede it, as a JSON list of `Occurrence`."""
DROPPED_REASON = "EventsDropped"
MAX_UNSENT_BYTES = 8 << 20
_MAX_NOTE_BYTES = 1024
_MAX_EVENT_BYTES = 128 << 10
"""Half of Kubernetes' limit on an object's annotations."""
_EVENT_OVERHEAD_BYTES = 1024
_SENDER_COUNT = 4
_RETRY_DELAYS_SECONDS = (1, 2, 4, 8, 15, 30, *[60] * 9)
_DEFERRAL_CHECK_SECONDS = 0.5
_MAX_RATE_LIMITS = 1000
_PER_REASON_BURST, _PER_REASON_RATE = 50, 0.5
"""For each object and reason, so that a frequent event cannot suppress one that is recorded only once."""
_ACTIONS = frozendict(Create="Create", Delete="Delete", Update="Update", Invalid="Validate", Suspend="Suspend")
"""An Event's `action`, by a keyword in its reason."""


class EventCause(Protocol):
    @property
    def reason(self) -> str: ...

    @property
    def message(self) -> str: ...

    @property
    def warning(self) -> bool: ...


class Occurrence(msgspec.Struct, frozen=True, omit_defaults=True):
    time: float
    message: str
    warning: bool = False

    @property
    def size(self) -> int:
        return len(msgspec.json.encode(self)) + 1


@dataclass(slots=True)
class _Series:
    """The unsent occurrences of one reason on one object."""

    reference: Manifest
    reason: str
    occurrences: deque[Occurrence] = field(default_factory=deque)


@dataclass(slots=True)
class _QueuedEvent:
    manifest: Manifest
    size: int
    failure_count: int = 0


class EventRecorder:
    def __init__(self, client: KubeClient) -> None:
        self._client = client
        self._backlog: asyncio.Queue[_QueuedEvent] = asyncio.Queue()
        self._deferred: dict[tuple[str, str], _Series] = {}
        self._has_deferred = asyncio.Event()
        self._dropped: dict[str, tuple[Manifest, int]] = {}
        """By UID, the reference to an object and the number of its dropped occurrences."""
        self._unsent_bytes = 0
        self._limits: OrderedDict[tuple[str, str], TokenBucket] = OrderedDict()
        self._instance = socket.gethostname()

    def record_event(self, kind: Kind, regarding: ObjectMeta, cause: EventCause) -> None:
        """Log `cause`, and queue or defer an Event. Past `MAX_UNSENT_BYTES` it is only counted."""
        message = redact_text(cause.message)
        write_log = log.warning if cause.warning else log.info
        write_log(message, reason=cause.reason, kind=kind.name, namespace=regarding.namespace, name=regarding.name)
        reference = {
            "apiVersion": kind.api_version,
            "kind": kind.name,
            "namespace": regarding.namespace,
            "name": regarding.name,
            "uid": regarding.uid,
        }
        if self._unsent_bytes < MAX_UNSENT_BYTES:
            note = message.encode()[:_MAX_NOTE_BYTES].decode(errors="ignore")
            self._add_occurrence(reference, cause.reason, Occurrence(time.time(), note, cause.warning))
        else:
            self._dropped[regarding.uid] = reference, self._dropped.get(regarding.uid, (reference, 0))[1] + 1
            self._has_deferred.set()

    async def run(self) -> None:
        await asyncio.gather(self._release_deferred(), *(self._send_events() for _ in range(_SENDER_COUNT)))

    async def flush(self) -> None:
        """Queue the deferred occurrences regardless of their rate limits, and wait until the queue is processed."""
        while self._deferred:
            self._enqueue_event(next(iter(self._deferred)))
        await self._backlog.join()

    def _add_occurrence(self, reference: Manifest, reason: str, occurrence: Occurrence) -> None:
        key = reference["uid"], reason
        self._deferred.setdefault(key, _Series(reference, reason)).occurrences.append(occurrence)
        self._unsent_bytes += occurrence.size
        if self._get_rate_limit(key).try_acquire():
            self._enqueue_event(key)
        if key in self._deferred:
            self._has_deferred.set()

    async def _release_deferred(self) -> None:
        while True:
            await self._has_deferred.wait()
            await asyncio.sleep(_DEFERRAL_CHECK_SECONDS)
            for key in [key for key in self._deferred if self._get_rate_limit(key).try_acquire()]:
                self._enqueue_event(key)
            while self._dropped and self._unsent_bytes < MAX_UNSENT_BYTES // 2:
                reference, count = self._dropped.popitem()[1]
                message = f"{count} events are only in the operator's log: the API server did not accept them in time"
                self._add_occurrence(reference, DROPPED_REASON, Occurrence(time.time(), message, warning=True))
            if not (self._deferred or self._dropped):
                self._has_deferred.clear()

    def _enqueue_event(self, key: tuple[str, str]) -> None:
        """Queue one Event with as many of the deferred occurrences of `key` as it can hold."""
        series, occurrences, size = self._deferred[key], [], _EVENT_OVERHEAD_BYTES
        while series.occurrences and size < _MAX_EVENT_BYTES:
            occurrences.append(series.occurrences.popleft())
            size += occurrences[-1].size
        if not series.occurrences:
            del self._deferred[key]
        self._unsent_bytes += _EVENT_OVERHEAD_BYTES
        self._backlog.put_nowait(_QueuedEvent(self._build_event(series, occurrences), size))

    def _get_rate_limit(self, key: tuple[str, str]) -> TokenBucket:
        limit = self._limits.setdefault(key, TokenBucket(_PER_REASON_RATE, _PER_REASON_BURST))
        self._limits.move_to_end(key)
        if len(self._limits) > _MAX_RATE_LIMITS:
            self._limits.popitem(last=False)
        return limit

    def _build_event(self, series: _Series, occurrences: list[Occurrence]) -> Manifest:
        reference, reason, (*earlier, last) = series.reference, series.reason, occurrences
        namespace = reference["namespace"] or "default"  # Where Kubernetes keeps the Events of cluster-scoped objects.
        metadata: Manifest = {"name": f"{reference['name'][:200]}.{time.time_ns():x}", "namespace": namespace}
        if earlier:
            metadata["annotations"] = {EARLIER_EVENTS: msgspec.json.encode(earlier).decode()}
        return {
            "metadata": metadata,
            "eventTime": datetime.fromtimestamp(last.time, UTC).isoformat(timespec="microseconds"),
            "reportingController": f"{reference['kind'].lower()}-controller",
            "reportingInstance": self._instance,
            "action": next((action for keyword, action in _ACTIONS.items() if keyword in reason), "Reconcile"),
            "type": "Warning" if last.warning else "Normal",
            "reason": reason,
            "note": last.message,
            "regarding": reference,
        }

    async def _send_events(self) -> None:
        while True:
            event = await self._backlog.get()
            if await self._try_send_event(event):
                self._unsent_bytes -= event.size
            else:
                delay = _RETRY_DELAYS_SECONDS[event.failure_count]
                event.failure_count += 1
                asyncio.get_running_loop().call_later(delay, self._backlog.put_nowait, event)
            self._backlog.task_done()

    async def _try_send_event(self, event: _QueuedEvent) -> bool:
        """Return False if `event` should be sent again. Its name makes that idempotent."""
        manifest = event.manifest
        try:
            await self._client.request("POST", EVENT.build_path(manifest["metadata"]["namespace"]), manifest)
        except KubeError as error:
            if (error.ambiguous or error.code == 429) and event.failure_count < len(_RETRY_DELAYS_SECONDS):
                return False
            log.debug("an event was not recorded", reason=manifest["reason"], error=str(error))
        return True
