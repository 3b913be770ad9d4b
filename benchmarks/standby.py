"""RayJobs that find a standby cluster under Rayward. KubeRay has none, so it starts the same jobs' clusters cold."""

import shlex
import time

from benchmarks import targets
from benchmarks.manifests import build_sized_spec
from benchmarks.operators import RAYWARD, BenchmarkEnvironment
from benchmarks.ray_environment import TIMEOUT_SECONDS, create_namespace, measure_seconds_until
from rayward.api import kinds
from tests.harness.client import get_name
from tests.harness.manifests import build_resource
from tests.harness.standby import TEMPLATE_NAME, build_standby_template, wait_for_standbys

_START_TIME_PATH = "/tmp/started-at"
# The program of the cold `jobs` scenario, after a first line. Pods share the host's clock.
_PROGRAM = (
    f"import time; print(time.time(), file=open({_START_TIME_PATH!r}, 'w'), flush=True); "
    "import ray; print(ray.get(ray.remote(lambda: 42).remote()))"
)
_SETTLING_SECONDS = 5
"""Ray's agents still start for a few seconds after the pods are ready."""


def measure_standby_jobs(environment: BenchmarkEnvironment) -> dict[str, float]:
    http_seconds, first_line_seconds = _measure_job(environment, "HTTPMode")
    return {
        targets.STANDBY_HTTP_JOB: http_seconds,
        targets.STANDBY_FIRST_LINE: first_line_seconds,
        targets.STANDBY_K8S_JOB: _measure_job(environment, "K8sJobMode")[0],
    }


def _measure_job(environment: BenchmarkEnvironment, mode: str) -> tuple[float, float]:
    """Return the seconds from the job's creation to its completion, and to its first line."""
    cluster_spec, is_rayward = build_sized_spec(1), environment.operator.name == RAYWARD
    with create_namespace(environment) as kube:
        if is_rayward:
            cluster_spec.pop("authOptions", None)  # The default is token authentication.
            kube.create(build_standby_template(cluster_spec))
            wait_for_standbys(kube, timeout=TIMEOUT_SECONDS)
            time.sleep(_SETTLING_SECONDS)
        spec = {"entrypoint": shlex.join(["python", "-c", _PROGRAM]), "submissionMode": mode}
        started = time.time()
        kube.create(build_resource("RayJob", "j", spec | {"rayClusterSpec": cluster_spec}))
        seconds = measure_seconds_until(
            lambda: kube.get_status(kinds.RAY_JOB, "j")["jobDeploymentStatus"] == "Complete", started
        )
        status = kube.get_status(kinds.RAY_JOB, "j")
        assert (status["jobStatus"], status["rayClusterName"].startswith("standby-")) == ("SUCCEEDED", is_rayward)
        head = get_name(kube.wait_for_head(status["rayClusterName"]))
        first_line_at = float(kube.run_kubectl("exec", head, "--", "cat", _START_TIME_PATH).stdout)
        if is_rayward:  # Otherwise the pool refills, and the namespace never becomes empty.
            kube.delete(kinds.RAY_CLUSTER_TEMPLATE, TEMPLATE_NAME)
    return seconds, first_line_at - started
