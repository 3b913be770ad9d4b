"""Streams a job's log from whichever source has it, from the job's creation until after its deletion.

The history service and the driver's node address a log by the same offsets, so a stream can move between them.
"""

from __future__ import annotations

import asyncio
import logging
import re
import time
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing, suppress
from typing import TYPE_CHECKING

from . import kinds, live_logs
from .attempts import LOG_TAIL_HEADING, get_attempt_number, get_attempt_state
from .errors import (
    DashboardError,
    HistoryUnavailableError,
    InvalidSpecError,
    KubeError,
    LogUnavailableError,
    NotFoundError,
    PermissionDeniedError,
    RaywardError,
)
from .history import HistoryClient
from .job_history import build_job_path, fetch_job_history
from .log_frames import decode_frames
from .model import Manifest
from .node_logs import NodeLogError

if TYPE_CHECKING:
    from .session import Session

_HISTORY_IDLE_SECONDS = 20
_RETRY_SECONDS = 0.3
_MAX_LINE_BYTES = 16 << 20
_FINAL_PHASES = ("Complete", "Failed", "ValidationFailed")
_POD_NAME = re.compile(r"[a-z0-9]([-.a-z0-9]{0,251}[a-z0-9])?")


async def stream_log(
    session: Session,
    name: str,
    *,
    uid: str = "",
    follow: bool = False,
    attempt: int | None = None,
    worker: str | None = None,
    on_notice: Callable[[str], None] | None = None,
) -> AsyncGenerator[bytes, None]:
    """Yield the log of the RayJob `name` that has `uid`, by default the newest. See `LogOptions`."""
    if attempt is not None and attempt < 1:
        raise InvalidSpecError(f"attempt is {attempt}; attempts are numbered from 1", "attempt")
    if worker is not None and not _POD_NAME.fullmatch(worker):
        raise InvalidSpecError(f"worker is {worker[:253]!r}; use the name of a pod", "worker")
    job = _JobReference(session, name, uid)
    report = on_notice or logging.getLogger("rayward").warning
    number = await job.resolve_attempt(attempt, may_start_later=follow)
    while True:
        if follow:
            await job.wait_for_attempt(number)
        reader = _AttemptReader(job, number, follow, report)
        async with aclosing(reader.read_worker(worker, attempt) if worker else reader.read_driver()) as chunks:
            async for chunk in chunks:
                yield chunk
        number += 1
        if attempt or worker or not follow or not await job.wait_for_attempt(number):
            return
        report(f"Attempt {number} of job {name} has started")


async def split_lines(chunks: AsyncGenerator[bytes, None]) -> AsyncGenerator[str, None]:
    """Yield the lines of `chunks` without their line ends. A line longer than 16 MiB is split, to bound memory."""
    pending = bytearray()
    async with aclosing(chunks):
        async for chunk in chunks:
            *ends, remainder = chunk.split(b"\n")
            for end in ends:
                yield (pending + end).decode(errors="replace").removesuffix("\r")
                pending.clear()
            pending += remainder
            if len(pending) >= _MAX_LINE_BYTES:
                yield pending.decode(errors="replace")
                pending.clear()
    if pending:
        yield pending.decode(errors="replace")


def _get_number(job: Manifest) -> int:
    status = job["status"]
    return get_attempt_number(status.get("attempt", 0), status.get("failed", 0), status.get("jobDeploymentStatus", ""))


def _is_active(job: Manifest | None) -> bool:
    """Return whether the current attempt of `job` can still write to its log."""
    status = job["status"] if job else {}
    state = get_attempt_state(status.get("jobDeploymentStatus", ""), status.get("jobStatus", ""))
    return job is not None and state in ("Pending", "Running")


class _JobReference:
    """One RayJob, which may have been deleted. Another may have its name since."""

    def __init__(self, session: Session, name: str, uid: str) -> None:
        self.session, self.name, self.uid = session, name, uid
        self.history_path = build_job_path(name)

    async def find_manifest(self) -> Manifest | None:
        return self._select_manifest(await self.session.find(kinds.RAY_JOB, self.name))

    async def resolve_attempt(self, requested: int | None, *, may_start_later: bool) -> int:
        """Find the job, and return `requested` or else the number of its latest attempt."""
        if job := await self.find_manifest():
            self.uid, latest = job["metadata"]["uid"], _get_number(job)
            may_start_later = may_start_later and job["status"].get("jobDeploymentStatus") not in _FINAL_PHASES
        else:
            message = f"there is no RayJob {self.name} in namespace {self.session.namespace}"
            try:
                last = (await fetch_job_history(self.session, self.name, self.uid)).attempts[-1]
            except NotFoundError:
                raise NotFoundError(f"{message}, and none in its history; see `rayward jobs`", 404) from None
            except HistoryUnavailableError as error:
                raise HistoryUnavailableError(f"{message}, and a deleted job's log cannot be read: {error}") from None
            self.uid, latest, may_start_later = last.uid, last.attempt, False
        if requested and requested > latest and not may_start_later:
            raise NotFoundError(f"job {self.name} has no attempt {requested}; its latest is {latest}", 404)
        return requested or latest

    async def wait_for_attempt(self, number: int) -> bool:
        """Wait until attempt `number` has started, and return True, or until it never will."""
        async with aclosing(self.session.watch_object(kinds.RAY_JOB, self.name)) as changes:
            while job := self._select_manifest(await anext(changes)):
                status, current = job["status"], _get_number(job)
                has_started = status.get("rayClusterName") or status.get("attempt")
                if current > number or (current == number and has_started):
                    return True
                if status.get("jobDeploymentStatus") in _FINAL_PHASES:
                    break
        return False

    def _select_manifest(self, manifest: Manifest | None) -> Manifest | None:
        if manifest is None or self.uid not in ("", manifest["metadata"]["uid"]):
            return None
        return {"status": {}, **manifest}


class _AttemptReader:
    def __init__(self, job: _JobReference, number: int, follow: bool, report: Callable[[str], None]) -> None:
        self._job, self._session, self._number, self._follow, self._report = job, job.session, number, follow, report
        self._offset = 0
        self._history_error: RaywardError | None = None
        """Why the history service could not supply the rest of the log."""
        self._pod_error = ""
        self._is_done = False
        self._has_reported_fallback = False

    async def read_driver(self) -> AsyncGenerator[bytes, None]:
        started_at = time.monotonic()
        while True:
            # Read first, so that an attempt that has ended by now is read once more from each source.
            job = await self._find_current_job()
            async with aclosing(self._read_history({"attempt": self._number})) as chunks:
                async for chunk in chunks:
                    yield chunk
            if self._history_error and job and _is_submitted(job):
                source = live_logs.stream_driver_log(self._session, job, self._offset, self._follow)
                async with aclosing(self._read_pod(source)) as chunks:
                    async for chunk in chunks:
                        yield chunk
            if self._is_done or not (self._follow and _is_active(job)):
                break
            await asyncio.sleep(max(2 * live_logs.compute_poll_interval(started_at), _RETRY_SECONDS))
        if job and not self._offset and not _may_have_started(job):
            cause = job["status"].get("message", "").partition("\n")[0] or job["status"].get("jobDeploymentStatus", "")
            self._report(f"Job {self._job.name} has no log: its driver has not started. {cause}".strip())
        elif not self._is_done and (copy := await self._fetch_copy(job)):
            yield copy

    async def read_worker(self, pod_name: str, requested_attempt: int | None) -> AsyncGenerator[bytes, None]:
        async def should_continue() -> bool:
            return self._follow and _is_active(await self._find_current_job())

        async with aclosing(self._read_history({"attempt": requested_attempt, "worker": pod_name})) as chunks:
            async for chunk in chunks:
                yield chunk
        if self._history_error and (job := await self._find_current_job()) and job["status"].get("rayClusterName"):
            # The service interleaves a worker's files as it reads them, so its offsets mean nothing to the pod.
            if self._offset:
                self._report(f"The log of worker {pod_name} is repeated from its start")
            source = live_logs.stream_worker_log(self._session, job, pod_name, should_continue)
            async with aclosing(self._read_pod(source)) as chunks:
                async for chunk in chunks:
                    yield chunk
        if self._is_done:
            return
        if isinstance(self._history_error, NotFoundError) and not self._offset:
            raise self._history_error
        self._report_missing(f"worker {pod_name}")

    async def _read_pod(self, source: AsyncGenerator[bytes, None]) -> AsyncGenerator[bytes, None]:
        """Yield the chunks of `source`, and set `_is_done` or `_pod_error`."""
        try:
            async with aclosing(source):
                async for chunk in source:
                    self._report_fallback()
                    self._offset += len(chunk)
                    yield chunk
            self._is_done = True
        except PermissionDeniedError as error:
            raise self._history_error if isinstance(self._history_error, PermissionDeniedError) else error from None
        except (NodeLogError, DashboardError, KubeError) as error:
            self._pod_error = str(error)

    async def _read_history(self, selector: dict[str, object]) -> AsyncGenerator[bytes, None]:
        """Yield what the history service has after `_offset`, and set `_is_done` or `_history_error`."""
        history, path = HistoryClient(self._session), f"{self._job.history_path}/logs"
        params = {**selector, "uid": self._job.uid, "follow": self._follow, "format": "frames"}
        self._history_error = None
        try:
            while True:
                response = history.stream(path, params | {"offset": self._offset}, idle_timeout=_HISTORY_IDLE_SECONDS)
                async with aclosing(response), aclosing(decode_frames(response)) as frames:
                    async for frame, data in frames:
                        if frame.complete:
                            self._history_error = LogUnavailableError(frame.notice) if frame.notice else None
                            self._is_done = not frame.notice
                            return
                        if frame.notice:
                            self._report(frame.notice)
                        if data:
                            self._offset = frame.offset + len(data)
                            yield data
                if not self._follow:
                    self._is_done = True
                    return
                await asyncio.sleep(_RETRY_SECONDS)
        except (HistoryUnavailableError, KubeError) as error:
            self._history_error = error

    async def _fetch_copy(self, job: Manifest | None) -> bytes:
        """Return what the submitter's output or the job's status has of a log whose node is gone."""
        data, is_complete = b"", False
        if job and job["spec"].get("submissionMode", "K8sJobMode") == "K8sJobMode":
            with suppress(RaywardError):
                data, is_complete = await live_logs.fetch_submitter_log(self._session, job, self._offset)
        tail = job["status"].get("message", "").partition(LOG_TAIL_HEADING)[2] if job else ""
        if tail and not (data or is_complete or self._offset):
            self._report(f"Only the end of the log remains, in the job's status: {self._history_error}")
            return f"{tail}\n".encode()
        if data:
            self._report_fallback()
            self._offset += len(data)
        if not is_complete:
            self._report_missing("the driver")
        return data

    async def _find_current_job(self) -> Manifest | None:
        """Return the RayJob if this attempt is its current one. A follower outlasts a failure of the API server."""
        while True:
            try:
                job = await self._job.find_manifest()
            except KubeError as error:
                if not (self._follow and error.ambiguous):
                    raise
                await asyncio.sleep(1)
            else:
                return job if job and _get_number(job) == self._number else None

    def _report_fallback(self) -> None:
        # The service has not seen a job that was created a moment ago.
        if not self._has_reported_fallback and not isinstance(self._history_error, NotFoundError):
            self._report(f"Reading from the job's pods: {self._history_error}")
        self._has_reported_fallback = True

    def _report_missing(self, subject: str) -> None:
        error, description = self._history_error, f"log of {subject} in attempt {self._number} of job {self._job.name}"
        if isinstance(error, PermissionDeniedError) and not self._offset:
            raise error
        is_recorded = isinstance(error, LogUnavailableError)
        cause = str(error) if is_recorded else f"{error}; {self._pod_error or 'its pod is gone'}"
        if self._offset:
            self._report(cause if is_recorded else f"The end of the {description} may be missing: {cause}")
        elif self._follow:
            self._report(f"The {description} is not available: {cause}")
        else:
            raise LogUnavailableError(f"the {description} is not available: {cause}")


def _may_have_started(job: Manifest) -> bool:
    """Between two attempts, the status has only the number of the earlier one."""
    status = job["status"]
    return bool(status.get("jobStatus") or (status.get("attempt") and not status.get("rayClusterName")))


def _is_submitted(job: Manifest) -> bool:
    """On a shared cluster another job may have `spec.jobId`, until the operator has seen Ray's record."""
    spec, status = job["spec"], job["status"]
    if not (status.get("rayClusterName") and status.get("jobId")):
        return False
    is_ambiguous = spec.get("clusterSelector") and spec.get("jobId")
    may_run = status.get("jobDeploymentStatus") == "Running" or spec.get("submissionMode") == "SidecarMode"
    return bool(status.get("jobStatus") or (may_run and not is_ambiguous))
