"""The handle of a RayJob."""

from __future__ import annotations

import time
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from contextlib import aclosing, suppress
from dataclasses import replace
from typing import TYPE_CHECKING, TypedDict

from . import kinds, well_known
from .cluster_spec import ClusterOptions
from .errors import InvalidSpecError, RaywardError
from .handle import Handle
from .model import Manifest
from .progress import Progress, ProgressCallback, ignore_progress
from .runtime_env import StrPath
from .status import JobResult, JobStatus, find_condition, parse_job_status

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from .package import Package
    from .session import Session
    from .submission import Submission

_COST_TIMEOUT_SECONDS = 5
_RECENT_END_SECONDS = 60


class JobOptions(ClusterOptions, total=False):
    """The keyword arguments of `submit`. None is the same as omitting one."""

    name: str | None
    """The RayJob's name, or other text, such as a run ID, from which it is derived.

    Repeating a call with the same name and arguments returns the same job.
    """
    working_dir: StrPath | None
    """A local directory to upload, or a URI that Ray can download. By default nothing is uploaded."""
    pip: StrPath | Sequence[str] | None
    """The path of a requirements file, or a list of requirements."""
    env: Mapping[str, str] | None
    runtime_env: Mapping[str, object] | None
    """Further fields of Ray's runtime environment."""
    cluster: str | None
    """The name of an existing RayCluster to run on."""
    keep_cluster: bool | None
    """Whether the job's own cluster remains after the job has ended."""
    retries: int | None
    timeout: float | None
    """The seconds after which an attempt fails."""
    entrypoint_cpus: float | None
    entrypoint_gpus: float | None
    """`entrypoint_cpus` and `entrypoint_gpus` are reserved for the driver, which then runs on a worker."""
    queue: str | None
    """The name of a Kueue LocalQueue."""
    labels: Mapping[str, str] | None


class LogOptions(TypedDict, total=False):
    """The keyword arguments of `logs` and `stream_logs`."""

    follow: bool
    """Whether to wait for the driver, and to continue through retries until the job has ended."""
    attempt: int | None
    """The number of one attempt, from 1. By default the latest."""
    worker: str | None
    """The name of a worker pod, whose log is read instead of the driver's."""
    on_notice: Callable[[str], None] | None
    """Receives what is not the program's output, such as what is missing. By default it is logged as a warning."""


class AsyncJob(Handle):
    """A RayJob. Cancelling a call or closing the client does not affect it."""

    kind = kinds.RAY_JOB

    def __init__(
        self, session: Session, manifest: Manifest, *, created: bool = False, unstored_package: Package | None = None
    ) -> None:
        import asyncio

        super().__init__(session, manifest, created=created)
        self._upload_lock = asyncio.Lock()
        self._unstored_package = unstored_package
        self._uploaded_to = ""
        """The name of the cluster that last received `_unstored_package`. Each retry has a new one."""

    async def get_status(self) -> JobStatus:
        return parse_job_status(await self._fetch_manifest())

    async def wait(self, timeout: float | None = None, *, on_progress: ProgressCallback | None = None) -> JobResult:
        """Return the result once the job has ended, also if it failed. Raises WaitTimeoutError after `timeout` s."""
        result = await self._wait_for_status(lambda status: False, timeout, on_progress)
        return await self._add_cost(result)

    async def wait_until_started(
        self, timeout: float | None = None, *, on_progress: ProgressCallback | None = None
    ) -> JobStatus:
        """Return the status once the driver runs or the job has ended."""
        return await self._wait_for_status(lambda status: status.ray_status == "RUNNING", timeout, on_progress)

    def logs(self, **options: Unpack[LogOptions]) -> AsyncGenerator[str, None]:
        """Yield the lines of the log, without their line ends. Raises LogUnavailableError if nothing has it."""
        from .logs import split_lines

        return split_lines(self.stream_logs(**options))

    async def stream_logs(self, **options: Unpack[LogOptions]) -> AsyncGenerator[bytes, None]:
        """Yield the bytes of the log as they arrive."""
        import asyncio

        from .logs import stream_log

        needs_code = self._unstored_package and options.get("follow")
        upload_task = asyncio.create_task(self._upload_code_for_retries()) if needs_code else None
        try:
            async with aclosing(stream_log(self._session, self.name, uid=self.uid, **options)) as chunks:
                async for chunk in chunks:
                    yield chunk
        finally:
            if upload_task:
                upload_task.cancel()
                await asyncio.wait([upload_task])

    async def cancel(self, timeout: float | None = None) -> JobResult:
        """Stop the job in any state, and return its result. A job that has already ended keeps its result."""

        async def check_progress(manifest: Manifest) -> Progress | None:
            message = find_condition(manifest, "ProgramStopped").get("message", "Waiting for the operator")
            return None if parse_job_status(manifest).is_finished else Progress("waiting", message)

        if (status := await self.get_status()).is_finished:
            return status
        await self._patch_manifest({"metadata": {"annotations": {well_known.CANCEL: "true"}}})
        return parse_job_status(await self._wait_until(check_progress, timeout, None))

    async def rerun(
        self,
        name: str | None = None,
        *,
        working_dir: StrPath | None = None,
        on_progress: ProgressCallback | None = None,
    ) -> AsyncJob:
        """Create a new RayJob with this one's spec and code.

        If the history service lacks the code, `working_dir`, by default the current directory, must contain it.
        """
        from .submission import rerun_job

        local_code = self._unstored_package or working_dir or "."
        manifest = await self._fetch_manifest()
        submission = await rerun_job(self._session, manifest, name, local_code, on_progress or ignore_progress)
        return await attach_job(self._session, submission, on_progress)

    async def _wait_for_status(
        self, is_expected: Callable[[JobStatus], bool], timeout: float | None, on_progress: ProgressCallback | None
    ) -> JobStatus:
        async def check_progress(manifest: Manifest) -> Progress | None:
            status = parse_job_status(manifest)
            if status.state == "ValidationFailed" and find_condition(manifest, "SpecValid"):
                raise InvalidSpecError(f"RayJob {self.name} is invalid: {status.message}")
            await self._upload_code(status, on_progress or ignore_progress)
            return None if status.is_finished or is_expected(status) else describe_progress(status)

        return parse_job_status(await self._wait_until(check_progress, timeout, on_progress))

    async def _upload_code(self, status: JobStatus, on_progress: ProgressCallback) -> None:
        from .job_code import is_waiting_for_code, upload_to_head

        package, cluster_name = self._unstored_package, status.cluster_name
        async with self._upload_lock:
            is_needed = is_waiting_for_code(status) and cluster_name != self._uploaded_to
            if package and is_needed and await upload_to_head(self._session, cluster_name, package, on_progress):
                self._uploaded_to = cluster_name

    async def _upload_code_for_retries(self) -> None:
        with suppress(RaywardError):  # The job's status reports code that did not arrive.
            await self._wait_for_status(lambda status: False, None, None)

    async def _add_cost(self, result: JobResult) -> JobResult:
        """Query the history service, which adds the cost to the status only seconds after the job has ended."""
        import asyncio

        from .job_history import fetch_job_history

        if result.cost is None and result.cluster_name:
            with suppress(RaywardError, asyncio.TimeoutError):
                request = fetch_job_history(self._session, self.name, self.uid)
                history = await asyncio.wait_for(request, _COST_TIMEOUT_SECONDS)
                attempt, now = history.attempts[-1], time.time()
                # A job without usage is free, unless it ended so long ago that the service may have missed it.
                default_cost = 0.0 if now - (attempt.ended_at or now) < _RECENT_END_SECONDS else None
                return replace(result, cost=attempt.cost or default_cost)
        return result


async def attach_job(session: Session, submission: Submission, on_progress: ProgressCallback | None) -> AsyncJob:
    """Return the handle of `submission`, as soon as the job no longer needs this process for its code."""
    job = AsyncJob(
        session, submission.manifest, created=submission.created, unstored_package=submission.unstored_package
    )
    if on_progress:
        message = f"Created RayJob {job.name}." if job.created else f"Attached to the existing RayJob {job.name}."
        on_progress(Progress("submitted", message, job_name=job.name))
    if submission.unstored_package:
        await job._wait_for_status(lambda status: bool(job._uploaded_to or status.ray_status), None, on_progress)
    return job


def describe_progress(status: JobStatus) -> Progress:
    if status.state == "Running" and status.ray_status == "RUNNING":
        if blocker := _find_worker_blocker(status.manifest["status"].get("rayClusterStatus") or {}):
            return Progress("waiting", f"The driver is running, and waits for workers. {blocker}")
        return Progress("running", status.message or "The job is running.")
    queue = (status.manifest["metadata"].get("labels") or {}).get(well_known.QUEUE_NAME)
    if status.state == "Suspended" and queue:
        return Progress("waiting", f"Waiting for quota in Kueue's queue {queue}.")
    if status.state == "Suspended":
        return Progress("waiting", "The job is suspended until spec.suspend is cleared.")
    return Progress("waiting", status.message or f"The job is {status.state or 'waiting for the operator'}.")


def _find_worker_blocker(cluster_status: Manifest) -> str:
    """Return why workers are not ready, unless the job's message has the cause or this is a routine scale-up."""
    conditions = {entry["type"]: entry for entry in cluster_status.get("conditions") or ()}
    statuses = [conditions.get(name, {}).get("status") for name in ("HeadPodReady", "Ready", "ScalingLimited")]
    if statuses[:2] != ["True", "False"] or statuses[2] == "True":
        return ""
    is_routine = conditions["Ready"].get("reason") == "WorkersStarting" and cluster_status.get("readyWorkerReplicas")
    return "" if is_routine else str(conditions["Ready"].get("message", ""))
