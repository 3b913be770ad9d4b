"""An incremental upgrade behind a real gateway. RAYWARD_TEST_TRAEFIK is the path of the Traefik binary."""

import os
import subprocess

import pytest

from rayward.api.kinds import Kind
from tests.core.service.manifests import build_incremental_strategy
from tests.e2e.service_environment import ServeEnvironment, build_cluster_spec, build_serve_config
from tests.harness.fixtures import install_crds
from tests.harness.gateway_api import REAL_CRDS, load_gateway_crds

TRAEFIK = os.environ.get("RAYWARD_TEST_TRAEFIK", "")
GATEWAY_CLASS = Kind("GatewayClass", "gateway.networking.k8s.io/v1", "gatewayclasses", namespaced=False)
ADDRESS = "127.0.0.1:80"

pytestmark = [
    pytest.mark.ray,
    pytest.mark.slow,
    pytest.mark.timeout(900),
    pytest.mark.skipif(not (TRAEFIK and REAL_CRDS), reason="needs RAYWARD_TEST_TRAEFIK and RAYWARD_TEST_GATEWAY_CRDS"),
]


@pytest.fixture
def environment(ray_kube, start_operator, tmp_path):
    cluster = install_crds(ray_kube.cluster, load_gateway_crds())
    ray_kube.create(
        {
            "apiVersion": GATEWAY_CLASS.api_version,
            "kind": GATEWAY_CLASS.name,
            "metadata": {"name": "mesh"},
            "spec": {"controllerName": "traefik.io/gateway-controller"},
        },
        GATEWAY_CLASS,
    )
    flags = [
        f"--entrypoints.web.address={ADDRESS}",
        "--providers.kubernetesgateway",
        "--providers.providersthrottleduration=200ms",
        "--global.checknewversion=false",
        "--global.sendanonymoususage=false",
    ]
    with subprocess.Popen(cluster.command([TRAEFIK, *flags])) as traefik:
        try:
            start_operator(ray_kube)
            yield (environment := ServeEnvironment(ray_kube, tmp_path))
            environment.print_diagnostics()
        finally:
            traefik.kill()


def test_rollback_and_upgrade_lose_no_request(environment):
    def get_pending_traffic_percent():
        return environment.status["pendingServiceStatus"].get("trafficRoutedPercent", 0)

    environment.create_service(
        serveConfigV2=build_serve_config(num_replicas=2),
        rayClusterConfig=build_cluster_spec("a", workers=False),
        upgradeStrategy=build_incremental_strategy(surge=50, step=25, interval=3),
        rayClusterDeletionDelaySeconds=0,
    )
    old = environment.active
    with environment.generate_load(ADDRESS) as get_totals:
        environment.edit_spec(rayClusterConfig=build_cluster_spec("b", workers=False))
        environment.wait_until(lambda: get_pending_traffic_percent() == 75)
        new = environment.status["pendingServiceStatus"]["rayClusterName"]
        environment.edit_spec(rayClusterConfig=build_cluster_spec("a", workers=False))
        environment.wait_for_condition("RollbackInProgress")
        environment.wait_until(lambda: get_pending_traffic_percent() == 25)
        environment.edit_spec(rayClusterConfig=build_cluster_spec("b", workers=False))
        environment.wait_until(
            lambda: (
                environment.clusters == [new]
                and not environment.kube.list_pods(f"ray.io/cluster={old}", terminating=True)
            )
        )
    result = get_totals()
    print(result)
    assert (result["errors"], set(result["first_response_times"])) == ([], {old, new})
