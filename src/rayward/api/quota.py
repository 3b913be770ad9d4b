"""RayQuota: limits, guaranteed shares and a spending budget across RayClusters."""

from datetime import datetime
from typing import Annotated, Literal

import msgspec

from rayward.api.fields import ConditionList, ObservedGeneration, describe_field
from rayward.api.meta import ApiModel, KubeObject
from rayward.api.policy import LabelSelector

QUOTA_GRANTED = "QuotaGranted"
"""The condition of a RayCluster or a RayJob to which a quota applies."""
GPU_TYPE_PREFIX = "gpuTypes."
MAX_TEAMS, MAX_GPU_TYPES = 200, 32

type BudgetPeriod = Literal["Day", "Week", "Month"]


class QuotaAmounts(ApiModel, frozen=True, kw_only=True):
    cpu: Annotated[int | str | None, describe_field("The total CPU request of the pods.", kubernetes="Quantity")] = None
    memory: Annotated[
        int | str | None, describe_field("The total memory request of the pods.", kubernetes="Quantity")
    ] = None
    gpu: Annotated[int | str | None, describe_field("The total GPU request of the pods.", kubernetes="Quantity")] = None
    gpu_types: Annotated[
        dict[str, int],
        describe_field(
            "GPUs by type, such as A100. A pod that selects no type counts against each.", maxProperties=MAX_GPU_TYPES
        ),
    ] = {}
    price_per_hour: Annotated[float | None, describe_field("The total hourly price of the workers.", minimum=0)] = None


class QuotaTeam(ApiModel, frozen=True, kw_only=True):
    name: Annotated[str, describe_field("The team's name. Without a selector, also the name of its namespace.")]
    namespace_selector: Annotated[LabelSelector | None, describe_field("The team's namespaces.")] = None
    selector: Annotated[LabelSelector | None, describe_field("The team's RayClusters.")] = None
    guaranteed: Annotated[
        QuotaAmounts, describe_field("The share within which the team's requests precede all others.")
    ] = msgspec.field(default_factory=QuotaAmounts)


class Budget(ApiModel, frozen=True, kw_only=True):
    amount: Annotated[float, describe_field("The maximum spend per period, in the currency of the prices.", minimum=0)]
    period: Annotated[BudgetPeriod, describe_field("A calendar period in UTC. A week starts on Monday.")]
    warning_percent: Annotated[
        int, describe_field("The percentage of the amount at which a warning is recorded.", minimum=1, maximum=100)
    ] = 80


class RayQuotaSpec(ApiModel, frozen=True, kw_only=True):
    namespace_selector: Annotated[
        LabelSelector, describe_field("The namespaces that it applies to. Empty means all.")
    ] = msgspec.field(default_factory=LabelSelector)
    selector: Annotated[
        LabelSelector,
        describe_field("The RayClusters that it applies to. Empty means all. A cluster's author can edit its labels."),
    ] = msgspec.field(default_factory=LabelSelector)
    limits: Annotated[QuotaAmounts, describe_field("Limits on the sum over all selected clusters.")] = msgspec.field(
        default_factory=QuotaAmounts
    )
    teams: Annotated[
        tuple[QuotaTeam, ...],
        describe_field("Guaranteed shares. A cluster belongs to the first team that selects it.", maxItems=MAX_TEAMS),
    ] = ()
    preemption: Annotated[
        Literal["Never", "Borrowed"],
        describe_field("With Borrowed, a team below its share drains busy workers that other teams have borrowed."),
    ] = "Never"
    budget: Annotated[Budget | None, describe_field("A limit on the spend. Requires the history service.")] = None


class TeamStatus(ApiModel, frozen=True, kw_only=True):
    name: Annotated[str, describe_field("The team's name.")]
    guaranteed: Annotated[dict[str, str], describe_field("Its share, by limit name.")] = {}
    used: Annotated[dict[str, str], describe_field("What its pods request.")] = {}
    borrowed: Annotated[dict[str, str], describe_field("The part of that above its share.")] = {}


class ClusterEntry(ApiModel, frozen=True, kw_only=True):
    namespace: Annotated[str, describe_field("The RayCluster's namespace.")] = ""
    name: Annotated[str, describe_field("The RayCluster's name.")] = ""
    owner_kind: Annotated[str, describe_field("RayJob or RayService, if one owns the cluster.")] = ""
    owner_name: Annotated[str, describe_field("The name of that owner.")] = ""
    team: Annotated[str, describe_field("The cluster's team, if any.")] = ""


class QuotaHolder(ClusterEntry, frozen=True, kw_only=True):
    used: Annotated[dict[str, str], describe_field("What its pods request, by limit name.")] = {}
    managed_by_kueue: Annotated[bool, describe_field("Whether it is only counted, since Kueue admitted it.")] = False


class QuotaWaiter(ClusterEntry, frozen=True, kw_only=True):
    position: Annotated[int, describe_field("Its position in the queue, from 1. Absent if it can never fit.")] = 0
    priority: Annotated[int, describe_field("The value of its label or annotation rayward.io/priority.")] = 0
    since: Annotated[datetime | None, describe_field("The time from which its age is counted.")] = None
    requested: Annotated[dict[str, str], describe_field("What it waits for, by limit name.")] = {}
    reason: Annotated[str, describe_field("QuotaLimit, ExceedsQuota, BudgetExhausted or QuotaUnavailable.")] = ""


class ReservedPods(ApiModel, frozen=True, kw_only=True):
    requests: Annotated[dict[str, str], describe_field("What each pod requests, by limit name.")] = {}
    name_suffixes: Annotated[tuple[str, ...], describe_field("The last segment of each pod's name.")] = ()
    repeated: Annotated[bool, describe_field("Whether several creation requests have each name.")] = False


class QuotaReservation(ApiModel, frozen=True, kw_only=True):
    namespace: Annotated[str, describe_field("The RayCluster's namespace.")]
    name: Annotated[str, describe_field("The RayCluster's name.")]
    total: Annotated[dict[str, str], describe_field("Its usage once the granted pods exist, by limit name.")] = {}
    pods: Annotated[tuple[ReservedPods, ...], describe_field("The pods whose creation may still be applied.")] = ()
    until: Annotated[
        datetime | None, describe_field("When it expires. Unset while the operator may request another pod for it.")
    ] = None


class QuotaSelection(ApiModel, frozen=True, kw_only=True):
    selector: Annotated[LabelSelector, describe_field("The value of spec.selector that selected the clusters.")]
    cluster_uids: Annotated[tuple[str, ...], describe_field("The UIDs of the RayClusters.")] = ()


class BudgetStatus(ApiModel, frozen=True, kw_only=True):
    spent: Annotated[float, describe_field("The last known spend of the period.")] = 0.0
    period_start: Annotated[datetime, describe_field("When the period started.")]
    period_end: Annotated[datetime, describe_field("When the period ends.")]
    observed_at: Annotated[datetime | None, describe_field("When the history service first reported that spend.")] = (
        None
    )


class RayQuotaStatus(ApiModel, frozen=True, kw_only=True):
    observed_generation: ObservedGeneration = 0
    conditions: ConditionList = ()
    limits: Annotated[dict[str, str], describe_field("The limits by name, such as gpu or gpuTypes.A100.")] = {}
    used: Annotated[dict[str, str], describe_field("What the pods of the selected clusters request.")] = {}
    cluster_count: Annotated[int, describe_field("The number of selected clusters.")] = 0
    waiting_count: Annotated[int, describe_field("How many of them wait for this quota.")] = 0
    teams: Annotated[tuple[TeamStatus, ...], describe_field("Each team's usage.")] = ()
    holders: Annotated[tuple[QuotaHolder, ...], describe_field("The 100 clusters with the largest usage.")] = ()
    waiting: Annotated[tuple[QuotaWaiter, ...], describe_field("The first 200 waiting clusters.")] = ()
    reservations: Annotated[
        tuple[QuotaReservation, ...],
        describe_field("Grants, stored before their pods are created, so that a new leader counts them."),
    ] = ()
    selection: Annotated[
        QuotaSelection | None,
        describe_field("The clusters that spec.selector has selected. Each remains while it has workers."),
    ] = None
    budget: Annotated[BudgetStatus | None, describe_field("The spend of the current period.")] = None


class RayQuota(KubeObject, frozen=True, kw_only=True):
    """Limits, guaranteed shares and a spending budget across the RayClusters that it selects."""

    spec: Annotated[RayQuotaSpec, describe_field("The quota.")] = msgspec.field(default_factory=RayQuotaSpec)
    status: Annotated[RayQuotaStatus, describe_field("The usage and the queue.")] = msgspec.field(
        default_factory=RayQuotaStatus
    )
    malformed: str = ""
    """The decoding error of the stored spec, as `field: cause`. Set by `decode_resource`; not part of the API."""


def list_amounts(amounts: QuotaAmounts) -> dict[str, int | float | str]:
    """Return the fields of `amounts` that are set, by limit name. GPU types are in upper case."""
    fields: dict[str, int | float | str | None] = {"gpu": amounts.gpu}
    fields |= {GPU_TYPE_PREFIX + name.upper(): count for name, count in sorted(amounts.gpu_types.items())}
    fields |= {"cpu": amounts.cpu, "memory": amounts.memory, "pricePerHour": amounts.price_per_hour}
    return {name: value for name, value in fields.items() if value is not None}
