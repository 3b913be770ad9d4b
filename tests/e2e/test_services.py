"""RayServices on real Ray Serve, with the default token authentication in the Ray versions that support it."""

import json
from pathlib import Path

import pytest

from rayward.api import kinds
from tests.e2e.service_environment import ServeEnvironment, build_cluster_spec, build_serve_config
from tests.harness.client import get_name

pytestmark = [pytest.mark.ray, pytest.mark.timeout(900)]
EXAMPLE = Path(__file__).parents[2] / "examples" / "service" / "service.yaml"
CLIENT_TYPES = ("fresh", "keep-alive", "streaming")


@pytest.fixture
def operator(ray_kube, start_operator):
    return start_operator(ray_kube)


@pytest.fixture
def environment(ray_kube, operator, tmp_path):
    yield (environment := ServeEnvironment(ray_kube, tmp_path))
    environment.print_diagnostics()


def list_event_messages(environment, reason):
    return [event["note"] for event in environment.kube.list_events(reason, object_name=environment.name)]


def test_service_loses_no_request_during_update_upgrade_and_operator_restart(environment, operator):
    environment.create_service(
        serveConfigV2=build_serve_config("elastic"),
        rayClusterConfig=build_cluster_spec("a"),
        rayClusterDeletionDelaySeconds=0,
    )
    old = environment.active
    with environment.generate_load() as get_totals:
        # Serve's second replica fits no worker, so Rayward's autoscaler has to add one.
        environment.wait_until(lambda: len(get_totals()["replicas"][old]) == 2)
        environment.edit_spec(serveConfigV2=build_serve_config("elastic", word="two"))
        environment.wait_until(lambda: all(get_totals()["responses"][f"{kind} {old} two"] for kind in CLIENT_TYPES))

        environment.edit_spec(rayClusterConfig=build_cluster_spec("b"))
        new = environment.wait_until(lambda: environment.status["pendingServiceStatus"]["rayClusterName"])
        environment.wait_until(
            lambda: any(new in message for message in list_event_messages(environment, "UpdatedServeApplications"))
        )
        operator.restart_process()
        environment.wait_until(
            lambda: (
                environment.clusters == [new]
                and not environment.kube.list_pods(f"ray.io/cluster={old}", terminating=True)
            )
        )

        environment.wait_until(
            lambda: f"Restored min_replicas on {new}" in list_event_messages(environment, "UpdatedServeApplications")
        )
        environment.wait_for_condition("ApplicationsReady")
        response_count = sum(get_totals()["responses"].values())
        environment.wait_until(lambda: sum(get_totals()["responses"].values()) >= max(10_000, response_count + 200))
    result = get_totals()
    print(result)
    assert result["errors"] == []
    assert all(result["responses"][f"{kind} {new} two"] for kind in CLIENT_TYPES)
    assert len(result["replicas"][new]) == 2, "the same two replicas must serve from the traffic switch onwards"
    assert max(result["replicas"][new]) < result["first_response_times"][new]
    assert any(
        "has no request in flight" in message for message in list_event_messages(environment, "DeletedRayCluster")
    )


@pytest.mark.slow
def test_two_minute_request_completes_during_upgrade(environment):
    environment.create_service(
        serveConfigV2=build_serve_config(), rayClusterConfig=build_cluster_spec("a", workers=False)
    )
    old = json.loads(environment.get())["cluster"]
    request = environment.start_request("/?seconds=120")
    head = get_name(environment.kube.wait_for_head(old))
    environment.wait_until(
        lambda: (
            environment.kube.run_kubectl(
                "exec", head, "--", "test", "-e", "/tmp/request-started", check=False
            ).returncode
            == 0
        )
    )
    environment.edit_spec(rayClusterConfig=build_cluster_spec("b", workers=False))
    new = environment.wait_until(lambda: {json.loads(environment.get())["cluster"]} - {old}).pop()
    assert request.poll() is None
    assert json.loads(request.communicate()[0])["cluster"] == old
    environment.wait_until(lambda: environment.clusters == [new])
    assert any(
        "has no request in flight" in message for message in list_event_messages(environment, "DeletedRayCluster")
    )


@pytest.mark.slow
@pytest.mark.parametrize("version", ["2.46.0", "2.10.0"])
def test_upgrade_prescales_and_drains_on_older_ray(environment, version):
    spec = {"serveConfigV2": build_serve_config("elastic"), "rayClusterDeletionDelaySeconds": 0}
    old = environment.create_service(rayClusterConfig=build_cluster_spec("a", version, workers=False), **spec).active
    with environment.generate_load() as get_totals:
        environment.wait_until(lambda: len(get_totals()["replicas"][old]) == 2)
        environment.edit_spec(rayClusterConfig=build_cluster_spec("b", version, workers=False))
        environment.wait_until(
            lambda: any(
                "has no request in flight" in message
                for message in list_event_messages(environment, "DeletedRayCluster")
            )
        )
        environment.wait_until(
            lambda: any(
                "Restored" in message for message in list_event_messages(environment, "UpdatedServeApplications")
            )
        )
        environment.wait_for_condition("ApplicationsReady")
    result, new = get_totals(), environment.active
    assert (result["errors"], len(result["replicas"][new])) == ([], 2)
    assert max(result["replicas"][new]) < result["first_response_times"][new]


@pytest.mark.slow
def test_example_service_keeps_serving_and_reports_cause_when_edits_are_invalid(environment):
    environment.name = "greeter"
    environment.kube.run_kubectl("apply", "-f", str(EXAMPLE))
    environment.wait_for_condition("Ready")
    greeting = f"Hello, Ada, from {environment.active}\n"
    assert environment.get("/?name=Ada") == greeting
    valid_config = environment.kube.get(kinds.RAY_SERVICE, "greeter")["spec"]["serveConfigV2"]

    environment.edit_spec(
        serveConfigV2=valid_config.replace("- name: Greeter", "- name: Greeter\n        num_replicas: 2")
    )
    assert (
        "num_replicas" in environment.wait_for_condition("ApplicationsReady", "False", "ConfigNotAccepted")["message"]
    )

    environment.edit_spec(
        serveConfigV2=valid_config.replace("greeter:app", "greater:app"), rayClusterConfig={"rayVersion": "2.61.1"}
    )
    environment.wait_for_condition("ApplicationsReady", "False", "ApplicationFailed")
    assert "No module named 'greater'" in environment.wait_for_condition("UpgradeInProgress")["message"]
    assert environment.get("/?name=Ada") == greeting
