"""The RayService controller on a real API server, with a stub for Serve on each head."""

import asyncio
import base64
import time
from contextlib import ExitStack
from unittest.mock import MagicMock

import pytest

from rayward.api import kinds
from rayward.api.kinds import RAY_CLUSTER, RAY_SERVICE, SECRET, SERVICE
from rayward.api.service import RayService
from rayward.controllers.service import ServiceReconciler
from rayward.core.plan import Cause
from rayward.core.ray.serve import DeployApplications
from rayward.rayclient.errors import RayError
from tests.cli.commands import run_rayward
from tests.core.service.manifests import (
    build_cluster_spec,
    build_group,
    build_incremental_strategy,
    build_ray_service,
    build_serve_config,
)
from tests.harness.client import get_name
from tests.harness.endpoints import publish_endpoints
from tests.harness.fixtures import install_crds
from tests.harness.gateway_api import load_gateway_crds
from tests.harness.kubelet import format_current_time
from tests.harness.manifests import build_ray_policy
from tests.harness.polling import assert_remains_true, wait_until
from tests.harness.stub_serve import StubServe

AUTOSCALING_SERVE_CONFIG = build_serve_config(autoscaling_config={"min_replicas": 1, "max_replicas": 8})


class ServiceEnvironment:
    """Starts every pod. Each head gets a Serve stub that requires the head's token."""

    def __init__(self, kube, kubelet, stack):
        self.kube, self.serve_controllers, self.replica_capacity = kube, {}, 1000
        self._stack = stack
        stack.callback(kubelet.stop)
        kubelet.start_all(self._on_start)

    def _on_start(self, pod, ip):
        labels = pod["metadata"]["labels"]
        if labels["ray.io/node-type"] == "head":
            env = {variable["name"]: variable for variable in pod["spec"]["containers"][0]["env"]}
            secret = env.get("RAY_AUTH_TOKEN", {}).get("valueFrom", {}).get("secretKeyRef", {}).get("name")
            serve = StubServe(ip, time.time, self.get_token(secret) if secret else "")
            serve.replica_capacity = self.replica_capacity
            self.serve_controllers[labels["ray.io/cluster"]] = self._stack.enter_context(serve)

    def get_token(self, secret):
        return base64.b64decode(self.kube.get(SECRET, secret)["data"]["auth_token"]).decode()

    def create_active_service(self, name="shop", **spec):
        self.kube.create(build_ray_service(name, **spec))
        return self.wait_for_cluster("active", name)

    def wait_for_cluster(self, role, name="shop"):
        return wait_until(lambda: self.kube.get_status(RAY_SERVICE, name)[f"{role}ServiceStatus"]["rayClusterName"])

    def edit_spec(self, name="shop", **spec):
        self.kube.patch(RAY_SERVICE, name, {"spec": spec})

    def get_selected_cluster(self, service="shop-serve-svc"):
        return (self.kube.get(SERVICE, service) or {})["spec"]["selector"]["ray.io/cluster"]

    def list_clusters(self):
        return [get_name(cluster) for cluster in self.kube.list(RAY_CLUSTER)]

    def wait_for_message(self, condition_type, text, status="True"):
        wait_until(lambda: text in self.kube.wait_for(RAY_SERVICE, "shop", condition_type, status)["message"])


@pytest.fixture
def environment(kube, kubelet):
    with ExitStack() as stack:
        yield ServiceEnvironment(kube, kubelet, stack)
        kubelet.stop()


@pytest.fixture
def environment_without_operator(kube_without_operator, kubelet_without_operator):
    with ExitStack() as stack:
        yield ServiceEnvironment(kube_without_operator, kubelet_without_operator, stack)
        kubelet_without_operator.stop()


def test_service_becomes_ready_and_is_not_written_again(kube, environment):
    cluster = environment.create_active_service()
    assert (
        wait_until(environment.get_selected_cluster)
        == wait_until(lambda: environment.get_selected_cluster("shop-head-svc"))
        == cluster
    )
    publish_endpoints(kube, "shop-serve-svc", "IPv4", "192.0.2.", {"a": True, "b": False})
    publish_endpoints(kube, "shop-serve-svc", "IPv6", "2001:db8::", {"a": True, "c": True})
    wait_until(lambda: kube.get_status(RAY_SERVICE, "shop")["numServeEndpoints"] == 2)
    status = kube.get_status(RAY_SERVICE, "shop")
    assert status["serviceStatus"] == "Running"
    assert status["activeServiceStatus"]["rayClusterStatus"]["head"]["serviceName"] == f"{cluster}-head-svc"
    assert set(environment.serve_controllers[cluster].proxy_requests) == {("/-/healthz", None)}
    version = kube.get(RAY_SERVICE, "shop")["metadata"]["resourceVersion"]
    assert_remains_true(lambda: kube.get(RAY_SERVICE, "shop")["metadata"]["resourceVersion"] == version)
    assert len(environment.serve_controllers[cluster].configs) == 1


def test_blocked_upgrade_names_policy_and_keeps_services_when_outage_is_allowed(kube, environment):
    kube.set_quota({"pods": "1"})
    old = environment.create_active_service()
    wait_until(lambda: environment.get_selected_cluster() == old)
    service = kube.get(SERVICE, "shop-serve-svc")
    environment.edit_spec(rayClusterConfig=build_cluster_spec("b"))
    condition = kube.wait_for(RAY_SERVICE, "shop", "UpgradeBlocked", "True", "InsufficientCapacity", timeout=60)
    assert "serviceUpgrade" in condition["message"] and "exceeded quota" in condition["message"]
    output = run_rayward(kube, "explain", "rayservice/shop").stdout
    assert "Its upgrade is blocked" in output and "serviceUpgrade" in output
    assert len(kube.list_events("InsufficientCapacity")) == 1

    new = environment.wait_for_cluster("pending")
    kube.create(build_ray_policy(serviceUpgrade={"maxUnavailable": "100%"}))
    wait_until(lambda: environment.get_selected_cluster() == new, timeout=90)
    assert environment.list_clusters() == [new]
    assert kube.get(SERVICE, "shop-serve-svc")["metadata"]["uid"] == service["metadata"]["uid"]


def test_cluster_and_workers_are_retained_when_max_replicas_increases(kube, environment):
    cluster = environment.create_active_service()
    kube.edit_group(cluster, replicas=2)
    workers = [get_name(pod) for pod in kube.wait_for_workers(cluster, 2)]
    groups = [build_group(maxReplicas=6), build_group("cpu")]
    environment.edit_spec(
        rayClusterConfig=build_cluster_spec(workerGroupSpecs=groups, headServiceAnnotations={"tier": "gold"})
    )
    stored = wait_until(lambda: (groups := kube.get(RAY_CLUSTER, cluster)["spec"]["workerGroupSpecs"])[1] and groups)
    assert [(obj["groupName"], obj["maxReplicas"], obj["replicas"]) for obj in stored] == [
        ("gpu", 6, 2),
        ("cpu", 2, 0),
    ]
    wait_until(lambda: kube.get(SERVICE, f"{cluster}-head-svc")["metadata"]["annotations"]["tier"] == "gold")
    assert (environment.list_clusters(), [get_name(pod) for pod in kube.list_workers(cluster)]) == ([cluster], workers)


def test_upgrade_waits_for_capacity_and_in_flight_requests_across_an_operator_restart(
    kube_without_operator, environment_without_operator, start_operator
):
    kube, environment = kube_without_operator, environment_without_operator
    operator = start_operator(kube)
    old = environment.create_active_service(serveConfigV2=AUTOSCALING_SERVE_CONFIG, rayClusterDeletionDelaySeconds=0)
    environment.serve_controllers[old].set_load(5).in_flight, environment.replica_capacity = 1, 3
    address = wait_until(lambda: kube.get(SERVICE, "shop-serve-svc"))["spec"]["clusterIP"]
    environment.edit_spec(rayClusterConfig=build_cluster_spec("b"))
    new = environment.wait_for_cluster("pending")
    wait_until(lambda: environment.serve_controllers[new].get_deployment()["running"] == 3)
    operator.restart_process()
    environment.wait_for_message("UpgradeInProgress", "has 3 of 5 replicas")
    assert environment.get_selected_cluster() == old
    environment.serve_controllers[new].replica_capacity = 8
    wait_until(
        lambda: (
            environment.get_selected_cluster() == environment.get_selected_cluster("shop-head-svc") == new
            and environment.serve_controllers[old].jobs
        )
    )
    assert_remains_true(lambda: old in environment.list_clusters())
    environment.serve_controllers[old].in_flight = 0
    wait_until(lambda: environment.list_clusters() == [new] and len(kube.list(SECRET)) == 3)
    assert kube.get(SERVICE, "shop-serve-svc")["spec"]["clusterIP"] == address
    assert (
        environment.serve_controllers[new].token
        == environment.serve_controllers[old].token
        == environment.get_token("shop-ray-auth-token")
    )


def test_rejected_serve_config_is_reported_once_and_retried(kube, environment):
    serve = environment.serve_controllers[environment.create_active_service()]
    serve.rejection = "route_prefix must start with a slash"
    environment.edit_spec(serveConfigV2=build_serve_config(num_replicas=2))
    environment.wait_for_message("ApplicationsReady", serve.rejection, "False")
    serve.rejection = ""
    kube.wait_for(RAY_SERVICE, "shop", "ApplicationsReady")
    assert (serve.get_deployment()["running"], len(kube.list_events("FailedToUpdateServeApplications"))) == (2, 1)


def test_hanging_dashboard_blocks_no_other_service_suspension_or_deletion(kube, environment):
    first = environment.create_active_service()
    environment.serve_controllers[first].hanging, environment.serve_controllers[first].proxy_healthy = True, False
    environment.edit_spec(rayClusterConfig=build_cluster_spec("b"), serveConfigV2=build_serve_config("broken:app"))
    wait_until(lambda: kube.wait_for_head(first)["metadata"]["labels"]["ray.io/serve"] == "false")
    second = environment.create_active_service("other")
    environment.serve_controllers[second].hanging = True
    environment.edit_spec(suspend=True)
    kube.delete(RAY_SERVICE, "other")
    kube.wait_for(RAY_SERVICE, "shop", "Suspended")
    wait_until(lambda: not kube.get(RAY_SERVICE, "other") and not kube.list(SERVICE))
    assert (environment.list_clusters(), environment.serve_controllers[first].hanging) == ([], True)


def test_service_is_not_reconciled_when_multikueue_manages_it(kube, environment):
    created = kube.create(build_ray_service("remote", managedBy="kueue.x-k8s.io/multikueue"))
    environment.create_active_service()
    assert kube.get(RAY_SERVICE, "remote") == created


def test_unowned_service_of_the_same_name_is_unchanged_and_reported(kube, environment):
    foreign = {"metadata": {"name": "shop-serve-svc"}, "spec": {"ports": [{"port": 80}]}}
    created = kube.create(foreign, SERVICE)
    environment.create_active_service()
    environment.wait_for_message("Ready", "shop-serve-svc exists and belongs to someone else", "False")
    assert kube.get(SERVICE, "shop-serve-svc") == created


def test_migration_from_kuberay_replaces_nothing_and_stays_ready(
    kube_without_operator, environment_without_operator, start_operator
):
    kube, environment = kube_without_operator, environment_without_operator
    service = kube.create(build_ray_service(rayClusterConfig=build_cluster_spec(authOptions={"mode": "disabled"})))
    operator = start_operator(kube)
    cluster = environment.wait_for_cluster("active")
    publish_endpoints(kube, "shop-serve-svc", "IPv4", "192.0.2.", {"a": True})
    ready = kube.wait_for(RAY_SERVICE, "shop", "Ready")
    operator.kill()
    kuberay_annotations = {
        "ray.io/kuberay-version": "v1.7.0",
        "ray.io/hash-without-replicas-and-workers-to-delete": "0123456789ABCDEFGHIJKLMNOPQRSTUV",
        "rayward.io/applied-in-place": None,
    }
    kube.patch(RAY_CLUSTER, cluster, {"metadata": {"annotations": kuberay_annotations}})
    kube.delete(SECRET, f"{cluster}-serve-config")
    metadata_patch = {"labels": {"rayward.io/managed": None}, "annotations": {"rayward.io/last-applied": None}}
    uids = [
        kube.patch(SERVICE, f"shop-{role}-svc", {"metadata": metadata_patch})["metadata"]["uid"]
        for role in ("head", "serve")
    ]
    head = get_name(kube.wait_for_head(cluster))
    operator.start()
    wait_until(lambda: len(environment.serve_controllers[cluster].configs) == 2)
    wait_until(lambda: kube.get(SERVICE, "shop-serve-svc")["metadata"]["annotations"]["rayward.io/last-applied"])
    assert [kube.get(SERVICE, f"shop-{role}-svc")["metadata"]["uid"] for role in ("head", "serve")] == uids
    assert (
        environment.list_clusters(),
        get_name(kube.wait_for_head(cluster)),
        environment.serve_controllers[cluster].restarts,
    ) == ([cluster], head, 0)
    assert kube.wait_for(RAY_SERVICE, "shop", "Ready") == ready
    assert kube.get(RAY_SERVICE, "shop")["spec"] == service["spec"]


def accept_route(kube):
    """Accept the Gateway and HTTPRoute as a gateway controller would, and return the weight of each cluster."""
    gateway, route = kube.get(kinds.GATEWAY, "shop-gateway") or {}, kube.get(kinds.HTTP_ROUTE, "shop-httproute") or {}

    def build_true_conditions(obj, *types):
        common_fields = {
            "observedGeneration": obj["metadata"]["generation"],
            "lastTransitionTime": format_current_time(),
        }
        return [
            {"type": condition_type, "status": "True", "reason": condition_type, "message": "", **common_fields}
            for condition_type in types
        ]

    parent = {"parentRef": route["spec"]["parentRefs"][0], "controllerName": "example.com/test"}
    parents = [parent | {"conditions": build_true_conditions(route, "Accepted", "ResolvedRefs")}]
    kube.patch(
        kinds.GATEWAY,
        "shop-gateway",
        {"status": {"conditions": build_true_conditions(gateway, "Accepted", "Programmed")}},
        "status",
    )
    kube.patch(kinds.HTTP_ROUTE, "shop-httproute", {"status": {"parents": parents}}, "status")
    return {
        backend["name"].removesuffix("-serve-svc"): backend["weight"]
        for backend in route["spec"]["rules"][0]["backendRefs"]
    }


def test_incremental_upgrade_rolls_back_completes_and_suspends(
    kube_without_operator, environment_without_operator, start_operator
):
    kube, environment = kube_without_operator, environment_without_operator
    install_crds(kube.cluster, load_gateway_crds())
    start_operator(kube)
    spec = {"serveConfigV2": build_serve_config(num_replicas=4), "rayClusterDeletionDelaySeconds": 0}
    old = environment.create_active_service(upgradeStrategy=build_incremental_strategy(50, 50, 1), **spec)
    environment.replica_capacity = 2
    environment.edit_spec(rayClusterConfig=build_cluster_spec("b"))
    abandoned = environment.wait_for_cluster("pending")
    wait_until(
        lambda: (
            accept_route(kube) == {old: 50, abandoned: 50}
            and environment.serve_controllers[old].get_deployment()["running"] == 2
        )
    )
    environment.replica_capacity = 4
    environment.edit_spec(rayClusterConfig=build_cluster_spec("c"))
    wait_until(
        lambda: (
            accept_route(kube) and (clusters := environment.list_clusters()) and {old, abandoned}.isdisjoint(clusters)
        ),
        interval=0.2,
    )
    new = environment.wait_for_cluster("active")
    assert (accept_route(kube), environment.serve_controllers[new].get_deployment()["running"]) == ({new: 100}, 4)
    assert kube.list_events("RolledBack")
    environment.edit_spec(suspend=True)
    kube.wait_for(RAY_SERVICE, "shop", "Suspended")
    assert kube.list(kinds.GATEWAY) == kube.list(kinds.HTTP_ROUTE) == []


@pytest.mark.parametrize(
    ("config", "expected"),
    [(build_serve_config().replace("applications", "application"), "'application' at its line 2"), ("", "is empty")],
)
def test_service_keeps_serving_when_applications_key_is_lost(kube, environment, config, expected):
    cluster = environment.create_active_service()
    serve = wait_until(lambda: environment.serve_controllers[cluster])
    wait_until(lambda: serve.configs)
    environment.edit_spec(serveConfigV2=config)
    environment.wait_for_message("SpecValid", expected, "False")
    assert_remains_true(lambda: all(sent_config["applications"] for sent_config in serve.configs))


def test_service_head_requires_token_when_ray_version_is_stale(kube, environment):
    cluster = environment.create_active_service(rayClusterConfig=build_cluster_spec(rayVersion="2.46.0"))
    wait_until(lambda: environment.serve_controllers[cluster].configs)
    [head] = [pod for pod in kube.list(kinds.POD) if pod["metadata"]["labels"]["ray.io/node-type"] == "head"]
    assert {"name": "RAY_AUTH_MODE", "value": "token"} in head["spec"]["containers"][0]["env"]


def test_serve_service_moves_its_node_port_only_when_the_new_name_is_free(kube, environment):
    environment.create_active_service(serveService={"spec": {"type": "NodePort"}})
    original = wait_until(lambda: kube.get(SERVICE, "shop-serve-svc"))
    kube.create({"metadata": {"name": "taken"}, "spec": {"ports": [{"port": 80}]}}, SERVICE)
    renamed = {"metadata": {"name": "taken"}, "spec": {"ports": original["spec"]["ports"]}}
    kube.patch(RAY_SERVICE, "shop", {"spec": {"serveService": renamed}})
    environment.wait_for_message("UpgradeInProgress", "taken exists and belongs to someone else", "False")
    assert kube.get(SERVICE, "shop-serve-svc")["metadata"]["uid"] == original["metadata"]["uid"]
    kube.delete(SERVICE, "taken")
    wait_until(lambda: (kube.get(SERVICE, "taken") or {})["spec"]["ports"] == original["spec"]["ports"])


def test_stable_head_service_keeps_a_fixed_node_port_through_an_upgrade(kube, environment):
    def build_spec(image):
        spec = build_cluster_spec(image)
        port = {"name": "dashboard", "port": 8265, "nodePort": 30065}
        spec["headGroupSpec"]["headService"] = {
            "spec": {"type": "NodePort", "externalTrafficPolicy": "Local", "ports": [port]}
        }
        return spec

    first = environment.create_active_service(rayClusterConfig=build_spec("a"))
    wait_until(lambda: environment.get_selected_cluster("shop-head-svc") == first)
    environment.edit_spec(rayClusterConfig=build_spec("b"))
    wait_until(lambda: environment.get_selected_cluster("shop-head-svc") != first)
    assert kube.get(SERVICE, "shop-head-svc")["spec"]["ports"][0]["nodePort"] == 30065
    assert kube.list_events("FailedToCreateService") == []


def test_ray_action_fails_with_a_ray_error_when_the_cluster_has_no_poller():
    async def perform_action():
        action = DeployApplications(cluster="shop-x7k2p", config={}, cause=Cause("", ""), backoff_key="")
        await ServiceReconciler(MagicMock(), MagicMock()).perform_ray_action(RayService(), action)

    with pytest.raises(RayError, match="shop-x7k2p has no running head"):
        asyncio.run(perform_action())
