"""The `decisions` and `demand` endpoints."""

import re
import time
from typing import Annotated, Any

import msgspec
from aiohttp import web

from rayward.history.context import HistoryContext
from rayward.history.feature import Feature
from rayward.history.http import Access, Route, build_json_response, parse_query
from rayward.history.scaling.decisions import DecisionCollector
from rayward.history.scaling.sampler import RaySampler
from rayward.history.scaling.tables import DECISIONS, DEMAND, JSON_COLUMNS
from rayward.history.storage.table import SECONDS_PER_DAY, Scan, Table

_DEFAULT_RANGE_SECONDS = 7 * SECONDS_PER_DAY


class _RangeQuery(msgspec.Struct, frozen=True, kw_only=True):
    cluster: str = ""
    since: float | None = None
    until: float | None = None
    limit: Annotated[int, msgspec.Meta(ge=1, le=10_000)] = 1000


async def _list_decisions(request: web.Request, context: HistoryContext, namespace: str) -> web.Response:
    rows, summary = await _query_latest(request, context, namespace, DECISIONS)
    return build_json_response({"decisions": rows, **summary})


async def _list_demand(request: web.Request, context: HistoryContext, namespace: str) -> web.Response:
    rows, summary = await _query_latest(request, context, namespace, DEMAND)
    samples = [row | {name: msgspec.Raw(row[name]) for name in JSON_COLUMNS} for row in rows]
    return build_json_response({"samples": samples, **summary})


async def _query_latest(
    request: web.Request, context: HistoryContext, namespace: str, table: Table[Any]
) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    """Return the latest rows of `table` that `request` selects, oldest first, and fields that say what is omitted."""
    query = parse_query(request, _RangeQuery)
    until = time.time() if query.until is None else query.until
    since = until - _DEFAULT_RANGE_SECONDS if query.since is None else query.since
    columns = ", ".join(f'"{name}" AS "{_to_camel_case(name)}"' for name in table.columns)
    rows = await context.store.query(
        f"""SELECT {columns} FROM {table.name} WHERE $cluster IN ('', cluster)
            ORDER BY "time" DESC LIMIT {query.limit + 1:d}""",
        {"cluster": query.cluster},
        Scan(table, namespace, since, query.until),
    )
    warnings = await context.store.describe_losses(namespace, [table.name], since, query.until)
    return rows[: query.limit][::-1], {"truncated": len(rows) > query.limit, "warnings": warnings}


def _to_camel_case(name: str) -> str:
    return re.sub("_(.)", lambda match: match[1].upper(), name)


DECISIONS_FEATURE = Feature(
    tables=(DECISIONS,),
    create_collector=DecisionCollector,
    routes=(Route("decisions", Access.SUMMARIES, _list_decisions),),
)
DEMAND_FEATURE = Feature(
    tables=(DEMAND,), create_collector=RaySampler, routes=(Route("demand", Access.SUMMARIES, _list_demand),)
)
