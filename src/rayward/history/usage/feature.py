"""The `cost` endpoint."""

import time
from typing import Annotated

import msgspec
from aiohttp import web

from rayward.api.policy import LabelSelector
from rayward.api.validation.names import is_qualified_name
from rayward.core.accounting.timeline import HOUR_SECONDS
from rayward.history.context import HistoryContext
from rayward.history.feature import Feature
from rayward.history.http import Access, RequestError, Route, build_json_response, parse_query
from rayward.history.storage.table import SECONDS_PER_DAY
from rayward.history.usage.collector import UsageCollector
from rayward.history.usage.report import KEY_COLUMNS, LABEL_PREFIX, UsageFilter, query_costs
from rayward.history.usage.table import USAGE

_DEFAULT_RANGE_SECONDS = 7 * SECONDS_PER_DAY
_MAX_STEP_SECONDS = 366 * SECONDS_PER_DAY
_MAX_SELECTOR_TERMS = 32


class _CostQuery(msgspec.Struct, frozen=True, kw_only=True, rename="camel"):
    since: float | None = None
    until: float | None = None
    by: str = "namespace"
    step: Annotated[int, msgspec.Meta(ge=0, le=_MAX_STEP_SECONDS, multiple_of=HOUR_SECONDS)] = 0
    limit: Annotated[int, msgspec.Meta(ge=1, lt=2**31)] | None = None
    job: str = ""
    job_uid: str = ""
    selector: str = "{}"


async def _report_cost(request: web.Request, context: HistoryContext, namespace: str) -> web.Response:
    query = parse_query(request, _CostQuery)
    is_label = query.by.startswith(LABEL_PREFIX) and is_qualified_name(query.by.removeprefix(LABEL_PREFIX))
    if query.by not in KEY_COLUMNS and not is_label:
        choices = ", ".join(KEY_COLUMNS)
        raise RequestError(400, f"by is {query.by[:80]!r}; use {choices}, or label:KEY with a valid label key")
    selector = _decode_selector(query.selector)
    if query.since is not None and query.until is not None and query.since > query.until:
        raise RequestError(400, "since is later than until")
    journal = await context.get_collector(UsageCollector).get_current_journal()
    until = time.time() if query.until is None else query.until
    since = until - _DEFAULT_RANGE_SECONDS if query.since is None else query.since
    usage = UsageFilter(namespace, since, until, query.job, [query.job_uid] if query.job_uid else None, selector)
    rows, row_count, total = await query_costs(journal, usage, query.by, query.step, query.limit)
    report = {"since": since, "until": until, "by": query.by, "rows": rows, "rowCount": row_count, "total": total}
    warnings = await context.store.describe_losses(namespace, [USAGE.name], since, until)
    return build_json_response(report | {"warnings": warnings})


def _decode_selector(text: str) -> LabelSelector:
    try:
        selector = msgspec.json.decode(text, type=LabelSelector)
    except msgspec.DecodeError as error:
        raise RequestError(400, f"selector is not a label selector in JSON: {error}") from None
    if (term_count := len(selector.match_labels) + len(selector.match_expressions)) > _MAX_SELECTOR_TERMS:
        raise RequestError(400, f"selector has {term_count} terms; the limit is {_MAX_SELECTOR_TERMS}")
    return selector


FEATURE = Feature(
    tables=(USAGE,), create_collector=UsageCollector, routes=(Route("cost", Access.SUMMARIES, _report_cost),)
)
