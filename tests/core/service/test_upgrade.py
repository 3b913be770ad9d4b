import json

import pytest

from rayward.api import kinds
from rayward.core.ray.serve import ServeApplication, ServeDeployment
from rayward.core.service.desired_config import HOLD_SECONDS
from rayward.core.service.prescaling import count_running_replicas
from rayward.core.settings import Settings
from tests.core.service.manifests import build_cluster_spec, build_serve_config
from tests.core.service.simulator import ServiceSimulator

LISTED = build_serve_config(autoscaling_config={"min_replicas": 1, "max_replicas": 8})
WITH_INITIAL = build_serve_config(autoscaling_config={"min_replicas": 1, "initial_replicas": 2, "max_replicas": 8})
IN_CODE = build_serve_config("elastic:app")


def start_service_under_load(config=LISTED, replicas=5, **spec):
    simulator = ServiceSimulator(serveConfigV2=config, **spec).run_until_stable()
    simulator.serve_controllers[simulator.active].set_load(replicas)
    return simulator.run_until_stable()


def limit_replica_capacity(simulator, replica_capacity):
    simulator.on_serve_start = lambda model: setattr(model, "replica_capacity", replica_capacity)
    return simulator


@pytest.mark.parametrize("config", [LISTED, WITH_INITIAL, IN_CODE])
def test_upgrade_prescales_before_promotion_and_restores_min_replicas(config):
    simulator = limit_replica_capacity(start_service_under_load(config), 3).upgrade_cluster().wait(3600)
    old, new = simulator.active, simulator.serve_controllers[simulator.pending]
    assert simulator.get_traffic() == {old: 100}
    assert "Model of app has 3 of 5 replicas" in simulator.get_condition("UpgradeInProgress").message
    assert "'GPU': 1" in simulator.get_condition("UpgradeInProgress").message
    new.replica_capacity = 8
    assert simulator.run_until_stable().get_traffic() == {simulator.created[1]: 100}
    restarts = new.restarts
    assert (
        simulator.wait(HOLD_SECONDS - 1)
        .serve_controllers[simulator.active]
        .get_deployment()["options"]["autoscaling_config"]["min_replicas"]
        == 5
    )
    deployment = simulator.wait(1).serve_controllers[simulator.active].get_deployment()
    assert (deployment["options"]["autoscaling_config"]["min_replicas"], deployment["running"]) == (1, 5)
    assert new.restarts == restarts


def test_explicit_autoscaling_config_is_restored_exactly():
    simulator = start_service_under_load().upgrade_cluster().wait(61)
    assert simulator.serve_controllers[simulator.active].configs[-1] == json.loads(LISTED)


def test_overrides_survive_config_edit_and_are_dropped_when_code_changes():
    simulator = start_service_under_load(IN_CODE).upgrade_cluster().wait(61)
    serve = simulator.serve_controllers[simulator.active]
    restarts = serve.restarts
    simulator.edit_spec(serveConfigV2=build_serve_config("elastic:app", user_config={"price": 4})).run_until_stable()
    assert (serve.restarts, serve.get_deployment()["options"]["autoscaling_config"]["downscale_delay_s"]) == (
        restarts,
        7,
    )
    simulator.edit_spec(serveConfigV2=build_serve_config("fixed:app")).run_until_stable()
    assert serve.get_deployment()["options"] == {"num_replicas": 1}


@pytest.mark.parametrize(
    ("config", "replicas"),
    [
        (build_serve_config(autoscaling_config={"min_replicas": 1, "max_replicas": 3}), 3),
        (build_serve_config(autoscaling_config={"min_replicas": 6, "max_replicas": 8}), 6),
        (build_serve_config(num_replicas=2), 2),
        (build_serve_config("fixed:app"), 1),
    ],
)
def test_prescaling_is_bounded_by_new_config(config, replicas):
    simulator = start_service_under_load().upgrade_cluster(serveConfigV2=config).run_until_stable()
    assert (simulator.active, simulator.serve_controllers[simulator.active].get_deployment()["running"]) == (
        simulator.created[1],
        replicas,
    )


def test_prescaling_tracks_old_cluster_load():
    simulator = limit_replica_capacity(start_service_under_load(), 3).upgrade_cluster().run_until_stable()
    simulator.serve_controllers[simulator.active].set_load(2)
    assert simulator.run_until_stable().active == simulator.created[1]


def test_new_cluster_starts_with_old_cluster_worker_count():
    simulator = ServiceSimulator().run_until_stable()
    simulator.get_cluster()["spec"]["workerGroupSpecs"][0]["replicas"] = 7
    assert simulator.upgrade_cluster().run_until_stable().get_cluster()["spec"]["workerGroupSpecs"][0]["replicas"] == 2


def test_status_includes_raycluster_condition_message():
    simulator = limit_replica_capacity(start_service_under_load(), 3).upgrade_cluster().run_until_stable()
    limited = {"type": "ScalingLimited", "status": "True", "reason": "MaxReplicas", "message": "gpu is at maxReplicas"}
    simulator.get_cluster(simulator.pending)["status"] = {
        "conditions": [limited | {"lastTransitionTime": "2027-01-01T00:00:00Z"}]
    }
    assert "gpu is at maxReplicas" in simulator.run_until_stable().get_condition("UpgradeInProgress").message


def test_upgrade_waits_one_minute_when_old_cluster_is_unreachable():
    simulator = start_service_under_load()
    old = simulator.active
    simulator.unreadable.add(old)
    assert simulator.upgrade_cluster().wait(59).restart_operator().run_until_stable().get_status_and_reason(
        "ApplicationsReady"
    ) == ("False", "LoadUnknown")
    assert simulator.wait(1).active != old


def test_upgrade_skips_prescaling_when_old_cluster_is_down():
    simulator = limit_replica_capacity(start_service_under_load(), 1).upgrade_cluster().run_until_stable()
    simulator.unhealthy_proxies.add(simulator.active)
    assert simulator.run_until_stable().active == simulator.created[1]


def test_old_cluster_keeps_serving_when_new_cluster_fails():
    simulator = (
        ServiceSimulator().run_until_stable().upgrade_cluster(serveConfigV2=build_serve_config("broken:app")).wait(3600)
    )
    old = simulator.created[0]
    assert simulator.get_traffic() == {old: 100}
    assert "No module named 'broken'" in simulator.get_condition("UpgradeInProgress").message
    assert [event.reason for event in simulator.events if event.warning] == ["ApplicationFailed"]
    simulator.kill_head(old).run_until_stable()
    assert simulator.serve_controllers[old].configs == [json.loads(build_serve_config())]


@pytest.mark.parametrize(("image", "created_count", "serving"), [("a", 2, 0), ("c", 3, 2)])
def test_pending_cluster_is_deleted_immediately_when_spec_changes(image, created_count, serving):
    simulator = limit_replica_capacity(ServiceSimulator().run_until_stable(), 0).upgrade_cluster().run_until_stable()
    limit_replica_capacity(simulator, 9).upgrade_cluster(image).run_until_stable()
    assert (len(simulator.created), simulator.active) == (created_count, simulator.created[serving])
    assert simulator.created[1] not in simulator.clusters


@pytest.mark.parametrize(("strategy", "settings"), [({"type": "None"}, None), (None, Settings(zero_downtime=False))])
def test_strategy_none_applies_only_serve_config(strategy, settings):
    simulator = ServiceSimulator(settings, upgradeStrategy=strategy).run_until_stable()
    before = repr(simulator.get_cluster())
    simulator.upgrade_cluster(serveConfigV2=build_serve_config(num_replicas=2)).run_until_stable()
    assert (
        repr(simulator.get_cluster()),
        simulator.serve_controllers[simulator.active].get_deployment()["running"],
    ) == (before, 2)
    assert "upgradeStrategy" in simulator.get_condition("UpgradeInProgress").message


def test_strategy_none_replaces_first_cluster_when_it_never_served():
    simulator = ServiceSimulator(upgradeStrategy={"type": "None"})
    simulator.heads_start = False
    assert simulator.run_until_stable().upgrade_cluster().run_until_stable().clusters == [simulator.created[1]]


@pytest.mark.parametrize(
    ("delay", "request_seconds", "gone_after"),
    [(None, 0, 60), (10, 0, 10), (None, 120, 120), (None, 9999, 360), (0, 5, 5)],
)
def test_old_cluster_is_deleted_after_delay_and_drain(delay, request_seconds, gone_after):
    simulator = ServiceSimulator(rayClusterDeletionDelaySeconds=delay).run_until_stable()
    old = simulator.serve_controllers[simulator.active]
    old.in_flight = int(request_seconds > 0)
    simulator.upgrade_cluster().wait(gone_after / 2).restart_operator().wait(gone_after / 2 - 1)
    assert len(simulator.clusters) == 2
    assert "will be deleted when its requests have ended" in simulator.get_condition("UpgradeInProgress").message
    simulator.now += 1
    old.in_flight = int(request_seconds > gone_after)
    assert (simulator.run_until_stable().clusters, len(old.jobs)) == ([simulator.active], 1)


@pytest.mark.parametrize("fault", ["unreadable", "failed"])
def test_drain_waits_for_timeout_when_requests_cannot_be_counted(fault):
    simulator = ServiceSimulator().run_until_stable().upgrade_cluster().run_until_stable()
    old = simulator.created[0]
    if fault == "unreadable":
        simulator.unreadable.add(old)
    for job in simulator.serve_controllers[old].jobs.values():
        job |= {"status": "FAILED", "message": "python: not found"}
    assert old in simulator.wait(359).clusters
    assert ("python: not found" in simulator.get_condition("UpgradeInProgress").message) == (fault == "failed")
    assert old not in simulator.wait(1).clusters


def test_drain_runs_no_job_when_timeout_is_zero():
    simulator = ServiceSimulator().run_until_stable()
    simulator.drain_seconds, old = 0, simulator.serve_controllers[simulator.active]
    assert (simulator.upgrade_cluster().wait(60).clusters, old.jobs) == ([simulator.active], {})


def test_old_cluster_retains_replicas_while_draining():
    simulator = start_service_under_load()
    old = simulator.serve_controllers[simulator.active]
    simulator.upgrade_cluster().run_until_stable()
    assert (old.set_load(0).get_deployment()["running"], old.restarts) == (5, 0)


def convert_to_kuberay_state(simulator, *, observed=True):
    """Give the clusters KubeRay's annotations, remove Rayward's records and Secrets, and restart the operator."""
    for name in simulator.clusters:
        simulator.get_cluster(name)["metadata"]["annotations"] = {
            "ray.io/hash-without-replicas-and-workers-to-delete": "0123456789ABCDEFGHIJKLMNOPQRSTUV",
            "ray.io/num-worker-groups": "1",
            "ray.io/kuberay-version": "v1.7.0",
        }
        simulator.get_cluster(name)["spec"].pop("authOptions")
    simulator.store.objects = {key: obj for key, obj in simulator.store.objects.items() if key[0] != kinds.SECRET}
    simulator.manifest["metadata"]["generation"] += not observed
    return simulator.restart_operator()


@pytest.mark.parametrize("observed", [True, False])
def test_adoption_preserves_cluster_and_manual_replicas(observed):
    simulator = convert_to_kuberay_state(start_service_under_load(), observed=observed)
    simulator.get_cluster()["spec"]["workerGroupSpecs"][0] |= {"replicas": 9, "maxReplicas": 9}
    before = repr(simulator.get_cluster()["spec"])
    serve = simulator.wait(600).serve_controllers[simulator.active]
    assert (len(simulator.created), repr(simulator.get_cluster()["spec"])) == (1, before)
    assert (serve.restarts, serve.get_deployment()["running"]) == (0, 5)
    assert not simulator.get_cluster()["metadata"]["annotations"]["ray.io/kuberay-version"].startswith("v")
    assert simulator.upgrade_cluster().run_until_stable().get_cluster()["spec"]["authOptions"] == {"mode": "disabled"}


def test_adoption_ignores_webhook_mutations():
    simulator = convert_to_kuberay_state(ServiceSimulator().run_until_stable())
    simulator.get_cluster()["spec"]["headGroupSpec"]["template"]["spec"]["nodeSelector"] = {"flavor": "spot"}
    assert len(simulator.run_until_stable().created) == 1


def test_adoption_applies_edit_made_during_operator_downtime():
    assert (
        len(
            convert_to_kuberay_state(ServiceSimulator().run_until_stable()).upgrade_cluster().run_until_stable().created
        )
        == 2
    )


@pytest.mark.parametrize("is_from_kuberay", [False, True])
def test_service_is_managed_when_running_config_has_ignored_key(monkeypatch, is_from_kuberay):
    with monkeypatch.context() as earlier_operator:
        earlier_operator.setattr("rayward.api.validation.service._validate_serve_config", lambda text: ())
        simulator = ServiceSimulator(serveConfigV2=build_serve_config(num_gpus=1)).run_until_stable()
    if is_from_kuberay:
        convert_to_kuberay_state(simulator)
    simulator.wait(60).upgrade_cluster().wait(600)
    assert (len(simulator.created), simulator.get_traffic()) == (2, {simulator.created[-1]: 100})
    assert "num_gpus" in simulator.get_condition("SpecValid").message
    simulator.upgrade_cluster("c", serveConfigV2=build_serve_config(num_gpus=2)).wait(600)
    assert len(simulator.created) == 2


def test_adoption_completes_kuberay_upgrade():
    simulator = convert_to_kuberay_state(
        limit_replica_capacity(ServiceSimulator().run_until_stable(), 0).upgrade_cluster().run_until_stable()
    )
    simulator.serve_controllers[simulator.pending].replica_capacity = 1
    assert (simulator.wait(61).clusters, len(simulator.created)) == ([simulator.created[1]], 2)


def test_adoption_preserves_unrecorded_kuberay_promotion():
    simulator = convert_to_kuberay_state(
        limit_replica_capacity(ServiceSimulator().run_until_stable(), 0).upgrade_cluster().run_until_stable()
    )
    simulator.objects[kinds.SERVICE, "shop-serve-svc"]["spec"]["selector"]["ray.io/cluster"] = simulator.pending
    assert simulator.run_until_stable().get_traffic() == {simulator.created[1]: 100}


def test_adoption_preserves_kuberay_token():
    simulator = ServiceSimulator(rayClusterConfig=build_cluster_spec(authOptions={"mode": "token"})).run_until_stable()
    secret = simulator.objects[kinds.SECRET, simulator.active]
    convert_to_kuberay_state(simulator).get_cluster()["spec"]["authOptions"] = {"mode": "token"}
    secret["metadata"]["ownerReferences"][0]["uid"] = simulator.get_cluster()["metadata"]["uid"]
    simulator.store.objects[kinds.SECRET, simulator.active] = secret
    simulator.run_until_stable().upgrade_cluster().run_until_stable()
    assert (simulator.active, simulator.objects[kinds.SECRET, simulator.active]["data"]) == (
        simulator.created[1],
        secret["data"],
    )


def test_prescaling_compensates_for_user_target_capacity():
    running = {"app": ServeApplication(deployments={"model": ServeDeployment(running=3)})}
    assert count_running_replicas(running, {"target_capacity": 50}) == {"app": {"model": 6}}
    assert count_running_replicas(running, {}) == {"app": {"model": 3}}
