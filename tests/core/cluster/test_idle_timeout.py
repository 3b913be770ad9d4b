"""The adaptive idle timeout."""

import random

import pytest

from rayward.api.scaling_status import TunedIdleTimeout
from rayward.core.cluster.snapshot import ClusterSnapshot
from rayward.core.ray.state import ResourceDemand
from rayward.core.scaling.idle_history import GAP_BOUNDS_SECONDS, IdleHistory, load_history, record_demand
from rayward.core.scaling.idle_timeout import describe_idle_timeout
from rayward.core.serialization import decode_snapshot, encode_snapshot
from tests.core.cluster.simulator import build_task_demand, start_autoscaling_cluster
from tests.harness.manifests import build_group, build_template

ADAPTIVE = {"scaleDown": {"idleTimeout": "Adaptive"}}


def start_tasks(simulator, startup_seconds, count=1, cpu=1):
    """Make `count` workers busy, after launching them if there are none."""
    if not simulator.list_workers():
        simulator.demand = ResourceDemand(shapes=build_task_demand(count, CPU=cpu))
        simulator.wait(startup_seconds).start_all()
        simulator.joined_at = dict.fromkeys(simulator.list_workers(), simulator.now)
        simulator.demand = ResourceDemand()
    for name in simulator.list_workers():
        simulator.set_busy(name)


def run_periodic_tasks(simulator, startup_seconds, gap_seconds, period_count):
    for _ in range(period_count):
        start_tasks(simulator, startup_seconds)
        simulator.wait(30)
        for name in simulator.list_workers():
            simulator.set_idle(name)
        simulator.wait(gap_seconds)
    return simulator


def describe_timeout(simulator):
    seconds, cause = describe_idle_timeout(simulator.cluster, simulator.cluster.spec.worker_group_specs[0])
    return seconds, cause.reason


def set_used_cpus(simulator, name, cpu_count):
    total = simulator.ray_nodes[name].total
    simulator._set_node(name, state="RUNNING", available={**total, "CPU": total["CPU"] - cpu_count})


@pytest.mark.parametrize(
    ("startup_seconds", "gap_seconds", "expected_seconds"), [(120, 100, 120), (10, 100, 5), (120, 2000, 5)]
)
def test_timeout_covers_gaps_only_when_cold_starts_cost_more(startup_seconds, gap_seconds, expected_seconds):
    simulator = start_autoscaling_cluster(build_group(), policy=ADAPTIVE)
    run_periodic_tasks(simulator, startup_seconds, gap_seconds, 13)
    assert describe_timeout(simulator) == (expected_seconds, "Adaptive")
    assert f"start in {startup_seconds} s" in simulator.status.autoscaler.idle_timeouts[0].message
    assert bool(simulator.list_workers()) == (expected_seconds > gap_seconds)


def test_timeout_is_default_until_enough_gaps_are_measured():
    simulator = run_periodic_tasks(start_autoscaling_cluster(build_group(), policy=ADAPTIVE), 120, 100, 3)
    assert describe_timeout(simulator) == (60, "Adaptive")


@pytest.mark.parametrize("suspend", [False, True])
def test_timeout_and_histogram_survive_restart(suspend):
    simulator = run_periodic_tasks(start_autoscaling_cluster(build_group(), policy=ADAPTIVE), 120, 100, 12)
    if suspend:
        for value in (True, False):
            simulator.edit_spec(suspend=value)
            simulator.run_until_ready()
    expected = simulator.status.autoscaler.idle_timeouts
    write_count = simulator.writes
    simulator.restart_operator().run_until_stable()
    assert (simulator.status.autoscaler.idle_timeouts, simulator.writes) == (expected, write_count)
    assert run_periodic_tasks(simulator, 120, 110, 1).list_workers()
    assert describe_timeout(simulator.wait(11)) == (120, "Adaptive")
    assert simulator.list_workers() == []


@pytest.mark.parametrize(
    ("group_fields", "fields"),
    [({"idleTimeoutSeconds": 60}, {}), ({}, {"autoscalerOptions": {"idleTimeoutSeconds": 60}})],
)
def test_explicit_timeout_is_unaffected_by_policy(group_fields, fields):
    expected, actual = (
        run_periodic_tasks(
            start_autoscaling_cluster(build_group(**group_fields), policy=policy, **fields), 120, 100, 12
        )
        for policy in ({"precedence": 0}, ADAPTIVE)
    )
    assert (actual.events, actual.writes, actual.status) == (expected.events, expected.writes, expected.status)
    assert describe_timeout(actual) == (60, "Explicit")


def test_record_is_removed_with_policy():
    simulator = run_periodic_tasks(start_autoscaling_cluster(build_group(), policy=ADAPTIVE), 120, 100, 12)
    simulator.set_policy(None)
    assert (describe_timeout(simulator.run_until_stable()), simulator.list_workers()) == ((60, "Default"), [])


@pytest.mark.parametrize("group_fields", [{"minReplicas": 2}, {"replicas": 2}])
def test_tuning_adds_no_write_when_cluster_does_not_scale(group_fields):
    expected, actual = (
        run_periodic_tasks(start_autoscaling_cluster(build_group(**group_fields), policy=policy), 0, 15, 30)
        for policy in ({"precedence": 0}, ADAPTIVE)
    )
    assert (actual.writes, len(actual.list_workers())) == (expected.writes, 2)


@pytest.mark.parametrize(("last_cpus", "expected_count"), [(1, 2), (4, 3)])
def test_idle_worker_is_removed_at_once_only_when_its_work_fitted_on_others(last_cpus, expected_count):
    simulator = start_autoscaling_cluster(build_group(template=build_template(cpu=4)), policy=ADAPTIVE)
    start_tasks(simulator, 10, count=3, cpu=4)
    *others, last = simulator.wait(5).list_workers()
    for name in others:
        set_used_cpus(simulator, name, 1)
    set_used_cpus(simulator, last, last_cpus)
    simulator.wait(61).set_idle(last)
    assert len(simulator.wait(1).list_workers()) == expected_count
    assert (simulator.wait(60).list_workers(), simulator.interrupted_workers) == (others, [])


def test_snapshot_with_history_is_serializable():
    snapshot = run_periodic_tasks(start_autoscaling_cluster(build_group(), policy=ADAPTIVE), 10, 20, 2).build_snapshot()
    assert decode_snapshot(encode_snapshot(snapshot), ClusterSnapshot).idle_histories == snapshot.idle_histories


@pytest.mark.parametrize("fields", [{"gap_counts": (1,)}, {"seconds": -5}, {"startup_seconds": (-1,)}])
def test_invalid_record_is_discarded(fields):
    valid = {"group": "g", "seconds": 60, "message": "", "gap_counts": (0,) * (len(GAP_BOUNDS_SECONDS) + 1)}
    assert load_history(TunedIdleTimeout(**valid)).record
    assert load_history(TunedIdleTimeout(**valid | fields)) == IdleHistory()


def test_history_stays_bounded():
    generator, history, now = random.Random(0), IdleHistory(), 0.0
    for _ in range(2000):
        now += generator.expovariate(1 / 200)
        history = record_demand(history, now, generator.randrange(50), generator.randrange(50))
        assert sum(history.gap_counts) <= 1000
    assert record_demand(history, now + 901, 0, 0).gap_starts == {}
