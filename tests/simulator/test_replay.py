"""The replay engine, against costs and waits that are computed by hand."""

import random

import msgspec
import pytest
from msgspec.structs import replace

from rayward.api.policy import RayPolicy
from rayward.core.cluster.decide import decide_cluster
from rayward.simulator.replay import autoscaler
from rayward.simulator.replay.autoscaler import replay_workload
from rayward.simulator.replay.workload import CapacityStep, Task, Workload
from tests.harness.manifests import build_group, build_ray_cluster, build_ray_policy, build_template

ONE_CPU = (("CPU", 1.0),)
PER_SECOND = 3600
"""The hourly price at which a cost equals a number of seconds."""


def replay_tasks(tasks, *groups, prices=None, cluster_fields=None, **workload_fields):
    groups = groups or [build_group(idleTimeoutSeconds=30)]
    prices = prices or {group["groupName"]: PER_SECOND for group in groups}
    policy = build_ray_policy(groups=[{"name": name, "pricePerHour": price} for name, price in prices.items()])
    manifest = build_ray_cluster("c", *groups, **{"enableInTreeAutoscaling": True, **(cluster_fields or {})})
    workload = Workload(tasks=sorted(tasks), **{"startup_seconds": 10, **workload_fields})
    return replay_workload(workload, manifest, [msgspec.convert(policy, RayPolicy)])


def build_random_tasks(seed, count):
    generator = random.Random(seed)
    return [
        Task(generator.uniform(0, count * 20), generator.expovariate(1 / 40), (("CPU", generator.choice([0.5, 1, 3])),))
        for _ in range(count)
    ]


def test_replay_bills_startup_work_and_idle_timeout():
    result = replay_tasks([Task(500, 100, ONE_CPU)])
    assert (result.cost, result.startup_cost, result.idle_cost) == pytest.approx((140, 10, 30), abs=0.01)
    assert (result.cold_starts, result.wait_seconds.max, result.wait_cost) == pytest.approx((1, 10.2, 10.2), abs=0.01)


@pytest.mark.parametrize(("second_arrival", "expected_cold_starts"), [(130, 1), (150, 2)])
def test_replay_reuses_worker_within_idle_timeout(second_arrival, expected_cold_starts):
    result = replay_tasks([Task(0, 100, ONE_CPU), Task(second_arrival, 5, ONE_CPU)])
    assert result.cold_starts == expected_cold_starts


def test_replay_queues_tasks_at_max_replicas():
    result = replay_tasks([Task(0, 100, ONE_CPU)] * 4, build_group(maxReplicas=2))
    assert (result.peak_workers, result.wait_seconds.p50, result.wait_seconds.max) == (2, 10.2, 110.2)


def test_replay_bills_fixed_workers_until_last_task_finishes():
    tasks = [Task(0, 10, ONE_CPU), Task(990, 10, ONE_CPU)]
    result = replay_tasks(tasks, build_group(replicas=2), cluster_fields={"enableInTreeAutoscaling": False})
    assert (result.cost, result.idle_cost, result.cold_starts, result.wait_seconds.max) == (2000, 1980, 0, 0)


def test_replay_counts_infeasible_task_as_unfinished():
    result = replay_tasks([Task(0, 5, (("GPU", 1.0),)), Task(1, 5, ONE_CPU)])
    assert (result.tasks, result.unfinished_tasks, result.cold_starts) == (2, 1, 1)


def test_replay_cancels_pod_when_existing_worker_takes_its_task():
    result = replay_tasks([Task(0, 3, ONE_CPU)] * 2, build_group(minReplicas=1), startup_seconds=60)
    assert (result.cold_starts, result.cancelled_pods, result.wait_seconds.max) == (0, 1, 3)


def test_replay_bills_every_host_of_replica():
    result = replay_tasks([Task(0, 100, ONE_CPU)], build_group(numOfHosts=3, idleTimeoutSeconds=30))
    assert (result.cold_starts, result.cost) == pytest.approx((3, 3 * 140), abs=0.01)


def test_replay_falls_back_when_spot_capacity_is_lost():
    result = replay_tasks(
        [Task(0, 1000, ONE_CPU)],
        build_group("spot", idleTimeoutSeconds=0),
        build_group("on-demand", idleTimeoutSeconds=0),
        prices={"spot": PER_SECOND, "on-demand": 3 * PER_SECOND},
        capacity={"spot": [CapacityStep(200, 0)]},
    )
    assert (result.interrupted_tasks, result.unfinished_tasks) == (1, 0)
    # The unschedulable replacement costs nothing, and the task restarts from its beginning.
    assert result.cost_by_group == pytest.approx({"spot": 320, "on-demand": 3 * 1010}, abs=4)


def test_replay_schedules_waiting_pod_when_capacity_returns():
    result = replay_tasks([Task(0, 5, ONE_CPU)], capacity={"workers": [CapacityStep(0, 0), CapacityStep(5000, 1)]})
    assert (result.wait_seconds.max, result.cost) == pytest.approx((5010, 45), abs=0.01)


@pytest.mark.parametrize("seed", range(3))
def test_replay_cost_equals_its_parts(seed):
    tasks = [task._replace(resources=ONE_CPU) for task in build_random_tasks(seed, 40)]
    result = replay_tasks(tasks)
    work_seconds = sum(task.duration_seconds for task in tasks)
    assert result.cost == pytest.approx(work_seconds + result.idle_cost + result.startup_cost, abs=0.01)


def test_replay_of_workers_only_matches_complete_cluster_decision(monkeypatch):
    groups = [build_group("small"), build_group("large", template=build_template(cpu=4))]
    options = {
        "prices": {"small": 1, "large": 3.5},
        "capacity": {"large": [CapacityStep(300, 0), CapacityStep(700, 5)]},
    }
    expected = replay_tasks(build_random_tasks(0, 60), *groups, **options)
    monkeypatch.setattr(autoscaler, "decide_workers", lambda snapshot: replace(decide_cluster(snapshot), status=None))
    assert replay_tasks(build_random_tasks(0, 60), *groups, **options) == expected


@pytest.mark.parametrize("seed", range(2))
def test_deferred_reconciles_do_not_change_result(seed, monkeypatch):
    groups = [build_group("small", idleTimeoutSeconds=40), build_group("large", template=build_template(cpu=4))]
    actual = replay_tasks(build_random_tasks(seed, 80), *groups)
    monkeypatch.setattr(autoscaler.OperatorAutoscaler, "_compute_debounce_seconds", lambda _: 0.2)
    expected = replay_tasks(build_random_tasks(seed, 80), *groups)
    assert (actual.cost, actual.wait_seconds.mean) == pytest.approx(
        (expected.cost, expected.wait_seconds.mean), rel=0.01
    )
