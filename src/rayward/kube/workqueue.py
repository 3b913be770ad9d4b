"""A work queue that reconciles different keys concurrently, and each key serially."""

import asyncio
import time
from collections.abc import Awaitable, Callable

from rayward.api.meta import NamespacedName

_SLOW_RECONCILE_SECONDS = 0.5
_BUSY_THRESHOLD = 3
_MAX_DEBOUNCE_SECONDS = 1.0
_MAX_CONCURRENT_NEW_KEYS, _NEW_KEY_SECONDS = 6, 0.1
"""A first reconcile counts for at most this long. By then `is_saturated` reflects its requests."""
_ADMISSION_SECONDS_PER_NEW_KEY, _MAX_ADMISSION_INTERVAL_SECONDS = 0.1, 3.0


class WorkQueue:
    """`reconcile` returns the Unix time at which to requeue its key, or None.

    At most `concurrency` reconciles hold a slot, which bounds memory when every key is due. A slow reconcile releases
    its slot and keeps running, so that slow keys cannot starve the others.

    The keys of new objects start a few at a time, and at a low rate while `is_saturated`, so that a fleet converges in
    order. Advancing all of it at once would make every object slow, and write each one's intermediate statuses.
    """

    def __init__(
        self,
        reconcile: Callable[[NamespacedName], Awaitable[float | None]],
        concurrency: int,
        is_saturated: Callable[[], bool] = lambda: False,
    ) -> None:
        self._reconcile = reconcile
        self._is_saturated = is_saturated
        self._new_keys: dict[NamespacedName, None] = {}
        self._admitted_keys: set[NamespacedName] = set()
        """The keys of new objects whose first reconcile is queued or has just started."""
        self._admission_timer: asyncio.TimerHandle | None = None
        self._concurrency = self._free_slots = concurrency
        self._queued: dict[NamespacedName, None] = {}
        self._running: dict[NamespacedName, asyncio.Task[None]] = {}
        self._dirty: set[NamespacedName] = set()
        self._debouncing: dict[NamespacedName, asyncio.TimerHandle] = {}
        self._timers: dict[NamespacedName, asyncio.TimerHandle] = {}
        self._started = False

    @property
    def depth(self) -> int:
        return len(self._queued) + len(self._debouncing) + len(self._new_keys)

    @property
    def active(self) -> int:
        return len(self._running)

    @property
    def is_overloaded(self) -> bool:
        """Whether keys wait for a slot, or requests for the API server."""
        return bool(self._queued or self._new_keys) or self._is_saturated()

    def add(self, key: NamespacedName) -> None:
        self._enqueue_key(key)
        self._start_queued_keys()

    def add_new(self, key: NamespacedName) -> None:
        """Add the `key` of a new object, behind the keys of the objects that are already in progress."""
        if key in self._running or key in self._queued or key in self._debouncing:
            self._enqueue_key(key)
        else:
            self._new_keys[key] = None
        self._start_queued_keys()

    def add_debounced(self, key: NamespacedName) -> None:
        """Add `key`, after up to _MAX_DEBOUNCE_SECONDS if the queue is busy, to batch changes into one reconcile."""
        if not (key in self._debouncing or key in self._queued or key in self._dirty or key in self._new_keys):
            self._debouncing[key] = asyncio.get_running_loop().call_later(_MAX_DEBOUNCE_SECONDS, self.add, key)
            self._start_queued_keys()

    async def run(self) -> None:
        """Process keys until cancelled, including those that were added before this call."""
        self._started = True
        try:
            self._start_queued_keys()
            await asyncio.Future()
        finally:
            self._started = False
            for timer in filter(None, (*self._timers.values(), *self._debouncing.values(), self._admission_timer)):
                timer.cancel()
            for task in self._running.values():
                task.cancel()
            await asyncio.gather(*self._running.values(), return_exceptions=True)

    def _enqueue_key(self, key: NamespacedName) -> None:
        self._new_keys.pop(key, None)
        if timer := self._debouncing.pop(key, None):
            timer.cancel()
        if key in self._running:
            self._dirty.add(key)
        else:
            self._queued[key] = None

    def _is_busy(self) -> bool:
        return self._concurrency - self._free_slots >= _BUSY_THRESHOLD or bool(self._new_keys)

    def _start_queued_keys(self) -> None:
        while self._started and self._free_slots:
            if self._queued:
                key = next(iter(self._queued))
                del self._queued[key]
                self._free_slots -= 1
                self._running[key] = asyncio.create_task(self._process_key(key))
            elif self._new_keys and len(self._admitted_keys) < _MAX_CONCURRENT_NEW_KEYS and not self._is_saturated():
                self._admit_oldest_new_key()
            elif self._debouncing and not self._is_busy():
                self._enqueue_key(next(iter(self._debouncing)))
            else:
                break
        if self._started and self._new_keys and not self._admission_timer:
            # One new object hardly waits for other work. Many would defeat the ordering if they started as quickly.
            interval = min(len(self._new_keys) * _ADMISSION_SECONDS_PER_NEW_KEY, _MAX_ADMISSION_INTERVAL_SECONDS)
            self._admission_timer = asyncio.get_running_loop().call_later(interval, self._on_admission_timeout)

    def _admit_oldest_new_key(self) -> None:
        if self._admission_timer:
            self._admission_timer.cancel()
            self._admission_timer = None
        if key := next(iter(self._new_keys), None):
            self._admitted_keys.add(key)
            self._enqueue_key(key)

    def _release_admitted_key(self, key: NamespacedName) -> None:
        self._admitted_keys.discard(key)
        self._start_queued_keys()

    def _on_admission_timeout(self) -> None:
        self._admit_oldest_new_key()
        self._start_queued_keys()

    async def _process_key(self, key: NamespacedName) -> None:
        loop = asyncio.get_running_loop()
        if timer := self._timers.pop(key, None):
            timer.cancel()
        self._dirty.discard(key)
        holds_slot = True

        def release_slot() -> None:
            nonlocal holds_slot
            self._free_slots += holds_slot
            holds_slot = False
            self._admitted_keys.discard(key)
            self._start_queued_keys()

        slow_timer = loop.call_later(_SLOW_RECONCILE_SECONDS, release_slot)
        if key in self._admitted_keys:
            loop.call_later(_NEW_KEY_SECONDS, self._release_admitted_key, key)
        try:
            if (requeue_at := await self._reconcile(key)) is not None:
                self._timers[key] = loop.call_later(max(requeue_at - time.time(), 0) + 0.001, self.add, key)
        finally:
            slow_timer.cancel()
            del self._running[key]
            if key in self._dirty:
                self._queued[key] = None
            release_slot()
