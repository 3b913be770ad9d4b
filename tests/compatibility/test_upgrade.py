"""Objects that the operator of format version 1 created keep running under the current operator."""

import io
import subprocess
import sys
import tarfile
import time
from contextlib import ExitStack
from pathlib import Path

import pytest

from rayward.api.kinds import RAY_CLUSTER, RAY_CRON_JOB, RAY_JOB, RAY_SERVICE
from tests.core.service.manifests import build_ray_service
from tests.harness.client import get_name
from tests.harness.manifests import (
    build_cluster_spec,
    build_group,
    build_ray_cluster,
    build_ray_policy,
    build_resource,
    build_template,
)
from tests.harness.polling import assert_remains_true, wait_until
from tests.harness.stub_cluster import StubCluster
from tests.harness.stub_gcs import build_shape
from tests.harness.stub_jobs import StubJobs
from tests.harness.stub_serve import StubServe

BASELINE_COMMIT = "0676b99"
REPOSITORY = Path(__file__).parents[2]
NO_AUTH = {"authOptions": {"mode": "disabled"}}


@pytest.fixture
def baseline_source(tmp_path):
    git = ["git", "-C", REPOSITORY]
    if subprocess.run([*git, "cat-file", "-e", BASELINE_COMMIT], capture_output=True, check=False).returncode:
        pytest.skip(f"git lacks commit {BASELINE_COMMIT}; run `git fetch --unshallow`")
    archive = subprocess.run([*git, "archive", BASELINE_COMMIT, "src"], capture_output=True, check=True).stdout
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        tar.extractall(tmp_path, filter="data")
    return tmp_path / "src"


class Workloads:
    """One object of each kind, with a stub Ray server on each head."""

    def __init__(self, kube, kubelet, stack):
        self.kube, self.stack, self.servers = kube, stack, {}
        stack.callback(kubelet.stop)
        kubelet.start_all(self._start_server, labels="ray.io/cluster,ray.io/cluster notin (fixed,autoscaled)")
        kube.create(build_ray_policy(rollout={"maxSurge": 2, "maxUnavailable": 0}))
        job_cluster = build_cluster_spec(**NO_AUTH)
        job = {"entrypoint": "true", "submissionMode": "HTTPMode", "rayClusterSpec": job_cluster}
        kube.create(build_resource("RayJob", "train", job))
        kube.create(build_ray_service("serve", rayClusterConfig=job_cluster))
        cron_template = {"entrypoint": "true", "clusterSelector": {"ray.io/cluster": "absent"}}
        kube.create(build_resource("RayCronJob", "yearly", {"schedule": "0 0 1 1 *", "jobTemplate": cron_template}))
        kube.patch(RAY_CRON_JOB, "yearly", {"status": {"lastScheduleTime": "2020-01-01T00:00:00Z"}}, "status")
        self.fixed = self._start_cluster(build_ray_cluster("fixed", build_group(replicas=2)))
        self.autoscaled = self._start_cluster(
            build_ray_cluster("autoscaled", build_group(), enableInTreeAutoscaling=True)
        )

    def wait_until_running(self):
        self.fixed.join_workers(2)
        self.autoscaled.gcs.set_demand({build_shape(CPU=1): 2})
        self.autoscaled.join_workers(2)
        self.autoscaled.gcs.set_demand()
        wait_until(lambda: self.autoscaled.get_replicas() == 2)
        wait_until(lambda: self.kube.get_status(RAY_JOB, "train")["jobStatus"] == "RUNNING")
        wait_until(lambda: self.kube.get_status(RAY_SERVICE, "serve")["activeServiceStatus"]["rayClusterName"])
        wait_until(lambda: self.kube.get_status(RAY_CRON_JOB, "yearly")["lastScheduleTime"] > "2021")

    def get_state(self):
        return {
            "pods": {get_name(pod): pod["metadata"]["uid"] for pod in self.kube.list_pods()},
            "clusters": {get_name(item): item["metadata"]["generation"] for item in self.kube.list(RAY_CLUSTER)},
            "jobs": [get_name(job) for job in self.kube.list(RAY_JOB)],
            "submissions": len(self.servers["RayJob"].runs),
            "serve_configs": len(self.servers["RayService"].configs),
            "drains": len(self.fixed.gcs.drains) + len(self.autoscaled.gcs.drains),
        }

    def _start_cluster(self, manifest):
        cluster = StubCluster(self.kube, manifest)
        self.stack.callback(cluster.gcs.close)
        return cluster

    def _start_server(self, pod, ip):
        kind = "RayJob" if get_name(pod).startswith("train") else "RayService"
        self.servers[kind] = self.stack.enter_context(StubJobs(ip) if kind == "RayJob" else StubServe(ip, time.time))


def is_rolled_out(cluster, old_workers):
    for pod in cluster.kube.list_workers(cluster.name):
        if pod["status"]["phase"] == "Pending":
            cluster.start(pod)
    workers = set(cluster.list_workers())
    return len(workers) == len(old_workers) and workers.isdisjoint(old_workers)


def test_workloads_are_undisturbed_when_the_operator_is_upgraded(
    baseline_source, kube_without_operator, kubelet_without_operator, start_operator
):
    kube = kube_without_operator
    environment = {"PYTHONPATH": str(baseline_source)}
    locate_package = [sys.executable, "-c", "import rayward; print(rayward.__file__)"]
    assert subprocess.check_output(locate_package, env=environment, text=True).startswith(str(baseline_source))
    baseline_operator = start_operator(kube, env=environment)
    with ExitStack() as stack:
        workloads = Workloads(kube, kubelet_without_operator, stack)
        workloads.wait_until_running()
        expected = workloads.get_state()
        assert (len(expected["pods"]), len(expected["jobs"]), expected["submissions"]) == (8, 2, 1)
        assert baseline_operator.stop() == 0

        # A cleared observedGeneration that is written again proves that the current operator reconciled the object.
        objects = [(RAY_JOB, "train"), (RAY_SERVICE, "serve"), *((RAY_CLUSTER, name) for name in expected["clusters"])]
        for kind, name in objects:
            kube.patch(kind, name, {"status": {"observedGeneration": None}}, "status")
        start_operator(kube)
        wait_until(lambda: all(kube.get_status(kind, name)["observedGeneration"] for kind, name in objects))
        assert_remains_true(lambda: workloads.get_state() == expected, seconds=2)
        assert kube.get_status(RAY_JOB, "train")["jobDeploymentStatus"] == "Running"

        old_workers = {cluster: cluster.list_workers() for cluster in (workloads.fixed, workloads.autoscaled)}
        for cluster in old_workers:
            kube.edit_group(cluster.name, template=build_template(memory="2Gi"))
        for cluster, names in old_workers.items():
            wait_until(lambda cluster=cluster, names=names: is_rolled_out(cluster, names))

        workloads.servers["RayJob"].set_status(kube.get_status(RAY_JOB, "train")["jobId"], "SUCCEEDED")
        kube.wait_for(RAY_JOB, "train", "Complete")
        state = workloads.get_state()
        assert (state["submissions"], state["serve_configs"]) == (1, expected["serve_configs"])
        assert kube.list_events("InvalidRecord") == []
