"""The dependencies that all reconcilers share."""

from collections.abc import Callable
from dataclasses import dataclass, field

from rayward.api.meta import ObjectMeta
from rayward.api.pod import Pod
from rayward.api.validation import ValidationContext
from rayward.controllers.cache import Cache
from rayward.controllers.concurrency import SharedSlots
from rayward.controllers.dry_run import DryRunExecutor
from rayward.core.cluster.autoscaler_mode import get_sidecar_request
from rayward.core.settings import Settings
from rayward.kube.events import EventRecorder
from rayward.sdk.kube.client import KubeClient
from rayward.telemetry.recorder import MetricsRecorder

_MAX_WATCH_LAG_SECONDS = 0.25
# Well below the client's concurrency limit, so that each object's first worker can always send a request.
_SHARED_WORKER_SLOTS = 30


@dataclass(frozen=True, slots=True, kw_only=True)
class ReconcilerContext:
    client: KubeClient
    cache: Cache
    settings: Settings
    events: EventRecorder
    recorder: MetricsRecorder
    is_managed_by_kuberay: Callable[[str], bool]
    """Returns whether a running KubeRay watches the given namespace."""
    dry_run_executor: DryRunExecutor | None
    """If set, it receives each plan, and no plan is executed."""
    shared_slots: SharedSlots = field(default_factory=lambda: SharedSlots(_SHARED_WORKER_SLOTS))

    def is_api_server_saturated(self) -> bool:
        """An API server that is short of CPU keeps serving writes, while its watches fall ever further behind."""
        return self.client.is_saturated or self.cache.pods.measure_watch_lag() > _MAX_WATCH_LAG_SECONDS

    def build_validation_context(self, metadata: ObjectMeta, head: Pod | None = None) -> ValidationContext:
        sidecar_requested = get_sidecar_request(self.settings, self.cache.get_effective_policy(metadata), head)
        return ValidationContext(gates=self.settings.gates, sidecar_requested=sidecar_requested)
