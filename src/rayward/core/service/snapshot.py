"""The input of `decide_service`."""

from collections.abc import Mapping, Sequence

from msgspec import Struct

from rayward.api import well_known
from rayward.api.cluster import RayCluster
from rayward.api.feature_gates import FeatureGate
from rayward.api.memoization import memoize_by_digest
from rayward.api.meta import Manifest
from rayward.api.pod import Pod
from rayward.api.policy import ServiceUpgrade
from rayward.api.serve_config import NO_PROXY, parse_serve_config
from rayward.api.service import ClusterUpgradeOptions, RayService, RayServiceStatus
from rayward.api.validation import FieldError
from rayward.api.validation.service import EMPTY_SERVE_CONFIG
from rayward.core.builders.metadata import get_cluster_proxy_location
from rayward.core.owned_objects import OwnedObjects
from rayward.core.plan import ActionFailures
from rayward.core.pods.lookup import find_head_pod
from rayward.core.random_source import RandomSource
from rayward.core.ray.serve import ServeApplication, ServeState
from rayward.core.service.rolling_record import RollingRecord, decode_rolling_record
from rayward.core.service.rolling_steps import convert_to_steps
from rayward.core.settings import Settings

SERVE_CONFIG_PATH = EMPTY_SERVE_CONFIG.path
_parse_serve_config_cached = memoize_by_digest(max_entries=256, max_text_bytes=2**21)(parse_serve_config)


class ManagedCluster(Struct, frozen=True, kw_only=True):
    """A RayCluster that the RayService owns, with its observed state."""

    cluster: RayCluster
    pods: Sequence[Pod] = ()
    owned_objects: OwnedObjects = frozendict()
    serve_state: ServeState | None = None
    """`None` until the head has been polled."""
    proxy_healthy: bool | None = None
    """`None` while the health of the head's Serve proxy is unknown."""

    @property
    def name(self) -> str:
        return self.cluster.metadata.name

    @property
    def terminating(self) -> bool:
        return self.cluster.metadata.deletion_timestamp is not None

    @property
    def head(self) -> Pod | None:
        return find_head_pod(self.pods)

    @property
    def head_started(self) -> bool:
        """Whether the head is running. It need not be ready: the dashboard responds before the probe succeeds."""
        head = self.head
        return head is not None and bool(head.ip) and head.phase == "Running" and not head.ended

    @property
    def applications(self) -> Mapping[str, ServeApplication] | None:
        """The Serve applications, or `None` unless the last poll succeeded."""
        return self.serve_state.applications if self.serve_state and not self.serve_state.error else None

    @property
    def has_proxies(self) -> bool:
        """Whether Serve runs a proxy. Without one, applications are called only through deployment handles."""
        return get_cluster_proxy_location(self.cluster) != NO_PROXY

    @property
    def serving(self) -> bool:
        """Whether a Service that selected this cluster would have an endpoint."""
        return any(map(_is_serving, self.pods))

    @property
    def serving_pods(self) -> list[Pod]:
        return list(filter(_is_serving, self.pods))


def _is_serving(pod: Pod) -> bool:
    return pod.ready and not pod.terminating and pod.metadata.labels.get(well_known.SERVE) == "true"


class ServiceSnapshot(Struct, frozen=True, kw_only=True):
    service: RayService
    clusters: Mapping[str, ManagedCluster] = frozendict()
    owned_objects: OwnedObjects = frozendict()
    orphans: OwnedObjects = frozendict()
    """Objects without an owner whose labels name a RayService of this name."""
    endpoints: Mapping[str, frozenset[str]] = frozendict()
    """The ready pods behind each Service, by the Service's UID."""
    validation_errors: Sequence[FieldError] = ()
    record_errors: Mapping[str, str] = frozendict()
    """By cluster name, the error of a stored record that cannot be decoded. Set by `decide_service`."""
    is_serve_config_in_use: bool = False
    """Whether `serveConfigV2` has validation errors, but a cluster already runs it. Set by `decide_service`."""
    drain_seconds: int
    service_upgrade: ServiceUpgrade | None = None
    """The effective RayPolicy's `serviceUpgrade`."""
    failures: ActionFailures = frozendict()
    settings: Settings
    random_source: RandomSource
    now: float

    @property
    def status(self) -> RayServiceStatus:
        return self.service.status

    @property
    def active_name(self) -> str:
        return self.status.active_service_status.ray_cluster_name

    @property
    def pending_name(self) -> str:
        return self.status.pending_service_status.ray_cluster_name

    @property
    def active(self) -> ManagedCluster | None:
        return self._find_non_terminating(self.active_name)

    @property
    def pending(self) -> ManagedCluster | None:
        return self._find_non_terminating(self.pending_name)

    @property
    def retired(self) -> list[ManagedCluster]:
        assigned_names = (self.active_name, self.pending_name)
        return [
            managed_cluster
            for managed_cluster in self.clusters.values()
            if managed_cluster.name not in assigned_names and not managed_cluster.terminating
        ]

    @property
    def blocking_errors(self) -> list[FieldError]:
        """The validation errors that prevent the spec from being applied. Existing clusters keep running."""
        return list(filter(self._is_blocking, self.validation_errors))

    @property
    def can_apply_spec(self) -> bool:
        """Whether the spec is valid and all stored records decode. If not, existing clusters stay unchanged."""
        return not self.blocking_errors and not self.record_errors

    @property
    def serve_config(self) -> Manifest:
        """The parsed `serveConfigV2`. It is cached, so do not mutate it. Raises YamlError if it is unreadable."""
        return _parse_serve_config_cached(self.service.spec.serve_config_v2)

    @property
    def creates_new_clusters(self) -> bool:
        strategy = self.service.spec.upgrade_strategy
        return strategy.type != "None" if strategy and strategy.type else self.settings.zero_downtime

    @property
    def upgrade_options(self) -> ClusterUpgradeOptions | None:
        """The options of the incremental strategy, or `None` under any other strategy."""
        strategy = self.service.spec.upgrade_strategy
        incremental = strategy and strategy.type == "NewClusterWithIncrementalUpgrade"
        enabled = FeatureGate.INCREMENTAL_UPGRADE in self.settings.gates
        return strategy.cluster_upgrade_options if strategy and incremental and enabled else None

    @property
    def has_pending_served(self) -> bool:
        return self.status.pending_service_status.last_traffic_migrated_time is not None

    @property
    def rolling_record(self) -> RollingRecord | None:
        """The record of the rolling upgrade, from its first step on."""
        pending = self.pending
        if not (pending and self.active) or self.upgrade_options or pending.name in self.record_errors:
            return None
        return decode_rolling_record(pending.cluster)

    @property
    def rolling_limits(self) -> ServiceUpgrade | None:
        """The limits of the rolling upgrade, or `None` if the current or next upgrade has another strategy."""
        policy = self.service_upgrade if self.service_upgrade and self.service_upgrade.enabled else None
        if record := self.rolling_record:
            return policy or record.limits
        return policy if self.active and not self.upgrade_options else None

    @property
    def is_rolling(self) -> bool:
        """Whether a rolling upgrade divides the capacity between the two clusters."""
        record = self.rolling_record
        return record is not None and not record.reverted

    def get_capacity(self, cluster_name: str) -> int:
        """Return the `targetCapacity` of the active or pending cluster `cluster_name`."""
        is_pending = cluster_name == self.pending_name
        capacity = (
            self.status.pending_service_status if is_pending else self.status.active_service_status
        ).target_capacity
        return 100 if capacity is None else capacity

    def get_serve_capacity(self, cluster_name: str) -> float:
        """Return the capacity of `cluster_name` without the status's rounding to a whole percentage."""
        capacity, record = self.get_capacity(cluster_name), self.rolling_record
        if record is None or capacity in (0, 100):
            return capacity
        return 100 * convert_to_steps(capacity, record.step_count) / record.step_count

    def get_failure_message(self, backoff_key: str) -> str:
        return self.failures[backoff_key].message if backoff_key in self.failures else ""

    def _is_blocking(self, error: FieldError) -> bool:
        if error.path != SERVE_CONFIG_PATH:
            return error.is_blocking(running=bool(self.active_name))
        discards_config = bool(self.active_name) and error == EMPTY_SERVE_CONFIG
        return not self.is_serve_config_in_use and (error.is_blocking() or discards_config)

    def _find_non_terminating(self, name: str) -> ManagedCluster | None:
        managed_cluster = self.clusters.get(name)
        return managed_cluster if managed_cluster and not managed_cluster.terminating else None
