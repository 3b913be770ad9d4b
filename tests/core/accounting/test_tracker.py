"""The intervals that follow from observations. `tests/history/test_usage_journal.py` has the properties."""

import pytest
from msgspec.structs import replace

from rayward.api.meta import OwnerReference, to_timestamp
from rayward.core.accounting.demand import MAX_ENTRIES, build_demand_sample
from rayward.core.accounting.prices import Rate
from rayward.core.accounting.tracker import UsageTracker
from rayward.core.ray.state import DriverList, ObservedRayState, ResourceDemand
from rayward.core.standby_marks import CLAIMED_AT, STANDBY_LABEL
from tests.core.accounting.factories import START, build_cluster, build_job, build_owner, build_pod, build_ray_state
from tests.harness.manifests import build_group
from tests.harness.stub_gcs import build_gang, build_shape

RATE = Rate(price_per_hour=3600, estimated=False)
WORKER = build_pod("worker")


@pytest.fixture
def tracker():
    tracker = UsageTracker()
    tracker.observe_cluster(build_cluster())
    tracker.observe_pod(WORKER, RATE, START)
    return tracker


def list_intervals(tracker, until, *fields):
    return [
        (interval.started_at - START, interval.ended_at - START, *(getattr(interval, name) for name in fields))
        for interval in tracker.iterate_intervals(0, START + until)
    ]


def sample_worker(tracker, now, idle_since):
    tracker.observe_ray_node(WORKER, build_ray_state(START + now, worker=idle_since and START + idle_since))


def test_worker_time_is_split_by_state(tracker):
    tracker.observe_ray_node(WORKER, build_ray_state(START + 9))
    for now, idle_since in ((11, None), (20, None), (30, 25), (40, 25), (50, 44), (60, None)):
        sample_worker(tracker, now, idle_since)
    tracker.delete_pod("worker-uid", START + 70, START + 70)
    assert list_intervals(tracker, 99, "state") == [
        (0, 10, "starting"),
        (10, 25, "busy"),
        (25, 42, "idle"),
        (42, 44, "busy"),
        (44, 55, "idle"),
        (55, 70, "busy"),
    ]


def test_worker_is_busy_when_it_hosts_only_a_driver(tracker):
    ray = replace(build_ray_state(START + 10, worker=START + 1), drivers=DriverList(ips=frozenset({"worker"})))
    tracker.observe_ray_node(WORKER, ray)
    tracker.observe_ray_node(WORKER, replace(ray, observed_at=START + 15))
    sample_worker(tracker, 20, 1)
    assert list_intervals(tracker, 30, "state") == [(0, 10, "starting"), (10, 15, "busy"), (15, 30, "idle")]


def test_ready_worker_is_busy_when_ray_is_unknown(tracker):
    tracker.observe_pod(build_pod("worker", ready_at=START + 5), RATE, START + 6)
    assert list_intervals(tracker, 30, "state") == [(0, 5, "starting"), (5, 30, "busy")]


def test_pod_is_charged_from_scheduling_until_it_fails():
    tracker = UsageTracker()
    tracker.observe_pod(build_pod("pending", bound_at=None), RATE, START)
    tracker.observe_pod(build_pod("head", START - 60, head=True, finished_at=START + 30), RATE, START + 500)
    assert list_intervals(tracker, 900, "state", "cost") == [(-60, 0, "head", 60), (0, 30, "head", 30)]


def test_price_change_applies_from_its_time(tracker):
    tracker.observe_pod(WORKER, Rate(price_per_hour=7200, estimated=True), START + 10)
    assert list_intervals(tracker, 15, "cost", "estimated") == [(0, 10, 10, False), (10, 15, 10, True)]


def test_concurrent_jobs_split_only_busy_time(tracker):
    tracker.observe_pod(build_pod("worker", ready_at=START + 1), RATE, START + 1)
    sample_worker(tracker, 50, 40)
    tracker.observe_job(build_job("first", START + 10, START + 29), START + 50)
    tracker.observe_job(build_job("second", START + 20), START + 50)
    assert list_intervals(tracker, 50, "job", "cost") == [
        (0, 1, "", 1),
        (1, 10, "", 9),
        (10, 20, "first", 10),
        (20, 30, "first", 5),
        (20, 30, "second", 5),
        (30, 40, "second", 10),
        (40, 50, "", 10),
    ]


def test_owner_job_is_charged_when_no_job_runs(tracker):
    tracker.observe_cluster(build_cluster(ownerReferences=build_owner("RayJob", "train")))
    assert list_intervals(tracker, 10, "job", "job_uid") == [(0, 10, "train", "train-uid")]


def test_job_is_not_charged_for_a_cluster_of_another_namespace(tracker):
    tracker.observe_pod(build_pod("worker", ready_at=START), RATE, START)
    tracker.observe_job(build_job("foreign", START, namespace="other"), START)
    assert list_intervals(tracker, 10, "job") == [(0, 10, "")]


def test_forgotten_pod_is_not_charged_again_when_it_reappears(tracker):
    tracker.delete_pod("worker-uid", START + 10, START + 10)
    assert len(tracker.take_intervals(START + 1000, 100)) == 1
    tracker.forget_committed(START + 1000, frozenset())
    assert not tracker.pods
    assert not tracker.clusters
    tracker.observe_pod(WORKER, RATE, START + 1000)
    assert list_intervals(tracker, 1000) == [(10, 1000)]


def test_demand_sample_is_bounded_and_independent_of_order():
    shapes = {build_shape({"zone": "a"}, CPU=index + 1): index + 1 for index in range(MAX_ENTRIES + 1)}
    gang = build_gang("PACK", build_shape(GPU=1), build_shape(GPU=1))
    ray, cluster = build_ray_state(START, worker=None), build_cluster(build_group(idleTimeoutSeconds=5))
    first, second = (
        build_demand_sample(
            cluster,
            [WORKER, build_pod("starting")],
            replace(ray, state=replace(ray.state, demand=ResourceDemand(shapes=ordered, gangs=(gang,)))),
        )
        for ordered in (shapes, dict(reversed(shapes.items())))
    )
    assert first == second
    assert (len(first.pending), first.pending_count) == (MAX_ENTRIES, sum(shapes.values()) + 1)
    assert [(bundle.resources, bundle.count) for bundle in first.gangs[0].bundles] == [({"GPU": 1}, 2)]
    (group,) = first.groups
    assert (group.starting, group.busy, group.used, group.idle_timeout_seconds) == (1, 1, {"CPU": 1}, 5)
    assert not build_demand_sample(cluster, [], ObservedRayState()).known


def test_job_is_charged_for_standby_cluster_only_from_its_claim(tracker):
    def observe_cluster(**fields):
        tracker.observe_cluster(replace(build_cluster(), metadata=replace(build_cluster().metadata, **fields)))

    observe_cluster(labels={STANDBY_LABEL: "small"})
    owner = OwnerReference(kind="RayJob", name="train", uid="train-uid", controller=True)
    for _ in range(2):
        annotations = {CLAIMED_AT: to_timestamp(START + 40).isoformat()}
        observe_cluster(labels={"team": "a"}, annotations=annotations, owner_references=(owner,))
    assert list_intervals(tracker, 60, "job", "cluster_labels") == [
        (0, 40, "", {STANDBY_LABEL: "small"}),
        (40, 60, "train", {"team": "a"}),
    ]
