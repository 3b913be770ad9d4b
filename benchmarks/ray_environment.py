"""The workloads of the real-Ray scenarios, shared by every operator and the baseline."""

import json
import subprocess
import sys
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager

from benchmarks.manifests import build_sized_spec
from benchmarks.operators import BenchmarkEnvironment
from rayward.api import kinds
from rayward.api.meta import Manifest
from tests.harness.client import BlockingKubeClient, get_name
from tests.harness.fixtures import create_test_namespace
from tests.harness.manifests import mount_code_config_map
from tests.harness.polling import wait_until
from tests.harness.ray_driver import RemoteDriver

TIMEOUT_SECONDS = 600
ENTRYPOINT = "python -c 'import ray; print(ray.get(ray.remote(lambda: 42).remote()))'"
SERVE_CONFIG = json.dumps({"applications": [{"name": "app", "import_path": "application:app"}]})
_APPLICATION = """
import os
from ray import serve

@serve.deployment
def get_cluster_name(request):
    return os.environ["RAY_CLUSTER_NAME"]

app = get_cluster_name.bind()
"""
CODE_CONFIG_MAP = {"metadata": {"name": "code"}, "data": {"application.py": _APPLICATION}}
_RESPONSE_WATCH_PROGRAM = """
import sys, time, urllib.request
previous_body = None
while True:
    try:
        body = urllib.request.urlopen(sys.argv[1], timeout=1).read()
        if body != previous_body:
            print(time.time(), flush=True)
        previous_body = body
    except OSError:
        pass
    time.sleep(0.1)
"""


@contextmanager
def create_namespace(environment: BenchmarkEnvironment) -> Generator[BlockingKubeClient]:
    with create_test_namespace(environment.cluster) as kube:
        yield kube
    wait_until(lambda: not kube.list_pods(terminating=True), TIMEOUT_SECONDS)
    time.sleep(3)  # Containers outlive their pods for a moment, and would slow the next scenario.


def measure_seconds_until(predicate: Callable[[], object], started: float) -> float:
    wait_until(predicate, TIMEOUT_SECONDS, interval=0.1)
    return time.time() - started


def build_serving_spec() -> Manifest:
    spec = build_sized_spec(1)
    for group_spec in (spec["headGroupSpec"], *spec["workerGroupSpecs"]):
        mount_code_config_map(group_spec["template"])
    return spec


@contextmanager
def watch_responses(environment: BenchmarkEnvironment, url: str) -> Generator[Iterator[float]]:
    """Poll `url`, and yield an iterator over the time of the first response from each cluster."""
    argv = environment.cluster.command(
        ["timeout", str(TIMEOUT_SECONDS), sys.executable, "-c", _RESPONSE_WATCH_PROGRAM, url]
    )
    with subprocess.Popen(argv, stdout=subprocess.PIPE) as poller:
        try:
            yield map(float, poller.stdout or ())
        finally:
            poller.terminate()


@contextmanager
def watch_worker_creations(kube: BlockingKubeClient) -> Generator[Iterator[float]]:
    """Yield an iterator over the times at which worker pods are created."""
    query = f"watch=1&labelSelector=ray.io/node-type=worker&timeoutSeconds={TIMEOUT_SECONDS}"
    path = f"{kinds.POD.build_path(kube.namespace)}?{query}"
    with subprocess.Popen([*kube.cluster.kubectl_argv, "get", "--raw", path], stdout=subprocess.PIPE) as watch:
        try:
            yield (time.time() for line in watch.stdout or () if line.startswith(b'{"type":"ADDED"'))
        finally:
            watch.kill()


@contextmanager
def start_driver_on_head(kube: BlockingKubeClient) -> Generator[RemoteDriver]:
    with RemoteDriver(kube.cluster, kube.namespace, get_name(kube.wait_for_head("c"))) as driver:
        driver("task = ray.remote(lambda: 42); held = []")
        yield driver


def make_unschedulable(pod: Manifest) -> None:
    pod["spec"]["nodeSelector"] = {"no-such": "node"}
