import itertools

import pytest

from rayward.api import kinds
from tests.core.service.manifests import build_incremental_strategy, build_serve_config
from tests.core.service.simulator import START_TIME, ServiceSimulator
from tests.core.service.test_upgrade import (
    IN_CODE,
    LISTED,
    convert_to_kuberay_state,
    limit_replica_capacity,
    start_service_under_load,
)

FOUR_REPLICA_CONFIG = build_serve_config(num_replicas=4)


def get_traffic_split(simulator):
    """The pending cluster's traffic and capacity, and the active one's capacity."""
    pending, active = simulator.status.pending_service_status, simulator.status.active_service_status
    return pending.traffic_routed_percent, pending.target_capacity, active.target_capacity


def record_upgrade_steps(simulator, seconds=200):
    observed = []
    for _ in range(seconds):
        while simulator.run_step():
            observed.append((get_traffic_split(simulator), simulator.now - START_TIME))
        simulator.now += 1
    return [next(group) for _, group in itertools.groupby(observed, key=lambda entry: entry[0])]


def start_upgrade(seconds, **spec):
    return (
        ServiceSimulator(upgradeStrategy=build_incremental_strategy(), serveConfigV2=FOUR_REPLICA_CONFIG, **spec)
        .run_until_stable()
        .upgrade_cluster()
        .wait(seconds)
    )


def test_first_cluster_is_routed_through_gateway():
    simulator = ServiceSimulator(upgradeStrategy=build_incremental_strategy()).run_until_stable()
    assert simulator.get_traffic() == {simulator.active: 100}
    assert sorted(simulator.list_names(kinds.SERVICE)) == sorted(["shop-head-svc", f"{simulator.active}-serve-svc"])
    assert simulator.objects[kinds.GATEWAY, "shop-gateway"]["spec"]["gatewayClassName"] == "mesh"
    assert (get_traffic_split(simulator), simulator.status.num_serve_endpoints) == ((None, None, 100), 1)


def test_upgrade_alternates_capacity_and_traffic_steps():
    simulator = (
        ServiceSimulator(upgradeStrategy=build_incremental_strategy(), serveConfigV2=FOUR_REPLICA_CONFIG)
        .run_until_stable()
        .upgrade_cluster()
    )
    assert record_upgrade_steps(simulator) == [
        ((0, 50, 100), 0),
        ((25, 50, 100), 0),
        ((50, 50, 100), 10),
        ((50, 50, 50), 20),
        ((50, 100, 50), 20),
        ((75, 100, 50), 20),
        ((100, 100, 50), 30),
        ((None, None, 100), 40),
    ]
    assert (simulator.clusters, simulator.get_traffic()) == ([simulator.created[1]], {simulator.created[1]: 100})
    assert "target_capacity" not in simulator.serve_controllers[simulator.active].configs[-1]


def test_rollback_reverses_steps_across_restarts():
    simulator = start_upgrade(25).upgrade_cluster("a")
    assert simulator.run_until_stable().get_status_and_reason("RollbackInProgress") == (
        "True",
        "DesiredClusterSpecChanged",
    )
    assert record_upgrade_steps(simulator.restart_operator(), 100) == [
        ((75, 100, 50), 25),
        ((50, 100, 50), 30),
        ((50, 50, 50), 40),
        ((50, 50, 100), 40),
        ((25, 50, 100), 40),
        ((0, 50, 100), 50),
        ((None, None, 100), 60),
    ]
    assert (simulator.clusters, simulator.get_condition("RollbackInProgress")) == ([simulator.created[0]], None)
    assert len(simulator.objects[kinds.HTTP_ROUTE, "shop-httproute"]["spec"]["rules"][0]["backendRefs"]) == 1


@pytest.mark.parametrize(("image", "created_count"), [("b", 2), ("c", 3)])
def test_rollback_can_be_cancelled_or_followed_by_upgrade(image, created_count):
    simulator = start_upgrade(25).upgrade_cluster("a").wait(10).upgrade_cluster(image).wait(600)
    assert (simulator.clusters, len(simulator.created)) == ([simulator.created[-1]], created_count)


def test_cluster_never_receives_config_of_other_cluster():
    simulator = start_upgrade(25).upgrade_cluster("c", serveConfigV2=build_serve_config(num_replicas=9))
    old, abandoned = (simulator.serve_controllers[name] for name in simulator.created)
    simulator.wait(600)
    assert {
        config["applications"][0]["deployments"][0]["num_replicas"] for config in old.configs + abandoned.configs
    } == {4}


def test_status_reports_gateway_when_it_has_no_controller():
    simulator = ServiceSimulator(upgradeStrategy=build_incremental_strategy())
    simulator.gateway_accepts = False
    assert (
        "Gateway shop-gateway is not Accepted"
        in simulator.run_until_stable().get_condition("UpgradeInProgress").message
    )
    simulator.gateway_accepts = True
    assert (
        simulator.run_until_stable().get_condition("UpgradeInProgress").message
        == f"RayCluster {simulator.active} serves"
    )


def test_traffic_migration_waits_for_route_acceptance():
    simulator = ServiceSimulator(upgradeStrategy=build_incremental_strategy())
    simulator.gateway_accepts = False
    assert simulator.run_until_stable().upgrade_cluster().wait(600).get_traffic() == {simulator.created[0]: 100}
    assert "Gateway shop-gateway is not Accepted" in simulator.get_condition("UpgradeInProgress").message
    assert simulator.upgrade_cluster("a").run_until_stable().clusters == [simulator.created[0]]


@pytest.mark.parametrize("config", [LISTED, IN_CODE])
def test_traffic_step_waits_for_proportional_replicas(config):
    simulator = (
        limit_replica_capacity(start_service_under_load(config, 8, upgradeStrategy=build_incremental_strategy()), 4)
        .upgrade_cluster()
        .wait(600)
    )
    assert get_traffic_split(simulator) == (50, 100, 50)
    assert "has 4 of 8 replicas" in simulator.get_condition("UpgradeInProgress").message


def test_rollback_prescales_old_cluster():
    simulator = (
        start_service_under_load(LISTED, 8, upgradeStrategy=build_incremental_strategy())
        .upgrade_cluster()
        .wait(25)
        .upgrade_cluster("a")
        .wait(40)
    )
    assert (simulator.pending, simulator.serve_controllers[simulator.created[0]].get_deployment()["running"]) == ("", 8)


@pytest.mark.parametrize("side", [0, 1])
def test_traffic_moves_immediately_when_cluster_fails(side):
    simulator = start_upgrade(15)
    simulator.unhealthy_proxies.add(simulator.created[side])
    assert simulator.run_until_stable().get_traffic() == {simulator.created[1 - side]: 100}
    assert simulator.serve_controllers[simulator.created[1 - side]].get_deployment()["running"] == 4


def test_user_target_capacity_is_scaled_and_preserved():
    config = FOUR_REPLICA_CONFIG.replace("{", '{"target_capacity": 50,', 1)
    simulator = (
        ServiceSimulator(upgradeStrategy=build_incremental_strategy(), serveConfigV2=config)
        .run_until_stable()
        .upgrade_cluster()
        .wait(600)
    )
    assert [config["target_capacity"] for config in simulator.serve_controllers[simulator.active].configs] == [25, 50]


def test_kuberay_upgrade_continues_with_old_cluster_config():
    simulator = start_upgrade(15).edit_spec(serveConfigV2=build_serve_config(num_replicas=6)).run_until_stable()
    old = simulator.serve_controllers[simulator.active]
    convert_to_kuberay_state(simulator).wait(30)
    assert (simulator.active, old.restarts, old.get_deployment()["running"]) == (simulator.created[1], 0, 2)


def test_strategy_change_preserves_existing_routes():
    simulator = (
        ServiceSimulator().run_until_stable().upgrade_cluster(upgradeStrategy=build_incremental_strategy()).wait(600)
    )
    assert (
        simulator.objects[kinds.SERVICE, "shop-serve-svc"]["spec"]["selector"]["ray.io/cluster"] == simulator.created[1]
    )
    assert simulator.upgrade_cluster("c", upgradeStrategy=None).wait(600).get_traffic() == {simulator.created[2]: 100}
