"""Enlarged pods and the return to the preferred group, on real Ray."""

import pytest

from rayward.api import well_known
from tests.e2e.cluster_environment import (
    NAME,
    TIMEOUT_SECONDS,
    build_autoscaling_cluster,
    build_worker_group,
    create_cluster_environment,
    parse_group_name,
)
from tests.harness.client import get_name
from tests.harness.manifests import build_ray_policy
from tests.harness.polling import wait_until

pytestmark = [pytest.mark.ray, pytest.mark.slow]

SPOT_LABEL = "example.com/spot"
START_WORK = """
import threading
from ray import serve

@ray.remote(num_cpus=1)
class Counter:
    def __init__(self, barrier=None):
        self.count = 0
        if barrier:
            signal_barrier(barrier)
            wait_for_signal()

    def increment(self):
        self.count += 1
        return self.count, os.environ["RAY_CLOUD_INSTANCE_ID"]

def wait_for_signal():
    while not kv._internal_kv_list("finish/"):
        time.sleep(0.5)

@ray.remote(max_retries=0)
def run_until_signal():
    signal_barrier("started")
    wait_for_signal()
    return os.environ["RAY_CLOUD_INSTANCE_ID"]

@serve.deployment
def get_replica_pod():
    return os.environ["RAY_CLOUD_INSTANCE_ID"]

def send_requests():
    handle = serve.run(get_replica_pod.bind())
    while not finished.wait(0.2):
        try:
            responses.append(handle.remote().result(timeout_s=60))
        except Exception as error:
            errors.append(repr(error))

serve.start()
responses, errors, finished = [], [], threading.Event()
threading.Thread(target=send_requests, daemon=True).start()
counter, starting_counter, task = Counter.remote(), Counter.remote("started"), run_until_signal.remote()
"""


@pytest.fixture(scope="module")
def environment(ray_cluster_with_crds, tmp_path_factory, request):
    spot = build_worker_group("spot", priority=1)
    spot["template"]["spec"]["nodeSelector"] = {SPOT_LABEL: "available"}
    policy = build_ray_policy(
        groups=[{"name": "on-demand", "maxPodSize": {"cpu": 4, "memory": "4Gi"}}],
        fallback={"unschedulableSeconds": 3},
        disruptionBudget={"maxUnavailable": "100%"},
        scaleDown={"drainSeconds": 1},
    )
    manifest = build_autoscaling_cluster(spot, build_worker_group("on-demand"))
    manifest["spec"]["headGroupSpec"]["template"]["spec"]["containers"][0]["resources"]["limits"]["memory"] = "4Gi"
    directory = tmp_path_factory.mktemp("environment")
    with create_cluster_environment(ray_cluster_with_crds, directory, policy, manifest) as environment:
        failure_count = request.session.testsfailed
        yield environment
        if request.session.testsfailed > failure_count:
            environment.print_diagnostics()
        environment.kube.run_kubectl("label", "nodes", "--all", f"{SPOT_LABEL}-")


def test_task_that_fits_no_template_runs_on_larger_pod_which_is_removed_when_idle(environment):
    with environment.expect_launches(**{"on-demand": 1}):
        environment.run("refs = [join_barrier.options(num_cpus=3, memory=2**31).remote('large', 2)]; None")
        (pod,) = environment.kube.wait_for_workers(NAME, 1)
        assert pod["spec"]["containers"][0]["resources"]["limits"] == {"cpu": "3", "memory": "2765Mi"}
        assert environment.run("signal_barrier('large'); get(refs)") == [get_name(pod)]
    assert not environment.kube.list_events("DemandInfeasible")


@pytest.mark.timeout(600)
def test_tasks_and_serve_replicas_return_to_preferred_group_and_actors_stay(environment):
    kube = environment.kube
    environment.run(START_WORK)
    kube.wait_for_workers(NAME, 4, "on-demand", timeout=TIMEOUT_SECONDS)
    kube.wait_for_workers(NAME, 0, "spot")
    fallback_pods = environment.list_worker_names("on-demand")
    kube.run_kubectl("label", "nodes", "--all", f"{SPOT_LABEL}=available")
    actor_pod = environment.run("wait_for_barrier('started', 2); get(counter.increment.remote())[1]")
    (replica_pod,) = wait_until(lambda: environment.run("responses[:1]"), timeout=TIMEOUT_SECONDS, interval=1)

    def list_draining_pods():
        nodes = environment.run("[ray._private.state.state.get_draining_nodes(), ray.nodes()]")
        addresses = {node["NodeManagerAddress"] for node in nodes[1] if node["NodeID"] in nodes[0]}
        return {get_name(pod) for pod in kube.list_workers(NAME) if pod["status"].get("podIP") in addresses}

    wait_until(
        lambda: parse_group_name(environment.run("responses[-1]")) == "spot", timeout=TIMEOUT_SECONDS, interval=1
    )
    (task_pod,) = wait_until(lambda: list_draining_pods() - {replica_pod}, timeout=TIMEOUT_SECONDS, interval=1)
    wait_until(lambda: replica_pod not in environment.list_worker_names(), timeout=TIMEOUT_SECONDS, interval=1)
    assert "2 retained, as it has an actor" in environment.get_group_status("on-demand")["returnMessage"]

    assert environment.run("signal_barrier('finish'); get(task)") == task_pod
    assert parse_group_name(environment.run("get(submit_tasks(1))")[0]) == "spot"
    assert environment.run("get(counter.increment.remote())") == [2, actor_pod]
    starting_actor_pod = environment.run("get(starting_counter.increment.remote())[1]")
    assert fallback_pods == {actor_pod, starting_actor_pod, replica_pod, task_pod}
    wait_until(lambda: environment.list_worker_names("on-demand") == {actor_pod, starting_actor_pod}, timeout=60)
    assert not any(well_known.DRAIN_CAUSE in pod["metadata"]["annotations"] for pod in kube.list_workers(NAME))
    assert environment.run("finished.set(); errors") == []
