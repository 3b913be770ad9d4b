"""The cluster reconciler behind a proxy that injects faults."""

import itertools
import time
from functools import partial

import pytest

from rayward.api.kinds import RAY_CLUSTER, SERVICE
from tests.harness.client import get_name
from tests.harness.fault_proxy import HANG, LOSE_REPLY, FaultProxy
from tests.harness.manifests import build_group, build_ray_cluster
from tests.harness.polling import assert_remains_true, wait_until


@pytest.fixture
def proxy(kube_without_operator, tmp_path):
    with FaultProxy(kube_without_operator.cluster, tmp_path) as proxy:
        yield proxy


@pytest.fixture
def operator(kube_without_operator, proxy, start_operator):
    return start_operator(kube_without_operator, kubeconfig=proxy.kubeconfig)


def is_pod_creation(request, cluster=""):
    return request.method == "POST" and request.path.endswith("/pods") and f'"name":"{cluster}'.encode() in request.body


def test_pod_count_stays_within_max_despite_lost_responses_errors_and_slow_watch(
    kube_without_operator, kubelet_without_operator, proxy, operator
):
    faults = itertools.cycle([LOSE_REPLY, None, 500, 429, None, 409, None])
    proxy.fault = lambda request: next(faults) if request.is_write else None
    proxy.watch_delay["pods"] = 0.5
    kubelet_without_operator.start_all(node="node-1")
    kube_without_operator.create(build_ray_cluster("c", build_group(replicas=9, maxReplicas=5)))
    kube_without_operator.wait_for(RAY_CLUSTER, "c", "Ready")
    assert len(kube_without_operator.list_pods(terminating=True)) == 6

    def has_no_new_writes():
        writes = len(proxy.list_writes())
        time.sleep(1.5)
        return len(proxy.list_writes()) == writes

    wait_until(has_no_new_writes)


def test_head_is_not_duplicated_when_operator_is_killed_during_creations(
    kube_without_operator, kubelet_without_operator, proxy, operator
):
    kube = kube_without_operator
    proxy.fault = lambda request: HANG if is_pod_creation(request) else None
    kube.create(build_ray_cluster("c", build_group(replicas=3, maxReplicas=3)))
    created_pods = wait_until(lambda: len(kube.list_pods()) == 4 and kube.list_pods())
    proxy.fault = lambda request: None
    operator.restart_process()
    kubelet_without_operator.start_all()
    kube.wait_for(RAY_CLUSTER, "c", "Ready")
    assert list(map(get_name, kube.list_pods())) == list(map(get_name, created_pods))


def test_small_cluster_is_reconciled_when_writes_of_large_clusters_hang(kube_without_operator, proxy, operator):
    kube = kube_without_operator
    proxy.fault = lambda request: HANG if is_pod_creation(request, "huge") else None
    for name in (f"huge-{number}" for number in range(12)):
        kube.create(build_ray_cluster(name, build_group(replicas=500, maxReplicas=500)))
        wait_until(partial(kube.list_pods, f"ray.io/cluster={name}"), timeout=30)
    kube.create(build_ray_cluster("small", build_group(replicas=1)))
    kube.wait_for_workers("small", 1, timeout=30)
    assert len(kube.list_pods()) < 100


def test_recreated_cluster_waits_for_the_old_pods_and_deletes_none(kube, kubelet):
    kubelet.start_all(node="node-1")
    manifest = build_ray_cluster("c", build_group(replicas=2, maxReplicas=2))
    kube.create(manifest)
    kube.wait_for(RAY_CLUSTER, "c", "Ready")
    old = kube.list_pods()
    kube.delete(RAY_CLUSTER, "c")
    kube.create(manifest)
    wait_until(lambda: not kube.list_pods())

    kubelet.finish_termination(next(pod for pod in old if "head" in get_name(pod)))
    kube.wait_for_head("c")
    assert_remains_true(lambda: len(kube.list_workers("c", terminating=True)) == 2, 0.5)
    for pod in kube.list_workers("c", terminating=True):
        kubelet.finish_termination(pod)
    kube.wait_for(RAY_CLUSTER, "c", "Ready")


def test_unowned_service_is_neither_adopted_nor_deleted(kube, kubelet):
    spec = {"ports": [{"port": 80}]}
    unowned_service = kube.create(
        {"apiVersion": "v1", "kind": "Service", "metadata": {"name": "c-head-svc"}, "spec": spec}
    )
    kubelet.start_all()
    kube.create(build_ray_cluster("c"))
    assert (
        "belongs to someone else"
        in kube.wait_for(RAY_CLUSTER, "c", "Ready", "False", "FailedToCreateService")["message"]
    )
    assert kube.get(SERVICE, "c-head-svc") == unowned_service
    kube.delete(SERVICE, "c-head-svc")
    kube.wait_for(RAY_CLUSTER, "c", "Ready")


def test_other_clusters_are_reconciled_when_one_is_malformed_at_startup(
    kube_without_operator, kubelet_without_operator, start_operator
):
    kube = kube_without_operator
    malformed = build_ray_cluster("malformed")
    malformed["spec"]["headGroupSpec"]["template"] = {}
    malformed["spec"]["headGroupSpec"]["resources"] = {"CPU": "many"}
    kube.create(malformed)
    kube.create(build_ray_cluster("c"))
    kubelet_without_operator.start_all()
    start_operator(kube)
    kube.wait_for(RAY_CLUSTER, "c", "Ready")
    kube.wait_for(RAY_CLUSTER, "malformed", "SpecValid", "False")


def test_every_status_is_written_when_routine_writes_are_rate_limited(kube_without_operator, start_operator):
    names = [f"c{number}" for number in range(150)]
    for name in names:
        kube_without_operator.create(build_ray_cluster(name, authOptions={"mode": "disabled"}))
    start_operator(kube_without_operator)
    wait_until(
        lambda: sum("status" in cluster for cluster in kube_without_operator.list(RAY_CLUSTER)) == len(names),
        interval=0.5,
    )
