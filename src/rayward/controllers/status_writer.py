"""Writes the status of a plan: batched, rate-limited, and only if the object has not changed since it was read."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import msgspec
import structlog

from rayward.api.cluster import RayCluster
from rayward.api.cron import RayCronJob
from rayward.api.job import RayJob
from rayward.api.meta import NamespacedName
from rayward.api.service import RayService
from rayward.api.template import RayClusterTemplate
from rayward.controllers.status_size import MAX_STATUS_BYTES, encode_status
from rayward.core.patches import build_add_operation, build_version_precondition
from rayward.core.plan import Cause, Plan
from rayward.kube.informer import Informer
from rayward.kube.workqueue import WorkQueue
from rayward.sdk.kube.client import KubeClient
from rayward.sdk.kube.errors import KubeError
from rayward.sdk.kube.rate_limit import TokenBucket
from rayward.sdk.redaction import redact_fields
from rayward.telemetry.recorder import MetricsRecorder

log = structlog.get_logger()

_ROUTINE_WRITES_PER_SECOND, _ROUTINE_WRITE_BURST = 5, 100
_MAX_STATUS_DELAY_SECONDS = 10.0


class StatusResult(Enum):
    STORED = auto()
    """The status was written, or was already up to date."""
    DEFERRED = auto()
    """A later reconcile writes it: at `get_due_time`, or the one that a change to the object has enqueued."""
    FAILED = auto()


@dataclass(slots=True)
class _WriteState:
    """One object's in-memory state between reconciles. Losing it only causes an additional write."""

    due_at: float | None = None
    differs_since: float | None = None
    pruned: tuple[Any, Any] | None = None
    """The status as sent and as stored, if an outdated CRD pruned some of its fields or it was reduced in size."""
    write: asyncio.Task[bool] | None = None
    """The write that outlasted its reconcile."""
    max_bytes: int = MAX_STATUS_BYTES
    generation: int = 0
    """The generation for which `max_bytes` was lowered. Another spec may leave more space."""
    reported_reason: str = ""
    """The reason of the last warning, until a complete status is stored."""


class StatusWriter[Owner: RayCluster | RayJob | RayService | RayCronJob | RayClusterTemplate]:
    """Writes the status of the objects in `informer`, and enqueues each in `queue` after its write.

    `wait_for_write` receives a key and a function that waits for its write. If it returns early, the write continues in
    the background.
    """

    def __init__(
        self,
        client: KubeClient,
        informer: Informer[Owner],
        recorder: MetricsRecorder,
        queue: WorkQueue,
        record_event: Callable[[Owner, Cause], None],
        wait_for_write: Callable[[NamespacedName, Callable[[], Awaitable[object]]], Awaitable[None]],
    ) -> None:
        self._client = client
        self._informer = informer
        self._kind = informer.kind
        self._recorder = recorder
        self._queue = queue
        self._record_event = record_event
        self._wait_for_write = wait_for_write
        self._states: defaultdict[NamespacedName, _WriteState] = defaultdict(_WriteState)
        self._routine_writes = TokenBucket(_ROUTINE_WRITES_PER_SECOND, _ROUTINE_WRITE_BURST)

    def restore_pruned_status(self, obj: Owner) -> Owner:
        """Return `obj` with the status last sent. Otherwise each reconcile would write the pruned fields again."""
        if pruned := self._states[obj.metadata.key].pruned:
            sent_status, stored_status = pruned
            if stored_status == obj.status:
                return msgspec.structs.replace(obj, status=sent_status)
        return obj

    def get_due_time(self, key: NamespacedName) -> float | None:
        return self._states[key].due_at

    def forget_object(self, key: NamespacedName) -> None:
        if (state := self._states.pop(key, None)) and state.write:
            state.write.cancel()

    async def sync_status(self, obj: Owner, plan: Plan[Any]) -> StatusResult:
        """Write `plan.status` if it differs from `obj.status` and is due. Record `plan.events` once it is stored."""
        state = self._states[obj.metadata.key]
        if write := state.write:
            if not write.done():
                return StatusResult.DEFERRED
            state.write = None
            write.result()  # Raises an unexpected error of the write.
        if plan.status is not None and plan.status != obj.status:
            state.due_at = self._schedule_write(state, plan)
            if state.due_at is not None:
                return StatusResult.DEFERRED
            current = self._informer.get(obj.metadata.key)
            if current is None or current.metadata.resource_version != obj.metadata.resource_version:
                return StatusResult.DEFERRED
            # Redaction visits every field, so it waits until a write is due. The stored status is already redacted.
            status = redact_fields(plan.status)
            if status != obj.status:
                return await self._start_write(obj, status, plan.events, state)
        self._complete_sync(obj, plan.events, state)
        return StatusResult.STORED

    def _complete_sync(self, obj: Owner, events: Sequence[Cause], state: _WriteState) -> None:
        state.due_at = state.differs_since = None
        for cause in events:
            self._record_event(obj, cause)

    async def _start_write(self, obj: Owner, status: Any, events: Sequence[Cause], state: _WriteState) -> StatusResult:
        write = state.write = asyncio.create_task(self._write_status(obj, status, events, state))
        await self._wait_for_write(obj.metadata.key, lambda: asyncio.wait([write]))
        if not write.done():
            write.add_done_callback(lambda _: self._queue.add_debounced(obj.metadata.key))
            return StatusResult.DEFERRED
        state.write = None
        return StatusResult.STORED if write.result() else StatusResult.FAILED

    def _schedule_write(self, state: _WriteState, plan: Plan[Any]) -> float | None:
        """Return the time at which `plan.status` is due, or None to write it now."""
        now = time.time()
        state.differs_since = state.differs_since or now
        due_at = now + plan.status_delay_seconds
        if state.due_at is not None:
            due_at = min(due_at, state.due_at)
        if due_at > now:
            return due_at
        # When many objects change at once, pod writes have priority over transient counts in a status.
        deadline = state.differs_since + _MAX_STATUS_DELAY_SECONDS
        if not plan.status_is_routine or now >= deadline:
            return None
        return deadline if self._queue.is_overloaded or not self._routine_writes.try_acquire() else None

    async def _write_status(self, obj: Owner, status: Any, events: Sequence[Cause], state: _WriteState) -> bool:
        try:
            response, is_reduced = await self._send_status(obj, status, state)
        except KubeError as error:
            if error.code not in (404, 409):
                hint = ". The spec and the metadata leave no space for it: shorten them" if error.is_too_large else ""
                self._warn_once(obj, state, "FailedToUpdateStatus", f"The status cannot be stored: {error}{hint}")
            return False
        stored_status = self._informer.assume_written(response).status
        state.pruned = None if stored_status == status else (status, stored_status)
        if is_reduced:
            message = f"The status exceeds {state.max_bytes:,} bytes, so its messages and details are truncated"
            self._warn_once(obj, state, "StatusTruncated", message)
        else:
            state.reported_reason = ""
            if state.pruned:
                self._warn_about_pruning(status, stored_status)
        self._complete_sync(obj, events, state)
        self._queue.add_debounced(obj.metadata.key)
        return True

    async def _send_status(self, obj: Owner, status: Any, state: _WriteState) -> tuple[bytes, bool]:
        """Send `status`, reduced until the API server accepts its size. Return the response and whether it was."""
        metadata = obj.metadata
        if state.generation != metadata.generation:
            state.generation, state.max_bytes = metadata.generation, MAX_STATUS_BYTES
        while True:
            encoded, is_reduced = encode_status(status, state.max_bytes)
            body = [build_version_precondition(metadata), build_add_operation("/status", msgspec.Raw(encoded))]
            try:
                return await self._client.patch(self._kind.build_path(*metadata.key, "status"), body), is_reduced
            except KubeError as error:
                if not error.is_too_large or len(encoded) > state.max_bytes:  # The latter: no reduction is left.
                    raise
            state.max_bytes = len(encoded) - 1

    def _warn_once(self, obj: Owner, state: _WriteState, reason: str, message: str) -> None:
        if state.reported_reason != reason:
            state.reported_reason = reason
            self._record_event(obj, Cause(reason, message, warning=True))

    def _warn_about_pruning(self, sent_status: Any, stored_status: Any) -> None:
        stored_fields = msgspec.to_builtins(stored_status)
        pruned_fields = [f"status.{name}" for name in msgspec.to_builtins(sent_status) if name not in stored_fields]
        if pruned_fields and self._kind.name not in self._recorder.outdated_crd_kinds:
            self._recorder.outdated_crd_kinds.add(self._kind.name)
            log.warning(f"the {self._kind.name} CRD cannot record {', '.join(pruned_fields)}; run rayward crds --apply")
