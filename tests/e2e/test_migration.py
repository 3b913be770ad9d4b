"""Migration from the real KubeRay to Rayward and back, each installed by its chart, with real Ray.

RAYWARD_TEST_KUBERAY_BINARY is the path of KubeRay 1.7's operator, RAYWARD_TEST_KUBERAY_CHARTS the directory with its
charts and their CRDs, and RAYWARD_TEST_KUBECTL_RAY the path of its kubectl plug-in.
"""

import os
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from rayward.api import kinds
from rayward.api.yaml_codec import load_value
from rayward.local import images
from rayward.local.cluster import LocalCluster
from rayward.local.options import Options
from tests.e2e.service_environment import ServeEnvironment, build_cluster_spec, build_serve_config
from tests.harness.client import BlockingKubeClient, get_name
from tests.harness.helm import CHART, run_helm
from tests.harness.manifests import build_group, build_ray_cluster, build_resource, build_template
from tests.harness.operator import OperatorProcess
from tests.harness.polling import assert_remains_true, wait_until
from tests.harness.ray_driver import RemoteDriver

BINARY, CHARTS, KUBECTL_RAY = (
    os.environ.get(f"RAYWARD_TEST_{name}", "") for name in ("KUBERAY_BINARY", "KUBERAY_CHARTS", "KUBECTL_RAY")
)
pytestmark = [
    pytest.mark.ray,
    pytest.mark.slow,
    pytest.mark.timeout(900),
    pytest.mark.skipif(
        not (BINARY and CHARTS), reason="needs RAYWARD_TEST_KUBERAY_BINARY and RAYWARD_TEST_KUBERAY_CHARTS"
    ),
]

WAIT_OPTIONS = {"timeout": 200, "interval": 0.5}
OLD_RAY, NEW_RAY = "2.55.0", "2.61.0"
ACTOR_SOURCE = """
@ray.remote(num_cpus=1)
class PodActor:
    def get_pid(self):
        return os.environ["HOSTNAME"], os.getpid()
actors = []
def add_actor():
    actors.append(PodActor.remote())
    return ray.get([actor.get_pid.remote() for actor in actors], timeout=150)
"""


class OperatorInstaller:
    def __init__(self, cluster, binary):
        self.cluster, self._binary = cluster, binary

    def install_kuberay(self, *flags, **values):
        values |= {"operatorCommand": str(self._binary), "podSecurityContext": {"runAsUser": 1000}}
        self._install_release("kuberay-operator", Path(CHARTS, "kuberay-operator"), values, *flags)

    def install_rayward(self, **values):
        self._install_release("rayward", CHART, values)

    def remove_release(self, release):
        run_helm(self.cluster, "uninstall", release, "--namespace", release)
        wait_until(
            lambda: (
                not BlockingKubeClient(self.cluster, release).list_pods("app.kubernetes.io/instance", terminating=True)
            )
        )

    def read_rayward_log(self):
        return BlockingKubeClient(self.cluster, "rayward").run_kubectl("logs", "deployment/rayward", check=False).stdout

    def _install_release(self, release, chart, values, *flags):
        namespace_flags = ("--namespace", release, "--create-namespace")
        run_helm(self.cluster, "upgrade", "--install", release, chart, *namespace_flags, *flags, values=values)


@pytest.fixture
def operators(tmp_path):
    mount_directory = tmp_path / "mount"
    mount_directory.mkdir(mode=0o755)
    options = Options(
        ray_versions=(NEW_RAY, OLD_RAY), host_mounts=(*images.list_rayward_directories(), str(mount_directory))
    )
    with LocalCluster(options) as cluster:
        yield (operators := OperatorInstaller(cluster, shutil.copy(BINARY, mount_directory)))
        kube = BlockingKubeClient(cluster)
        print(kube.run_kubectl("get", "pods,rayclusters,rayjobs,rayservices", "-A", check=False).stdout)
        print(
            BlockingKubeClient(cluster, "kuberay-operator")
            .run_kubectl("logs", "deployment/kuberay-operator", "--tail=15", check=False)
            .stdout
        )
        print(log := operators.read_rayward_log())
        assert "Traceback" not in log


def build_small_template(version, cpu=1):
    return build_template(cpu, "2Gi", f"rayproject/ray:{version}", terminationGracePeriodSeconds=0)


def list_running_pods(kube):
    """Return each pod's name and restart count, by UID."""
    return {
        pod["metadata"]["uid"]: (
            get_name(pod),
            sum(container_status["restartCount"] for container_status in pod["status"]["containerStatuses"]),
        )
        for pod in kube.list_pods()
    }


def wait_for_job(kube, name, state):
    wait_until(lambda: kube.get_status(kinds.RAY_JOB, name)["jobDeploymentStatus"] == state, **WAIT_OPTIONS)


def start_job(kube, name, spec):
    """Create a job that appends a line to /tmp/runs on each start, and ends once /tmp/go exists on its head."""
    entrypoint = "bash -c 'echo run >> /tmp/runs; until test -e /tmp/go; do sleep 0.5; done'"
    kube.create(build_resource("RayJob", name, {"entrypoint": entrypoint, "rayClusterSpec": spec}))


def finish_job(kube, name):
    head = get_name(kube.wait_for_head(kube.get_status(kinds.RAY_JOB, name)["rayClusterName"]))
    kube.run_kubectl("exec", head, "--", "touch", "/tmp/go")
    wait_for_job(kube, name, "Complete")
    assert kube.run_kubectl("exec", head, "--", "cat", "/tmp/runs").stdout == "run\n"
    assert kube.get_status(kinds.RAY_JOB, name)["succeeded"] == 1


def build_head_only_spec(version, **fields):
    return {"headGroupSpec": {"rayStartParams": {}, "template": build_small_template(version)}, **fields}


def build_autoscaling_cluster(version, **fields):
    manifest = build_ray_cluster(
        "busy", build_group(template=build_small_template(version)), enableInTreeAutoscaling=True, **fields
    )
    manifest["spec"]["headGroupSpec"]["template"] = build_small_template(version)
    return manifest


def test_rayward_adopts_busy_cluster_running_job_and_loaded_service(operators, tmp_path):
    cluster, kube = operators.cluster, BlockingKubeClient(operators.cluster)
    operators.install_kuberay(resources={"limits": None})
    token = {"rayVersion": OLD_RAY, "authOptions": {"mode": "token"}}
    kube.create(build_autoscaling_cluster(OLD_RAY, **token))
    start_job(kube, "long", build_head_only_spec(OLD_RAY))
    service_spec = build_cluster_spec("a", OLD_RAY, workers=False) | {"enableInTreeAutoscaling": False}
    serve_environment = ServeEnvironment(kube, tmp_path).create_service(
        serveConfigV2=build_serve_config(), rayClusterConfig=service_spec
    )
    kube.wait_for(kinds.RAY_CLUSTER, "busy", "HeadPodReady", **WAIT_OPTIONS)
    with (
        RemoteDriver(cluster, "default", get_name(kube.wait_for_head("busy"))) as driver,
        serve_environment.generate_load() as get_totals,
    ):
        driver(ACTOR_SOURCE)
        actors = driver("add_actor()")
        wait_until(lambda: kube.get_status(kinds.RAY_JOB, "long")["jobStatus"] == "RUNNING", **WAIT_OPTIONS)
        before, serving = list_running_pods(kube), serve_environment.active

        dry_run = OperatorProcess(cluster, tmp_path / "dry-run", ["--dry-run"], inside=True)
        wait_until(lambda: dry_run.list_records("would patch") and dry_run.list_records("would adopt"))
        assert_remains_true(lambda: not dry_run.list_records("would delete"), seconds=5)
        assert dry_run.stop() == 0
        print(dry_run.read_output())
        assert not [
            record for record in dry_run.list_records("would create") if record["target"].startswith(("Pod", "Ray"))
        ]
        assert "Traceback" not in dry_run.read_output()

        operators.install_rayward()
        wait_until(lambda: '"started"' in operators.read_rayward_log(), **WAIT_OPTIONS)
        assert "watches every namespace, so Rayward does not reconcile" in operators.read_rayward_log()
        assert not kube.list(kinds.SERVICE, "rayward.io/managed")
        operators.remove_release("kuberay-operator")
        wait_until(
            lambda: kube.get_status(kinds.RAY_CLUSTER, "busy")["autoscaler"]["mode"] == "Sidecar", **WAIT_OPTIONS
        )

        assert driver("add_actor()")[:1] == actors, "the new worker must join a head that requires a token"
        assert before.items() <= list_running_pods(kube).items()
        assert len(list_running_pods(kube)) == len(before) + 1
        finish_job(kube, "long")
    assert get_totals()["errors"] == []
    assert (serve_environment.clusters.count(serving), serve_environment.active) == (1, serving)
    assert len(get_totals()["replicas"][serving]) == 1
    print("responses", sum(get_totals()["responses"].values()))
    for kind, name in ((kinds.RAY_JOB, "long"), (kinds.RAY_SERVICE, "shop")):
        kube.delete(kind, name)
        wait_until(lambda: not kube.get(kind, name))  # noqa: B023


def test_kuberay_adopts_rayward_objects_with_default_token(operators, tmp_path):
    cluster, kube = operators.cluster, BlockingKubeClient(operators.cluster)
    operators.install_rayward()
    kube.create(build_autoscaling_cluster(NEW_RAY))
    start_job(kube, "long", build_head_only_spec(NEW_RAY))
    service_spec = build_cluster_spec("a", NEW_RAY, workers=False) | {"enableInTreeAutoscaling": False}
    serve_environment = ServeEnvironment(kube, tmp_path).create_service(
        serveConfigV2=build_serve_config(), rayClusterConfig=service_spec
    )
    kube.wait_for(kinds.RAY_CLUSTER, "busy", "HeadPodReady", **WAIT_OPTIONS)
    handback_command = [sys.executable, "-m", "rayward", "handback", f"--kubeconfig={cluster.kubeconfig}"]
    with (
        RemoteDriver(cluster, "default", get_name(kube.wait_for_head("busy"))) as driver,
        serve_environment.generate_load() as get_totals,
    ):
        driver(ACTOR_SOURCE)
        actors = driver("add_actor()")
        wait_until(lambda: kube.get_status(kinds.RAY_JOB, "long")["jobStatus"] == "RUNNING", **WAIT_OPTIONS)
        before, serving = list_running_pods(kube), serve_environment.active
        assert "Rayward still runs" in subprocess.run(handback_command, capture_output=True, text=True).stderr

        operators.remove_release("rayward")
        print(subprocess.check_output(handback_command, text=True))
        operators.install_kuberay("--skip-crds", resources={"limits": None})
        kube.edit_group("busy", replicas=2)

        assert driver("add_actor()")[:1] == actors
        version_annotation = "ray.io/kuberay-version"
        wait_until(
            lambda: "rayward" not in kube.get(kinds.RAY_CLUSTER, serving)["metadata"]["annotations"][version_annotation]
        )
        assert before.items() <= list_running_pods(kube).items()
        assert len(list_running_pods(kube)) == len(before) + 1
        finish_job(kube, "long")
        serve_environment.edit_spec(serveConfigV2=build_serve_config(word="two"))
        serve_environment.wait_until(lambda: get_totals()["responses"][f"fresh {serving} two"])
    assert (get_totals()["errors"], serve_environment.active) == ([], serving)
    assert not [event for event in kube.list_events() if event["reason"].startswith("Invalid")]


def test_namespaces_migrate_individually_with_kuberay_crds(operators):
    cluster = operators.cluster
    teams = [BlockingKubeClient(cluster, name) for name in ("first", "second")]
    for team in teams:
        team.create({"metadata": {"name": team.namespace}}, kinds.NAMESPACE)
    operators.install_kuberay(watchNamespace=["first", "second"], resources={"limits": None})
    operators.install_rayward(crds={"install": False})
    for team in teams:
        team.create(build_resource("RayCluster", "old", build_head_only_spec(OLD_RAY)))
    for team in teams:
        team.wait_for(kinds.RAY_CLUSTER, "old", "HeadPodReady", **WAIT_OPTIONS)
    first, second = teams
    before = list_running_pods(first)
    wait_until(
        lambda: "watches first, second, so Rayward does not reconcile" in operators.read_rayward_log(), **WAIT_OPTIONS
    )

    operators.install_kuberay(watchNamespace=["second"], resources={"limits": None})
    wait_until(lambda: first.list(kinds.SERVICE, "rayward.io/managed"), **WAIT_OPTIONS)
    wait_until(lambda: "cannot record status.autoscaler" in operators.read_rayward_log())
    first.create(build_autoscaling_cluster(NEW_RAY))
    first.wait_for(kinds.RAY_CLUSTER, "busy", "Ready", **WAIT_OPTIONS)
    with RemoteDriver(cluster, "first", get_name(first.wait_for_head("busy"))) as driver:
        driver(ACTOR_SOURCE)
        assert len(driver("add_actor()")) == 1
        wait_until(lambda: first.get_status(kinds.RAY_CLUSTER, "busy")["readyWorkerReplicas"] == 1)

        def list_resource_versions():
            return [cluster["metadata"]["resourceVersion"] for cluster in first.list(kinds.RAY_CLUSTER)]

        version_counts = Counter(tuple(list_resource_versions()) for _ in range(200))
        assert len(version_counts) <= 3, "fields that the CRD prunes must not be rewritten continuously"
    assert before.items() <= list_running_pods(first).items()
    assert not second.list(kinds.SERVICE, "rayward.io/managed")


@pytest.mark.skipif(not KUBECTL_RAY, reason="needs RAYWARD_TEST_KUBECTL_RAY")
def test_kuberay_cluster_chart_and_kubectl_plugin_work_unchanged(operators, tmp_path):
    cluster, kube = operators.cluster, BlockingKubeClient(operators.cluster)

    def run_kubectl_ray(*arguments):
        result = subprocess.run(cluster.command([KUBECTL_RAY, *arguments]), capture_output=True, text=True, timeout=200)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    operators.install_rayward(**load_kuberay_values())
    run_helm(cluster, "install", "raycluster", Path(CHARTS, "ray-cluster"), values={"image": {"tag": NEW_RAY}})
    name = "raycluster-kuberay"
    kube.wait_for(kinds.RAY_CLUSTER, name, "Ready", **WAIT_OPTIONS)
    assert "0.1.0" in run_kubectl_ray("version")
    assert "ready" in run_kubectl_ray("get", "cluster")
    assert "1/1" in run_kubectl_ray("get", "workergroup")
    assert get_name(kube.wait_for_head(name)) in run_kubectl_ray("get", "node")
    assert len(run_kubectl_ray("get", "token", name).strip()) > 20
    (tmp_path / "logs").mkdir()
    run_kubectl_ray("log", name, "--node-type=head", f"--out-dir={tmp_path / 'logs'}")
    assert list(tmp_path.glob("logs/*/gcs_server.out"))
    run_kubectl_ray("scale", "cluster", name, "--worker-group=workergroup", "--replicas=2")
    kube.wait_for_workers(name, 2)
    run_kubectl_ray("delete", "--yes", name)
    run_kubectl_ray(
        "create", "cluster", "made", f"--image=rayproject/ray:{NEW_RAY}", f"--ray-version={NEW_RAY}", "--wait"
    )
    run_kubectl_ray("create", "workergroup", "more", "--ray-cluster=made", f"--image=rayproject/ray:{NEW_RAY}")
    kube.wait_for_workers("made", 1, "more")


def load_kuberay_values():
    return load_value(Path(CHARTS, "kuberay-operator", "values.yaml").read_text())
