"""RayPolicy: settings that a platform team applies to RayClusters, independently of what creates them."""

from typing import Annotated, Literal

import msgspec

from rayward.api.fields import describe_field
from rayward.api.meta import ApiModel, KubeObject

VictimPolicyName = Literal[
    "LeastDisruption",
    "LeastRecentlyUsed",
    "Newest",
    "Oldest",
    "NodeName",
    "HostIPRange",
    "NodeLabel",
    "EmptyNodes",
    "Plugin",
]


class LabelRequirement(ApiModel, frozen=True, kw_only=True):
    key: Annotated[str, describe_field("The label's key.")]
    operator: Annotated[Literal["In", "NotIn", "Exists", "DoesNotExist"], describe_field("How the label is tested.")]
    values: Annotated[tuple[str, ...], describe_field("The values for In and NotIn.")] = ()


class LabelSelector(ApiModel, frozen=True, kw_only=True):
    match_labels: Annotated[dict[str, str], describe_field("Labels that must all be present.")] = {}
    match_expressions: Annotated[
        tuple[LabelRequirement, ...], describe_field("Label requirements that must all match.")
    ] = ()


class ResourceLimits(ApiModel, frozen=True, kw_only=True):
    cpu: Annotated[
        int | str | None, describe_field("The maximum total CPU request of the cluster's pods.", kubernetes="Quantity")
    ] = None
    memory: Annotated[
        int | str | None,
        describe_field("The maximum total memory request of the cluster's pods.", kubernetes="Quantity"),
    ] = None
    gpu: Annotated[
        int | str | None, describe_field("The maximum total GPU request of the cluster's pods.", kubernetes="Quantity")
    ] = None
    price_per_hour: Annotated[
        float | None, describe_field("The maximum total hourly price of the workers.", minimum=0)
    ] = None


class VictimRule(ApiModel, frozen=True, kw_only=True):
    policy: Annotated[VictimPolicyName, describe_field("Which ranking to apply.")]
    values: Annotated[
        tuple[str, ...],
        describe_field(
            "Workers that match an earlier value are removed first: node name patterns for NodeName, "
            "CIDR ranges for HostIPRange, key or key=value for NodeLabel. For Plugin, the plug-in's name."
        ),
    ] = ()


class ScaleDown(ApiModel, frozen=True, kw_only=True):
    order: Annotated[
        tuple[VictimRule, ...],
        describe_field("Rankings that order workers for removal. Each breaks the ties of the previous one."),
    ] = ()
    drain_seconds: Annotated[
        int, describe_field("How long a busy worker may finish its work before it is deleted.", minimum=0)
    ] = 300
    idle_timeout: Annotated[
        Literal["Fixed", "Adaptive"],
        describe_field(
            "For groups without idleTimeoutSeconds. Fixed is 60 s. Adaptive tunes each group's timeout to its "
            "start-up time and the gaps in its demand."
        ),
    ] = "Fixed"


class Fallback(ApiModel, frozen=True, kw_only=True):
    unschedulable_seconds: Annotated[
        int,
        describe_field(
            "How long a pod may be unschedulable, with no node being provisioned, before another group is used.",
            minimum=0,
        ),
    ] = 60
    starting_seconds: Annotated[
        int,
        describe_field("How long a pod may wait for node provisioning, its image pull or Ray's startup.", minimum=0),
    ] = 1800
    return_to_preferred: Annotated[
        bool, describe_field("Probe a group that failed, and move work back to it once it provisions workers again.")
    ] = True


class Rollout(ApiModel, frozen=True, kw_only=True):
    enabled: Annotated[bool, describe_field("Replace workers whose template is out of date.")] = True
    max_surge: Annotated[
        int | str, describe_field("Extra replicas of a group during a rollout: a number or a percentage.")
    ] = "25%"
    max_unavailable: Annotated[
        int | str, describe_field("Replicas of a group that may be unavailable: a number or a percentage.")
    ] = "25%"


class ServiceUpgrade(ApiModel, frozen=True, kw_only=True):
    enabled: Annotated[bool, describe_field("Move a RayService to its new cluster in steps of capacity.")] = True
    max_surge: Annotated[
        int | str,
        describe_field("Capacity above 100% while both clusters run: a percentage, or a number of worker replicas."),
    ] = "25%"
    max_unavailable: Annotated[
        int | str, describe_field("Capacity that may be unavailable: a percentage, or a number of worker replicas.")
    ] = "25%"
    progress_deadline_seconds: Annotated[
        int,
        describe_field("How long the first step may take before the old cluster gets its capacity back.", minimum=1),
    ] = 1800


class DisruptionBudget(ApiModel, frozen=True, kw_only=True):
    max_unavailable: Annotated[
        int | str, describe_field("Workers that may be evicted at a time: a number or a percentage.")
    ] = 1


class MaxPodSize(ApiModel, frozen=True, kw_only=True):
    cpu: Annotated[
        int | str | None, describe_field("The maximum CPUs of a pod's Ray container.", kubernetes="Quantity")
    ] = None
    memory: Annotated[
        int | str | None, describe_field("The maximum memory of a pod's Ray container.", kubernetes="Quantity")
    ] = None
    gpu: Annotated[
        int | str | None, describe_field("The maximum GPUs of a pod's Ray container.", kubernetes="Quantity")
    ] = None


class GroupPolicy(ApiModel, frozen=True, kw_only=True):
    name: Annotated[str, describe_field("The worker group's groupName.")]
    price_per_hour: Annotated[
        float | None, describe_field("The hourly price of one pod. Estimated from its resources if unset.", minimum=0)
    ] = None
    spare_workers: Annotated[
        int | None, describe_field("Idle replicas to keep warm beyond what the demand needs.", minimum=0)
    ] = None
    max_pod_size: Annotated[
        MaxPodSize | None,
        describe_field("Demand that fits no template gets a pod of this group that is enlarged up to this size."),
    ] = None


class HeadPolicy(ApiModel, frozen=True, kw_only=True):
    price_per_hour: Annotated[
        float | None,
        describe_field("The hourly price of the head pod. Estimated from its resources if unset.", minimum=0),
    ] = None


class NodePrice(ApiModel, frozen=True, kw_only=True):
    node_selector: Annotated[
        dict[str, str], describe_field("Labels that the pod's node must all have. Empty matches every node.")
    ] = {}
    price_per_hour: Annotated[
        float | None, describe_field("The hourly price of one pod on such a node.", minimum=0)
    ] = None
    node_price_per_hour: Annotated[
        float | None,
        describe_field(
            "The hourly price of the whole node. A pod pays for its largest share of the node's allocatable CPU, "
            "memory, GPUs or TPUs.",
            minimum=0,
        ),
    ] = None


class RayPolicySpec(ApiModel, frozen=True, kw_only=True):
    selector: Annotated[
        LabelSelector, describe_field("The RayClusters of this namespace that it applies to. Empty means all.")
    ] = msgspec.field(default_factory=LabelSelector)
    precedence: Annotated[
        int, describe_field("Where policies set the same field, the highest wins, then the first by name.")
    ] = 0
    autoscaler: Annotated[
        Literal["BuiltIn", "Sidecar"] | None, describe_field("Sidecar runs Ray's own autoscaler in new head pods.")
    ] = None
    groups: Annotated[tuple[GroupPolicy, ...], describe_field("Prices, spare workers and pod sizes by group.")] = ()
    head: Annotated[HeadPolicy | None, describe_field("The head's price, for cost reports.")] = None
    node_prices: Annotated[
        tuple[NodePrice, ...] | None,
        describe_field("Prices by node label, for cost reports. The first match overrides a group's or head's price."),
    ] = None
    limits: Annotated[
        ResourceLimits | None,
        describe_field("Resource and price limits that the autoscaler enforces for each cluster."),
    ] = None
    scale_down: Annotated[
        ScaleDown | None, describe_field("The removal order of workers, and the drain and idle timeouts.")
    ] = None
    fallback: Annotated[
        Fallback | None, describe_field("Timeouts after which a group whose pods do not start is backed off.")
    ] = None
    rollout: Annotated[Rollout | None, describe_field("Rolling updates of worker groups. Off if unset.")] = None
    service_upgrade: Annotated[
        ServiceUpgrade | None,
        describe_field("Rolling upgrades of RayServices, which need no capacity for a second cluster. Off if unset."),
    ] = None
    disruption_budget: Annotated[
        DisruptionBudget | None, describe_field("Adds a PodDisruptionBudget over each cluster's workers.")
    ] = None
    force_delete_after_seconds: Annotated[
        int | None,
        describe_field("Force the deletion of pods that stay Terminating this long on a failed node.", minimum=0),
    ] = None


class RayPolicy(KubeObject, frozen=True, kw_only=True):
    """Prices, limits, scale-down order and rollouts for the RayClusters that it selects."""

    spec: Annotated[RayPolicySpec, describe_field("The policy.")] = msgspec.field(default_factory=RayPolicySpec)
    malformed: str = ""
    """The decoding error of the stored spec, as `field: cause`. Set by `decode_resource`; not part of the API."""
