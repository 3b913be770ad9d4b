"""Autoscaling with other Ray versions, routes and credentials, and with Ray's autoscaler sidecar."""

import pytest

from rayward.api import kinds
from tests.e2e.cluster_environment import (
    IDLE_SECONDS,
    NAME,
    TIMEOUT_SECONDS,
    build_autoscaling_cluster,
    build_worker_group,
    create_cluster_environment,
    parse_group_name,
)
from tests.harness.client import BlockingKubeClient
from tests.harness.manifests import build_ray_policy
from tests.harness.polling import assert_remains_true, wait_until

pytestmark = pytest.mark.ray
slow = pytest.mark.slow


def assert_scales_up_and_down(environment):
    with environment.expect_launches(cpu=1):
        assert parse_group_name(environment.run("get(submit_tasks(2))")[0]) == "cpu"


@pytest.mark.parametrize("version", ["2.10.0", pytest.param("2.46.0", marks=slow)])
def test_older_ray_scales_without_auth_options_and_retains_worker_with_driver(ray_cluster_with_crds, tmp_path, version):
    image = f"rayproject/ray:{version}"
    with create_cluster_environment(
        ray_cluster_with_crds,
        tmp_path,
        build_autoscaling_cluster(build_worker_group("cpu", 2, image=image), image=image),
    ) as environment:
        assert environment.run("ray.__version__") == version
        with environment.expect_launches(cpu=2):
            pods = environment.run(
                "group = placement_group([dict(CPU=1)] * 2, 'STRICT_SPREAD'); list_bundle_pods(group)"
            )
            with environment.start_driver(pods[0]):
                environment.run("too_large = submit_tasks(1, num_cpus=3); remove_placement_group(group)")
                environment.wait_for_worker_set(pods[0])
                assert "3 CPU" in environment.wait_for_condition("DemandInfeasible")["message"]
                assert "infeasible (3 CPU)" in environment.exec_on_head("ray", "status")
                assert_remains_true(lambda: environment.list_worker_names() == {pods[0]}, IDLE_SECONDS)


@slow
def test_operator_outside_cluster_scales_through_port_forward(ray_cluster_with_crds, tmp_path):
    manifest = build_autoscaling_cluster(build_worker_group("cpu", 2))
    with create_cluster_environment(
        ray_cluster_with_crds, tmp_path, manifest, flags=["--use-kubernetes-proxy"], inside=False
    ) as environment:
        assert_scales_up_and_down(environment)
        ray_cluster_with_crds.restart_api_server()
        environment.end_driver()
        assert parse_group_name(wait_until(lambda: environment.run("get(submit_tasks(1))"))[0]) == "cpu"


@slow
@pytest.mark.parametrize("flags", [[], ["--use-kubernetes-proxy"]], ids=["direct", "tunnelled"])
def test_cluster_scales_with_mutual_tls(ray_cluster_with_crds, tmp_path, flags):
    manifest = build_autoscaling_cluster(build_worker_group("cpu", 2), tlsOptions={"enabled": True})
    with create_cluster_environment(
        ray_cluster_with_crds, tmp_path, manifest, flags=["--feature-gates=RayClusterMTLS=true", *flags]
    ) as environment:
        assert environment.run("os.environ['RAY_USE_TLS']") == "1"
        assert_scales_up_and_down(environment)


@slow
def test_cluster_scales_with_kubernetes_token_authentication(ray_cluster_with_crds, tmp_path):
    def run_kubectl_create(*arguments):
        BlockingKubeClient(ray_cluster_with_crds).run_kubectl("create", *arguments)

    group_flag = "--group=system:serviceaccounts"
    rule = {"apiGroups": ["ray.io"], "resources": ["rayclusters"], "verbs": ["ray:write"]}
    role = {"metadata": {"name": "ray-writer"}, "rules": [rule]}
    BlockingKubeClient(ray_cluster_with_crds).request("POST", "/apis/rbac.authorization.k8s.io/v1/clusterroles", role)
    run_kubectl_create("clusterrolebinding", "ray-writers", "--clusterrole=ray-writer", group_flag)
    run_kubectl_create("clusterrolebinding", "ray-reviewers", "--clusterrole=system:auth-delegator", group_flag)
    manifest = build_autoscaling_cluster(
        build_worker_group("cpu", 2), authOptions={"mode": "token", "enableK8sTokenAuth": True}
    )
    with create_cluster_environment(ray_cluster_with_crds, tmp_path, manifest) as environment:
        assert_scales_up_and_down(environment)
    BlockingKubeClient(ray_cluster_with_crds).run_kubectl(
        "delete", "clusterrolebinding", "ray-writers", "ray-reviewers"
    )


@slow
@pytest.mark.parametrize("version", ["v1", "v2"])
def test_sidecar_scales_with_generated_role_while_operator_only_reports(ray_cluster_with_crds, tmp_path, version):
    options = {"version": version, "env": [{"name": "AUTOSCALER_UPDATE_INTERVAL_S", "value": "1"}]}
    manifest = build_autoscaling_cluster(build_worker_group("cpu", 2), options=options)
    with create_cluster_environment(
        ray_cluster_with_crds, tmp_path, build_ray_policy(autoscaler="Sidecar"), manifest
    ) as environment:
        assert "autoscaler" in [
            container["name"] for container in environment.kube.wait_for_head(NAME)["spec"]["containers"]
        ]
        assert environment.cluster["status"]["autoscaler"]["mode"] == "Sidecar"
        assert_scales_up_and_down(environment)
        environment.run("too_large = submit_tasks(1, num_cpus=3)")
        assert "3 CPU" in environment.wait_for_condition("DemandInfeasible")["message"]
        assert "infeasible (3 CPU)" not in environment.exec_on_head("ray", "status")


@slow
@pytest.mark.parametrize("policy", ["Suspend", "Delete"])
def test_cluster_is_terminated_only_after_timeout_without_drivers(ray_cluster_with_crds, tmp_path, policy):
    with create_cluster_environment(
        ray_cluster_with_crds, tmp_path, build_autoscaling_cluster(build_worker_group("cpu"))
    ) as environment:
        environment.run("None")
        options = {"timeoutSeconds": 3, "policy": policy}
        environment.kube.patch(kinds.RAY_CLUSTER, NAME, {"spec": {"idleTerminationOptions": options}})
        assert_remains_true(lambda: not environment.cluster["spec"].get("idleSuspend"), 6)
        environment.end_driver()
        wait_until(lambda: not environment.kube.list_pods(), timeout=TIMEOUT_SECONDS)
        assert environment.cluster is None if policy == "Delete" else environment.cluster["spec"]["idleSuspend"]
