"""The chart on a cluster with a node. The operator runs as a pod with its ServiceAccount and a read-only root."""

import asyncio
import hashlib
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from rayward import AsyncClient
from rayward.api import kinds
from rayward.local import images
from rayward.local.cluster import LocalCluster
from rayward.local.options import Options
from rayward.sdk.history import HistoryClient
from rayward.sdk.kube.errors import KubeError
from tests.harness.client import BlockingKubeClient, get_name
from tests.harness.helm import CHART, run_helm
from tests.harness.manifests import build_group, build_ray_cluster, build_template
from tests.harness.polling import wait_until
from tests.harness.service_account import write_account_kubeconfig

pytestmark = pytest.mark.cluster

OPERATOR_NAMESPACE = "rayward-system"
OPERATOR_SELECTOR = "app.kubernetes.io/name=kuberay-operator"
PACKAGE = b"PK" + os.urandom(1 << 20)
PACKAGE_DIGEST = hashlib.sha256(PACKAGE).hexdigest()
ROOT = Path(__file__).parents[2]
READINESS_PROBE = """
from http.client import HTTPConnection
(connection := HTTPConnection("127.0.0.1", 8082)).request("GET", "/readyz")
print(connection.getresponse().status)
"""


@pytest.fixture
def cluster():
    """A separate cluster, because a release manages every namespace."""
    with LocalCluster(Options(host_mounts=images.list_rayward_directories())) as cluster:
        yield cluster
        print(
            BlockingKubeClient(cluster, OPERATOR_NAMESPACE)
            .run_kubectl("logs", "-lapp.kubernetes.io/part-of=rayward", "--tail=50", check=False)
            .stdout
        )


def build_sleeping_cluster(name, workers):
    """Build a RayCluster whose pods are ready immediately and run no Ray."""
    pod = build_template(terminationGracePeriodSeconds=0) | {
        "metadata": {"annotations": {"ray.io/overwrite-container-cmd": "true"}}
    }
    probe = {"exec": {"command": ["true"]}}
    pod["spec"]["containers"][0] |= {"command": ["sleep", "infinity"], "readinessProbe": probe, "livenessProbe": probe}
    manifest = build_ray_cluster(name, build_group(replicas=workers, template=pod))
    manifest["spec"]["headGroupSpec"]["template"] = pod
    return manifest


def get_rejection(kube, manifest):
    try:
        kube.create(manifest, dryRun="All")
    except KubeError as error:
        return str(error)
    return ""


def read_operator_log(operator_kube):
    return operator_kube.run_kubectl("logs", "deployment/rayward").stdout


def list_pod_uids(kube):
    return {pod["metadata"]["uid"] for pod in kube.list_pods()}


def create_editor(kube):
    """Return the kubeconfig of a user whose only rights are those of `rayward-editor` in the namespace of `kube`."""
    kube.create({"metadata": {"name": "editor"}}, kinds.SERVICE_ACCOUNT)
    account = f"--serviceaccount={kube.namespace}:editor"
    kube.run_kubectl("create", "rolebinding", "editor", "--clusterrole=rayward-editor", account)
    return write_account_kubeconfig(kube, "editor")


def copy_package(kubeconfig, *, upload):
    """Download the package from the history service through the API server, after uploading it if `upload`."""

    async def iter_chunks():
        yield PACKAGE

    async def run_transfer():
        async with AsyncClient(kubeconfig=kubeconfig) as client:
            history = HistoryClient(await client.get_session())
            assert await history.is_available()
            if upload:
                await history.upload_code(PACKAGE_DIGEST, iter_chunks(), len(PACKAGE))
            return b"".join([chunk async for chunk in history.stream(f"code/{PACKAGE_DIGEST}")])

    return wait_until(lambda: asyncio.run(run_transfer()), interval=1)


def test_helm_install_upgrade_and_uninstall_preserve_ray_clusters(cluster):
    operator_kube, kube = BlockingKubeClient(cluster, OPERATOR_NAMESPACE), BlockingKubeClient(cluster)
    release = ("rayward", CHART, "--namespace", OPERATOR_NAMESPACE, "--wait", "--timeout=200s")
    operator_kube.create(
        {"metadata": {"name": OPERATOR_NAMESPACE, "labels": {"pod-security.kubernetes.io/enforce": "restricted"}}},
        kinds.NAMESPACE,
    )
    run_helm(cluster, "install", *release)
    kube.create(build_sleeping_cluster("first", 1))
    kube.wait_for_workers("first", 1)
    invalid_cluster = build_ray_cluster("bad", build_group(minReplicas=5, maxReplicas=2))
    wait_until(lambda: "spec.workerGroupSpecs[0].minReplicas" in get_rejection(kube, invalid_cluster))
    records = [json.loads(line) for line in read_operator_log(operator_kube).splitlines()]
    assert not [record for record in records if "forbidden" in str(record) or record["level"] == "error"]
    assert (
        "Read-only"
        in operator_kube.run_kubectl("exec", "deployment/rayward", "--", "touch", "/home/ray/x", check=False).stderr
    )
    before = list_pod_uids(kube)
    assert copy_package(create_editor(kube), upload=True) == PACKAGE
    history_log = operator_kube.run_kubectl("logs", "deployment/rayward-history").stdout
    assert "forbidden" not in history_log and "Traceback" not in history_log

    column = {"op": "remove", "path": "/spec/versions/0/additionalPrinterColumns"}
    kube.patch(kinds.CRD, "rayclusters.ray.io", [column])
    values = {
        "singleNamespaceInstall": True,
        "watchNamespace": ["default"],
        "configuration": {"enabled": True, "defaultPodLabels": {"team": "vision"}},
        "logging": {"baseDir": "/var/log/rayward", "fileName": "operator.log", "sizeLimit": "10Mi"},
    }
    run_helm(cluster, "upgrade", *release, values=values)
    assert kube.get(kinds.CRD, "rayclusters.ray.io")["spec"]["versions"][0]["additionalPrinterColumns"]
    (pod,) = wait_until(lambda: len(pods := operator_kube.list_pods(OPERATOR_SELECTOR, terminating=True)) == 1 and pods)
    kube.edit_group("first", replicas=2)
    assert sorted("team" in pod["metadata"]["labels"] for pod in kube.wait_for_workers("first", 2)) == [False, True]
    assert (
        '"started"'
        in operator_kube.run_kubectl("exec", get_name(pod), "--", "cat", "/var/log/rayward/operator.log").stdout
    )
    wait_until(lambda: get_rejection(kube, invalid_cluster))
    assert copy_package(cluster.kubeconfig, upload=False) == PACKAGE

    run_helm(cluster, "uninstall", "rayward", "--namespace", OPERATOR_NAMESPACE, "--wait")
    assert kube.get(kinds.RAY_CLUSTER, "first")
    assert before < list_pod_uids(kube)
    assert not get_rejection(kube, invalid_cluster)
    wait_until(lambda: not operator_kube.list(kinds.SECRET))
    assert operator_kube.get(kinds.VOLUME_CLAIM, "rayward-history")


@pytest.mark.slow
def test_plain_manifests_install_and_uninstall_preserve_ray_clusters(cluster):
    operator_kube, kube = BlockingKubeClient(cluster, OPERATOR_NAMESPACE), BlockingKubeClient(cluster)
    manifests = subprocess.check_output([sys.executable, "-m", "rayward", "manifests"], text=True)
    operator_kube.run_kubectl("apply", "-f", "-", stdin=manifests)
    operator_kube.run_kubectl("rollout", "status", "deployment/rayward")
    kube.create(build_sleeping_cluster("first", 1))
    kube.wait_for_workers("first", 1)
    operator_kube.run_kubectl("delete", "-f", "-", stdin=manifests)
    assert len(kube.list_pods()) == 2


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_package_runs_local_cluster_from_any_directory(source, tmp_path):
    uv, venv = Path(sys.executable).with_name("uv"), tmp_path / "venv"
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}

    def run_command(*command):
        result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    requirement = f"rayward @ git+file://{ROOT}"
    if source == "wheel":
        run_command(uv, "build", "--system-certs", "--wheel", "--out-dir", tmp_path, ROOT)
        (requirement,) = tmp_path.glob("*.whl")
    run_command(uv, "venv", "--python", sys.executable, venv)
    run_command(uv, "pip", "install", "--system-certs", "--python", venv, requirement)
    rayward, name = venv / "bin" / "rayward", f"--name=installed-{os.getpid()}"
    try:
        run_command(rayward, "local", "up", name)
        assert "rayclusters" in run_command(rayward, "local", "exec", name, "--", "kubectl", "api-resources")
        assert "200" in run_command(rayward, "local", "exec", name, "--", sys.executable, "-c", READINESS_PROBE)
    finally:
        run_command(rayward, "local", "down", name)
