"""Simulates the reconciler of a RayCluster."""

from typing import Self, override

import msgspec
from msgspec.structs import replace

from rayward.api import kinds
from rayward.api.cluster import RayCluster
from rayward.api.meta import Manifest, to_timestamp
from rayward.api.pod import Pod, decode_pod
from rayward.core.cluster.decide import decide_cluster
from rayward.core.cluster.snapshot import ClusterPlan, ClusterSnapshot, ReconcileState
from rayward.core.cluster.spec_analysis import SpecAnalysis, analyze_spec
from rayward.core.plan import Action, Create
from rayward.core.pods.devices import DeviceObjects
from rayward.core.pods.lookup import find_head_pod
from rayward.core.ray.state import ObservedRayState
from rayward.core.scaling.usage import AdmissionQuery, AdmissionSample
from rayward.simulator.reconciler import ActionRejectedError, SimulatedReconciler


class ClusterSimulator(SimulatedReconciler[RayCluster]):
    """Simulates a RayCluster. Ray's state is unknown, unless a subclass overrides `observe_ray`."""

    kind, model = kinds.RAY_CLUSTER, RayCluster
    reconcile_state = ReconcileState()
    spec_analysis = SpecAnalysis(errors=())
    devices = DeviceObjects()
    _admission_samples: frozendict[str, AdmissionSample] = frozendict()
    _analysis_key: object = None

    def admit_pod(self, manifest: Manifest) -> Manifest:
        """Return `manifest` as admission changes it. Raises ActionRejectedError."""
        return manifest

    def observe_ray(self, head: Pod | None) -> ObservedRayState:
        return ObservedRayState()

    def build_snapshot(self) -> ClusterSnapshot:
        cluster = self.get_object()
        pods = self.store.list_owned_pods(cluster.metadata)
        head = find_head_pod(pods)
        context = self.build_validation_context(head)
        if self._analysis_key != (key := (cluster.spec, context)):
            self._analysis_key, self.spec_analysis = key, analyze_spec(cluster, context)
        return ClusterSnapshot(
            cluster=cluster,
            spec_analysis=self.spec_analysis,
            settings=self.settings,
            now=self.store.now,
            random_source=self.create_random_source(),
            policy=self.policy,
            pods=pods,
            unowned_pods=self.store.list_unowned_pods(cluster.metadata),
            orphans=self.store.get_orphans(self.kind, cluster.metadata),
            owned_objects=self.store.get_owned_objects(cluster.metadata),
            devices=self.devices,
            admission_samples=self._admission_samples,
            ray=self.observe_ray(head),
            failures=frozendict(self.failures),
            reconcile_state=self.reconcile_state,
        )

    def decide_snapshot(self, snapshot: ClusterSnapshot) -> ClusterPlan:
        return decide_cluster(snapshot)

    @override
    def decide_plan(self) -> ClusterPlan:
        snapshot = self.build_snapshot()
        plan = self.decide_snapshot(snapshot)
        if plan.admission_queries:  # The responses arrive at once.
            samples = {query.group_name: self._fetch_sample(query) for query in plan.admission_queries}
            plan = self.decide_snapshot(replace(snapshot, admission_samples=snapshot.admission_samples | samples))
            self._admission_samples |= {name: replace(sample, fresh=False) for name, sample in samples.items()}
        self.reconcile_state = plan.reconcile_state
        return plan

    @override
    def restart_operator(self) -> Self:
        self.reconcile_state, self._admission_samples = ReconcileState(), frozendict()
        return super().restart_operator()

    @override
    def apply_action(self, action: Action) -> None:
        if isinstance(action, Create) and action.kind == kinds.POD:
            action = replace(action, body=self.admit_pod(action.body))
        super().apply_action(action)

    def _fetch_sample(self, query: AdmissionQuery) -> AdmissionSample:
        try:
            manifest = self.admit_pod(query.pod)
        except ActionRejectedError:
            return AdmissionSample(template_hash=query.template_hash, pod=None)
        metadata = manifest["metadata"] | {"creationTimestamp": to_timestamp(self.store.now)}
        pod = decode_pod(msgspec.json.encode(manifest | {"metadata": metadata}))
        return AdmissionSample(template_hash=query.template_hash, pod=pod)
