"""Standby clusters on the simulator: the pool, which jobs may claim, and races between all of them."""

import copy
import random
from collections import defaultdict
from contextlib import suppress
from typing import override

import pytest

from rayward.api import kinds
from rayward.api.cluster import RayCluster
from rayward.api.meta import to_timestamp
from rayward.api.template import RayClusterTemplate
from rayward.api.validation import validate_object
from rayward.core.conditions import find_condition
from rayward.core.plan import Create, Delete, Patch
from rayward.core.settings import Settings
from rayward.core.standby.pool import MAX_EXPIRY_DELAY_SECONDS, REFILL_DELAY_SECONDS, PoolSnapshot, decide_pool
from rayward.core.standby_marks import STANDBY_LABEL, is_standby
from rayward.simulator.job import JobSimulator
from rayward.simulator.reconciler import ActionRejectedError, SimulatedReconciler
from rayward.simulator.store import ObjectStore
from tests.core.job.simulator import START_TIME
from tests.harness.manifests import build_cluster_spec, build_group, build_template
from tests.harness.quotas import build_gpu_group

SPEC = build_cluster_spec(build_group(replicas=1))


class GuardedWrites:
    """Enforces preconditions as the API server does. `namespace.fault` can delay, lose or fail a write."""

    def apply_action(self, action):
        self.namespace.send_action(action, lambda: self._apply_guarded(action))

    def _apply_guarded(self, action):
        if isinstance(action, Patch | Delete):
            metadata = self.store.objects.get((action.kind, action.name), {}).get("metadata", {})
            is_patch = isinstance(action, Patch)
            version = action.body["metadata"].get("resourceVersion") if is_patch else action.resource_version
            if metadata.get("uid") != action.uid or version not in ("", None, metadata["resourceVersion"]):
                raise ActionRejectedError("the object has been modified", 409)
        elif isinstance(action, Create) and action.key in self.store.objects:
            raise ActionRejectedError("the object exists", 409)
        super().apply_action(action)


class PoolSimulator(GuardedWrites, SimulatedReconciler):
    kind, model = kinds.RAY_CLUSTER_TEMPLATE, RayClusterTemplate
    claim_times = ()

    @override
    def decide_plan(self):
        template = self.get_object()
        return decide_pool(
            PoolSnapshot(
                template=template,
                clusters=self.store.list_owned(kinds.RAY_CLUSTER, template.metadata, RayCluster),
                orphans=self.namespace.list_clusters(),
                claim_times=self.claim_times,
                validation_errors=tuple(validate_object(template, self.build_validation_context())),
                failures=frozendict(self.failures),
                settings=self.settings,
                random_source=self.create_random_source(),
                now=self.store.now,
            )
        )


class ClaimingJob(GuardedWrites, JobSimulator):
    @property
    def status(self):
        return self.get_object().status

    @property
    def condition(self):
        return find_condition(self.status.conditions, "StandbyClaimed")


class Namespace:
    def __init__(self, standby_count=1, spec=SPEC, settings=None, **fields):
        self.store, self.settings = ObjectStore("ml", START_TIME), settings or Settings()
        self.send_action = lambda action, apply: apply()
        template_spec = {"rayClusterSpec": spec, "standbyClusters": standby_count, **fields}
        self.pool = self._add_object(PoolSimulator, "small.v1", template_spec, {})
        self.fill_pool()

    def add_job(self, name="train", spec=SPEC, mode="HTTPMode", metadata=(), **fields):
        job_spec = {"entrypoint": "true", "submissionMode": mode, "rayClusterSpec": spec, **fields}
        return self._add_object(ClaimingJob, name, job_spec, dict(metadata))

    def edit_template(self, **fields):
        self.store.patch(self.pool.kind, self.pool.name, {"spec": fields})
        return self.pool.run_until_stable()

    def list_clusters(self):
        names = [name for kind, name in self.store.objects if kind == kinds.RAY_CLUSTER]
        return [self.store.get(kinds.RAY_CLUSTER, name, RayCluster) for name in names]

    def list_standbys(self):
        return sorted(cluster.metadata.name for cluster in self.list_clusters() if is_standby(cluster.metadata))

    def get_cluster(self, name):
        return self.store.get(kinds.RAY_CLUSTER, name, RayCluster)

    def set_ready(self, name):
        ready = {"type": "Ready", "status": "True", "reason": "Ready", "message": ""}
        ready |= {"lastTransitionTime": to_timestamp(self.store.now)}
        ready |= {"observedGeneration": self.get_cluster(name).metadata.generation}
        self.store.patch(kinds.RAY_CLUSTER, name, {"status": {"state": "ready", "conditions": [ready]}})

    def fill_pool(self):
        self.pool.run_until_stable()
        for name in self.list_standbys():
            self.set_ready(name)
        self.pool.run_until_stable()

    def _add_object(self, simulator_class, name, spec, metadata):
        self.store.create(simulator_class.kind, {"metadata": {"name": name, **metadata}, "spec": spec})
        simulator = simulator_class(self.store, name, self.settings)
        simulator.namespace = self
        return simulator


@pytest.mark.parametrize("mode", ["HTTPMode", "K8sJobMode", "InteractiveMode"])
def test_job_claims_standby_and_pool_refills(mode):
    namespace = Namespace()
    (standby,) = namespace.list_standbys()
    assert namespace.pool.get_object().status.ready_standby_clusters == 1
    job = namespace.add_job(mode=mode, metadata={"labels": {"team": "a"}})
    for _ in range(4):
        job.run_step()
    metadata = namespace.get_cluster(standby).metadata
    assert (job.status.ray_cluster_name, job.condition.status, metadata.controller.name) == (standby, "True", "train")
    assert job.status.job_deployment_status in ("Running", "Waiting")
    assert (metadata.labels["team"], STANDBY_LABEL in metadata.labels, metadata.generation) == ("a", False, 1)
    namespace.pool.claim_times = [namespace.store.now]
    for seconds, expected_count in ((REFILL_DELAY_SECONDS - 1, 0), (1, 1)):
        namespace.pool.wait(seconds)
        assert len(namespace.list_standbys()) == expected_count
    job.store.delete(job.kind, job.name)
    job.run_until_stable()
    assert namespace.get_cluster(standby) is None


def test_job_matches_template_when_only_notation_differs():
    spec = copy.deepcopy(SPEC) | {"enableInTreeAutoscaling": False}
    spec["headGroupSpec"]["template"]["spec"]["containers"][0]["resources"]["limits"]["cpu"] = "1000m"
    assert Namespace().add_job(spec=spec, mode="InteractiveMode").run_until_stable().condition.status == "True"


@pytest.mark.parametrize(
    ("options", "reason", "expected_text"),
    [
        ({"mode": "SidecarMode"}, "NotEligible", "SidecarMode"),
        ({"metadata": {"labels": {"kueue.x-k8s.io/queue-name": "q"}}}, "NotEligible", "Kueue"),
        ({"metadata": {"annotations": {"ray.io/overwrite-container-cmd": "true"}}}, "NotEligible", "overwrite"),
        ({"spec": build_cluster_spec(build_group(replicas=2))}, "NoMatchingTemplate", "workerGroupSpecs[0].replicas"),
        (
            {"spec": build_cluster_spec(build_group(replicas=1, template=build_template(tolerations=[{"key": "a"}])))},
            "NoMatchingTemplate",
            "small.v1 in workerGroupSpecs[0].template.spec.tolerations",
        ),
    ],
)
def test_job_starts_cold_and_reports_cause(options, reason, expected_text):
    namespace = Namespace()
    standbys = namespace.list_standbys()
    job = namespace.add_job(**options).run_until_stable()
    assert (job.condition.reason, namespace.list_standbys()) == (reason, standbys)
    assert expected_text in job.condition.message
    assert namespace.get_cluster(job.status.ray_cluster_name).metadata.controller.name == "train"


def test_job_starts_cold_when_no_standby_is_ready():
    namespace = Namespace(0)
    assert namespace.add_job("first").run_until_stable().condition is None
    namespace.edit_template(standbyClusters=1)
    assert namespace.add_job("second").run_until_stable().condition.reason == "NoStandbyReady"


def test_job_starts_cold_when_its_claim_is_rejected():
    namespace = Namespace()

    def reject_claims(action, apply):
        if action.backoff_key == "standby-claim":
            raise ActionRejectedError("denied by a policy")
        apply()

    namespace.send_action = reject_claims
    job = namespace.add_job()
    for _ in range(6):
        job.run_step()
    assert "denied by a policy" in job.condition.message


def test_cluster_selector_cannot_select_standby():
    namespace = Namespace()
    selector = {"ray.io/cluster": namespace.list_standbys()[0]}
    job = namespace.add_job(spec=None, clusterSelector=selector).run_until_stable()
    assert (job.status.job_deployment_status, "is a standby" in job.status.message) == ("Initializing", True)


@pytest.mark.parametrize("autoscaling", [False, True])
def test_standby_holds_no_gpu_above_its_minimum_until_it_is_claimed(autoscaling):
    spec = build_cluster_spec(build_gpu_group(replicas=2, minReplicas=0), enableInTreeAutoscaling=autoscaling)
    namespace = Namespace(spec=spec)
    (name,) = namespace.list_standbys()
    assert namespace.get_cluster(name).spec.worker_group_specs[0].replicas == 0
    job = namespace.add_job(spec=spec, mode="InteractiveMode").run_until_stable()
    assert namespace.get_cluster(name).spec.worker_group_specs[0].replicas == 2
    assert job.status.job_deployment_status == ("Waiting" if autoscaling else "Initializing")
    namespace.set_ready(name)
    assert job.run_until_stable().status.job_deployment_status == "Waiting"


def test_pool_follows_edits_of_template_and_of_standby():
    namespace = Namespace(3)
    first = namespace.list_standbys()
    namespace.edit_template(standbyClusters=2)
    assert len(set(namespace.list_standbys()) & set(first)) == 2
    namespace.edit_template(rayClusterSpec={"rayVersion": "2.55.0"})
    edited, unedited = namespace.list_standbys()
    assert not {edited, unedited} & set(first)
    namespace.store.patch(kinds.RAY_CLUSTER, edited, {"spec": {"suspend": True}})
    namespace.fill_pool()
    assert {edited, unedited} & set(namespace.list_standbys()) == {unedited}
    assert "status" not in str(namespace.edit_template(standbyClusters=0).manifest["status"])
    assert namespace.list_clusters() == []


def test_expired_standbys_are_replaced_one_at_a_time():
    namespace = Namespace(3, standbyTtlSeconds=1000)
    first = set(namespace.list_standbys())
    remaining_counts = []
    for seconds, starts in ((999, False), (1, False), (0, True), (MAX_EXPIRY_DELAY_SECONDS, False)):
        if starts:
            namespace.fill_pool()
        namespace.pool.wait(seconds)
        remaining_counts.append(len(first & set(namespace.list_standbys())))
    assert (remaining_counts, len(namespace.list_standbys())) == ([3, 2, 1, 0], 3)


def test_pool_adopts_standby_that_was_restored_without_its_owner():
    namespace = Namespace()
    standbys = namespace.list_standbys()
    namespace.store.patch(kinds.RAY_CLUSTER, standbys[0], {"metadata": {"ownerReferences": None}})
    namespace.fill_pool()
    assert [cluster.metadata.name for cluster in namespace.list_clusters()] == namespace.list_standbys() == standbys


@pytest.mark.parametrize(
    ("options", "expected_text"),
    [
        ({"settings": Settings(batch_scheduler="volcano")}, "volcano must admit"),
        ({"spec": SPEC | {"gcsFaultToleranceOptions": {"redisAddress": "redis:6379"}}}, "share stored state"),
        ({"standby_count": 101}, "spec.standbyClusters is 101"),
    ],
)
def test_pool_is_empty_and_reports_cause(options, expected_text):
    namespace = Namespace(**options)
    assert namespace.list_clusters() == []
    assert expected_text in namespace.pool.get_object().status.conditions[0].message


class FaultyNamespace(Namespace):
    """Five jobs and a pool, whose writes are rejected, applied late or applied without a response at random."""

    def __init__(self, seed):
        super().__init__(2, standbyTtlSeconds=100)
        self.random, self.late_writes = random.Random(seed), []
        self.jobs = [self.add_job(f"job{index}", mode="InteractiveMode") for index in range(5)]
        self.attempts, self.owners = defaultdict(set), defaultdict(set)
        self.send_action = self._send_with_fault

    def apply_and_check(self, action, apply):
        apply()
        if action.cause.reason == "DeletedStandbyCluster":
            assert not self.owners[action.name], "the pool deleted a claimed cluster"
        if action.backoff_key == "unused-claim":
            assert not self.attempts[action.name], "a used cluster was deleted as unused"
        self.check_clusters()

    def check_clusters(self):
        for metadata in (cluster.metadata for cluster in self.list_clusters()):
            if is_standby(metadata):
                assert not self.owners[metadata.name], "a cluster was returned to the pool"
            else:
                self.owners[metadata.name].add(metadata.controller.uid)
        for job in self.jobs:
            if (status := job.status).ray_cluster_name:
                self.attempts[status.ray_cluster_name].add((job.name, status.attempt))
        assert all(len(entries) <= 1 for entries in (*self.owners.values(), *self.attempts.values()))

    def apply_late_write(self):
        if self.late_writes:
            with suppress(ActionRejectedError):
                self.apply_and_check(*self.late_writes.pop(self.random.randrange(len(self.late_writes))))

    def switch_suspension(self):
        job = self.random.choice(self.jobs)
        fields = {"suspend": not job.get_object().spec.suspend, "shutdownAfterJobFinishes": True}
        self.store.patch(job.kind, job.name, {"spec": fields})

    def start_standby(self):
        if names := self.list_standbys():
            self.set_ready(self.random.choice(names))

    def advance_clock(self):
        self.store.now += self.random.choice([1, 60])

    def _send_with_fault(self, action, apply):
        fault = self.random.choice(["none", "none", "late", "lost reply", "rejected"])
        if fault == "late":
            self.late_writes.append((action, apply))
        elif fault != "rejected":
            self.apply_and_check(action, apply)
        if fault != "none":
            raise ActionRejectedError("the request timed out", 504)


@pytest.mark.parametrize("seed", range(25))
def test_two_jobs_never_get_one_cluster_when_writes_are_late_or_lost(seed):
    namespace = FaultyNamespace(seed)
    rng, jobs = namespace.random, namespace.jobs
    weights = {
        lambda: rng.choice(jobs).run_step(): 12,
        lambda: rng.choice(jobs).restart_operator(): 1,
        namespace.pool.run_step: 4,
        namespace.apply_late_write: 2,
        namespace.switch_suspension: 1,
        namespace.start_standby: 3,
        namespace.advance_clock: 1,
    }
    for step in rng.choices(list(weights), list(weights.values()), k=200):
        step()
        namespace.check_clusters()
    namespace.send_action = namespace.apply_and_check
    while namespace.late_writes:
        namespace.apply_late_write()
    for simulator in (*jobs, namespace.pool):
        simulator.restart_operator().run_until_stable()
    assert any(name.startswith("standby-") and attempts for name, attempts in namespace.attempts.items())
    assert len(namespace.list_standbys()) == 2
    job_clusters = {cluster.metadata.name for cluster in namespace.list_clusters()} - set(namespace.list_standbys())
    assert job_clusters <= {job.status.ray_cluster_name for job in jobs}
