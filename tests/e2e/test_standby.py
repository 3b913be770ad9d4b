"""RayJobs on standby clusters of real Ray, with token authentication."""

import time

import pytest

from rayward.api import kinds
from tests.e2e.cluster_environment import TIMEOUT_SECONDS, build_autoscaling_cluster, build_worker_group
from tests.harness.client import get_name
from tests.harness.manifests import build_resource
from tests.harness.polling import wait_until
from tests.harness.standby import build_standby_template, list_standbys, wait_for_standbys

pytestmark = [pytest.mark.ray, pytest.mark.slow]

ENTRYPOINTS = {
    "HTTPMode": "python -c 'import ray; assert ray.get(ray.remote(lambda: 42).remote()) == 42'",
    "K8sJobMode": "echo started",
}


@pytest.mark.timeout(400)
def test_each_job_runs_on_its_own_standby_without_restarting_its_head(ray_kube, start_operator):
    kube, spec = ray_kube, build_autoscaling_cluster(build_worker_group("cpu"))["spec"]
    start_operator(kube)
    kube.create(build_standby_template(spec))
    for mode, entrypoint in ENTRYPOINTS.items():
        wait_for_standbys(kube, timeout=TIMEOUT_SECONDS)
        (standby,) = list_standbys(kube)
        name, head, started = mode.lower(), get_name(kube.wait_for_head(standby)), time.monotonic()
        job_spec = {"entrypoint": entrypoint, "submissionMode": mode, "rayClusterSpec": spec}
        kube.create(build_resource("RayJob", name, job_spec))
        wait_until(lambda name=name: kube.get_status(kinds.RAY_JOB, name)["endTime"], TIMEOUT_SECONDS)
        status = kube.get_status(kinds.RAY_JOB, name)
        print(f"{mode}: {time.monotonic() - started:.1f} s")
        assert (status["jobStatus"], status["rayClusterName"]) == ("SUCCEEDED", standby), status
        assert get_name(kube.wait_for_head(standby)) == head
        kube.delete(kinds.RAY_JOB, name)
        wait_until(lambda standby=standby: kube.get(kinds.RAY_CLUSTER, standby) is None)
