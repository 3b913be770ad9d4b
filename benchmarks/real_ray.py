"""Scenarios with real Ray in real pods."""

import json
import random
import re
import time
from collections.abc import Generator
from contextlib import contextmanager
from statistics import median

from benchmarks import targets
from benchmarks.manifests import build_sized_spec
from benchmarks.operators import IMAGE, BenchmarkEnvironment
from benchmarks.ray_environment import (
    CODE_CONFIG_MAP,
    ENTRYPOINT,
    SERVE_CONFIG,
    TIMEOUT_SECONDS,
    build_serving_spec,
    create_namespace,
    make_unschedulable,
    measure_seconds_until,
    start_driver_on_head,
    watch_responses,
    watch_worker_creations,
)
from rayward.api import kinds
from tests.harness.client import BlockingKubeClient, get_condition, get_name
from tests.harness.manifests import build_resource
from tests.harness.polling import wait_until
from tests.harness.ray_driver import RemoteDriver


@contextmanager
def _start_cluster_and_driver(
    environment: BenchmarkEnvironment, kube: BlockingKubeClient, *, schedulable: bool
) -> Generator[RemoteDriver]:
    env = [{"name": name, "value": value} for name, value in environment.operator.sidecar_env.items()]
    spec = build_sized_spec(0, enableInTreeAutoscaling=True, autoscalerOptions={"env": env, "version": "v2"})
    if not schedulable:
        make_unschedulable(spec["workerGroupSpecs"][0]["template"])
    kube.create(build_resource("RayCluster", "c", spec))
    wait_until(lambda: kube.get_status(kinds.RAY_CLUSTER, "c")["state"] == "ready", TIMEOUT_SECONDS)
    with start_driver_on_head(kube) as driver:
        yield driver


def _sleep_random_interval() -> None:
    """Randomize the phase relative to Ray's autoscaler sidecar, which polls every 5 s."""
    time.sleep(1 + random.uniform(0, 5))


def measure_cluster_ready(environment: BenchmarkEnvironment) -> dict[str, float]:
    with create_namespace(environment) as kube:
        started = time.time()
        kube.create(build_resource("RayCluster", "c", build_sized_spec(2)))
        seconds = measure_seconds_until(lambda: kube.get_status(kinds.RAY_CLUSTER, "c")["state"] == "ready", started)
        assert [get_condition(pod, "Ready")["status"] for pod in kube.list_pods()] == ["True"] * 3
        with start_driver_on_head(kube) as driver:
            assert driver("sum(node['Alive'] for node in ray.nodes())") == 3
    return {targets.READY: seconds}


def measure_first_result(environment: BenchmarkEnvironment) -> dict[str, float]:
    with (
        create_namespace(environment) as kube,
        _start_cluster_and_driver(environment, kube, schedulable=True) as driver,
    ):
        _sleep_random_interval()
        seconds = driver("started = time.time(); ray.get(task.remote()); time.time() - started")
        sidecar = _read_sidecar_mebibytes(kube)
    return {targets.FIRST_RESULT: seconds} | ({targets.AUTOSCALER_MEMORY: sidecar} if sidecar else {})


def _read_sidecar_mebibytes(kube: BlockingKubeClient) -> float:
    head = kube.wait_for_head("c")
    if len(head["spec"]["containers"]) == 1:
        return 0
    statuses = kube.run_kubectl(
        "exec", get_name(head), "-c", "autoscaler", "--", "sh", "-c", "cat /proc/[0-9]*/status"
    ).stdout
    return max(int(kibibytes) for kibibytes in re.findall(r"RssAnon:\s*(\d+)", statuses)) / 1024


def measure_scale_up_latency(environment: BenchmarkEnvironment) -> dict[str, float]:
    """Measure with unschedulable workers, so that only the operator and the API server are timed."""
    with (
        create_namespace(environment) as kube,
        _start_cluster_and_driver(environment, kube, schedulable=False) as driver,
        watch_worker_creations(kube) as creation_times,
    ):

        def measure_burst(tasks: int) -> float:
            _sleep_random_interval()
            submitted = driver(f"now = time.time(); held += [task.remote() for _ in range({tasks})]; now")
            return float([next(creation_times) for _ in range(tasks)][-1] - submitted)

        return {
            targets.ONE_TASK: median(measure_burst(1) for _ in range(5)),
            targets.BURST: measure_burst(200),
        }


def measure_jobs(environment: BenchmarkEnvironment) -> dict[str, float]:
    return {
        targets.HTTP_JOB: _measure_job(environment, "HTTPMode"),
        targets.K8S_JOB: _measure_job(environment, "K8sJobMode"),
    }


def _measure_job(environment: BenchmarkEnvironment, mode: str) -> float:
    with create_namespace(environment) as kube:
        started = time.time()
        spec = {"entrypoint": ENTRYPOINT, "submissionMode": mode, "rayClusterSpec": build_sized_spec(1)}
        kube.create(build_resource("RayJob", "j", spec))
        seconds = measure_seconds_until(
            lambda: kube.get_status(kinds.RAY_JOB, "j")["jobDeploymentStatus"] == "Complete", started
        )
        assert kube.get_status(kinds.RAY_JOB, "j")["jobStatus"] == "SUCCEEDED"
    return seconds


def measure_service(environment: BenchmarkEnvironment) -> dict[str, float]:
    spec = build_serving_spec()
    with (
        create_namespace(environment) as kube,
        watch_responses(environment, f"http://s-serve-svc.{kube.namespace}:8000") as response_times,
    ):
        kube.create(CODE_CONFIG_MAP, kinds.CONFIG_MAP)
        started = time.time()
        kube.create(build_resource("RayService", "s", {"serveConfigV2": SERVE_CONFIG, "rayClusterConfig": spec}))
        first_response_seconds = next(response_times) - started
        time.sleep(3)
        started = time.time()
        changed = json.loads(json.dumps(spec).replace(IMAGE, f"{IMAGE}-py311"))
        kube.patch(kinds.RAY_SERVICE, "s", {"spec": {"rayClusterConfig": changed}})
        switch_seconds = next(response_times) - started
    return {targets.FIRST_RESPONSE: first_response_seconds, targets.TRAFFIC_SWITCH: switch_seconds}
