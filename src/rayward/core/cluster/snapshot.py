"""The input and the output of one decision about a RayCluster."""

from collections.abc import Mapping, Sequence

from msgspec import Struct, field

from rayward.api.cluster import RayCluster, RayClusterStatus
from rayward.api.node import Node, NodeProvisioningEvent
from rayward.api.pod import Pod
from rayward.api.resource_claim import PodClaim
from rayward.api.scaling_status import GroupBackoff, PodNameGeneration, RegisteredShape, ScalingDecision
from rayward.core.cluster.spec_analysis import SpecAnalysis
from rayward.core.owned_objects import OwnedObjects
from rayward.core.plan import ActionFailures, Plan
from rayward.core.pods.actions import CrashRecord
from rayward.core.pods.devices import DeviceObjects
from rayward.core.policy import EffectivePolicy
from rayward.core.quota.types import QuotaAllocation, QuotaClaim
from rayward.core.random_source import RandomSource
from rayward.core.ray.state import ClusterResourceState, ObservedRayState, PollRequest
from rayward.core.scaling.idle_history import IdleHistory, load_history
from rayward.core.scaling.ranking import RankingQuery
from rayward.core.scaling.usage import AdmissionQuery, AdmissionSample
from rayward.core.settings import Settings

STALE_SECONDS = 10


class HeadResponse(Struct, frozen=True, kw_only=True):
    head_id: str
    ray: ObservedRayState | None = None
    """The state in the response, however old. None if only an earlier operator process received it."""


class PodNameState(Struct, frozen=True, kw_only=True):
    """By node type, the generation of pod names and the pods that have neither failed nor been deleted."""

    generations: frozendict[str, PodNameGeneration]
    live_names: frozendict[str, frozenset[str]]


class ReconcileState(Struct, frozen=True, kw_only=True):
    """Carried in memory from one reconcile to the next. Losing it restarts short timers or costs one more attempt."""

    crashes: frozendict[str, CrashRecord] = frozendict()
    backoffs: frozendict[str, GroupBackoff] | None = None
    """Group backoffs, which are newer than the delayed status. None until they have been loaded from the status."""
    shapes: frozendict[str, RegisteredShape] | None = None
    """Registered shapes by group name, with the same relation to the status."""
    idle_histories: frozendict[str, IdleHistory] | None = None
    timers: frozendict[str, float] = frozendict()
    running_counts: frozendict[str, int] | None = None
    """Under a quota, by group name, the replicas that ran and were not released. None to start from the status."""
    pod_names: PodNameState | None = None
    last_response: HeadResponse | None = None


class ClusterSnapshot(Struct, frozen=True, kw_only=True):
    cluster: RayCluster
    spec_analysis: SpecAnalysis
    settings: Settings
    now: float
    random_source: RandomSource
    policy: EffectivePolicy = field(default_factory=EffectivePolicy)
    quota: QuotaAllocation | None = None
    """None if no RayQuota selects the cluster."""
    pods: Sequence[Pod] = ()
    unowned_pods: Sequence[Pod] = ()
    """Pods with this cluster's label that it does not own, such as those of a deleted cluster of the same name."""
    lost_node_types: frozenset[str] = frozenset()
    """The node types that lost a pod since the previous reconcile, which may not have observed that pod."""
    owned_objects: OwnedObjects = frozendict()
    orphans: OwnedObjects = frozendict()
    """Objects without an owner whose labels name a RayCluster of this name."""
    is_storage_shared: bool = False
    """Whether another cluster uses the same keys in Redis. Set only for a cluster that is being deleted."""
    nodes: Mapping[str, Node | None] = frozendict()
    """The pods' nodes, None for one that was deleted. Empty when the operator may not read nodes."""
    node_events: Sequence[NodeProvisioningEvent] = ()
    """The node autoscalers' events about `pods`. Only needed while one of them is unscheduled."""
    devices: DeviceObjects = DeviceObjects()
    admission_samples: frozendict[str, AdmissionSample] = frozendict()
    """The latest results of `ClusterPlan.admission_queries`, by group name."""
    imported_credentials: frozenset[str] = frozenset()
    """The names of the credential variables that the next head imports through `envFrom`. Empty while one exists."""
    ray: ObservedRayState = field(default_factory=ObservedRayState)
    failures: ActionFailures = frozendict()
    reconcile_state: ReconcileState = ReconcileState()
    decisions: Sequence[ScalingDecision] = ()
    """The most recently executed scaling decisions."""
    answers: frozendict[str, tuple[str, ...]] = frozendict()
    """The results of `ClusterPlan.queries`, by `RankingQuery.key`."""

    def list_claims(self) -> list[PodClaim]:
        """List the device claims of the templates, the pods and the samples, for which `devices` must be set."""
        templates = (self.spec_analysis.head, *self.spec_analysis.groups.values())
        sampled_pods = (sample.pod for sample in self.admission_samples.values() if sample.pod)
        return [
            *(claim for template in templates for claim in template.claims),
            *(claim for pod in (*self.pods, *sampled_pods) if pod.claims for claim in pod.claims),
        ]

    @property
    def shapes(self) -> frozendict[str, RegisteredShape]:
        if self.reconcile_state.shapes is not None:
            return self.reconcile_state.shapes
        stored = self.cluster.status.autoscaler
        return frozendict({shape.group: shape for shape in (stored.shapes if stored else ())})

    @property
    def idle_histories(self) -> frozendict[str, IdleHistory]:
        if self.reconcile_state.idle_histories is not None:
            return self.reconcile_state.idle_histories
        stored = self.cluster.status.autoscaler
        return frozendict({record.group: load_history(record) for record in (stored.idle_timeouts if stored else ())})

    @property
    def fresh_state(self) -> ClusterResourceState | None:
        fresh = self.ray.drivers is not None and self.now - self.ray.observed_at <= STALE_SECONDS
        return self.ray.state if fresh else None


class ClusterPlan(Plan[RayClusterStatus], frozen=True, kw_only=True):
    poll_request: PollRequest | None = None
    admission_queries: tuple[AdmissionQuery, ...] = ()
    """Sent while the plan is executed. Each response starts a reconcile."""
    quota_claim: QuotaClaim | None = None
    """If it changes the allocation, the plan must not be executed: decide again with the new one."""
    reconcile_state: ReconcileState = ReconcileState()
    queries: tuple[RankingQuery, ...] = ()
    """If not empty, the plan must not be executed: add the answers to the snapshot and decide again."""
