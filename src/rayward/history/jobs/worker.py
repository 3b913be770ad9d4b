"""Records one worker of an attempt, and copies its logs."""

import asyncio
import time
from collections.abc import Collection
from contextlib import aclosing, suppress

import msgspec
from msgspec.structs import replace

from rayward.api import kinds, well_known
from rayward.api.pod import Pod
from rayward.history.context import HistoryContext
from rayward.history.jobs.backlog import DROPPED_NOTE
from rayward.history.jobs.segmented_log import SegmentedLog
from rayward.history.jobs.tables import WORKERS, JobRow, WorkerRow
from rayward.history.jobs.unread_lines import UnreadLines
from rayward.history.storage.errors import ObjectNotFoundError, StoreError
from rayward.history.storage.losses import LOGS_KIND
from rayward.sdk.kube.errors import KubeError
from rayward.sdk.kube.paths import build_path
from rayward.sdk.node_logs import CHUNK_BYTES, NodeLogClient, NodeLogError, WorkerLogReader

_CHECKPOINT_NAME = "offsets.json"
_CONTAINER_LOG_LIMITS = frozendict(tailLines="200", limitBytes="262144")
_CONTAINER_LOG_TIMEOUT_SECONDS = 3
_INTERRUPTED_NOTE = "A part of the log may be missing: the history service could not write to its store"

type Checkpoints = dict[int, dict[str, int]]
"""The offset in each source file, for each offset at which the stored log may end."""


class WorkerCollector:
    """`ray_job_ids` selects the files of a worker that several jobs share. It is None for a job's own worker."""

    def __init__(
        self,
        context: HistoryContext,
        attempt: JobRow,
        pod: Pod,
        client: NodeLogClient,
        ray_job_ids: Collection[str] | None,
    ) -> None:
        max_size = context.options.max_worker_log_size
        self.log = SegmentedLog(context.store.objects, attempt.key.build_log_prefix(pod.name), max_size)
        self.pod = pod
        self.row = WorkerRow(
            namespace=attempt.namespace,
            uid=attempt.uid,
            attempt=attempt.attempt,
            job_created_at=attempt.created_at,
            pod=pod.name,
            pod_uid=pod.metadata.uid,
        )
        self.has_ended = False
        self.unread_lines = UnreadLines()
        self._context = context
        self._ray_job_ids = ray_job_ids
        self._reader = WorkerLogReader(
            client, chunk_size=min(self.log.segment_size, CHUNK_BYTES), max_backlog=max_size // 4
        )
        self._checkpoints: Checkpoints | None = None
        self._written_row: WorkerRow | None = None
        self._failed_pod: Pod | None = None
        self._is_read_blocked = False
        """Whether a failure of the store has prevented reading since the last complete read."""
        self.observe_pod(pod, is_deleted=False)

    @property
    def is_being_removed(self) -> bool:
        """Whether the worker may stop at any moment."""
        pod = self.pod
        return bool(pod.terminating or pod.disruption or well_known.DRAIN_CAUSE in pod.metadata.annotations)

    def observe_pod(self, pod: Pod, *, is_deleted: bool) -> None:
        self.pod, self.has_ended = pod, is_deleted or pod.ended
        row = replace(self.row, group=pod.group, node=pod.node, ip=pod.ip or self.row.ip)
        row = replace(row, started_at=row.started_at or pod.ray_started_at or pod.metadata.created_at)
        terminated = pod.ray and (pod.ray.state.terminated or pod.ray.last_state.terminated)
        is_removed = pod.terminating or well_known.DRAIN_CAUSE in pod.metadata.annotations
        if terminated and terminated.exit_code and not is_removed:
            self._failed_pod = pod
            row = replace(row, state="Failed", reason=terminated.reason, exit_code=terminated.exit_code)
        elif pod.phase == "Failed" and not is_removed:
            row = replace(row, state="Failed", reason=pod.reason)
        elif pod.disruption and not row.reason:
            row = replace(row, reason=pod.disruption.reason)
        self.row = row

    async def poll(self) -> None:
        """Copy what is new. A failure is left to the next call."""
        with suppress(StoreError):
            await self._copy_logs(read_all=self.is_being_removed)
            if self.log.is_flush_due:
                await self._flush_log()
        self._write_row()

    async def finish(self, timeout_seconds: float) -> None:
        """Copy for at most `timeout_seconds`, and store the log and the final row. Raises StoreError."""
        is_complete = False
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_seconds):
                is_complete = await self._copy_logs(read_all=True)
        if not is_complete:
            await self._load_checkpoint()
            self._append_unread_lines()
        await self._flush_log()
        self._write_final_row(_INTERRUPTED_NOTE if self._is_read_blocked else "")

    def drop_log_end(self) -> None:
        """Write the final row without the part of the log that is not stored."""
        self.log.discard_buffer()
        self._context.store.record_loss(self.row.namespace, LOGS_KIND)
        self._write_final_row(DROPPED_NOTE)

    def _write_final_row(self, log_note: str) -> None:
        state = "Removed" if self.has_ended or self.pod.terminating else "Finished"
        state = "Failed" if self.row.state == "Failed" else state
        self.row = replace(self.row, state=state, ended_at=time.time(), log_bytes=self.log.end, log_note=log_note)
        self._write_row()

    async def _copy_logs(self, *, read_all: bool) -> bool:
        """Return whether the node's files were read to their end. Raises StoreError."""
        try:
            await self._load_checkpoint()
            if self.log.is_buffer_full:
                await self._flush_log()
            if self._failed_pod:
                await self._copy_container_log(self._failed_pod)
            if not self.pod.running or self.has_ended:
                return False
            await self._copy_files(read_all=read_all)
        except NodeLogError:
            return False
        except StoreError:
            self._is_read_blocked = True
            raise
        self._is_read_blocked = False
        return True

    async def _copy_files(self, *, read_all: bool) -> None:
        started_at = time.monotonic()
        changes = self._reader.read_changes(self._ray_job_ids, read_all=read_all, changed_pids=self.unread_lines.pids)
        async with aclosing(changes):
            async for chunk in changes:
                self.log.append(chunk)
                self.unread_lines.mark_read(chunk)
                if self.log.is_buffer_full:
                    await self._flush_log()
        self.unread_lines.discard_before(started_at)

    def _append_unread_lines(self) -> None:
        for source, data in self.unread_lines.take_chunks(self._ray_job_ids):
            self.log.append(self._reader.add_heading(source, data))

    async def _copy_container_log(self, pod: Pod) -> None:
        """Append the end of the output of `pod`'s failed container. It has the cause if Ray did not start."""
        assert pod.ray
        terminated = pod.ray.state.terminated or pod.ray.last_state.terminated
        assert terminated
        run = pod.ray.restart_count + bool(pod.ray.state.terminated or pod.ray.state.waiting)
        source = f"container {pod.ray.name}, run {run}"
        if source in self._reader.offsets:
            return
        previous = "false" if pod.ray.state.terminated else "true"
        path = build_path(kinds.POD, *pod.metadata.key, "log")
        output = terminated.message.encode()
        with suppress(KubeError, TimeoutError):
            async with asyncio.timeout(_CONTAINER_LOG_TIMEOUT_SECONDS):
                params = {"container": pod.ray.name, "previous": previous, **_CONTAINER_LOG_LIMITS}
                output = await self._context.client.request("GET", path, params=params) or output
        summary = f"[rayward] The container exited with code {terminated.exit_code} ({terminated.reason})\n"
        self._append_unread_lines()
        self._reader.offsets[source] = len(output)
        self.log.append(self._reader.add_heading(source, output.removesuffix(b"\n") + b"\n" + summary.encode()))

    async def _load_checkpoint(self) -> None:
        if self._checkpoints is not None:
            return
        await self.log.load()
        if self.log.end:
            with suppress(ObjectNotFoundError, msgspec.DecodeError):
                stored = await self._context.store.objects.read(self.log.prefix + _CHECKPOINT_NAME)
                self._reader.offsets = msgspec.json.decode(stored, type=Checkpoints).get(self.log.end, {})
        self._checkpoints = {self.log.end: dict(self._reader.offsets)}

    async def _flush_log(self) -> None:
        """Store the offsets first, for the log both with and without the buffer, so that a crash may leave either."""
        if self._checkpoints is None or self.log.is_flushed:
            return
        end = self.log.end
        self._checkpoints[end] = dict(self._reader.offsets)
        path = self.log.prefix + _CHECKPOINT_NAME
        await self._context.store.objects.put(path, msgspec.json.encode(self._checkpoints))
        await self.log.flush()
        self._checkpoints = {end: self._checkpoints[end]}

    def _write_row(self) -> None:
        """Write the row if it changed. A shared worker is left out unless it has failed or has the job's output."""
        is_relevant = self._ray_job_ids is None or self.log.end or self.row.state == "Failed"
        if is_relevant and self.row != self._written_row:
            self._context.store.enqueue(WORKERS, [self.row])
            self._written_row = self.row
