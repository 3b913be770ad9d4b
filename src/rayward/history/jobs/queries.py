"""The routes that list jobs and describe one job's attempts."""

import math
import time
from typing import Annotated, Any

import msgspec
from aiohttp import web
from msgspec.structs import replace

from rayward.history.context import HistoryContext
from rayward.history.http import RequestError, build_json_response, parse_query
from rayward.history.jobs.collector import JobCollector
from rayward.history.jobs.records import convert_rows
from rayward.history.jobs.tables import JOBS, WORKERS, AttemptKey, JobRow, WorkerRow
from rayward.history.storage.table import SECONDS_PER_DAY, Scan
from rayward.history.usage.collector import UsageCollector
from rayward.history.usage.table import USAGE

MAX_LIMIT = 10_000
_RECENT_SECONDS = 7 * SECONDS_PER_DAY
_SUMMARY_COLUMNS = ", ".join(column for column in JOBS.columns if column != "spec")
# Selecting the page by its keys first keeps the other columns of most rows from being read.
_LIST_STATEMENT = f"""
    WITH page AS (
        SELECT uid, max(attempt) AS attempt, created_at FROM jobs
        WHERE contains(name, $search) AND $name IN ('', name)
            AND (created_at < $cursor_time OR (created_at = $cursor_time AND uid > $cursor_uid))
        GROUP BY uid, created_at HAVING $state IN ('', lower(arg_max(state, attempt)))
        ORDER BY created_at DESC, uid LIMIT $limit
    )
    SELECT {_SUMMARY_COLUMNS} FROM jobs SEMI JOIN page USING (uid, attempt) ORDER BY created_at DESC, uid
"""
_FIND_STATEMENT = """
    SELECT uid, created_at FROM jobs WHERE name = $name AND $uid IN ('', uid)
    ORDER BY created_at DESC, deleted_at DESC NULLS FIRST LIMIT 1
"""


class _ListQuery(msgspec.Struct):
    since: float | None = None
    until: float | None = None
    state: str = ""
    name: str = ""
    search: str = ""
    limit: Annotated[int, msgspec.Meta(ge=1, le=MAX_LIMIT)] = 100
    cursor: Annotated[str, msgspec.Meta(pattern=r"^([0-9]{1,12}\.[0-9]{1,20}_[\w-]{1,64})?\Z")] = ""
    """The previous page's `nextCursor`. It includes a UID, because many jobs can be created in one second."""


class _JobQuery(msgspec.Struct):
    uid: str = ""


async def list_jobs(request: web.Request, context: HistoryContext, namespace: str) -> web.Response:
    query = parse_query(request, _ListQuery)
    time_text, _, cursor_uid = query.cursor.partition("_")
    cursor_time = float(time_text) if time_text else math.inf
    until = min(cursor_time + 1, math.inf if query.until is None else query.until)
    parameters = {"state": query.state.lower(), "name": query.name, "search": query.search, "limit": query.limit + 1}
    parameters |= {"cursor_time": cursor_time, "cursor_uid": cursor_uid}
    # Where the last days fill the page, the files of all other days need not be opened.
    recent = min(until, time.time()) - _RECENT_SECONDS
    for since in (recent, query.since) if query.since is None or query.since < recent else (query.since,):
        result = await context.store.query(_LIST_STATEMENT, parameters, Scan(JOBS, namespace, since, until))
        if len(result) > query.limit:
            break
    rows = convert_rows(result[: query.limit], JobRow)
    jobs = await _build_summaries(context, namespace, rows)
    for job in jobs:
        del job["spec"]
    next_cursor = f"{rows[-1].created_at}_{rows[-1].uid}" if len(result) > query.limit else ""
    since = rows[-1].created_at if next_cursor else query.since
    warnings = await context.store.describe_losses(namespace, [JOBS.name, USAGE.name], since, None)
    return build_json_response({"jobs": jobs, "nextCursor": next_cursor, "warnings": warnings})


async def describe_job(request: web.Request, context: HistoryContext, namespace: str) -> web.Response:
    rows = await fetch_attempts(context, namespace, request.match_info["name"], parse_query(request, _JobQuery).uid)
    attempts = await _build_summaries(context, rows[0].namespace, rows)
    return build_json_response({"attempts": attempts, "workers": await fetch_workers(context, rows[0])})


async def fetch_attempts(context: HistoryContext, namespace: str, name: str, uid: str) -> list[JobRow]:
    """Fetch the attempts of the RayJob `name` that has `uid`, or of the newest. Raises RequestError if none exists."""
    if not (namespace or uid):
        raise RequestError(400, "a job's name is unique only in a namespace; name one, or pass uid")
    job = context.cache.jobs.get((namespace, name))
    rows = context.get_collector(JobCollector).records.list_attempts(uid or (job.metadata.uid if job else ""))
    if rows and rows[0].name == name and namespace in ("", rows[0].namespace):
        return rows
    found = await context.store.query(_FIND_STATEMENT, {"name": name, "uid": uid}, Scan(JOBS, namespace))
    if found:
        created_at = found[0]["created_at"]
        result = await context.store.query(
            "SELECT * FROM jobs WHERE uid = $uid ORDER BY attempt",
            {"uid": found[0]["uid"]},
            Scan(JOBS, namespace, created_at, created_at + 1),
        )
        if result:
            return convert_rows(result, JobRow)
    raise RequestError(404, f"the history has no job {name[:253]} in namespace {namespace}")


async def fetch_workers(context: HistoryContext, job: JobRow) -> list[WorkerRow]:
    """Fetch the workers of all attempts of `job`."""
    result = await context.store.query(
        "SELECT * FROM job_workers WHERE uid = $uid ORDER BY attempt, started_at, pod",
        {"uid": job.uid},
        Scan(WORKERS, job.namespace, job.created_at, job.created_at + 1),
    )
    attempts, rows = context.get_collector(JobCollector).attempts, []
    for row in convert_rows(result, WorkerRow):
        collector = attempts.get(AttemptKey(row.namespace, row.uid, row.attempt))
        worker = collector.workers[row.pod][0] if collector and row.pod in collector.workers else None
        if worker and worker.row.pod_uid == row.pod_uid:
            rows.append(replace(row, log_bytes=worker.log.end))
        else:  # A worker that is still recorded as running was removed while the service was down.
            rows.append(replace(row, state="Removed") if row.state == "Running" else row)
    return rows


async def _build_summaries(context: HistoryContext, namespace: str, rows: list[JobRow]) -> list[dict[str, Any]]:
    if not rows:
        return []
    since = min(row.created_at for row in rows)
    costs = await context.get_collector(UsageCollector).fetch_job_costs(
        namespace, list({row.uid for row in rows}), since
    )
    attempts, summaries = context.get_collector(JobCollector).attempts, []
    for row in rows:
        collector, cost = attempts.get(row.key), costs.get(row.uid)
        summary = msgspec.to_builtins(replace(row, log_bytes=collector.driver.log.end) if collector else row)
        summaries.append(summary | {"cost": cost and cost.spend, "costEstimated": bool(cost and cost.estimated)})
    return summaries
