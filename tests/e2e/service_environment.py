"""A RayService on real Ray Serve, and clients for it that run inside the local cluster."""

import json
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from rayward.api import kinds
from tests.harness.manifests import build_group, build_resource, build_template, mount_code_config_map
from tests.harness.polling import wait_until

NAME = "shop"
TIMEOUT_SECONDS = 240

APPLICATION_SOURCE = """
import asyncio, json, os, time
from ray import serve
from starlette.responses import StreamingResponse

class Model:
    def __init__(self):
        self.started_at = time.time()

    def reconfigure(self, config):
        self.word = config["word"]

    def format_response(self):
        cluster = os.environ["RAY_CLUSTER_NAME"]
        return json.dumps({"cluster": cluster, "word": self.word, "started_at": self.started_at}) + "\\n"

    async def stream(self):
        for _ in range(5):
            yield self.format_response()
            await asyncio.sleep(0.2)

    async def __call__(self, request):
        if request.url.path == "/stream":
            return StreamingResponse(self.stream())
        if seconds := float(request.query_params.get("seconds", 0)):
            open("/tmp/request-started", "w").close()
            await asyncio.sleep(seconds)
        return self.format_response()

FAST_SCALING = dict(min_replicas=1, max_replicas=2, upscale_delay_s=0, metrics_interval_s=0.5, look_back_period_s=1)
elastic = serve.deployment(autoscaling_config=dict(FAST_SCALING, target_ongoing_requests=0.5))(Model).bind()
plain = serve.deployment(Model).bind()
SLOW_SCALING = dict(min_replicas=1, initial_replicas=3, max_replicas=9, downscale_delay_s=3600)
steady = serve.deployment(autoscaling_config=SLOW_SCALING)(Model).bind()
"""


def build_serve_config(app="plain", word="one", **deployment):
    entry = {"name": "Model", "user_config": {"word": word}, "max_ongoing_requests": 16, **deployment}
    return json.dumps({"applications": [{"name": "app", "import_path": f"shop:{app}", "deployments": [entry]}]})


def build_cluster_spec(image_suffix, version="2.61.0", *, workers=True):
    """Build a spec in which each Serve replica needs its own worker or, without `workers`, runs on the head."""
    image = f"rayproject/ray:{version}-{image_suffix}"
    template = mount_code_config_map(build_template(1, "2Gi", image, terminationGracePeriodSeconds=0))
    head = {"rayStartParams": {"num-cpus": "0" if workers else "4"}, "template": template}
    group = build_group("cpu", 1, minReplicas=1, maxReplicas=2, template=template)
    return {"enableInTreeAutoscaling": True, "headGroupSpec": head, "workerGroupSpecs": [group] * workers}


class ServeEnvironment:
    def __init__(self, kube, directory, name=NAME):
        self.kube, self.directory, self.name = kube, directory, name

    def create_service(self, **spec):
        self.kube.create(
            {
                "apiVersion": "v1",
                "kind": "ConfigMap",
                "metadata": {"name": "code"},
                "data": {"shop.py": APPLICATION_SOURCE},
            }
        )
        self.kube.create(build_resource("RayService", NAME, spec))
        self.wait_for_condition("Ready")
        return self

    def edit_spec(self, **spec):
        self.kube.patch(kinds.RAY_SERVICE, self.name, {"spec": spec})

    def wait_for_condition(self, condition_type, status="True", reason=None):
        return self.kube.wait_for(
            kinds.RAY_SERVICE, self.name, condition_type, status, reason, timeout=TIMEOUT_SECONDS, interval=0.25
        )

    def wait_until(self, check):
        return wait_until(check, timeout=TIMEOUT_SECONDS, interval=0.25)

    @property
    def status(self):
        return self.kube.get_status(kinds.RAY_SERVICE, self.name)

    @property
    def active(self):
        return self.status["activeServiceStatus"]["rayClusterName"]

    @property
    def clusters(self):
        return [cluster["metadata"]["name"] for cluster in self.kube.list(kinds.RAY_CLUSTER)]

    def get_address(self, service=None, port=8000):
        service_object = self.wait_until(lambda: self.kube.get(kinds.SERVICE, service or f"{self.name}-serve-svc"))
        return f"{service_object['spec']['clusterIP']}:{port}"

    def start_request(self, path="/", address=None):
        url = f"http://{address or self.get_address()}{path}"
        command = self.kube.cluster.command(["wget", "--no-proxy", "--tries=1", "--timeout=200", "-qO-", url])
        return subprocess.Popen(command, stdout=subprocess.PIPE, text=True)

    def get(self, path="/", address=None):
        """Return the first successful response. Retry, because the node's routing rules lag behind a new Service."""
        return self.wait_until(lambda: self.start_request(path, address).communicate()[0])

    @contextmanager
    def generate_load(self, address=None, pause_seconds=0):
        """Generate load during the block. Yield a function that returns the current totals."""
        self.get(address=address)
        log = self.directory / "load"
        command = [
            sys.executable,
            str(Path(__file__).with_name("load_generator.py")),
            address or self.get_address(),
            str(pause_seconds),
        ]
        with log.open("w") as output:
            process = subprocess.Popen(self.kube.cluster.command(command), stdin=subprocess.PIPE, stdout=output)
        try:
            yield lambda: json.loads(log.read_text().split("\n")[-2])
        finally:
            process.stdin.close()
            process.wait(90)

    def print_diagnostics(self):
        print(self.kube.run_kubectl("get", "pods", "-owide", check=False).stdout, self.status.get("conditions"))
        for event in self.kube.list_events(object_name=self.name):
            print(event["eventTime"], event["reason"], event.get("note"))
