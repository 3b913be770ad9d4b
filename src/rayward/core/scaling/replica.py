"""A replica: the pods of one scaling unit, joined with their Ray nodes. A single host is a replica of one pod."""

from collections.abc import Mapping, Sequence

from msgspec import Struct

from rayward.api import well_known
from rayward.api.node import Node
from rayward.api.pod import Pod
from rayward.core.pods.records import parse_int_record
from rayward.core.pods.sizes import PodSize, find_pod_size
from rayward.core.ray.state import (
    OBJECT_STORE,
    ClusterResourceState,
    ObservedRayState,
    RayNode,
    find_ray_node,
    has_driver,
    is_node_idle,
)

# Node autoscalers and maintenance handlers set these without a deadline, may remove them, and evict pods separately.
_CORDON_TAINTS = (
    "karpenter.sh/disrupt",
    "ToBeDeletedByClusterAutoscaler",
    "aws-node-termination-handler/scheduled-maintenance",
)
# Cloud providers and their termination handlers set these when the machine stops whether or not it has pods.
_INTERRUPTION_TAINTS = (
    "cloud.google.com/impending-node-termination",
    "aws-node-termination-handler/spot-itn",
    "aws-node-termination-handler/asg-lifecycle-termination",
    "node.cloudprovider.kubernetes.io/shutdown",
)
_CAPACITY_TYPE_LABEL = "karpenter.sh/capacity-type"


class Replica(Struct, frozen=True, kw_only=True):
    name: str
    """The name of its first pod, which is unique in the cluster."""
    pods: tuple[Pod, ...]
    """The pods, ordered by host index."""
    nodes: tuple[RayNode, ...]
    """Its live Ray nodes. Empty while Ray's state is unknown."""
    unjoined_pods: tuple[Pod, ...]
    """The pods without a live Ray node."""
    driver_node_ids: tuple[bytes, ...]
    ready: bool
    started: bool
    """Whether Ray may be running in any of its pods, and so may schedule work on it at any moment."""
    joined: bool
    busy: bool
    idle_since: float | None
    """When the replica became idle. None unless it has joined, is idle, and Ray's drivers can be listed."""
    outdated: bool
    cordon_taints: tuple[str, ...]
    """The keys of the taints that close its nodes to new pods, and do not stop running ones."""
    interruption_taints: tuple[str, ...]
    disruption: str
    """Describes its eviction or its node's interruption, if there is one."""
    on_terminating_spot_node: bool
    """Whether Karpenter is deleting its spot node. An interruption and an expiry look the same."""

    @property
    def created_at(self) -> float:
        return self.pods[0].metadata.created_at

    @property
    def has_terminating_pod(self) -> bool:
        return any(pod.terminating for pod in self.pods)

    @property
    def terminating(self) -> bool:
        return all(pod.terminating for pod in self.pods)

    @property
    def do_not_disrupt(self) -> bool:
        return self.find_annotation(well_known.DO_NOT_DISRUPT) == "true"

    @property
    def drain_deadline(self) -> int | None:
        return self.find_int_record(well_known.DRAIN_DEADLINE)

    @property
    def size(self) -> PodSize | None:
        """The size of its pod, if that is larger than the template."""
        return find_pod_size(self.pods[0])

    @property
    def needs_rollout(self) -> bool:
        return self.outdated and not self.do_not_disrupt

    def find_annotation(self, key: str) -> str | None:
        """Return annotation `key` of the first pod that has it."""
        for pod in self.pods:
            if key in pod.metadata.annotations:
                return pod.metadata.annotations[key]
        return None

    def find_int_record(self, key: str) -> int | None:
        """Return the first decodable value of the integer annotation `key`."""
        return next((value for pod in self.pods if (value := parse_int_record(pod, key)) is not None), None)

    def compute_used_resources(self) -> dict[str, float]:
        used: dict[str, float] = {}
        for node in self.nodes:
            for name, total in node.total.items():
                if (amount := total - node.available.get(name, 0)) > 0 and is_user_resource(name):
                    used[name] = used.get(name, 0) + amount
        return used


def build_replica(
    pods: Sequence[Pod],
    template_hash: str,
    ray: ObservedRayState,
    state: ClusterResourceState | None,
    nodes: Mapping[str, Node | None],
) -> Replica:
    """Join `pods` with Ray's `state`, which is `None` unless it is fresh, and with their Kubernetes `nodes`."""
    ray_nodes, unjoined_pods, driver_node_ids, cordon_taints, interruption_taints = [], [], [], [], []
    ready, started, busy, outdated, on_terminating_spot_node = True, False, False, False, False
    eviction = interruption = ""
    for pod in pods:
        ready = ready and pod.ready
        outdated = outdated or is_pod_outdated(pod, template_hash)
        if ray_node := find_ray_node(state, pod):
            ray_nodes.append(ray_node)
            if has_driver(ray, ray_node):
                driver_node_ids.append(ray_node.id)
            busy = busy or not is_node_idle(ray, ray_node)
        else:
            unjoined_pods.append(pod)
        started = started or bool(ray_node or pod.phase != "Pending" or pod.ray_started_at)
        if pod.disruption and pod.terminating:
            eviction = eviction or f"it is being evicted ({pod.disruption.reason})"
        if node := nodes.get(pod.node):
            if node.spec.unschedulable:
                cordon_taints.append(well_known.UNSCHEDULABLE_TAINT)
            if node.metadata.deletion_timestamp and node.metadata.labels.get(_CAPACITY_TYPE_LABEL) == "spot":
                on_terminating_spot_node = True
            for taint in node.spec.taints:
                if taint.key.startswith(_INTERRUPTION_TAINTS):
                    interruption_taints.append(taint.key)
                    interruption = interruption or f"node {pod.node} is about to be removed ({taint.key})"
                elif taint.key.startswith(_CORDON_TAINTS):
                    cordon_taints.append(taint.key)
                    if pod.terminating:  # At a node's deadline, Karpenter deletes its pods without an eviction.
                        eviction = eviction or f"it is being removed from node {pod.node} ({taint.key})"
    idle = not (busy or unjoined_pods or ray.drivers_error)
    return Replica(
        name=pods[0].name,
        pods=tuple(pods),
        nodes=tuple(ray_nodes),
        unjoined_pods=tuple(unjoined_pods),
        driver_node_ids=tuple(driver_node_ids),
        ready=ready,
        started=started,
        joined=not unjoined_pods,
        busy=busy,
        idle_since=ray.observed_at - min([node.idle_seconds for node in ray_nodes]) if idle else None,
        outdated=outdated,
        cordon_taints=tuple(cordon_taints),
        interruption_taints=tuple(interruption_taints),
        disruption=eviction or interruption,
        on_terminating_spot_node=on_terminating_spot_node,
    )


def format_creation_timer_key(replica_name: str) -> str:
    """Return the key of the timer that runs while consecutive plans create hosts of `replica_name`."""
    return f"creating/{replica_name}"


def is_pod_outdated(pod: Pod, template_hash: str) -> bool:
    """Return whether `pod` records a template other than `template_hash`. A pod without a record is current."""
    return (
        bool(template_hash) and pod.metadata.annotations.get(well_known.TEMPLATE_HASH, template_hash) != template_hash
    )


def is_user_resource(name: str) -> bool:
    """Return false for Ray's internal resources for nodes, objects and placement groups."""
    return name != OBJECT_STORE and not name.startswith("node:") and "_group_" not in name
