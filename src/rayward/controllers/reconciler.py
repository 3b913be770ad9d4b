"""The base reconciler: dequeue a key, compute a plan, execute it, write the status."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from secrets import token_bytes
from typing import Any, ClassVar

import msgspec
import structlog

from rayward.api import well_known
from rayward.api.cluster import RayCluster
from rayward.api.cron import RayCronJob
from rayward.api.fields import MULTIKUEUE
from rayward.api.job import RayJob
from rayward.api.meta import KubeObject, NamespacedName
from rayward.api.service import RayService
from rayward.api.template import RayClusterTemplate
from rayward.controllers.context import ReconcilerContext
from rayward.controllers.dispatcher import NO_ACTIONS_IN_FLIGHT, ActionDispatcher, InFlightActions
from rayward.controllers.executor import PlanExecutor, PlanOwner, clear_unplanned_failures, compute_retry_delay
from rayward.controllers.staleness import PlanInputs
from rayward.controllers.status_writer import StatusResult, StatusWriter
from rayward.core.message_markers import Quotation
from rayward.core.plan import (
    ActionFailure,
    ActionFailures,
    Cause,
    Create,
    Delete,
    Patch,
    Plan,
    RayAction,
    find_earliest,
)
from rayward.core.random_source import RandomSource
from rayward.kube.informer import Informer
from rayward.kube.workqueue import WorkQueue

log = structlog.get_logger()


_MAX_CONCURRENT_RECONCILES = 32
_COOLDOWN_PER_CPU_SECOND = 3
_MAX_COOLDOWN_SECONDS = 1.0
_WRITE_WAIT_SECONDS = 1.0
"""How long a reconcile waits for its writes before it leaves them to finish in the background."""
_MAX_SATURATED_WAITS = 30
_UNMANAGED_CAUSES = frozendict(
    Paused=Cause(
        "Paused", f"Rayward does not reconcile this object, even if it is deleted, until {well_known.PAUSED} is removed"
    ),
    KubeRay=Cause("LeftToKubeRay", "Rayward does not reconcile this object: a running KubeRay watches its namespace"),
)


def create_random_source() -> RandomSource:
    return RandomSource(token_bytes(32))


async def decide_with_queries[Snapshot, Result: Plan[Any]](
    snapshot: Snapshot,
    decide: Callable[[Snapshot], Awaitable[Result]],
    resolve_queries: Callable[[Snapshot, Sequence[Any]], Awaitable[Snapshot]],
) -> tuple[Snapshot, Result]:
    """Call `decide` until its plan has no queries, and return the final snapshot and plan.

    `resolve_queries` returns a copy of the snapshot that includes the answers.
    """
    while (plan := await decide(snapshot)).queries:
        snapshot = await resolve_queries(snapshot, plan.queries)
    return snapshot, plan


@dataclass(slots=True)
class _RetryState:
    """One object's in-memory state between reconciles. Losing it only causes an earlier retry."""

    uid: str
    generation: int
    failures: dict[str, ActionFailure] = field(default_factory=dict)
    consecutive_failures: int = 0
    cooldown_until: float = 0.0
    has_urgent_change: bool = False
    """Whether the key was enqueued without debouncing since its latest reconcile began."""
    background_inputs: PlanInputs | None = None
    """The inputs of the plan that outlasted its reconcile, if there is one."""


class Reconciler[Owner: RayCluster | RayJob | RayService | RayCronJob | RayClusterTemplate](ABC):
    """Reconciles an object when it, or an object that it owns, changes. Subclasses add further triggers."""

    is_level_triggered: ClassVar[bool] = False
    """Whether a decision is safe while any write of an earlier one is in flight. A state machine's decision is not."""

    def __init__(self, context: ReconcilerContext, objects: Informer[Owner]) -> None:
        self.context = context
        self.cache = context.cache
        self.objects = objects
        self.kind = objects.kind
        self.queue = WorkQueue(self._reconcile_key, _MAX_CONCURRENT_RECONCILES, context.is_api_server_saturated)
        self._retry_states: dict[NamespacedName, _RetryState] = {}
        self._action_tasks = asyncio.TaskGroup()
        self._background_dispatchers: dict[NamespacedName, ActionDispatcher] = {}
        """Retained while actions are in flight, even if the object is deleted: they can affect its successor."""
        self._status_writer = StatusWriter(
            context.client,
            objects,
            context.recorder,
            self.queue,
            self.record_event,
            partial(self._wait_for_writes, can_overlap=self.is_level_triggered),
        )
        objects.on_change(self._on_object_change)
        for informer in self.cache.child_caches.values():
            informer.on_change(self.enqueue_owner)

    @abstractmethod
    async def decide_plan(self, obj: Owner, failures: ActionFailures, now: float) -> Plan[Any]:
        """Build a snapshot of `obj` and pass it to `core`. Awaiting here delays no other object."""

    async def perform_ray_action(self, obj: Owner, action: RayAction) -> None:
        """Send `action` to Ray. A RayError is recorded as the action's failure."""
        raise TypeError(f"{self.kind.name} cannot perform {type(action).__name__}")

    def guard_creation(self, obj: Owner, action: Create) -> AbstractAsyncContextManager[None]:
        """Return the context in which `action` is executed. An exception from entering it fails the action."""
        return nullcontext()

    def record_event(self, obj: Owner, cause: Cause) -> None:
        self.context.recorder.events[self.kind.name, cause.reason, "Warning" if cause.warning else "Normal"] += 1
        self.context.events.record_event(self.kind, obj.metadata, cause)

    def forget_object(self, key: NamespacedName) -> None:
        """Drop the in-memory state of `key`, whose object was deleted, was recreated or is no longer managed."""
        self._retry_states.pop(key, None)
        self._status_writer.forget_object(key)

    def enqueue_key(self, key: NamespacedName) -> None:
        if retry_state := self._retry_states.get(key):
            retry_state.has_urgent_change = True
        self.queue.add(key)

    def enqueue_owner(self, old: KubeObject | None, new: KubeObject | None) -> None:
        """Enqueue the controllers of `old` and `new`, or an orphan's former one, if of this reconciler's kind."""
        for obj in filter(None, (old, new)):
            if (owner := obj.metadata.controller) and owner.kind == self.kind.name:
                self.queue.add_debounced((obj.metadata.namespace, owner.name))
            elif not owner and obj.metadata.labels.get(well_known.ORIGIN_KIND) == self.kind.name:
                self.queue.add_debounced((obj.metadata.namespace, obj.metadata.labels.get(well_known.ORIGIN_NAME, "")))

    async def run(self) -> None:
        """Process the queue until cancelled. The cache must be synced first."""
        async with self._action_tasks:
            await self.queue.run()

    def is_managed(self, obj: Owner) -> bool:
        return not self.get_unmanaged_reason(obj)

    def get_unmanaged_reason(self, obj: Owner) -> str:
        if getattr(obj.spec, "managed_by", "") == MULTIKUEUE:
            return "MultiKueue"
        if self.context.is_managed_by_kuberay(obj.metadata.namespace):
            return "KubeRay"
        return "Paused" if obj.metadata.annotations.get(well_known.PAUSED) == "true" else ""

    def _on_object_change(self, old: KubeObject | None, new: KubeObject | None) -> None:
        if old and new and (old.metadata.uid, old.metadata.generation) == (new.metadata.uid, new.metadata.generation):
            self.queue.add_debounced(new.metadata.key)
        elif new and not old:
            self.queue.add_new(new.metadata.key)
        elif obj := new or old:
            self.enqueue_key(obj.metadata.key)

    async def _reconcile_key(self, key: NamespacedName) -> float | None:
        retry_state = self._retry_states.get(key)
        if retry_state and (cooldown := retry_state.cooldown_until - time.monotonic()) > 0:
            await asyncio.sleep(cooldown)
        in_flight = self._cancel_background_plan(key)
        obj = self.objects.get(key)
        if obj is None or not self.is_managed(obj):
            if obj and retry_state and (cause := _UNMANAGED_CAUSES.get(self.get_unmanaged_reason(obj))):
                self.record_event(obj, cause)
            self.forget_object(key)
            return None
        retry_state, started = self._get_retry_state(obj), time.monotonic()
        retry_state.has_urgent_change = False
        try:
            return await self._reconcile_object(obj, retry_state, in_flight)
        except Exception as error:
            self._record_error(obj, retry_state, error)
            retry_state.consecutive_failures += 1
            return time.time() + compute_retry_delay(retry_state.consecutive_failures)
        finally:
            failed = bool(retry_state.consecutive_failures or retry_state.failures)
            self.context.recorder.record_reconcile(self.kind.name, time.monotonic() - started, failed=failed)

    def _record_error(self, obj: Owner, retry_state: _RetryState, error: Exception) -> None:
        metadata = obj.metadata
        log.error(
            "reconcile failed", kind=self.kind.name, namespace=metadata.namespace, name=metadata.name, exc_info=error
        )
        if not retry_state.consecutive_failures:
            self.record_event(
                obj, Cause("ReconcileError", Quotation.RECONCILE_ERROR.format_message(repr(error)), warning=True)
            )

    def _cancel_background_plan(self, key: NamespacedName) -> InFlightActions:
        """Cancel the queued actions of the previous plan of `key`. The next plan repeats those that still apply."""
        dispatcher = self._background_dispatchers.get(key)
        if dispatcher is None:
            return NO_ACTIONS_IN_FLIGHT
        inputs = retry_state.background_inputs if (retry_state := self._retry_states.get(key)) else None
        in_flight = dispatcher.cancel_queued(self.cache, key[0], is_stale=inputs is None or inputs.is_stale())
        if dispatcher.is_idle:
            del self._background_dispatchers[key]
        return in_flight

    def _on_action_finished(self, key: NamespacedName) -> None:
        if key in self._background_dispatchers:
            self.queue.add_debounced(key)

    def _get_retry_state(self, obj: Owner) -> _RetryState:
        metadata = obj.metadata
        retry_state = self._retry_states.get(metadata.key)
        if retry_state and retry_state.uid != metadata.uid:
            self.forget_object(metadata.key)
        retry_state = self._retry_states.setdefault(metadata.key, _RetryState(metadata.uid, metadata.generation))
        if retry_state.generation != metadata.generation:  # The new spec may fix the failures, so reset their backoff.
            retry_state.generation = metadata.generation
            retry_state.failures = {
                backoff_key: msgspec.structs.replace(failure, retry_at=0)
                for backoff_key, failure in retry_state.failures.items()
            }
        return retry_state

    async def _reconcile_object(self, obj: Owner, retry_state: _RetryState, in_flight: InFlightActions) -> float | None:
        inputs = PlanInputs(obj.metadata, self.objects, self.cache.policies, self.context.is_managed_by_kuberay)
        obj = self._status_writer.restore_pruned_status(obj)
        cpu_before = time.process_time()  # Not thread_time: a large decision runs in another thread.
        plan = await self.decide_plan(obj, retry_state.failures, time.time())
        # Reconciling a large cluster is expensive and its pods change constantly, so batch the changes.
        cooldown = min((time.process_time() - cpu_before) * _COOLDOWN_PER_CPU_SECOND, _MAX_COOLDOWN_SECONDS)
        retry_state.cooldown_until = time.monotonic() + cooldown
        if self.context.dry_run_executor:
            await self.context.dry_run_executor.simulate_plan(self.kind, obj, plan)
            return plan.requeue_at
        needs_retry = False
        if clear_unplanned_failures(retry_state.failures, plan):
            self.queue.add_debounced(obj.metadata.key)
        if any(plan.stages):
            executor = await self._execute_plan(obj, plan, inputs, retry_state, in_flight)
            needs_retry = executor.needs_retry
            if executor.needs_requeue:
                self.queue.add_debounced(obj.metadata.key)
            if inputs.is_stale():
                retry_state.consecutive_failures = 0
                return time.time()
        needs_retry |= await self._status_writer.sync_status(obj, plan) is StatusResult.FAILED
        retry_state.consecutive_failures = retry_state.consecutive_failures + 1 if needs_retry else 0
        now = time.time()
        return find_earliest(
            plan.requeue_at,
            self._status_writer.get_due_time(obj.metadata.key),
            now + compute_retry_delay(retry_state.consecutive_failures) if retry_state.consecutive_failures else None,
            *(failure.retry_at for failure in retry_state.failures.values() if failure.retry_at > now),
            now + self.context.settings.resync_seconds,
        )

    async def _execute_plan(
        self, obj: Owner, plan: Plan[Any], inputs: PlanInputs, retry_state: _RetryState, in_flight: InFlightActions
    ) -> PlanExecutor:
        """Start `plan`, and return its executor when it has finished or can continue in the background."""
        key = obj.metadata.key
        dispatcher = self._background_dispatchers.get(key) or ActionDispatcher(
            self.context.shared_slots, self._action_tasks, partial(self._on_action_finished, key)
        )
        inputs.expect_own_patches(plan)
        owner = PlanOwner(
            namespace=obj.metadata.namespace,
            failures=retry_state.failures,
            is_plan_stale=inputs.is_stale,
            guard_creation=partial(self.guard_creation, obj),
            perform_ray_action=partial(self.perform_ray_action, obj),
            record_event=partial(self.record_event, obj),
            record_error=partial(self._record_error, obj, retry_state),
        )
        executor = PlanExecutor(self.context, owner, dispatcher, in_flight)
        executor.start(plan.stages)
        can_overlap = self.is_level_triggered or all(
            isinstance(action, Patch | Delete) and not action.follow_up_actions for action in chain(*plan.stages)
        )
        await self._wait_for_writes(key, executor.finished.wait, can_overlap=can_overlap)
        if not dispatcher.is_idle:
            self._background_dispatchers[key], retry_state.background_inputs = dispatcher, inputs
        return executor

    async def _wait_for_writes(
        self, key: NamespacedName, wait_for_completion: Callable[[], Awaitable[object]], *, can_overlap: bool
    ) -> None:
        """Await `wait_for_completion`. If the next reconcile of `key` `can_overlap` with slow writes, return early."""
        for _ in range(_MAX_SATURATED_WAITS):
            with suppress(TimeoutError):
                async with asyncio.timeout(_WRITE_WAIT_SECONDS if can_overlap else None):
                    await wait_for_completion()
                    return
            # While a whole fleet queues for the API server, a routine reconcile would only repeat the same plan.
            if not self.context.client.is_saturated or self._retry_states[key].has_urgent_change:
                return
