import json

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from rayward.api import kinds
from rayward.api.service import ClusterUpgradeOptions
from rayward.core.service.traffic_split import TrafficSplit, TrafficState, advance_split, compute_incremental_goal
from tests.core.service.manifests import build_incremental_strategy, build_serve_config
from tests.core.service.simulator import ServiceSimulator
from tests.core.service.test_upgrade import IN_CODE, LISTED, WITH_INITIAL, start_service_under_load

STRATEGIES = [
    None,
    build_incremental_strategy(),
    build_incremental_strategy(100, 100, 1),
    build_incremental_strategy(30, 20, 5),
]
CONFIGS = [LISTED, WITH_INITIAL, IN_CODE, build_serve_config(num_replicas=2)]


def get_final_state(simulator):
    serve = simulator.serve_controllers[simulator.active]
    return {
        "cluster": simulator.created.index(simulator.active),
        "made": len(simulator.created),
        "objects": sorted(kind.name for kind, _ in simulator.objects),
        "options": serve.get_deployment()["options"],
        "running": serve.get_deployment()["running"],
        "conditions": [
            (condition.type, condition.status, condition.reason) for condition in simulator.status.conditions
        ],
        "since": [
            simulator.get_condition(condition).last_transition_time for condition in ("Ready", "UpgradeInProgress")
        ],
    }


@pytest.mark.parametrize(
    ("config", "strategy", "back"),
    [
        (IN_CODE, None, False),
        (LISTED, build_incremental_strategy(), False),
        (LISTED, build_incremental_strategy(), True),
    ],
    ids=["upgrade", "incremental", "rollback"],
)
def test_crash_after_any_write_preserves_clusters_and_timers(config, strategy, back):
    def run_history(kill_after):
        simulator = start_service_under_load(config, upgradeStrategy=strategy)
        start, simulator.writes_until_killed = len(simulator.writes), kill_after
        simulator.upgrade_cluster().wait(25)
        simulator.upgrade_cluster("a" if back else "b").wait(34)
        before_the_delay = len(simulator.clusters)
        return (before_the_delay, get_final_state(simulator.wait(62))), len(simulator.writes) - start

    clean, writes = run_history(None)
    assert writes > 20
    for kill_after in range(1, writes):
        assert run_history(kill_after)[0] == clean, kill_after


def pick_cluster(simulator, index):
    return simulator.clusters[index % len(simulator.clusters)] if simulator.clusters else None


def set_load(simulator, replicas):
    if simulator.active in simulator.serve_controllers and simulator.serve_controllers[simulator.active].has_routes:
        simulator.serve_controllers[simulator.active].set_load(replicas)


TRANSITIONS = {
    "image": lambda simulator, n: simulator.upgrade_cluster("abc"[n % 3]),
    "config": lambda simulator, n: simulator.edit_spec(
        serveConfigV2=[*CONFIGS, build_serve_config("broken:app"), "["][n % 6]
    ),
    "strategy": lambda simulator, n: simulator.edit_spec(upgradeStrategy=[*STRATEGIES, {"type": "None"}][n % 5]),
    "suspend": lambda simulator, n: simulator.edit_spec(suspend=n % 3 == 0),
    "load": set_load,
    "lose head": lambda simulator, n: simulator.kill_head(pick_cluster(simulator, n)),
    "delete cluster": lambda simulator, n: pick_cluster(simulator, n) and simulator.remove(pick_cluster(simulator, n)),
    "kill": lambda simulator, n: setattr(simulator, "writes_until_killed", n + 1),
    "passes": lambda simulator, n: [simulator.run_step() for _ in range(n)],
    "wait": lambda simulator, n: simulator.wait(n * 4),
}


@settings(phases=[Phase.generate], max_examples=120, deadline=None, derandomize=True, database=None)
@given(
    st.sampled_from(STRATEGIES),
    st.sampled_from(CONFIGS),
    st.lists(
        st.tuples(st.sampled_from(sorted(TRANSITIONS)), st.integers(0, 11), st.integers(0, 8)), min_size=3, max_size=12
    ),
)
def test_service_converges_to_spec_after_any_history(strategy, config, moves):
    simulator = ServiceSimulator(upgradeStrategy=strategy, serveConfigV2=config).run_until_stable()
    for move, argument, passes in moves:
        TRANSITIONS[move](simulator, argument)
        for _ in range(passes):
            simulator.run_step()
    simulator.upgrade_cluster("b", upgradeStrategy=strategy, serveConfigV2=LISTED, suspend=False).wait(1000)
    active, serve = simulator.active, simulator.serve_controllers[simulator.active]
    assert (simulator.clusters, simulator.get_traffic(), simulator.status.service_status) == (
        [active],
        {active: 100},
        "Running",
    )
    assert simulator.get_cluster()["spec"]["headGroupSpec"]["template"]["spec"]["containers"][0]["image"].endswith("-b")
    assert serve.configs[-1] == json.loads(LISTED)
    assert len(simulator.list_names(kinds.SECRET)) == 3
    writes = len(simulator.writes)
    assert simulator.restart_operator().wait(1000).writes[writes:] == []


@settings(max_examples=200, deadline=None, derandomize=True, database=None)
@given(st.integers(1, 100), st.integers(1, 100), st.lists(st.tuples(*[st.booleans()] * 4), max_size=60))
def test_traffic_steps_respect_capacity_and_surge_and_terminate(surge, step, turns):
    steps = ClusterUpgradeOptions(max_surge_percent=surge, step_size_percent=min(step, surge), interval_seconds=1)
    split = TrafficSplit(0, 100, surge)
    for turn_round, resized, ready, settled in turns + [(False, True, True, True)] * 300:
        if turn_round:
            split = TrafficSplit(100 - split.migrated_percent, split.target_capacity, split.source_capacity)
        after = advance_split(
            split, compute_incremental_goal(split, TrafficState(True, resized, True, ready, settled), steps)
        )
        assert after.migrated_percent <= after.target_capacity and 100 - after.migrated_percent <= after.source_capacity
        assert after.source_capacity + after.target_capacity <= 100 + surge
        assert (
            0
            <= after.migrated_percent - split.migrated_percent
            <= (steps.step_size_percent if ready and settled else 0)
        )
        split = after
    assert split.migrated_percent == 100
