"""`rayward handback` on a real API server. The end-to-end tests verify that KubeRay accepts the result."""

from click.testing import CliRunner

from rayward.api.kinds import RAY_CLUSTER, RAY_SERVICE
from rayward.cli.commands.handback import command
from tests.harness.manifests import build_cluster_spec, build_ray_cluster, build_resource

TOKEN = {"mode": "token"}


def test_handback_writes_token_and_version_and_reports_blockers(kube_without_operator):
    def run_handback(*flags):
        kube_flags = [
            f"--kubeconfig={kube_without_operator.cluster.kubeconfig}",
            f"--namespace={kube_without_operator.namespace}",
            "--force",
        ]
        return CliRunner().invoke(command, [*kube_flags, *flags], catch_exceptions=False)

    kube_without_operator.create(build_ray_cluster("s-1", authOptions=TOKEN | {"secretName": "s-1"}))
    kube_without_operator.create(build_ray_cluster("custom", image="acme/trainer:7", authOptions=TOKEN))
    untouched = kube_without_operator.create(build_ray_cluster("old", image="rayproject/ray:2.46.0"))
    kube_without_operator.create(build_resource("RayService", "s", {"rayClusterConfig": build_cluster_spec()}))
    service = kube_without_operator.patch(
        RAY_SERVICE, "s", {"status": {"activeServiceStatus": {"rayClusterName": "s-1"}}}, "status"
    )

    assert "s-1: would set spec.rayVersion" in run_handback("--dry-run").output
    assert kube_without_operator.get(RAY_SERVICE, "s") == service

    result = run_handback()
    assert result.exit_code == 1
    assert "custom: KubeRay refuses a token without spec.rayVersion" in result.output
    assert kube_without_operator.get(RAY_CLUSTER, "s-1")["spec"]["rayVersion"] == "2.61.0"
    config = kube_without_operator.get(RAY_SERVICE, "s")["spec"]["rayClusterConfig"]
    assert (config["rayVersion"], config["authOptions"]) == ("2.61.0", TOKEN | {"secretName": "s-ray-auth-token"})
    assert kube_without_operator.get(RAY_CLUSTER, "old") == untouched

    kube_without_operator.patch(RAY_CLUSTER, "custom", {"spec": {"rayVersion": "2.55.0"}})
    assert run_handback().output == "KubeRay can start.\n"
