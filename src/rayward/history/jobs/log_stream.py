"""The route that sends a driver's or a worker's log."""

import asyncio
import time
from collections.abc import AsyncIterator
from typing import Annotated, Literal, NamedTuple

import msgspec
from aiohttp import web

from rayward.core.formatting import format_list
from rayward.history.context import HistoryContext
from rayward.history.http import RequestError, parse_query
from rayward.history.jobs.attempt import PollTrigger
from rayward.history.jobs.collector import JobCollector
from rayward.history.jobs.queries import fetch_attempts, fetch_workers
from rayward.history.jobs.records import ACTIVE_STATES
from rayward.history.jobs.segmented_log import SegmentedLog
from rayward.history.jobs.tables import JobRow
from rayward.sdk.log_frames import LogFrame, encode_frame
from rayward.sdk.node_logs import format_omission

_FOLLOW_SECONDS = 10
"""A followed response ends after this long, so that no proxy's idle timeout cuts it. The client then resumes."""
_FOLLOW_INTERVAL_SECONDS = 0.15
_POLL_TIMEOUT_SECONDS = 3
_EXPIRED_NOTICE = "The log has expired: the history service deletes logs by age and size"
_BLOCKED_NOTICE = "The end of the log may be missing: the history service cannot write to its store"

type _Count = Annotated[int, msgspec.Meta(ge=0, le=1 << 62)]


class _LogQuery(msgspec.Struct):
    uid: str = ""
    attempt: _Count = 0
    worker: str = ""
    tail: _Count | None = None
    offset: _Count = 0
    follow: bool = False
    format: Literal["text", "frames"] = "text"


class _LogSource(NamedTuple):
    log: SegmentedLog
    trigger: PollTrigger | None
    """Set if the log was being collected when the request arrived."""
    recorded_size: int = 0
    worker_note: str = ""


async def send_log(request: web.Request, context: HistoryContext, namespace: str) -> web.StreamResponse:
    query = parse_query(request, _LogQuery)
    rows = await fetch_attempts(context, namespace, request.match_info["name"], query.uid)
    number = query.attempt
    if query.worker and not number and len(rows) > 1:
        workers = await fetch_workers(context, rows[0])
        number = max((worker.attempt for worker in workers if worker.pod == query.worker), default=0)
    row = next((row for row in reversed(rows) if number in (0, row.attempt)), None)
    if row is None:
        numbers = format_list([str(row.attempt) for row in rows])
        raise RequestError(404, f"job {rows[0].name} has no attempt {query.attempt}; the history has {numbers}")
    if not (row.log_complete or context.get_collector(JobCollector).is_running):
        raise RequestError(503, "the service is starting, or cannot read its store")
    source = await _find_source(context, row, query.worker)
    await source.log.load()
    if source.log.is_blocked and row.state in ACTIVE_STATES:  # The client reads the whole log from the pod.
        raise RequestError(503, "the store does not accept writes, so the log is not being collected")
    response = web.StreamResponse(headers={"Content-Type": "text/plain; charset=utf-8"})
    await response.prepare(request)
    is_at_line_start = True
    async for frame, data in _iter_frames(context, row, source, query):
        if query.format == "frames":
            await response.write(encode_frame(frame, data))
        elif text := data or (frame.notice and f"{'\n' * (not is_at_line_start)}[rayward] {frame.notice}\n").encode():
            await response.write(text)
            is_at_line_start = text.endswith(b"\n")
    await response.write_eof()
    return response


async def _find_source(context: HistoryContext, row: JobRow, pod_name: str) -> _LogSource:
    collector = context.get_collector(JobCollector).attempts.get(row.key)
    if collector and not pod_name:
        return _LogSource(collector.driver.log, collector.trigger)
    if collector and pod_name in collector.workers:
        worker, trigger = collector.workers[pod_name]
        return _LogSource(worker.log, trigger)
    size, notice_text = row.log_bytes, ""
    if pod_name:
        workers = {item.pod: item for item in await fetch_workers(context, row) if item.attempt == row.attempt}
        if pod_name not in workers:
            known = f"it has {format_list(list(workers))}" if workers else "it has none"
            raise RequestError(404, f"attempt {row.attempt} of job {row.name} has no worker {pod_name[:253]}; {known}")
        size, notice_text = workers[pod_name].log_bytes, workers[pod_name].log_note
    prefix = row.key.build_log_prefix(pod_name)
    return _LogSource(
        SegmentedLog(context.store.objects, prefix, context.options.max_log_size), None, size, notice_text
    )


async def _iter_frames(
    context: HistoryContext, row: JobRow, source: _LogSource, query: _LogQuery
) -> AsyncIterator[tuple[LogFrame, bytes]]:
    log, trigger = source.log, source.trigger
    deadline = time.monotonic() + _FOLLOW_SECONDS * query.follow
    offset = None if query.tail is not None else query.offset
    while True:
        if trigger:
            await trigger.wait_for_poll(_POLL_TIMEOUT_SECONDS)
        # Checked before the read, so that no byte is added after it.
        is_complete = trigger.final_notice is not None if trigger else bool(query.worker) or _has_final_log(row)
        if offset is None:
            offset = max(log.end - (query.tail or 0), 0)
        async for chunk_offset, data in log.read(offset):
            if chunk_offset > offset:
                limit = "size limit" if log.end > log.max_size else "size or time limit"
                yield LogFrame(notice=format_omission(chunk_offset - offset, limit)), b""
            offset = chunk_offset + len(data)
            yield LogFrame(offset=chunk_offset, size=len(data)), data
        if is_complete:
            break
        if log.is_blocked:
            yield LogFrame(notice=_BLOCKED_NOTICE, complete=True), b""
            return
        if trigger is None or time.monotonic() >= deadline:
            return
        await asyncio.sleep(_FOLLOW_INTERVAL_SECONDS)
    if source.worker_note:
        yield LogFrame(notice=source.worker_note), b""
    if source.recorded_size and not log.end:
        notice = _EXPIRED_NOTICE
    else:
        notice = (trigger.final_notice or "") if trigger else "" if query.worker else row.log_note
    yield LogFrame(notice=notice, complete=True), b""


def _has_final_log(row: JobRow) -> bool:
    """Return whether the log of `row` is complete, or the job ended before it had a cluster."""
    return row.log_complete or (not row.cluster and row.state not in ("Pending", "Suspended"))
