"""Baselines: the pods and Services that Rayward would create, created directly with no operator."""

import json
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks import fleet_environment, ray_environment, targets
from benchmarks.manifests import build_resizable_spec, build_sized_spec
from benchmarks.operators import BenchmarkEnvironment
from rayward.api import kinds, well_known
from rayward.api.meta import Manifest
from rayward.controllers.concurrency import MAX_WORKERS
from tests.harness.client import BlockingKubeClient
from tests.harness.manifests import build_resource
from tests.harness.polling import wait_until

_MAX_CONCURRENT_WRITES = 48
"""Equal to Rayward's limit on concurrent requests."""
_HTTP_POLL_PROGRAM = """
import sys, time, urllib.request
method, url, body, expected_text = sys.argv[1:]
while True:
    request = urllib.request.Request(url, body.encode() or None, {"Content-Type": "application/json"}, method=method)
    try:
        if expected_text.encode() in urllib.request.urlopen(request).read():
            break
    except OSError:
        pass
    time.sleep(0.1)
"""


async def measure_many_clusters(environment: BenchmarkEnvironment) -> dict[str, float]:
    return {targets.MANY_CLUSTERS: await _measure_fleet_startup(environment, 1000, 3)}


async def measure_large_clusters(environment: BenchmarkEnvironment) -> dict[str, float]:
    return {targets.LARGE_CLUSTERS: await _measure_fleet_startup(environment, 200, 99)}


def measure_cluster_ready(environment: BenchmarkEnvironment) -> dict[str, float]:
    with ray_environment.create_namespace(environment) as kube:
        _, started = _start_cluster(kube, "c", build_sized_spec(2))
        return {targets.READY: ray_environment.measure_seconds_until(lambda: _are_all_pods_ready(kube), started)}


def measure_first_result(environment: BenchmarkEnvironment) -> dict[str, float]:
    with ray_environment.create_namespace(environment) as kube:
        (worker,) = _start_head_and_render_workers(kube, 1)
        with ray_environment.start_driver_on_head(kube) as driver:
            time.sleep(3)
            driver("started = time.time(); result = task.remote()")
            kube.create(worker)
            return {targets.FIRST_RESULT: driver("ray.get(result); time.time() - started")}


def measure_scale_up_latency(environment: BenchmarkEnvironment) -> dict[str, float]:
    with ray_environment.create_namespace(environment) as kube, ThreadPoolExecutor(MAX_WORKERS) as executor:
        workers = _start_head_and_render_workers(kube, 200)
        for worker in workers:
            ray_environment.make_unschedulable(worker)
        with (
            ray_environment.start_driver_on_head(kube) as driver,
            ray_environment.watch_worker_creations(kube) as creation_times,
        ):
            list(executor.map(lambda _: kube.list_pods(), workers))  # Opens the connections.
            time.sleep(3)
            submitted = driver("now = time.time(); held += [task.remote() for _ in range(200)]; now")
            executor.map(kube.create, workers)
            return {targets.BURST: [next(creation_times) for _ in workers][-1] - submitted}


def measure_jobs(environment: BenchmarkEnvironment) -> dict[str, float]:
    with ray_environment.create_namespace(environment) as kube:
        head, started = _start_cluster(kube, "c", build_sized_spec(1))
        ray_environment.measure_seconds_until(lambda: _are_all_pods_ready(kube), started)
        url = f"http://{head}:8265/api/jobs/"
        _poll_url(
            environment, "POST", url, json.dumps({"entrypoint": ray_environment.ENTRYPOINT, "submission_id": "j"})
        )
        _poll_url(environment, "GET", f"{url}j", expected_text="SUCCEEDED")
        return {targets.HTTP_JOB: time.time() - started}


def measure_service(environment: BenchmarkEnvironment) -> dict[str, float]:
    """Send requests directly to the head pod, bypassing any Service. The second cluster starts while the first runs."""

    def start_service(name: str) -> tuple[float, str]:
        head, started = _start_cluster(kube, name, ray_environment.build_serving_spec())
        _poll_url(environment, "PUT", f"http://{head}:8265/api/serve/applications/", ray_environment.SERVE_CONFIG)
        _poll_url(environment, "GET", f"http://{head}:8000/")
        return time.time() - started, f"http://{head}:8000/"

    with ray_environment.create_namespace(environment) as kube:
        kube.create(ray_environment.CODE_CONFIG_MAP, kinds.CONFIG_MAP)
        first_response_seconds, url = start_service("old")
        with ray_environment.watch_responses(environment, url):
            time.sleep(3)
            return {targets.FIRST_RESPONSE: first_response_seconds, targets.TRAFFIC_SWITCH: start_service("new")[0]}


async def _measure_fleet_startup(environment: BenchmarkEnvironment, clusters: int, workers: int) -> float:
    text = json.dumps(_render_objects("the-name", build_resizable_spec(workers), fleet_environment.NAMESPACE))
    objects = (
        manifest for number in range(clusters) for manifest in json.loads(text.replace("the-name", f"c{number}"))
    )
    async with fleet_environment.create_fleet_environment(environment) as fleet:
        creating = fleet_environment.run_concurrently(objects, fleet.create, _MAX_CONCURRENT_WRITES)
        return await fleet_environment.measure_seconds_until(
            creating, lambda: fleet.started == clusters * (workers + 1)
        )


def _render_objects(name: str, spec: Manifest, namespace: str) -> list[Manifest]:
    render = [sys.executable, "-m", "rayward", "render", "-n", namespace, "-o", "json", "-"]
    text = subprocess.check_output(render, input=json.dumps(build_resource("RayCluster", name, spec)), text=True)
    return json.loads(text)["items"]


def _render_unowned_objects(kube: BlockingKubeClient, name: str, spec: Manifest) -> list[Manifest]:
    objects = _render_objects(name, spec, kube.namespace)
    for manifest in objects:
        del manifest["metadata"][
            "ownerReferences"
        ]  # The owner does not exist, so the object would be garbage-collected.
    return objects


def _start_head_and_render_workers(kube: BlockingKubeClient, count: int) -> list[Manifest]:
    """Start the head, and return `count` worker manifests without the init container that waits for the GCS."""
    _start_cluster(kube, "c", build_sized_spec(0))
    wait_until(lambda: _are_all_pods_ready(kube), ray_environment.TIMEOUT_SECONDS, interval=0.1)
    objects = _render_unowned_objects(kube, "c", build_sized_spec(count))
    workers = [manifest for manifest in objects if manifest["metadata"]["labels"][well_known.NODE_TYPE] == "worker"]
    for worker in workers:
        del worker["spec"]["initContainers"]
    return workers


def _start_cluster(kube: BlockingKubeClient, name: str, spec: Manifest) -> tuple[str, float]:
    """Create the cluster's objects. Return the head's IP, once it is assigned, and the time of the first write."""
    objects, started = _render_unowned_objects(kube, name, spec), time.time()
    for manifest in objects:
        kube.create(manifest)
    head_ip = wait_until(lambda: kube.wait_for_head(name)["status"]["podIP"], ray_environment.TIMEOUT_SECONDS, 0.1)
    return head_ip, started


def _are_all_pods_ready(kube: BlockingKubeClient) -> bool:
    return all(pod["status"]["containerStatuses"][0]["ready"] for pod in kube.list_pods())


def _poll_url(
    environment: BenchmarkEnvironment, method: str, url: str, body: str = "", expected_text: str = ""
) -> None:
    argv = [sys.executable, "-c", _HTTP_POLL_PROGRAM, method, url, body, expected_text]
    subprocess.run(environment.cluster.command(argv), check=True, timeout=ray_environment.TIMEOUT_SECONDS)
