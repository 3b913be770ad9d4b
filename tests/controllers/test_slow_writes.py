"""On a real API server with a slow admission webhook: a stale plan stops, and a slow write delays nothing else."""

from functools import partial

import pytest

from rayward.api import well_known
from rayward.api.kinds import LEASE, RAY_CLUSTER, SERVICE
from rayward.core.permissions import LEASE_NAME
from tests.harness.client import get_name
from tests.harness.manifests import build_group, build_ray_cluster, build_ray_policy
from tests.harness.polling import assert_remains_true, wait_until
from tests.harness.slow_webhook import SlowWebhook

# Less than the webhook's timeout, so no held request has ended when a wait succeeds.
WHILE_HELD_SECONDS = 20


@pytest.fixture
def kube(kube_without_operator):
    return kube_without_operator


@pytest.fixture
def hold_requests(kube, tmp_path):
    return partial(SlowWebhook, kube, tmp_path)


def is_worker(name):
    return "-worker-" in name


def wait_for_new_head(kube, old_head):
    wait_until(
        lambda: set(map(get_name, kube.list_pods("ray.io/node-type=head"))) - {get_name(old_head)},
        timeout=WHILE_HELD_SECONDS,
    )


def reduce_maximum(kube):
    kube.edit_group("c", maxReplicas=5)


def suspend_cluster(kube):
    kube.patch(RAY_CLUSTER, "c", {"spec": {"suspend": True}})


def pause_cluster(kube):
    kube.patch(RAY_CLUSTER, "c", {"metadata": {"annotations": {well_known.PAUSED: "true"}}})


def delete_cluster(kube):
    kube.delete(RAY_CLUSTER, "c")


def limit_by_policy(kube):
    kube.create(build_ray_policy(limits={"cpu": "3"}))


@pytest.mark.parametrize("change", [reduce_maximum, suspend_cluster, pause_cluster, delete_cluster, limit_by_policy])
def test_running_plan_stops_when_its_inputs_change(kube, start_operator, hold_requests, change):
    start_operator(kube)
    with hold_requests("CREATE", is_worker, delay_seconds=0.3) as webhook:
        kube.create(build_ray_cluster("c", build_group(replicas=500, maxReplicas=500)))
        wait_until(lambda: len(webhook.names) > 10)
        change(kube)
        max_count = len(webhook.names) + 2 * 16  # The requests in flight, and those sent before the watch event.
        assert_remains_true(lambda: len(webhook.names) <= max_count, seconds=3)


def test_running_plan_stops_when_the_lease_is_lost(kube, start_operator, hold_requests):
    operator = start_operator(kube, "--enable-leader-election", f"--leader-election-namespace={kube.namespace}")
    with hold_requests("CREATE", is_worker, delay_seconds=1.5) as webhook:
        kube.create(build_ray_cluster("c", build_group(replicas=500, maxReplicas=500)))
        wait_until(lambda: len(webhook.names) > 5)
        kube.patch(LEASE, LEASE_NAME, {"spec": {"holderIdentity": "other_rayward-1", "leaseDurationSeconds": 999}})
        wait_until(lambda: operator.list_records("standing by") and not webhook.held_count)
        request_count = len(webhook.names)
        assert_remains_true(lambda: len(webhook.names) == request_count, seconds=2)


def test_each_pod_is_requested_once_when_a_plan_outlasts_its_reconcile(kube, start_operator, hold_requests):
    start_operator(kube)
    with hold_requests("CREATE", is_worker, delay_seconds=0.7) as webhook:
        kube.create(build_ray_cluster("c", build_group(replicas=60, maxReplicas=60)))
        kube.wait_for_workers("c", 60)
        assert_remains_true(lambda: len(webhook.names) == 60)
    assert len(kube.list_events("CreatedWorkerPod")) <= 1


def test_multi_host_replica_is_completed_when_its_first_hosts_start_early(
    kube, kubelet_without_operator, start_operator, hold_requests
):
    start_operator(kube)
    kubelet_without_operator.start_all()
    with hold_requests("CREATE", is_worker, delay_seconds=0.7) as webhook:
        kube.create(build_ray_cluster("c", build_group(replicas=1, numOfHosts=40)))
        kube.wait_for(RAY_CLUSTER, "c", "Ready")
    assert len(webhook.names) == 40


def test_cluster_gets_its_pods_when_creations_of_sixty_others_are_held(kube, start_operator, hold_requests):
    start_operator(kube)
    with hold_requests("CREATE", lambda name: name.startswith("held")) as webhook:
        for number in range(60):
            kube.create(build_ray_cluster(f"held-{number}", build_group(replicas=3), authOptions={"mode": "disabled"}))
        wait_until(lambda: webhook.held_count >= 48)
        kube.create(build_ray_cluster("c", build_group(replicas=10)))
        kube.wait_for_workers("c", 10, timeout=WHILE_HELD_SECONDS)
        wait_until(lambda: kube.get_status(RAY_CLUSTER, "held-0"))


def test_head_is_replaced_when_worker_deletions_are_held(kube, kubelet_without_operator, start_operator, hold_requests):
    start_operator(kube)
    kube.create(build_ray_cluster("c", build_group(replicas=200, maxReplicas=200)))
    kubelet_without_operator.start(head := kube.wait_for_head("c"))
    kube.wait_for_workers("c", 200, interval=0.5)
    kube.wait_for(RAY_CLUSTER, "c", "HeadPodReady")
    with hold_requests("DELETE", is_worker) as webhook:
        kube.edit_group("c", replicas=0)
        wait_until(lambda: webhook.held_count)
        kubelet_without_operator.fail_pod(head)
        wait_for_new_head(kube, head)
        kube.wait_for(RAY_CLUSTER, "c", "HeadPodReady", "False", timeout=WHILE_HELD_SECONDS)
        assert len(webhook.names) == webhook.held_count <= 16
        webhook.release_requests()
        kube.wait_for_workers("c", 0, interval=0.5)


@pytest.mark.parametrize(("operation", "resource"), [("UPDATE", "rayclusters/status"), ("CREATE", "services")])
def test_head_is_replaced_when_another_write_is_held(
    kube, kubelet_without_operator, start_operator, hold_requests, operation, resource
):
    start_operator(kube)
    kube.create(build_ray_cluster("c"))
    kubelet_without_operator.start(head := kube.wait_for_head("c"))
    kube.wait_for(RAY_CLUSTER, "c", "Ready")
    with hold_requests(operation, bool, resource=resource) as webhook:
        kube.delete(SERVICE, "c-head-svc")
        kube.patch(RAY_CLUSTER, "c", {"spec": {"workerGroupSpecs": [build_group()]}})
        wait_until(lambda: webhook.held_count)
        kubelet_without_operator.fail_pod(head)
        wait_for_new_head(kube, head)


@pytest.mark.parametrize(
    ("resource", "reason"), [("pods", "FailedToCreateHeadPod"), ("services", "FailedToCreateService")]
)
def test_first_webhook_timeout_is_reported(kube, start_operator, hold_requests, resource, reason):
    start_operator(kube)
    with hold_requests("CREATE", bool, resource=resource, timeout_seconds=5) as webhook:
        kube.create(build_ray_cluster("c"))
        assert "failed calling webhook" in wait_until(lambda: kube.list_events(reason))[0]["note"]
        assert len(webhook.names) <= 2, "only the retry after the backoff may have begun"
        wait_until(lambda: "failed calling webhook" in str(kube.get_status(RAY_CLUSTER, "c")))
