"""The requests to a GCS other than polling its state: driver and actor lists, reports and drains.

Each periodic request runs in its own task, so that a slow one does not delay state polls. Ray 2.10, for example,
queries every driver before it lists them.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial

import structlog

from rayward.core.ray.state import ActorCounts, DrainNode, DriverlessWork, PollRequest
from rayward.heads.gcs_reporter import GcsReporter
from rayward.heads.state_cache import RayStateCache
from rayward.rayclient.dashboard import DashboardClient
from rayward.rayclient.driverless_work import has_driverless_work
from rayward.rayclient.errors import RayError, RejectedError
lazy from rayward.rayclient.gcs import GcsClient
lazy from rayward.rayclient.job_events import JobSubscription

log = structlog.get_logger()

_LIST_PERIOD_SECONDS = 1.0
_POLLS_PER_LIST = 4
# Ray's job list holds every job that ever ran, and serializing it uses the head's CPU.
_LISTED_BYTES_PER_SECOND = 200_000
_MAX_LIST_PERIOD_SECONDS = 60.0
_INITIAL_LIST_TIMEOUT_SECONDS = 0.25
_RETRY_INTERVAL_SECONDS = 2.0
_SUBSCRIPTION_RETRY_SECONDS = 60.0
_WRITE_TASKS = ("config", "report", "messages")


class GcsSession:
    def __init__(
        self,
        gcs: GcsClient,
        reporter: GcsReporter,
        state_cache: RayStateCache,
        enqueue: Callable[[], None],
        get_dashboard: Callable[[], Awaitable[DashboardClient]],
    ) -> None:
        self.gcs, self._reporter, self._get_dashboard = gcs, reporter, get_dashboard
        self._state_cache, self._enqueue = state_cache, enqueue
        self._poll_request = PollRequest(poll_rate="read-only")
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._next_run_at = dict.fromkeys(("drivers", "actors", "driverless-work", "job-events", *_WRITE_TASKS), 0.0)
        self._list_period = _LIST_PERIOD_SECONDS
        self._driver_check_lock = asyncio.Lock()
        self._drivers_requested_at = 0.0
        self._subscription: JobSubscription | None = None

    async def start_tasks(self, poll_request: PollRequest) -> None:
        """Start the tasks for `poll_request` and wait briefly for the lists, so that the first state includes them."""
        self.set_poll_request(poll_request)
        if poll_request.poll_rate == "background":  # The session is closed next, which cancels its writes.
            await asyncio.wait(self._tasks.values())
        else:
            list_tasks = [task for name, task in self._tasks.items() if name not in _WRITE_TASKS]
            await asyncio.wait(list_tasks, timeout=_INITIAL_LIST_TIMEOUT_SECONDS)

    def set_poll_request(self, poll_request: PollRequest, poll_period: float = 0.0) -> None:
        """Store `poll_request` and start the periodic tasks that are due."""
        self._poll_request = poll_request
        if poll_period:
            self._list_period = max(_LIST_PERIOD_SECONDS, poll_period * _POLLS_PER_LIST)
        now = time.monotonic()
        self._start_task("drivers", self._list_drivers, now)
        if poll_request.driverless_work:
            self._start_task("driverless-work", self._check_driverless_work, now)
        if poll_request.actors:
            self._start_task("actors", self._list_actors, now)
        elif self._state_cache.observed_state.actors is not None:
            self._state_cache.update_actors(None)
            self._next_run_at["actors"] = 0.0
        if poll_request.poll_rate != "read-only":
            self._start_write_tasks(poll_request, now)

    def watch_jobs(self, on_event: Callable[[], None]) -> None:
        """Call `on_event` when the next driver starts or ends. One request waits for that, at no cost in CPU time."""
        self._start_task("job-events", partial(self._wait_for_job_event, on_event), time.monotonic())

    async def drain_node(self, action: DrainNode) -> None:
        node = action.node
        await self._check_for_driver(action)
        if action.unless_user_actors:
            await self._list_actors()
            actors = self._state_cache.observed_state.actors
            if actors is None or actors.get(node.id, ActorCounts()).has_user_actors:
                raise RejectedError("An actor runs on the node")
        state = self._state_cache.observed_state.state
        current = state and state.nodes.get(node.pod or node.ip)
        if not current or current.id != node.id:  # Ray accepts a drain of an unknown node, as already drained.
            raise RejectedError("The pod's Ray node is no longer the one that was chosen")
        await self.gcs.drain_node(node.id, action.cause.message, action.deadline)
        self._state_cache.record_drain(node.id, "DEAD" if action.deadline is None else "DRAINING")
        self._enqueue()

    async def close(self) -> None:
        tasks = list(self._tasks.values())
        for task in tasks:
            task.cancel()
        try:
            await self.gcs.close()
        finally:
            await asyncio.gather(*tasks, return_exceptions=True)

    def _is_task_due(self, name: str, now: float) -> bool:
        return now >= self._next_run_at[name] and name not in self._tasks

    def _start_task(self, name: str, task: Callable[[], Awaitable[float]], now: float) -> None:
        if self._is_task_due(name, now):
            self._tasks[name] = asyncio.create_task(self._run_task(name, task))

    async def _run_task(self, name: str, task: Callable[[], Awaitable[float]]) -> None:
        """Run `task`, which returns the delay in seconds before its next run."""
        delay = _RETRY_INTERVAL_SECONDS
        try:
            delay = await task()
        except RayError as error:
            log.debug("a request to Ray failed", task=name, head=self.gcs.endpoint.host, error=str(error))
        finally:
            self._next_run_at[name] = time.monotonic() + delay
            del self._tasks[name]

    async def _check_for_driver(self, action: DrainNode) -> None:
        """Raise RejectedError if `action`'s node may host a driver: any drain stops a driver-only node immediately.

        Concurrent drains share one request for the driver list.
        """
        since = time.monotonic()
        async with self._driver_check_lock:
            if self._drivers_requested_at < since:
                await asyncio.sleep(0)  # Let concurrent drains record their `since` before the request starts.
                with suppress(RayError):
                    await self._list_drivers()
        observed_state = self._state_cache.observed_state
        if observed_state.drivers and action.node.ip in observed_state.drivers.ips:
            raise RejectedError("A driver runs on the node")
        if action.deadline is None and (observed_state.drivers is None or observed_state.drivers_error):
            raise RejectedError(
                f"Ray's drivers cannot be listed: {observed_state.drivers_error or observed_state.error}"
            )

    async def _list_drivers(self) -> float:
        requested_at, wall_time = time.monotonic(), time.time()
        try:
            drivers = await self.gcs.fetch_drivers()
        except RayError as error:
            self._drivers_requested_at = max(self._drivers_requested_at, requested_at)
            self._notify_if_changed(self._state_cache.record_drivers_error(str(error)))
            raise
        if requested_at > self._drivers_requested_at:
            self._drivers_requested_at = requested_at
            self._notify_if_changed(self._state_cache.update_drivers(drivers, wall_time))
        return self._compute_list_interval(self.gcs.jobs_bytes)

    async def _wait_for_job_event(self, on_event: Callable[[], None]) -> float:
        self._subscription = self._subscription or JobSubscription(self.gcs)
        try:
            has_event = await self._subscription.wait_for_event()
        except RayError as error:  # Polling still finds a new driver.
            log.debug("a request to Ray failed", task="job-events", head=self.gcs.endpoint.host, error=str(error))
            return _SUBSCRIPTION_RETRY_SECONDS
        if has_event:
            self._next_run_at["drivers"] = 0.0
            on_event()
        return 0.0

    async def _list_actors(self) -> float:
        try:
            actors = await self.gcs.fetch_actors()
        except RayError:
            self._notify_if_changed(self._state_cache.update_actors(None))
            raise
        self._notify_if_changed(self._state_cache.update_actors(actors))
        return self._compute_list_interval(self.gcs.actors_bytes)

    async def _check_driverless_work(self) -> float:
        requested_at = time.time()
        try:
            exists = await has_driverless_work(self.gcs, self._get_dashboard)
        except RayError:
            self._notify_if_changed(self._state_cache.update_driverless_work(None))
            raise
        observation = DriverlessWork(exists=exists, requested_at=requested_at)
        self._notify_if_changed(self._state_cache.update_driverless_work(observation))
        return self._list_period

    def _compute_list_interval(self, listed_bytes: int) -> float:
        return min(max(self._list_period, listed_bytes / _LISTED_BYTES_PER_SECOND), _MAX_LIST_PERIOD_SECONDS)

    def _notify_if_changed(self, changed: bool) -> None:
        if changed and self._state_cache.observed_state.state is not None:
            self._enqueue()

    def _start_write_tasks(self, poll_request: PollRequest, now: float) -> None:
        reporter = self._reporter
        if poll_request.deletes_config and not reporter.is_config_deleted:
            self._start_task("config", partial(reporter.delete_cluster_config, self.gcs), now)
        if (report := poll_request.report) and reporter.is_report_due(report):
            self._start_task("report", partial(reporter.send_report, self.gcs, report), now)
        if poll_request.messages and self._is_task_due("messages", now):
            drivers = self._state_cache.observed_state.drivers
            ended_at = drivers.last_ended_at if drivers else 0.0
            if messages := reporter.driver_log.select_messages(poll_request.messages, ended_at, time.time()):
                self._start_task("messages", partial(reporter.send_messages, self.gcs, messages), now)
