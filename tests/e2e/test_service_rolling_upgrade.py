"""A rolling upgrade of real Ray Serve under a ResourceQuota that has capacity for one more head, and no worker."""

import json
import time

import pytest

from rayward.api import kinds, well_known
from tests.e2e.service_environment import ServeEnvironment
from tests.harness.client import get_name
from tests.harness.manifests import build_group, build_ray_policy, build_template, mount_code_config_map

pytestmark = [pytest.mark.ray, pytest.mark.slow, pytest.mark.timeout(900)]
WORKER_COUNT, HEAD_CPUS = 2, 0.5
QUOTA_CPUS = WORKER_COUNT + 1
REQUEST_COUNT = 10_000
# A shorter drain of Serve's proxies, and actors that run at the priority of Ray's other processes.
RAY_ENV = {"RAY_SERVE_PROXY_MIN_DRAINING_PERIOD_S": "8", "RAY_worker_niceness": "0"}


def build_serve_config():
    """Build one application with a replica on each worker, and one on the head that autoscales in its code."""
    entry = {"name": "Model", "user_config": {"word": "one"}, "max_ongoing_requests": 16}
    on_head = {"ray_actor_options": {"num_cpus": 0, "resources": {"head": 0.01}}}
    applications = [
        {"name": "fixed", "import_path": "shop:plain", "deployments": [entry | {"num_replicas": WORKER_COUNT}]},
        {
            "name": "autoscaled",
            "import_path": "shop:steady",
            "route_prefix": "/other",
            "deployments": [entry | on_head],
        },
    ]
    return json.dumps({"applications": applications})


def build_cluster_spec(image_suffix, *, autoscaled):
    def build_pod_template(cpus):
        image = f"rayproject/ray:2.61.0-{image_suffix}"
        template = mount_code_config_map(build_template(cpus, "2Gi", image, terminationGracePeriodSeconds=0))
        template["spec"]["containers"][0]["env"] += [{"name": name, "value": value} for name, value in RAY_ENV.items()]
        return template

    head = {"resources": {"CPU": "0", "head": "1"}, "template": build_pod_template(HEAD_CPUS)}
    group = build_group("cpu", WORKER_COUNT, minReplicas=1, maxReplicas=6, template=build_pod_template(1))
    return {"enableInTreeAutoscaling": autoscaled, "headGroupSpec": head, "workerGroupSpecs": [group]}


class RollingEnvironment(ServeEnvironment):
    def __init__(self, kube, directory):
        super().__init__(kube, directory)
        self.max_cpus, self._last_line = 0, ""

    def wait_until(self, check):
        return super().wait_until(lambda: self._sample_usage() or check())

    def _sample_usage(self):
        pods = self.kube.list(kinds.POD)
        roles = [pod["metadata"]["labels"][well_known.NODE_TYPE] for pod in pods]
        self.max_cpus = max(self.max_cpus, roles.count("worker") + roles.count("head") * HEAD_CPUS)
        messages = [
            entry["message"] for entry in self.status.get("conditions", ()) if entry["type"] == "UpgradeInProgress"
        ]
        if (line := f"{len(pods)} pods: {messages}") != self._last_line:
            print(time.strftime("%T"), line, flush=True)
            self._last_line = line

    def wait_for_single_cluster(self, name):
        self.wait_until(lambda: self.clusters == [name] and len(self.kube.list(kinds.POD)) == 1 + WORKER_COUNT)

    def fetch_autoscaled_deployment(self):
        command = 'wget -qO- --header "Authorization: Bearer $RAY_AUTH_TOKEN" localhost:8265/api/serve/applications/'
        head = get_name(self.kube.wait_for_head(self.active))
        details = json.loads(self.kube.run_kubectl("exec", head, "--", "sh", "-c", command).stdout)
        return details["applications"]["autoscaled"]["deployments"]["Model"]


def count_fewest_replicas(spans, started_at, ended_at):
    """Return the lowest number of replicas that were between their first and their last response."""
    times = [started_at, *(end + 0.001 for _, end in spans if started_at < end < ended_at)]
    return min(sum(start <= moment <= end for start, end in spans) for moment in times)


def list_replica_ids(deployment):
    return {replica["replica_id"] for replica in deployment["replicas"] if replica["state"] == "RUNNING"}


@pytest.fixture
def environment(ray_kube, start_operator, tmp_path):
    start_operator(ray_kube)
    yield (environment := RollingEnvironment(ray_kube, tmp_path))
    environment.print_diagnostics()


@pytest.mark.parametrize("reverts", [False, True], ids=["forward", "reverted"])
def test_rolling_upgrade_loses_no_request_under_full_quota(environment, reverts):
    kube = environment.kube
    kube.set_quota({"limits.cpu": str(QUOTA_CPUS)})
    kube.create(build_ray_policy(serviceUpgrade={"maxSurge": 0, "maxUnavailable": 1}))
    old_spec, new_spec = build_cluster_spec("a", autoscaled=False), build_cluster_spec("b", autoscaled=True)
    environment.create_service(
        serveConfigV2=build_serve_config(), rayClusterConfig=old_spec, rayClusterDeletionDelaySeconds=0
    )
    environment.wait_for_condition("ApplicationsReady")
    old, address = environment.active, environment.get_address()
    original_ids = list_replica_ids(environment.fetch_autoscaled_deployment())
    with environment.generate_load(pause_seconds=0.1) as get_totals:
        environment.wait_until(lambda: len(get_totals()["replicas"].get(old, ())) == WORKER_COUNT)
        started_at = time.time()
        environment.edit_spec(rayClusterConfig=new_spec)
        environment.wait_until(lambda: len(get_totals()["replicas"]) == 2)
        (new,) = get_totals()["replicas"].keys() - {old}
        if reverts:
            environment.edit_spec(rayClusterConfig=old_spec)
        expected = old if reverts else new
        environment.wait_for_single_cluster(expected)
        ended_at = time.time()
        print(get_totals(), flush=True)
        # The last responses extend each remaining replica's span beyond `ended_at`.
        request_count = max(REQUEST_COUNT, sum(get_totals()["responses"].values()) + 100)
        environment.wait_until(lambda: sum(get_totals()["responses"].values()) >= request_count)
    result, deployment = get_totals(), environment.fetch_autoscaled_deployment()
    fewest_replicas = count_fewest_replicas(result["replica_spans"].values(), started_at, ended_at)
    percentiles = result.pop("latency_percentiles")
    print(result, deployment)
    print(
        f"{sum(result['responses'].values())} requests, {len(result['errors'])} lost, {ended_at - started_at:.0f} s; "
        f"lowest capacity {fewest_replicas} of {WORKER_COUNT} replicas; at most {environment.max_cpus} of {QUOTA_CPUS} "
        f"CPUs; latency p50 {percentiles[49] * 1000:.0f} ms, p99 {percentiles[98] * 1000:.0f} ms"
    )
    assert result["errors"] == []
    assert fewest_replicas == WORKER_COUNT - 1
    assert environment.max_cpus == QUOTA_CPUS and not kube.list_events("FailedToCreateWorkerPod")
    assert environment.get_address() == address
    assert all(result["responses"][f"{kind} {expected} one"] for kind in ("fresh", "keep-alive", "streaming"))
    assert len(list_replica_ids(deployment)) == 3
    assert deployment["deployment_config"]["autoscaling_config"]["max_replicas"] == 9
    if reverts:
        assert original_ids & list_replica_ids(deployment), "pausing Serve's autoscaler must not restart replicas"
