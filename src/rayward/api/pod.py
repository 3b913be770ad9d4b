"""The pod fields that Rayward caches. There can be tens of thousands of pods, so other fields are never decoded."""

import sys
from datetime import datetime

import msgspec

from rayward.api import well_known
from rayward.api.meta import ApiModel, KubeObject, Manifest
from rayward.api.resource_claim import PodClaim

_RETAINED_KEY_PREFIXES = (
    "ray.io/",
    "rayward.io/",
    well_known.RESTORE_NAME,
    well_known.DELETION_COST,
    well_known.KARPENTER_DO_NOT_DISRUPT,
    well_known.SAFE_TO_EVICT,
)
_RETAINED_HEAD_ENV_PREFIXES = (
    "RAY_AUTH_",
    "RAY_ENABLE_K8S_TOKEN_AUTH",
    "RAY_USE_TLS",
    "RAY_PORT",
    "RAY_external_storage_namespace",
    "RAY_enable_autoscaler_v2",
)
# KubeRay and Rayward set the first variable on the Ray container, and the second on a job's submitter.
_MAIN_CONTAINER_MARKERS = (b'"KUBERAY_GEN_RAY_START_CMD"', b'"RAY_JOB_SUBMISSION_ID"')


class ContainerStateWaiting(ApiModel, frozen=True, kw_only=True):
    reason: str = ""
    message: str = ""


class ContainerStateRunning(ApiModel, frozen=True, kw_only=True):
    started_at: datetime | None = None


class ContainerStateTerminated(ApiModel, frozen=True, kw_only=True):
    exit_code: int = 0
    reason: str = ""
    message: str = ""
    started_at: datetime | None = None
    finished_at: datetime | None = None


class ContainerState(ApiModel, frozen=True, kw_only=True):
    waiting: ContainerStateWaiting | None = None
    running: ContainerStateRunning | None = None
    terminated: ContainerStateTerminated | None = None


class ContainerStatus(ApiModel, frozen=True, kw_only=True):
    name: str = ""
    restart_count: int = 0
    state: ContainerState = msgspec.field(default_factory=ContainerState)
    last_state: ContainerState = msgspec.field(default_factory=ContainerState)


class PodCondition(ApiModel, frozen=True, kw_only=True):
    type: str = ""
    status: str = ""
    reason: str = ""
    message: str = ""
    last_transition_time: datetime | None = None


class HeadRuntimeConfig(ApiModel, frozen=True, kw_only=True):
    """The configuration of the running head pod, which may differ from the current spec."""

    image: str
    container_names: tuple[str, ...]
    env: dict[str, Manifest]
    """The Ray container's entries for authentication, TLS, the port, the storage namespace and autoscaling."""


class Pod(KubeObject, frozen=True, kw_only=True):
    """A cached pod. Its metadata holds only the labels and annotations that Rayward acts on."""

    node: str = ""
    ip: str = ""
    host_ip: str = ""
    phase: str = "Pending"
    reason: str = ""
    message: str = ""
    ready: bool = False
    never_restarts: bool = False
    """Whether the Ray container has terminated in a way that its restart policy does not restart."""
    gated: bool = False
    nominated: bool = False
    unscheduled: PodCondition | None = None
    scheduled_at: float = 0.0
    """When the pod was bound to its node. 0 before that, and while it is ready."""
    disruption: PodCondition | None = None
    ray: ContainerStatus | None = None
    other_containers: tuple[ContainerStatus, ...] = ()
    """The remaining containers, init containers first. For a worker, only those that wait, restarted or failed."""
    head: HeadRuntimeConfig | None = None
    resource_spec: str = "{}"
    """The fields of the admitted spec that determine its requests, as JSON. Pods with equal fields share the string."""
    claims: tuple[PodClaim, ...] = ()

    @property
    def name(self) -> str:
        return self.metadata.name

    @property
    def replica_name(self) -> str:
        """A pod that belongs to no multi-host replica is a replica of its own."""
        return self.metadata.labels.get(well_known.REPLICA_NAME) or self.name

    @property
    def group(self) -> str:
        return self.metadata.labels.get(well_known.GROUP, "")

    @property
    def terminating(self) -> bool:
        return self.metadata.deletion_timestamp is not None

    @property
    def ray_started_at(self) -> float | None:
        running = self.ray and self.ray.state.running
        return running.started_at.timestamp() if running and running.started_at else None

    @property
    def running(self) -> bool:
        """Whether the pod has an IP and its Ray container is running. A terminating pod can still be running."""
        stopped = self.ray and (self.ray.state.terminated or self.ray.state.waiting)
        return self.phase == "Running" and bool(self.ip) and not stopped

    @property
    def ended(self) -> bool:
        """Whether the Ray container has terminated and will not restart."""
        return self.never_restarts or self.phase in ("Failed", "Succeeded")


class _WireExitCodes(ApiModel, frozen=True, kw_only=True):
    operator: str = "In"
    values: tuple[int, ...] = ()


class _WireRestartRule(ApiModel, frozen=True, kw_only=True):
    exit_codes: _WireExitCodes = _WireExitCodes()


_NULL = msgspec.Raw(b"null")


class _WireContainer(ApiModel, frozen=True, kw_only=True):
    name: str = ""
    image: str = ""
    restart_policy: str = ""
    restart_policy_rules: tuple[_WireRestartRule, ...] = ()
    env: msgspec.Raw = msgspec.Raw(b"[]")
    resources: msgspec.Raw = _NULL


class _WireInitContainer(ApiModel, frozen=True, kw_only=True):
    resources: msgspec.Raw = _NULL
    restart_policy: str = ""


class _WirePodSpec(ApiModel, frozen=True, kw_only=True):
    containers: tuple[_WireContainer, ...] = ()
    init_containers: tuple[_WireInitContainer, ...] = ()
    resources: msgspec.Raw = _NULL
    overhead: msgspec.Raw = _NULL
    resource_claims: tuple[PodClaim, ...] = ()
    node_name: str = ""
    restart_policy: str = ""
    scheduling_gates: tuple[msgspec.Raw, ...] = ()


class _WirePodStatus(ApiModel, frozen=True, kw_only=True):
    phase: str = "Pending"
    reason: str = ""
    message: str = ""
    pod_ip: str = msgspec.field(default="", name="podIP")
    host_ip: str = msgspec.field(default="", name="hostIP")
    nominated_node_name: str = ""
    conditions: tuple[PodCondition, ...] = ()
    init_container_statuses: tuple[ContainerStatus, ...] = ()
    container_statuses: tuple[ContainerStatus, ...] = ()
    resource_claim_statuses: tuple[PodClaim, ...] = ()


class _WirePod(KubeObject, frozen=True, kw_only=True):
    spec: _WirePodSpec = msgspec.field(default_factory=_WirePodSpec)
    status: _WirePodStatus = msgspec.field(default_factory=_WirePodStatus)


_decode_wire = msgspec.json.Decoder(_WirePod).decode


def decode_pod(raw: bytes | msgspec.Raw) -> Pod:
    wire = _decode_wire(raw)
    spec, status = wire.spec, wire.status
    metadata = msgspec.structs.replace(
        wire.metadata,
        labels=_filter_metadata(wire.metadata.labels),
        annotations=_filter_metadata(wire.metadata.annotations),
    )
    is_head = metadata.labels.get(well_known.NODE_TYPE) == "head"
    conditions = {(condition.type, condition.status): condition for condition in status.conditions}
    containers = {container.name: container for container in status.init_container_statuses + status.container_statuses}
    ray = _find_ray_container(spec, metadata.annotations.get(well_known.RAY_CONTAINER))
    ray_status = containers.pop(ray.name, None)
    termination = ray_status and ray_status.state.terminated
    return Pod(
        metadata=metadata,
        node=sys.intern(spec.node_name),
        ip=status.pod_ip,
        host_ip=sys.intern(status.host_ip),
        phase=sys.intern(status.phase),
        reason=status.reason,
        message=status.message,
        ready=("Ready", "True") in conditions and status.phase == "Running",
        never_restarts=not _will_restart(spec, ray, termination.exit_code) if termination else False,
        gated=bool(spec.scheduling_gates),
        nominated=bool(status.nominated_node_name),
        scheduled_at=_get_scheduled_at(conditions),
        unscheduled=conditions.get(("PodScheduled", "False")),
        disruption=conditions.get(("DisruptionTarget", "True")),
        ray=ray_status,
        other_containers=tuple(
            container for container in containers.values() if is_head or _is_waiting_or_failed(container)
        ),
        head=_build_head_config(spec, ray) if is_head else None,
        resource_spec=_encode_resource_spec(spec),
        claims=_resolve_claims(spec, status) if spec.resource_claims else (),
    )


def _encode_resource_spec(spec: _WirePodSpec) -> str:
    fields = {
        "containers": [{"resources": container.resources} for container in spec.containers],
        "initContainers": spec.init_containers,
        "resources": spec.resources,
        "overhead": spec.overhead,
    }
    return sys.intern(msgspec.json.encode(fields).decode())


def _resolve_claims(spec: _WirePodSpec, status: _WirePodStatus) -> tuple[PodClaim, ...]:
    generated_names = {claim.name: claim.resource_claim_name for claim in status.resource_claim_statuses}
    return tuple(
        msgspec.structs.replace(claim, resource_claim_name=generated_names.get(claim.name, claim.resource_claim_name))
        for claim in spec.resource_claims
    )


def _find_ray_container(spec: _WirePodSpec, recorded_name: str | None) -> _WireContainer:
    """Return the container that was first in the template. Admission may have inserted others before it."""
    if len(spec.containers) > 1:
        for container in spec.containers:
            if container.name == recorded_name:
                return container
        for marker in _MAIN_CONTAINER_MARKERS:
            for container in spec.containers:
                if marker in bytes(container.env):
                    return container
    return spec.containers[0]


def _will_restart(spec: _WirePodSpec, container: _WireContainer, exit_code: int) -> bool:
    """Evaluate the rules of `container`, each of which restarts it, then its policy, then that of the pod."""
    conditions = (rule.exit_codes for rule in container.restart_policy_rules)
    if any((exit_code in codes.values) == (codes.operator == "In") for codes in conditions):
        return True
    policy = container.restart_policy or spec.restart_policy
    return policy != "Never" and (policy != "OnFailure" or exit_code != 0)


def _get_scheduled_at(conditions: dict[tuple[str, str], PodCondition]) -> float:
    scheduled = None if ("Ready", "True") in conditions else conditions.get(("PodScheduled", "True"))
    return scheduled.last_transition_time.timestamp() if scheduled and scheduled.last_transition_time else 0.0


def _filter_metadata(entries: dict[str, str]) -> dict[str, str]:
    return {
        sys.intern(key): sys.intern(value) for key, value in entries.items() if key.startswith(_RETAINED_KEY_PREFIXES)
    }


def _is_waiting_or_failed(container: ContainerStatus) -> bool:
    state = container.state
    return bool(state.waiting or container.restart_count or (state.terminated and state.terminated.exit_code))


def _build_head_config(spec: _WirePodSpec, ray: _WireContainer) -> HeadRuntimeConfig:
    env = msgspec.json.decode(ray.env, type=list[Manifest])
    return HeadRuntimeConfig(
        image=ray.image,
        container_names=tuple(container.name for container in spec.containers),
        env={entry["name"]: entry for entry in env if entry["name"].startswith(_RETAINED_HEAD_ENV_PREFIXES)},
    )
