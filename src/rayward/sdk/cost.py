"""Cost reports from the history service."""

from __future__ import annotations

from typing import TYPE_CHECKING

import msgspec

if TYPE_CHECKING:
    from .history import HistoryClient


class CostAmounts(msgspec.Struct, frozen=True, kw_only=True, rename="camel", gc=False):
    """Amounts in the unit of the RayPolicies' prices. `spend` is the sum of the next four."""

    spend: float = 0.0
    starting_spend: float = 0.0
    busy_spend: float = 0.0
    idle_spend: float = 0.0
    head_spend: float = 0.0
    estimated_spend: float = 0.0
    """The part of `spend` whose price was estimated from the pods' requests."""
    gpu_hours: float = 0.0
    estimated: bool = False


class CostRow(CostAmounts, frozen=True, kw_only=True):
    name: str
    """The namespace, job, cluster, group or label value. Empty for usage without the label."""
    namespace: str = ""
    """Set by job, cluster and group."""
    kind: str = ""
    """Set by job: `RayJob`, or `RayService` or `RayCluster` for usage that belongs to no job."""


class CostReport(msgspec.Struct, frozen=True, kw_only=True, rename="camel"):
    since: float
    until: float
    by: str
    rows: list[CostRow]
    """Highest spend first."""
    row_count: int
    """The number of rows without a limit. `total` covers them all."""
    total: CostAmounts
    warnings: list[str] = []
    """Describes the usage that is missing because the history service dropped it."""


async def fetch_cost(
    history: HistoryClient, by: str, since: float | None, until: float | None, limit: int | None
) -> CostReport:
    report = await history.fetch_json("cost", {"by": by, "since": since, "until": until, "limit": limit})
    return msgspec.convert(report, CostReport)
