import json

import pytest

from rayward.api import kinds, well_known
from rayward.core.service.rolling_record import ROLLING_UPGRADE
from rayward.core.service.shared_endpoints import compute_endpoint_counts
from tests.core.service.manifests import build_serve_config
from tests.core.service.rolling_simulator import RollingSimulator

NO_SURGE = {"maxSurge": 0, "maxUnavailable": "25%"}
OUTAGE = {"maxUnavailable": "100%"}
LISTED = build_serve_config(autoscaling_config={"min_replicas": 1, "max_replicas": 20})
IN_CODE = build_serve_config("elastic:app")


def list_messages(simulator, reason):
    return [event.message for event in simulator.events if event.reason == reason]


def assert_traffic_targets_have_replicas(simulator):
    for traffic, replica_counts in simulator.traffic_samples[-len(simulator.ready_counts) :]:
        assert traffic and all(replica_counts[name] for name in traffic)


def assert_upgrade_ended(simulator, image):
    cluster = simulator.get_cluster()
    assert cluster["spec"]["headGroupSpec"]["template"]["spec"]["containers"][0]["image"].endswith(image)
    assert not cluster["metadata"]["annotations"].keys() & {ROLLING_UPGRADE, well_known.UPGRADE_SIZES}
    assert simulator.count_replicas() == {simulator.active: simulator.replica_count}
    selector = simulator.objects[kinds.SERVICE, "shop-serve-svc"]["spec"]["selector"]
    assert selector == {well_known.CLUSTER: simulator.active, well_known.SERVE: "true"}
    assert simulator.get_condition("UpgradeBlocked") is None


@pytest.mark.parametrize(
    "options",
    [{}, {"slot_count": 3}, {"host_count": 2}, {"autoscaled": True}, {"autoscaled": True, "config": LISTED}],
    ids=["fixed", "several replicas per worker", "multi-host", "cluster autoscaler", "both autoscalers"],
)
def test_rolling_upgrade_needs_one_head_and_keeps_minimum_capacity(options):
    simulator = RollingSimulator(4, NO_SURGE, **options)
    service_uid = simulator.objects[kinds.SERVICE, "shop-serve-svc"]["metadata"]["uid"]
    simulator.upgrade_cluster().finish_upgrade()
    assert_upgrade_ended(simulator, "b")
    assert_traffic_targets_have_replicas(simulator)
    assert (min(simulator.ready_counts), simulator.rejection_count) == (simulator.replica_count * 3 // 4, 0)
    assert simulator.objects[kinds.SERVICE, "shop-serve-svc"]["metadata"]["uid"] == service_uid
    assert not [event for event in simulator.events if event.warning]


def test_traffic_follows_capacity_in_each_step():
    simulator = RollingSimulator(4, NO_SURGE).upgrade_cluster().finish_upgrade()
    shares = {
        (tuple(replica_counts.values()), round(traffic.get(simulator.active, 0)))
        for traffic, replica_counts in simulator.traffic_samples
    }
    assert {((3, 0), 0), ((3, 1), 25), ((2, 1), 33), ((2, 2), 50), ((1, 2), 67), ((0, 3), 100)} <= shares


@pytest.mark.parametrize(
    ("proxy_counts", "percent", "expected"),
    [
        ((3, 1), 25, (3, 1)),
        ((3, 3), 25, (3, 1)),
        ((2, 8), 50, (2, 2)),
        ((1, 1), 25, (1, 0)),
        ((1, 1), 50, (1, 1)),
        ((1, 1), 75, (0, 1)),
        ((2, 0), 50, (2, 0)),
        ((2, 1), 0, (2, 0)),
        ((2, 0), 100, (0, 0)),
    ],
)
def test_endpoint_counts_approximate_traffic_share(proxy_counts, percent, expected):
    assert compute_endpoint_counts(*proxy_counts, percent) == expected


def test_surge_keeps_full_capacity_when_nothing_may_be_unavailable():
    simulator = RollingSimulator(4, {"maxSurge": 1, "maxUnavailable": 0}, spare_pods=5)
    simulator.upgrade_cluster().finish_upgrade()
    assert (min(simulator.ready_counts), max(simulator.pod_counts)) == (4, 7)


def test_upgrade_completes_when_surge_has_no_capacity():
    simulator = RollingSimulator(4, {}).upgrade_cluster().finish_upgrade()
    assert_upgrade_ended(simulator, "b")
    assert min(simulator.ready_counts) == 3


@pytest.mark.parametrize("config", [LISTED, IN_CODE], ids=["in the config", "in the code"])
@pytest.mark.parametrize("image", ["a", "b"], ids=["rollback", "upgrade"])
def test_serve_autoscaler_is_paused_without_restart_and_resumed(config, image):
    simulator = RollingSimulator(4, NO_SURGE, config=config).upgrade_cluster()
    simulator.run_until(lambda: simulator.count_replicas().get(simulator.pending) == 2)
    assert [model.restarts for model in simulator.serve_controllers.values()] == [0, 0]
    simulator.upgrade_cluster(image).finish_upgrade().run_for(35)
    assert_upgrade_ended(simulator, image)
    autoscaling = simulator.serve_controllers[simulator.active].get_deployment()["options"]["autoscaling_config"]
    assert (autoscaling["min_replicas"], autoscaling["max_replicas"]) == (1, 20 if config == LISTED else 8)
    assert min(simulator.ready_counts) == 3


@pytest.mark.parametrize("replica_count", [0, 1, 3])
def test_reverted_spec_runs_steps_backwards(replica_count):
    simulator = RollingSimulator(4, NO_SURGE).upgrade_cluster()
    old = simulator.active
    simulator.run_until(
        lambda: simulator.count_replicas() == {old: 3 - replica_count, simulator.pending: replica_count}
    )
    simulator.upgrade_cluster("a").run_for(1)
    assert simulator.get_status_and_reason("RollbackInProgress") == ("True", "DesiredClusterSpecChanged")
    assert_upgrade_ended(simulator.finish_upgrade(), "a")
    assert_traffic_targets_have_replicas(simulator)
    assert (simulator.active, min(simulator.ready_counts), simulator.rejection_count) == (old, 3, 0)


def test_failed_first_step_returns_capacity_and_is_retried_after_edit():
    simulator = RollingSimulator(4, NO_SURGE)
    old, simulator.on_serve_start = simulator.active, lambda model: setattr(model, "replica_error", "CUDA error")
    simulator.upgrade_cluster().run_for(40)
    condition = simulator.get_condition("UpgradeBlocked")
    assert (condition.status, condition.reason) == ("True", "FirstStepFailed") and "CUDA error" in condition.message
    assert simulator.count_replicas() == {old: 4, simulator.pending: 0} and simulator.get_traffic() == {old: 100}
    assert simulator.get_condition("RollbackInProgress") is None
    write_count = len(simulator.writes)
    assert simulator.restart_operator().run_for(20).writes[write_count:] == []
    assert sum("CUDA error" in message for message in list_messages(simulator, "FirstStepFailed")) == 1

    simulator.serve_controllers[simulator.pending].replica_error = ""
    simulator.edit_spec(serveConfigV2=build_serve_config(num_replicas=4, user_config={"fixed": True}))
    assert_upgrade_ended(simulator.finish_upgrade(), "b")
    assert (min(simulator.ready_counts), len(simulator.created)) == (3, 2)


@pytest.mark.parametrize("image", ["a", "c"])
def test_first_step_times_out_when_workers_do_not_start(image):
    simulator = RollingSimulator(4, NO_SURGE | {"progressDeadlineSeconds": 20}).upgrade_cluster().run_for(1)
    simulator.unstarted_clusters.add(simulator.pending)
    simulator.run_for(40)
    assert "progressDeadlineSeconds (20)" in simulator.get_condition("UpgradeInProgress").message
    assert simulator.count_ready_replicas() == 4
    assert_upgrade_ended(simulator.upgrade_cluster(image).run_for(5).finish_upgrade(), image)


def test_import_error_costs_no_capacity():
    simulator = RollingSimulator(4, NO_SURGE).upgrade_cluster(serveConfigV2=build_serve_config("broken:app"))
    assert "No module named" in simulator.run_for(20).get_condition("UpgradeInProgress").message
    assert (min(simulator.ready_counts), max(simulator.pod_counts)) == (4, 6)


@pytest.mark.parametrize(("workers", "percent"), [(1, 100), (2, 50), (3, 34)])
def test_upgrade_waits_and_names_limit_when_one_step_is_too_large(workers, percent):
    simulator = RollingSimulator(workers, NO_SURGE).upgrade_cluster().run_for(15)
    (message,) = list_messages(simulator, "StepTooLarge")
    assert f"raise maxUnavailable to {percent}%" in message and min(simulator.ready_counts) == workers
    simulator.set_upgrade_policy({"maxSurge": 0, "maxUnavailable": f"{percent}%"}).finish_upgrade()
    assert min(simulator.ready_counts) == workers - 1


@pytest.mark.parametrize("spare_pods", [0, 1])
def test_outage_replaces_single_replica_and_keeps_services(spare_pods):
    simulator = RollingSimulator(1, OUTAGE, spare_pods=spare_pods)
    keys = [(kinds.SERVICE, "shop-serve-svc"), (kinds.SERVICE, "shop-head-svc")]
    uids = [simulator.objects[key]["metadata"]["uid"] for key in keys]
    assert_upgrade_ended(simulator.upgrade_cluster().finish_upgrade().run_for(2), "b")
    assert [simulator.objects[key]["metadata"]["uid"] for key in keys] == uids


def test_failed_replacement_returns_capacity_after_outage():
    simulator = RollingSimulator(1, OUTAGE)
    old, simulator.on_serve_start = simulator.active, lambda model: setattr(model, "replica_error", "CUDA error")
    simulator.upgrade_cluster().run_for(40)
    assert (simulator.count_replicas()[old], simulator.get_traffic()) == (1, {old: 100})


def test_upgrade_waits_when_second_head_has_no_capacity():
    simulator = RollingSimulator(4, NO_SURGE, spare_pods=0).upgrade_cluster().run_for(15)
    (message,) = list_messages(simulator, "InsufficientCapacity")
    assert "no capacity for the head" in message and min(simulator.ready_counts) == 4


@pytest.mark.parametrize("spare_pods", [1, 2])
def test_blocked_default_upgrade_names_policy_once_and_continues_under_it(spare_pods):
    simulator = RollingSimulator(4, spare_pods=spare_pods).upgrade_cluster().run_for(15)
    simulator.restart_operator().run_for(15)
    (message,) = list_messages(simulator, "InsufficientCapacity")
    assert "RayPolicy" in message and "serviceUpgrade" in message and "exceeded quota" in message
    assert "serviceUpgrade" in simulator.get_condition("UpgradeInProgress").message
    assert_upgrade_ended(simulator.set_upgrade_policy(NO_SURGE).finish_upgrade(), "b")
    assert min(simulator.ready_counts) == 3


def test_upgrade_keeps_its_limits_when_policy_is_deleted():
    simulator = RollingSimulator(4, NO_SURGE).upgrade_cluster()
    simulator.run_until(lambda: simulator.count_replicas().get(simulator.pending))
    assert_upgrade_ended(simulator.set_upgrade_policy(None).finish_upgrade(), "b")
    assert min(simulator.ready_counts) == 3


def test_last_step_waits_for_requests_in_flight():
    simulator = RollingSimulator(2, {"maxSurge": 0, "maxUnavailable": 1}).upgrade_cluster()
    old = simulator.serve_controllers[simulator.active]
    simulator.run_until(lambda: old.target_capacity == 50)
    old.in_flight = 1
    simulator.run_for(30)
    assert (old.target_capacity, simulator.get_traffic()) == (50, {simulator.pending: 100})
    old.in_flight = 0
    assert_upgrade_ended(simulator.finish_upgrade(), "b")


def test_undecodable_record_pauses_upgrade():
    simulator = RollingSimulator(4, NO_SURGE).upgrade_cluster()
    simulator.run_until(lambda: simulator.count_replicas().get(simulator.pending)).run_for(1)
    annotations = simulator.get_cluster(simulator.pending)["metadata"]["annotations"]
    record = annotations[ROLLING_UPGRADE]
    annotations[ROLLING_UPGRADE] = json.dumps(json.loads(record) | {"stepCount": 0})
    assert ROLLING_UPGRADE in simulator.run_for(10).get_condition("RecordsValid").message
    simulator.get_cluster(simulator.pending)["metadata"]["annotations"][ROLLING_UPGRADE] = record
    assert_upgrade_ended(simulator.finish_upgrade(), "b")


def test_steps_are_whole_gangs():
    config = build_serve_config(num_replicas=4, gang_scheduling_config={"gang_size": 2})
    simulator = RollingSimulator(4, NO_SURGE, config=config).upgrade_cluster().run_for(30)
    assert "raise maxUnavailable to 50%" in simulator.get_condition("UpgradeBlocked").message
    simulator.set_upgrade_policy({"maxSurge": 0, "maxUnavailable": "50%"}).finish_upgrade()
    assert_upgrade_ended(simulator, "b")
    assert {count for _, counts in simulator.traffic_samples for count in counts.values()} == {0, 2, 4}
