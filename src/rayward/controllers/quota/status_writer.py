"""Writes one RayQuota's status: at once if a pod creation waits for its reservation, and otherwise coalesced."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

import structlog

from rayward.api import kinds
from rayward.api.meta import NamespacedName, ObjectMeta
from rayward.api.quota import RayQuota, RayQuotaStatus
from rayward.controllers.context import ReconcilerContext
from rayward.core.backoff import compute_backoff_seconds
from rayward.core.patches import build_add_operation, build_version_precondition
from rayward.core.quota.status import StatusInput, build_quota_status
from rayward.kube.informer import Informer
from rayward.sdk.kube.errors import KubeError

log = structlog.get_logger()

_MIN_INTERVAL_SECONDS = 1.0
_INITIAL_RETRY_SECONDS, _MAX_RETRY_SECONDS = 0.05, 5.0
_MAX_FAILURES_PER_WAIT = 4


class QuotaStatusWriter:
    """`build_input` returns None while no status can be built. `request_write` must follow once one can."""

    def __init__(
        self,
        context: ReconcilerContext,
        informer: Informer[RayQuota],
        metadata: ObjectMeta,
        build_input: Callable[[RayQuota], StatusInput | None],
    ) -> None:
        self._context, self._informer, self._build_input = context, informer, build_input
        self._key, self._uid = metadata.key, metadata.uid
        self._reserved_pods: set[tuple[NamespacedName, str, bool]] = set()
        """The pods that are stored whether or not a write that is in progress or has failed is applied."""
        self._waiters: list[asyncio.Future[None]] = []
        self._is_requested, self._is_urgent = asyncio.Event(), asyncio.Event()
        self._is_closed = False

    def is_reserved(self, key: NamespacedName, name_suffix: str, *, is_repeated: bool) -> bool:
        return (key, name_suffix, is_repeated) in self._reserved_pods

    def request_write(self) -> None:
        self._is_requested.set()

    def wait_for_write(self) -> asyncio.Future[None]:
        """Return a future that completes once a status that is built after this call is stored, or raises KubeError."""
        self._waiters.append(waiter := asyncio.get_running_loop().create_future())
        self._is_requested.set()
        self._is_urgent.set()
        return waiter

    def close(self) -> None:
        self._is_closed = True
        self._is_requested.set()
        self._is_urgent.set()

    async def run(self) -> None:
        failure_count = 0
        while await self._is_requested.wait() and not self._is_closed:
            self._is_requested.clear()
            self._is_urgent.clear()
            try:
                has_status = await self._write_status()
            except KubeError as error:
                failure_count += 1
                if failure_count >= _MAX_FAILURES_PER_WAIT:
                    self._report_failure(error, is_first=failure_count == _MAX_FAILURES_PER_WAIT)
                await asyncio.sleep(compute_backoff_seconds(failure_count, _INITIAL_RETRY_SECONDS, _MAX_RETRY_SECONDS))
                self._is_requested.set()
                continue
            failure_count = 0
            if has_status:
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._is_urgent.wait(), _MIN_INTERVAL_SECONDS)
        self._release_waiters(len(self._waiters))

    async def _write_status(self) -> bool:
        stored = self._informer.get(self._key)
        inputs = self._build_input(stored) if stored and stored.metadata.uid == self._uid else None
        if inputs is None:
            return False
        waiter_count = len(self._waiters)
        status, events = build_quota_status(inputs)
        self._context.recorder.quotas[self._key[1]] = status
        reserved_pods = {
            ((entry.namespace, entry.name), suffix, pods.repeated)
            for entry in status.reservations
            if entry.until is None  # One that expires does not cover a new request.
            for pods in entry.pods
            for suffix in pods.name_suffixes
        }
        self._reserved_pods &= reserved_pods
        # After a failed write, the cached status may not be the stored one. Then only the precondition can tell.
        if (status != inputs.stored.status or waiter_count) and not self._context.dry_run_executor:
            await self._send_status(inputs.stored, status)
            self._reserved_pods = reserved_pods
            for cause in events:
                self._context.events.record_event(kinds.RAY_QUOTA, inputs.stored.metadata, cause)
        self._release_waiters(waiter_count)
        return True

    async def _send_status(self, stored: RayQuota, status: RayQuotaStatus) -> None:
        # The precondition keeps a delayed write from removing a later reservation.
        body = [build_version_precondition(stored.metadata), build_add_operation("/status", status)]
        reply = await self._context.client.patch(kinds.RAY_QUOTA.build_path(*self._key, "status"), body)
        self._informer.assume_written(reply)

    def _report_failure(self, error: KubeError, *, is_first: bool) -> None:
        if is_first:
            log.warning("the status cannot be stored", kind=kinds.RAY_QUOTA.name, name=self._key[1], error=str(error))
        message = f"the reservation cannot be stored in the status of RayQuota {self._key[1]}: {error}"
        self._release_waiters(len(self._waiters), KubeError(message, 503))

    def _release_waiters(self, waiter_count: int, error: KubeError | None = None) -> None:
        waiters, self._waiters = self._waiters[:waiter_count], self._waiters[waiter_count:]
        for waiter in waiters:
            if waiter.done():
                continue
            if error:
                waiter.set_exception(error)
            else:
                waiter.set_result(None)
