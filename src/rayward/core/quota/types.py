"""The input and the output of the quota decision."""

from collections.abc import Mapping, Sequence
from enum import Enum, auto

from msgspec import Struct

from rayward.api.meta import NamespacedName
from rayward.core.plan import Cause
from rayward.core.quota.amounts import NO_AMOUNTS, PODS, Amounts

QUOTA_LIMIT, EXCEEDS_QUOTA = "QuotaLimit", "ExceedsQuota"
BUDGET_EXHAUSTED, QUOTA_UNAVAILABLE = "BudgetExhausted", "QuotaUnavailable"
WHOLE_CLUSTER = ""
"""The group of the offer of a standby cluster, which is reclaimed by deleting it."""
PREEMPTION_DRAIN_CAUSE = "another team reclaims its guaranteed share of a RayQuota"
"""The stored value of the drain-cause annotation of a preempted worker. It must not change."""


class Purpose(Enum):
    COMPLETION = auto()
    """Completes what has started: a lost head, a replica's missing hosts, or the minimum of an admitted job."""
    ADMISSION = auto()
    """Pods that the cluster will not release when they are idle: its head, its minimum or a fixed size."""
    DEMAND = auto()
    OPTIONAL = auto()
    """Spare workers, a rollout's surge, or the retry of a rejected pod. It receives only unrequested capacity."""


class QuotaRequest(Struct, frozen=True, kw_only=True):
    """A request for `count` units of `amounts`. A unit is granted whole or not at all."""

    purpose: Purpose
    amounts: Amounts
    count: int = 1
    groups: tuple[str, ...] = ()
    """The worker groups that it adds to. Their own idle replicas are not removed for it."""
    is_gang: bool = False
    replacement_count: int = 0
    """How many of the units replace lost workers. An exhausted budget does not block them."""
    since: float = 0.0


class ReplicaOffer(Struct, frozen=True, kw_only=True):
    """`count` replicas of `group` that can be removed, each of which uses `amounts`."""

    group: str
    amounts: Amounts
    count: int


class QuotaClaim(Struct, frozen=True, kw_only=True):
    """What one cluster's decision reports to its quotas."""

    requests: tuple[QuotaRequest, ...] = ()
    idle: tuple[ReplicaOffer, ...] = ()
    preemptible: tuple[ReplicaOffer, ...] = ()
    minimum: Amounts = NO_AMOUNTS
    """The usage that the cluster retains even when it is idle."""
    pod_amounts: Mapping[str, Amounts] = frozendict()
    """What the next pod uses, by `format_size_key`: the value of its group label, and its size if it is enlarged."""
    priority: int = 0
    awaits_ray_state: bool = False
    """Whether the demand is missing because the first poll of the head is pending, as after a restart."""


NO_CLAIM = QuotaClaim()


class ClusterUsage(Struct, frozen=True, kw_only=True):
    used: Amounts = NO_AMOUNTS
    """The sum over all existing pods, whatever their phase."""
    releasing: Amounts = NO_AMOUNTS
    """The part of `used` whose pods are about to disappear."""
    release_deadline: float | None = None
    """When one of those pods counts as stuck, so that the usage must be computed again."""
    has_preempted_pod: bool = False


class Quota(Struct, frozen=True, kw_only=True):
    """A RayQuota, as the decision needs it."""

    name: str
    limits: Amounts
    shares: Mapping[str, Amounts] = frozendict()
    """The guaranteed shares by team name."""
    can_preempt: bool = False
    blocker: Cause | None = None
    """Why nothing is granted, with the reason `BUDGET_EXHAUSTED` or `QUOTA_UNAVAILABLE`."""


class Member(Struct, frozen=True, kw_only=True):
    """A cluster that at least one quota selects."""

    key: NamespacedName
    teams: Mapping[str, str]
    """Its team's name, or "", by the name of each quota that selects it."""
    claim: QuotaClaim = NO_CLAIM
    usage: ClusterUsage = ClusterUsage()
    granted: Amounts = NO_AMOUNTS
    """The previous grant. It remains while the claim requests it, so that a half-created gang is completed."""
    consumed: Amounts = NO_AMOUNTS
    """The pods that were created since the claim was decided. `usage` and `granted` both include them."""
    unobserved: Amounts = NO_AMOUNTS
    """The pods whose creation may have been requested, and that `usage` lacks."""
    is_permanent: bool = False
    """Whether its minimum is not expected to be released, as for a service."""


class QuotaSnapshot(Struct, frozen=True, kw_only=True):
    quotas: Sequence[Quota]
    members: Sequence[Member]
    now: float


class Wait(Struct, frozen=True, kw_only=True):
    """Why a member's first request is not granted."""

    quota: str
    reason: str
    request: QuotaRequest
    count: int
    limit_name: str = ""
    position: int = 0
    """The position among the members that wait for `quota`, from 1. 0 if the request can never fit."""


class QuotaDecision(Struct, frozen=True, kw_only=True):
    grants: Mapping[NamespacedName, Amounts] = frozendict()
    waits: Mapping[NamespacedName, Wait] = frozendict()
    idle_removals: Mapping[NamespacedName, Mapping[str, int]] = frozendict()
    """The number of idle replicas to remove, by group name."""
    preemptions: Mapping[NamespacedName, str] = frozendict()
    """The group of which one busy replica is drained."""
    used: Mapping[str, Amounts] = frozendict()
    """By quota name, the usage of the existing pods."""
    free: Mapping[str, Amounts] = frozendict()
    """By quota name, what is neither used, granted nor held for a waiting request."""
    requeue_at: float | None = None


class QuotaAllocation(Struct, frozen=True, kw_only=True):
    """The part of a `QuotaDecision` that applies to one cluster."""

    quota_names: tuple[str, ...] = ()
    gpu_types: tuple[str, ...] = ()
    """The GPU types that any quota limits."""
    is_enforced: bool = True
    """False for a cluster that Kueue admitted."""
    is_decided: bool = True
    """False until a decision has included the cluster."""
    granted: frozendict[str, float] = frozendict()
    """What the cluster may create."""
    available: frozendict[str, float] = frozendict()
    """What it can expect to be granted, with an entry for each limit that applies. The planner stays within it."""
    idle_removals: frozendict[str, int] = frozendict()
    preempted_group: str = ""
    blocker: Cause | None = None
    """Why a request waits."""


def build_closed_allocation(message: str) -> QuotaAllocation:
    """Build the allocation of a cluster whose quotas are unknown, which permits no pod."""
    return QuotaAllocation(available=frozendict({PODS: 0.0}), blocker=Cause(QUOTA_UNAVAILABLE, message))
