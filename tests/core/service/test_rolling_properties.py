import math
from collections import Counter

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from rayward.api.policy import ServiceUpgrade
from rayward.core.ray.serve import scale_replicas
from rayward.core.service.rolling_steps import ClusterCapacity, compute_rolling_split, convert_to_steps
from rayward.core.service.traffic_split import StepGoal, TrafficSplit, advance_split
from tests.core.service.manifests import build_incremental_strategy
from tests.core.service.rolling_simulator import RollingSimulator
from tests.core.service.test_properties import pick_cluster
from tests.core.service.test_rolling import IN_CODE, LISTED, NO_SURGE, assert_upgrade_ended

seeded_settings = settings(phases=[Phase.generate], deadline=None, derandomize=True, database=None)


@settings(seeded_settings, max_examples=200)
@given(
    st.integers(1, 100),
    st.integers(1, 3),
    st.integers(0, 100),
    st.integers(0, 100),
    st.lists(st.tuples(*[st.booleans()] * 4), max_size=60),
)
def test_rolling_steps_respect_limits_and_terminate(step_count, replicas_per_step, surge, unavailable, turns):
    unavailable = unavailable if surge else max(unavailable, math.ceil(100 / step_count))
    limits = ServiceUpgrade(max_surge=f"{surge}%", max_unavailable=f"{unavailable}%")
    sizes = {("app", "Model"): step_count * replicas_per_step}
    split, ready = TrafficSplit(0, 100, 0), [step_count, 0]
    for reverses, starts, settled, released in turns + [(False, True, True, True)] * 500:
        if reverses:
            split, ready = TrafficSplit(100 - split.migrated_percent, split[2], split[1]), ready[::-1]
        source, target = (ClusterCapacity(sizes, steps) for steps in ready)
        desired = compute_rolling_split(split, source, target, limits, step_count)
        if desired == split and ready[1] == step_count:
            return
        split = advance_split(split, StepGoal(desired, settled, released))
        steps = [convert_to_steps(percent, step_count) for percent in split[1:]]
        ready = [min(ready[0], steps[0]), min(ready[1] + starts, steps[1])]
        assert sum(steps) <= step_count + math.ceil(surge * step_count / 100)
        replica_count = sum(scale_replicas(sizes["app", "Model"], 100 * count / step_count) for count in ready)
        assert 100 * replica_count >= (100 - unavailable) * sizes["app", "Model"]
    pytest.fail(f"the upgrade stopped at {split}")


@pytest.mark.parametrize("reverts", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["upgrade", "rollback"])
def test_crash_after_any_write_repeats_nothing(reverts):
    def run_history(kill_after):
        simulator = RollingSimulator(2, {"maxSurge": 0, "maxUnavailable": 1})
        start, simulator.writes_until_killed = len(simulator.writes), kill_after
        simulator.upgrade_cluster().run_until(lambda: simulator.count_replicas().get(simulator.pending))
        simulator.upgrade_cluster("a" if reverts else "b").finish_upgrade()
        clusters = simulator.cluster_simulators.values()
        assert (min(simulator.ready_counts), simulator.rejection_count) == (1, 0)
        outcome = (
            [[config.get("target_capacity") for config in cluster.serve.configs] for cluster in clusters],
            [Counter(event.reason for event in cluster.events)["DeletedWorkerPod"] for cluster in clusters],
            simulator.created.index(simulator.active),
        )
        return outcome, len(simulator.writes) - start

    expected, write_count = run_history(None)
    assert write_count > 20
    for kill_after in range(1, write_count):
        assert run_history(kill_after)[0] == expected, kill_after


EDITS = {
    "image": lambda simulator, n: simulator.upgrade_cluster("abc"[n % 3]),
    "limits": lambda simulator, n: simulator.set_upgrade_policy({"maxSurge": n % 2, "maxUnavailable": "25%"}),
    "kill": lambda simulator, n: setattr(simulator, "writes_until_killed", n + 1),
}
DISRUPTIONS = {
    "policy": lambda simulator, n: simulator.set_upgrade_policy([None, {"maxUnavailable": "100%"}, NO_SURGE][n % 3]),
    "strategy": lambda simulator, n: simulator.edit_spec(
        upgradeStrategy=[None, {"type": "None"}, build_incremental_strategy()][n % 3]
    ),
    "suspend": lambda simulator, n: simulator.edit_spec(suspend=n % 3 == 0),
    "delete cluster": lambda simulator, n: pick_cluster(simulator, n) and simulator.remove(pick_cluster(simulator, n)),
    "stall": lambda simulator, n: simulator.unstarted_clusters.add(simulator.pending),
}


def build_histories(transitions):
    steps = st.tuples(st.sampled_from(sorted(transitions)), st.integers(0, 11), st.integers(0, 16))
    return st.lists(steps, min_size=2, max_size=6)


@settings(seeded_settings, max_examples=20)
@given(st.sampled_from([None, LISTED, IN_CODE]), st.booleans(), build_histories(EDITS))
def test_capacity_stays_above_minimum_after_any_edits(config, autoscaled, history):
    simulator = RollingSimulator(4, NO_SURGE, config=config, autoscaled=autoscaled).upgrade_cluster().run_for(8)
    for name, argument, seconds in history:
        EDITS[name](simulator, argument)
        simulator.run_for(seconds)
    simulator.upgrade_cluster("b").run_for(5).finish_upgrade().run_for(2)
    assert_upgrade_ended(simulator, "b")
    assert min(simulator.ready_counts) >= 3


@settings(seeded_settings, max_examples=25)
@given(st.booleans(), build_histories(EDITS | DISRUPTIONS))
def test_service_converges_to_spec_after_any_history(autoscaled, history):
    simulator = RollingSimulator(4, NO_SURGE, autoscaled=autoscaled).upgrade_cluster().run_for(8)
    for name, argument, seconds in history:
        (EDITS | DISRUPTIONS)[name](simulator, argument)
        simulator.run_for(seconds)
    simulator.unstarted_clusters.clear()
    simulator.set_upgrade_policy(NO_SURGE).upgrade_cluster("b", upgradeStrategy=None, suspend=False)
    assert_upgrade_ended(simulator.run_for(10).finish_upgrade().run_for(5), "b")
    write_count, simulator.writes_until_killed = len(simulator.writes), None
    assert simulator.restart_operator().run_for(5).writes[write_count:] == []
