"""Usage, decisions and demand, recorded by the real process from a real API server, with stubs of Ray."""

import json
import re
import time
import urllib.request

import pytest

from rayward.api import kinds
from rayward.api.metered import decode_metered_pod
from rayward.history.usage.journal import CHECKPOINT_PATH
from rayward.history.usage.metrics import COST_METRIC
from rayward.history.usage.replay import fetch_deleted_objects
from rayward.sdk.kube.client import KubeClient
from rayward.sdk.kube.credentials import ConfigLoader
from tests.cli.commands import run_rayward
from tests.harness.client import get_name
from tests.harness.history import HistoryProcess
from tests.harness.kubelet import FakeKubelet, allocate_address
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

PRICE = 3600
"""One per second."""


@pytest.fixture
def history(kube, tmp_path):
    kube.create(build_ray_policy(groups=[{"name": "workers", "pricePerHour": PRICE}], head={"pricePerHour": PRICE}))
    flags = ("--watch-namespace", kube.namespace, "--metrics-address=127.0.0.1:0")
    with HistoryProcess(kube.cluster, tmp_path, *flags) as history:
        yield history


def fetch_json(history, kube, path, **params):
    response = history.get(kube.namespace, path, **params)
    assert response.status == 200, response.body
    return response.json()


def fetch_groups(history, kube, **params):
    return {row["name"]: row for row in fetch_json(history, kube, "cost", by="group", **params)["rows"]}


def read_metrics(history):
    (port,) = (record["port"] for record in history.list_records("listening")[-2:] if "flag" in record)
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"http://127.0.0.1:{port}/metrics") as reply:
        return reply.read().decode()


def test_cluster_states_demand_and_decisions_outlive_the_cluster(kube, history):
    cluster = StubCluster(kube, build_ray_cluster("demo", build_group(), enableInTreeAutoscaling=True))
    with cluster.gcs:
        cluster.gcs.set_demand({build_shape(CPU=1): 1})
        wait_until(lambda: fetch_json(history, kube, "demand")["samples"][-1]["pendingCount"], interval=0.5)
        (worker,) = cluster.join_workers(1)
        cluster.gcs.set_busy(worker)
        cluster.gcs.set_demand()
        wait_until(lambda: fetch_groups(history, kube)["workers"]["busySpend"] > 3, interval=0.5)
        cluster.gcs.set_idle(worker)
        idle_at = time.time()
        wait_until(lambda: fetch_groups(history, kube)["workers"]["idleSpend"] > 2, interval=0.5)
        until = time.time()
        assert fetch_groups(history, kube, until=until)["workers"]["idleSpend"] == pytest.approx(until - idle_at, abs=1)
        kube.delete(kinds.RAY_CLUSTER, "demo")
        wait_until(lambda: not fetch_json(history, kube, "demand")["samples"][-1]["known"], interval=0.5)
    samples = fetch_json(history, kube, "demand", cluster="demo")["samples"]
    assert [{"resources": {"CPU": 1}, "count": 1}] in [sample["pending"] for sample in samples]
    assert {"CPU": 1} in [sample["used"] for sample in samples]
    decisions = fetch_json(history, kube, "decisions", cluster="demo")["decisions"]
    (launch,) = (decision for decision in decisions if decision["reason"] == "CreatedWorkerPod")
    assert "1 x (1 CPU)" in launch["message"]
    assert not fetch_groups(history, kube)["headgroup"]["estimated"]
    series = f'{COST_METRIC}{{estimated="false",namespace="{kube.namespace}",state="head"}}'
    wait_until(lambda: series in read_metrics(history), interval=0.5)


def test_pods_are_charged_for_their_lifetimes_when_the_service_is_killed(kube, history):
    node = {"apiVersion": "v1", "kind": "Node", "metadata": {"name": kube.namespace, "labels": {"capacity": "spot"}}}
    kube.create(node)
    node_prices = [{"nodeSelector": {"capacity": "spot"}, "pricePerHour": 2 * PRICE}]
    kube.patch(kinds.RAY_POLICY, "policy", {"spec": {"nodePrices": node_prices}})
    kube.create(build_ray_cluster("demo", build_group(replicas=3)))
    kubelet, pods, lifetimes = FakeKubelet(kube), kube.wait_for_workers("demo", 3), []

    def schedule_pod(pod):
        binding = {"metadata": {"name": get_name(pod)}, "target": {"name": kube.namespace}}
        kube.request("POST", kinds.POD.build_path(kube.namespace, get_name(pod), "binding"), binding)
        return time.time()

    def delete_pod(pod, scheduled_at):
        kubelet.finish_termination(pod)
        lifetimes.append(time.time() - scheduled_at)

    scheduled_times = list(map(schedule_pod, pods[:2]))
    checkpoint = history.store_directory / "v1" / CHECKPOINT_PATH
    wait_until(lambda: checkpoint.exists() and get_name(pods[1]) in checkpoint.read_text())
    history.kill()
    unseen_scheduled_at = schedule_pod(pods[2])
    time.sleep(5)
    delete_pod(pods[0], scheduled_times[0])
    delete_pod(pods[2], unseen_scheduled_at)
    time.sleep(3)
    history.start()
    fetch_groups(history, kube)
    delete_pod(pods[1], scheduled_times[1])
    # Three of the times are replayed, from timestamps in whole seconds.
    assert fetch_groups(history, kube)["workers"]["spend"] / 2 == pytest.approx(sum(lifetimes), abs=2.5)
    before = fetch_groups(history, kube)
    history.restart_process()
    assert fetch_groups(history, kube)["workers"]["spend"] / 2 == pytest.approx(before["workers"]["spend"] / 2, abs=1.5)
    kube.delete(kinds.NODE, kube.namespace)


def test_job_cost_is_written_at_its_end_and_when_its_pods_are_gone(kube, kubelet, history):
    spec = {"entrypoint": "true", "submissionMode": "HTTPMode", "rayClusterSpec": build_cluster_spec()}
    kube.create(build_resource("RayJob", "train", spec))
    cluster = wait_until(lambda: kube.get_status(kinds.RAY_JOB, "train")["rayClusterName"])
    with StubJobs(allocate_address()) as ray:
        kubelet.start(kube.wait_for_head(cluster), ip=ray.host)
        ray.set_status(wait_until(lambda: list(ray.jobs))[0], "SUCCEEDED")
        cost = wait_until(lambda: kube.get_status(kinds.RAY_JOB, "train")["cost"])
        assert (cost["total"] == cost["head"] > 0, cost.get("final", False)) == (True, False)
        assert_remains_true(lambda: kube.get_status(kinds.RAY_JOB, "train")["cost"] == cost, 3, interval=0.5)
    kube.delete(kinds.RAY_CLUSTER, cluster)
    wait_until(lambda: kube.get_status(kinds.RAY_JOB, "train")["cost"]["final"])
    (row,) = fetch_json(history, kube, "cost", by="job")["rows"]
    final_total = kube.get_status(kinds.RAY_JOB, "train")["cost"]["total"]
    assert (row["kind"], row["name"], row["spend"]) == ("RayJob", "train", pytest.approx(final_total))
    assert final_total > cost["total"]
    assert re.search(r"^rayjob/train +[0-9.]+ +0.00 ", run_rayward(kube, "cost", "--by", "job").stdout, re.MULTILINE)
    report = json.loads(run_rayward(kube, "cost", "--since", "1h", "-o", "json").stdout)
    assert (report["rows"][0]["name"], report["total"]["spend"]) == (kube.namespace, pytest.approx(final_total))
    assert "No usage" in run_rayward(kube, "cost", "--until", "1d").stderr
    history.stop()
    assert "history service is down" in run_rayward(kube, "cost", code=1).stderr


async def test_replay_returns_the_retained_deletions_when_its_version_has_expired(kube):
    kube.create({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "deleted"}, **build_template()})
    kube.delete(kinds.POD, "deleted")
    async with KubeClient(ConfigLoader(str(kube.cluster.kubeconfig))) as client:
        pods = await fetch_deleted_objects(client, kinds.POD, decode_metered_pod, kube.namespace, 1, {})
    assert [pod.name for pod in pods] == ["deleted"]


def test_every_decision_is_stored_when_events_are_rate_limited(kube, history):
    kube.create(build_ray_cluster("demo", build_group()))
    kube.wait_for_head("demo")
    for _ in range(75):
        kube.edit_group("demo", replicas=1)
        kube.wait_for_workers("demo", 1, interval=0.01)
        kube.edit_group("demo", replicas=0)
        kube.wait_for_workers("demo", 0, interval=0.01)

    def count_decisions():
        reasons = [row["reason"] for row in fetch_json(history, kube, "decisions")["decisions"]]
        return reasons.count("CreatedWorkerPod"), reasons.count("DeletedWorkerPod")

    wait_until(lambda: count_decisions() == (75, 75), interval=0.5)
