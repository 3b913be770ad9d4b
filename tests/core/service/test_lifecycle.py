import base64

import pytest

from rayward.api import kinds
from rayward.core.plan import ActionFailure
from rayward.core.settings import Settings
from tests.core.service.manifests import build_cluster_spec, build_group, build_incremental_strategy, build_serve_config
from tests.core.service.simulator import ServiceSimulator


def get_token(simulator, secret):
    return base64.b64decode(simulator.objects[kinds.SECRET, secret]["data"]["auth_token"])


def test_new_service_gets_cluster_and_address_before_traffic():
    simulator = ServiceSimulator(annotations={"team": "shop", "kubectl.kubernetes.io/last-applied-configuration": "{}"})
    simulator.heads_start = False
    assert simulator.run_until_stable().clusters == [simulator.pending]
    assert (
        simulator.get_status_and_reason("Ready")
        == simulator.get_status_and_reason("UpgradeInProgress")
        == ("False", "Initializing")
    )
    assert simulator.list_names(kinds.SERVICE) == ["shop-serve-svc"]
    assert simulator.objects[kinds.SERVICE, "shop-serve-svc"]["spec"]["selector"]["ray.io/cluster"] == ""
    simulator.heads_start = True
    assert simulator.run_until_stable().get_traffic() == {simulator.active: 100}
    assert sorted(simulator.list_names(kinds.SERVICE)) == ["shop-head-svc", "shop-serve-svc"]
    assert (simulator.status.service_status, simulator.status.num_serve_endpoints) == ("Running", 1)
    assert simulator.get_status_and_reason("Ready") == ("True", "NonZeroServeEndpoints")
    assert simulator.get_status_and_reason("UpgradeInProgress") == ("False", "NoPendingCluster")
    assert simulator.status.active_service_status.application_statuses["app"].status == "RUNNING"
    annotations = simulator.get_cluster()["metadata"]["annotations"]
    assert annotations["team"] == "shop"
    assert "kubectl.kubernetes.io/last-applied-configuration" not in annotations


def test_stable_service_is_not_written_after_restart():
    simulator = ServiceSimulator().run_until_stable()
    writes = len(simulator.writes)
    assert simulator.wait(3600).restart_operator().wait(3600).writes[writes:] == []
    assert len(simulator.serve_controllers[simulator.active].configs) == 1


def test_config_change_is_applied_without_patching_raycluster():
    simulator = ServiceSimulator().run_until_stable()
    before = repr(simulator.get_cluster())
    simulator.edit_spec(serveConfigV2=build_serve_config(num_replicas=3)).run_until_stable()
    assert simulator.serve_controllers[simulator.active].get_deployment()["running"] == 3
    assert repr(simulator.get_cluster()) == before


@pytest.mark.parametrize("value", ["{1: one, true: yes}", "2027-01-01", "1e3", ".nan", "99999999999999999999999", "é"])
def test_config_with_any_yaml_value_is_sent_at_most_once(value):
    config = f"applications: [{{name: app, import_path: 'fixed:app', args: {{odd: {value}}}}}]"
    simulator = ServiceSimulator(serveConfigV2=config).wait(60)
    assert [len(serve.configs) for serve in simulator.serve_controllers.values()] == [1] * (
        simulator.get_status_and_reason("SpecValid")[0] == "True"
    )


def test_config_is_resent_when_reverted_during_operator_downtime():
    simulator = ServiceSimulator(serveConfigV2=build_serve_config(num_replicas=1)).run_until_stable()
    simulator.writes_until_killed = 2
    simulator.edit_spec(serveConfigV2=build_serve_config(num_replicas=3)).run_step()
    assert simulator.serve_controllers[simulator.active].get_deployment()["options"]["num_replicas"] == 3
    simulator.edit_spec(serveConfigV2=build_serve_config(num_replicas=1)).run_until_stable()
    assert simulator.serve_controllers[simulator.active].get_deployment()["running"] == 1


def test_config_is_resent_when_head_is_replaced():
    simulator = ServiceSimulator().run_until_stable()
    simulator.heads_start = False
    assert simulator.kill_head(simulator.active).run_until_stable().get_status_and_reason("Ready") == (
        "False",
        "ZeroServeEndpoints",
    )
    simulator.heads_start = True
    assert simulator.run_until_stable().get_status_and_reason("Ready") == ("True", "NonZeroServeEndpoints")
    assert len(simulator.created) == 1


def test_deleted_cluster_is_replaced():
    simulator = ServiceSimulator().run_until_stable()
    simulator.heads_start = False
    assert simulator.remove(simulator.active).run_until_stable().get_status_and_reason("UpgradeInProgress") == (
        "Unknown",
        "NoActiveCluster",
    )
    simulator.heads_start = True
    assert simulator.run_until_stable().get_traffic() == {simulator.created[1]: 100}


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ("applications:\n  - name: app\n   import_path: x", "line 3"),
        ("applications:\n  - name: app\n", "without import_path at its line 2"),
    ],
)
def test_invalid_config_is_rejected_and_previous_config_keeps_running(config, cause):
    simulator = ServiceSimulator().run_until_stable().upgrade_cluster(serveConfigV2=config).run_until_stable()
    assert cause in simulator.get_condition("SpecValid").message
    assert [event.reason for event in simulator.events if event.warning] == ["InvalidRayServiceSpec"]
    assert simulator.kill_head(simulator.active).run_until_stable().get_status_and_reason("Ready") == (
        "True",
        "NonZeroServeEndpoints",
    )
    assert len(simulator.created) == 1
    simulator.edit_spec(serveConfigV2=build_serve_config()).run_until_stable()
    assert (simulator.get_status_and_reason("SpecValid"), simulator.active) == (("True", "Valid"), simulator.created[1])


def test_invalid_service_creates_nothing_and_timeout_starts_when_fixed():
    simulator = ServiceSimulator(serveConfigV2="[", annotations={"ray.io/initializing-timeout": "60"})
    simulator.heads_start = False
    assert (simulator.wait(600).get_status_and_reason("Ready"), simulator.objects) == (
        ("False", "ValidationFailed"),
        {},
    )
    assert simulator.edit_spec(serveConfigV2=build_serve_config()).wait(59).get_status_and_reason("Ready") == (
        "False",
        "Initializing",
    )


def test_status_quotes_serve_error_when_config_is_rejected():
    simulator = ServiceSimulator().run_until_stable()
    simulator.serve_controllers[simulator.active].rejection = "num_replicas must be an int"
    simulator.edit_spec(serveConfigV2=build_serve_config(num_replicas="many")).run_until_stable()
    assert simulator.get_status_and_reason("ApplicationsReady") == ("False", "ConfigNotAccepted")
    assert "num_replicas must be an int" in simulator.get_condition("ApplicationsReady").message
    assert simulator.get_status_and_reason("Ready") == ("True", "NonZeroServeEndpoints")


def test_new_head_gets_last_applied_config_when_latest_is_rejected():
    def enable_validation(model):
        put = model.put

        def put_validated(config):
            model.rejection = "num_replicas must be an int" * ("many" in str(config))
            put(config)

        model.put = put_validated

    simulator = ServiceSimulator(serveConfigV2=build_serve_config(num_replicas=2))
    simulator.on_serve_start = enable_validation
    for bad in ("many", "too many"):
        simulator.run_until_stable().edit_spec(serveConfigV2=build_serve_config(num_replicas=bad)).run_until_stable()
    for _ in range(2):
        simulator.kill_head(simulator.active).restart_operator().run_until_stable()
        assert (
            simulator.get_status_and_reason("Ready")[0],
            simulator.serve_controllers[simulator.active].get_deployment()["running"],
        ) == ("True", 2)
        assert simulator.get_status_and_reason("ApplicationsReady") == ("False", "ConfigNotAccepted")


def test_initializing_timeout_is_terminal_and_reports_cause():
    simulator = ServiceSimulator(
        serveConfigV2=build_serve_config("broken:app"), annotations={"ray.io/initializing-timeout": "10s"}
    )
    assert simulator.wait(9).restart_operator().run_until_stable().get_status_and_reason("Ready") == (
        "False",
        "Initializing",
    )
    message = simulator.wait(2).get_condition("Ready").message
    assert "RayService failed to become ready within the configured timeout" in message
    assert "No module named 'broken'" in message
    simulator.edit_spec(serveConfigV2=build_serve_config()).wait(61)
    assert (simulator.get_status_and_reason("Ready"), simulator.pending, simulator.clusters) == (
        ("False", "InitializingTimeout"),
        "",
        [],
    )
    assert (
        simulator.edit_spec(suspend=True)
        .run_until_stable()
        .edit_spec(suspend=False)
        .run_until_stable()
        .status.service_status
        == "Running"
    )


def test_empty_config_is_not_fallback_for_rejected_config():
    simulator = ServiceSimulator(serveConfigV2="applications: []").run_until_stable()
    simulator.serve_controllers[simulator.pending].rejection = "num_replicas must be an int"
    simulator.edit_spec(serveConfigV2=build_serve_config(num_replicas="many")).run_until_stable()
    assert simulator.get_status_and_reason("ApplicationsReady") == ("False", "ConfigNotAccepted")


def test_initializing_timeout_is_ignored_when_service_was_ready():
    simulator = ServiceSimulator(annotations={"ray.io/initializing-timeout": "10s"}).run_until_stable()
    simulator.heads_start = False
    assert simulator.kill_head(simulator.active).wait(600).clusters == [simulator.active]


def test_head_label_tracks_proxy_health_on_both_clusters():
    simulator = ServiceSimulator().run_until_stable()
    simulator.on_serve_start = lambda model: setattr(model, "replica_capacity", 0)
    assert simulator.upgrade_cluster().run_until_stable().heads == {simulator.active: "true", simulator.pending: "true"}
    simulator.unhealthy_proxies.add(simulator.active)
    assert simulator.run_until_stable().heads == {simulator.active: "false", simulator.pending: "true"}


def test_excluded_head_is_not_endpoint():
    simulator = ServiceSimulator(excludeHeadPodFromServeSvc=True).run_until_stable()
    assert simulator.heads == {simulator.pending: "false"}
    assert "excludeHeadPodFromServeSvc" in simulator.get_condition("Ready").message


@pytest.mark.parametrize("strategy", [None, build_incremental_strategy()])
def test_suspension_deletes_all_but_token_even_when_cancelled(strategy):
    simulator = ServiceSimulator(upgradeStrategy=strategy).run_until_stable()
    first, before = simulator.active, get_token(simulator, simulator.active)
    simulator.get_cluster()["metadata"]["finalizers"] = ["example.com/hold"]
    simulator.edit_spec(suspend=True).run_until_stable().edit_spec(suspend=False).run_until_stable()
    assert (simulator.get_status_and_reason("Suspending"), simulator.active) == (("True", "SuspendInProgress"), "")
    assert first in simulator.get_condition("Suspending").message
    simulator.edit_spec(suspend=True).remove(first).run_until_stable()
    assert list(simulator.objects) == [(kinds.SECRET, "shop-ray-auth-token")]
    assert simulator.get_status_and_reason("Suspended") == ("True", "SuspendComplete")
    for condition in ("Ready", "Suspending", "UpgradeInProgress", "RollbackInProgress"):
        assert simulator.get_status_and_reason(condition) == ("False", "SuspendComplete")
    simulator.edit_spec(suspend=False).run_until_stable()
    assert (simulator.get_status_and_reason("Suspended"), simulator.get_traffic()) == (
        ("False", "RayServiceResumed"),
        {simulator.created[1]: 100},
    )
    assert get_token(simulator, simulator.active) == before


def test_service_creates_nothing_when_created_suspended():
    simulator = ServiceSimulator(suspend=True).run_until_stable()
    assert (simulator.get_status_and_reason("Suspended"), simulator.created) == (("True", "SuspendComplete"), [])


def test_cluster_gets_tolerations_when_kueue_admits_service():
    simulator, admitted = ServiceSimulator(rayClusterConfig=build_cluster_spec(suspend=True)), build_cluster_spec()
    simulator.heads_start = False
    admitted["headGroupSpec"]["template"]["spec"]["tolerations"] = [{"key": "spot"}]
    simulator.run_until_stable().edit_spec(rayClusterConfig=admitted).run_until_stable()
    spec = simulator.get_cluster(simulator.pending)["spec"]
    assert (simulator.clusters, spec.get("suspend", False)) == ([simulator.pending], False)
    assert spec["headGroupSpec"]["template"]["spec"]["tolerations"] == [{"key": "spot"}]


def test_cluster_is_retained_when_its_queue_suspends_it():
    simulator = ServiceSimulator()
    simulator.heads_start = False
    simulator.run_until_stable().get_cluster(simulator.pending)["spec"]["suspend"] = True
    assert len(simulator.run_until_stable().created) == 1


@pytest.mark.parametrize(("others", "clusters_left"), [([], 0), (["orphan"], 2)])
def test_deletion_removes_clusters_before_finalizer(others, clusters_left):
    simulator = ServiceSimulator().run_until_stable().upgrade_cluster().run_until_stable()
    simulator.manifest["metadata"]["finalizers"] += others
    simulator.manifest["metadata"]["deletionTimestamp"] = "2027-01-01T00:00:00Z"
    assert len(simulator.run_until_stable().clusters) == clusters_left
    assert ([] if simulator.is_deleted else simulator.manifest["metadata"]["finalizers"]) == others


def get_stored_group(simulator):
    return simulator.get_cluster()["spec"]["workerGroupSpecs"][0]


def test_group_bounds_and_suspension_apply_in_place_and_preserve_replicas():
    simulator = ServiceSimulator().run_until_stable()
    simulator.get_cluster()["spec"]["workerGroupSpecs"][0]["replicas"] = 2
    simulator.edit_spec(
        rayClusterConfig=build_cluster_spec(workerGroupSpecs=[build_group(maxReplicas=6, minReplicas=1, replicas=1)])
    ).run_until_stable()
    assert (
        get_stored_group(simulator)["replicas"],
        get_stored_group(simulator)["minReplicas"],
        get_stored_group(simulator)["maxReplicas"],
    ) == (2, 1, 6)
    simulator.edit_spec(
        rayClusterConfig=build_cluster_spec(workerGroupSpecs=[build_group(suspend=True)])
    ).run_until_stable()
    assert (get_stored_group(simulator)["suspend"], len(simulator.created)) == (True, 1)


def test_direct_replicas_edit_is_preserved_until_spec_replicas_change():
    def build_fixed_size_spec(replicas, **fields):
        return build_cluster_spec(
            enableInTreeAutoscaling=False, workerGroupSpecs=[build_group(replicas=replicas)], **fields
        )

    simulator = ServiceSimulator(rayClusterConfig=build_fixed_size_spec(0)).run_until_stable()
    get_stored_group(simulator)["replicas"] = 2
    simulator.edit_spec(rayClusterConfig=build_fixed_size_spec(0, headServiceAnnotations={"a": "b"})).run_until_stable()
    assert (get_stored_group(simulator)["replicas"], simulator.get_cluster()["spec"]["headServiceAnnotations"]) == (
        2,
        {"a": "b"},
    )
    simulator.edit_spec(rayClusterConfig=build_fixed_size_spec(1)).run_until_stable()
    assert (
        get_stored_group(simulator)["replicas"],
        simulator.get_cluster()["spec"]["headServiceAnnotations"],
        len(simulator.created),
    ) == (
        1,
        {},
        1,
    )


@pytest.mark.parametrize("first", [[], [build_group()]])
def test_appended_group_applies_in_place_and_removal_upgrades(first):
    simulator = ServiceSimulator(rayClusterConfig=build_cluster_spec(workerGroupSpecs=first)).run_until_stable()
    simulator.edit_spec(
        rayClusterConfig=build_cluster_spec(workerGroupSpecs=[*first, build_group("cpu")])
    ).run_until_stable()
    assert (simulator.get_cluster()["spec"]["workerGroupSpecs"][-1]["groupName"], len(simulator.created)) == ("cpu", 1)
    assert (
        len(simulator.edit_spec(rayClusterConfig=build_cluster_spec(workerGroupSpecs=first)).run_until_stable().created)
        == 2
    )


def test_services_are_updated_in_place():
    def build_spec_fields(value, name="front"):
        spec, metadata = build_cluster_spec(), {"annotations": {"tier": value}}
        spec["headGroupSpec"]["headService"] = {"metadata": metadata}
        return {"rayClusterConfig": spec, "serveService": {"metadata": {"name": name, **metadata}}}

    simulator = (
        ServiceSimulator(**build_spec_fields("gold"))
        .run_until_stable()
        .edit_spec(**build_spec_fields("tin"))
        .run_until_stable()
    )
    for name in ("front", "shop-head-svc"):
        assert simulator.objects[kinds.SERVICE, name]["metadata"]["annotations"]["tier"] == "tin"
    assert sorted(
        simulator.edit_spec(**build_spec_fields("tin", "gate")).run_until_stable().list_names(kinds.SERVICE)
    ) == ["gate", "shop-head-svc"]
    assert len(simulator.created) == 1


def test_status_reports_service_write_failure_when_ready():
    simulator = ServiceSimulator().run_until_stable().edit_spec(serveService={"spec": {"type": "LoadBalancer"}})
    failure = ActionFailure(
        reason="", message="exceeded quota", code=403, count=1, since=simulator.now, retry_at=simulator.now
    )
    simulator.failures["Service/shop-serve-svc"] = failure
    simulator.run_step()
    assert simulator.get_status_and_reason("Ready") == ("True", "NonZeroServeEndpoints")
    assert "A Service cannot be written: exceeded quota" in simulator.get_condition("UpgradeInProgress").message


def test_serve_service_uses_default_port_when_head_declares_none():
    spec = build_cluster_spec()
    spec["headGroupSpec"]["template"]["spec"]["containers"][0]["ports"] = [{"name": "dashboard", "containerPort": 8265}]
    simulator = ServiceSimulator(rayClusterConfig=spec).run_until_stable()
    assert simulator.objects[kinds.SERVICE, "shop-serve-svc"]["spec"]["ports"] == [{"name": "serve", "port": 8000}]


def test_upgrade_preserves_token_and_deletes_old_cluster_secrets():
    simulator = ServiceSimulator().run_until_stable()
    before = get_token(simulator, "shop-ray-auth-token")
    simulator.upgrade_cluster().wait(61)
    assert simulator.get_cluster()["spec"]["authOptions"] == {"mode": "token", "secretName": simulator.active}
    assert get_token(simulator, simulator.active) == before
    assert set(simulator.list_names(kinds.SECRET)) == {
        "shop-ray-auth-token",
        simulator.active,
        f"{simulator.active}-serve-config",
    }


@pytest.mark.parametrize(
    ("before", "after", "clusters", "mode"),
    [
        (None, {"mode": "token"}, 1, "token"),
        ({"mode": "disabled"}, None, 1, "disabled"),
        (None, {"mode": "disabled"}, 2, "disabled"),
        ({"mode": "disabled"}, {"mode": "token"}, 2, "token"),
        (None, {"mode": "token", "secretName": "mine"}, 2, "token"),
        ({"mode": "token", "secretName": "mine"}, {"mode": "token"}, 2, "token"),
    ],
)
def test_auth_edit_upgrades_only_when_effective_options_change(before, after, clusters, mode):
    simulator = ServiceSimulator(rayClusterConfig=build_cluster_spec(authOptions=before)).run_until_stable()
    simulator.edit_spec(rayClusterConfig=build_cluster_spec(authOptions=after)).run_until_stable()
    assert (len(simulator.created), simulator.get_cluster()["spec"]["authOptions"]["mode"]) == (clusters, mode)


def test_new_cluster_inherits_auth_mode_when_default_changes():
    simulator = ServiceSimulator(Settings(token_auth_by_default=False)).run_until_stable()
    simulator.settings = Settings()
    assert simulator.upgrade_cluster().run_until_stable().get_cluster()["spec"]["authOptions"] == {"mode": "disabled"}
