"""RayQuota on a real API server, with a stub of Ray's GCS."""

import json
from contextlib import ExitStack

import pytest

from rayward.api import kinds
from rayward.api.crds import build_crds
from rayward.api.kinds import NAMESPACE, POD, RAY_CLUSTER, RAY_JOB, RAY_QUOTA
from tests.harness.client import get_name
from tests.harness.fault_proxy import FaultProxy
from tests.harness.fixtures import create_test_namespace
from tests.harness.history import HistoryProcess
from tests.harness.manifests import build_group, build_ray_cluster, build_ray_policy, build_resource
from tests.harness.operator import PORT_FLAGS
from tests.harness.polling import assert_remains_true, wait_until
from tests.harness.quotas import build_gpu_group, build_gpu_job, build_ray_quota
from tests.harness.stub_cluster import StubCluster
from tests.harness.stub_gcs import build_shape


@pytest.fixture
def cleanups():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def create_quota(cleanups):
    """A function that creates a quota over the namespaces of its clients, and returns its name."""

    def create_and_register(*clients, **spec):
        name = clients[0].namespace
        clients[0].create(build_ray_quota(name, *(client.namespace for client in clients), **spec))
        cleanups.callback(clients[0].delete, RAY_QUOTA, name)
        return name

    return create_and_register


@pytest.fixture
def other(kube):
    with create_test_namespace(kube.cluster) as client:
        yield client


def count_workers(*clients):
    return sum(len(client.list_pods("ray.io/node-type=worker", terminating=True)) for client in clients)


def list_gpu_pods(kube):
    return {get_name(pod) for pod in kube.list(POD) if "nvidia.com/gpu" in str(pod["spec"])}


def wait_for_reason(kube, kind, name, reason):
    return kube.wait_for(kind, name, "QuotaGranted", "False", reason)["message"]


def test_limit_spans_namespaces_and_follows_edits(kube, other, create_quota):
    quota = create_quota(kube, other, limits={"gpu": 8})
    for client in (kube, other):
        client.create(build_ray_cluster("c", build_gpu_group(replicas=8)))
    wait_until(lambda: count_workers(kube, other) == 8)
    assert_remains_true(lambda: count_workers(kube, other) == 8)

    def check_status():
        status = kube.get_status(RAY_QUOTA, quota)
        assert (status["used"]["gpu"], status["limits"], status["clusterCount"]) == ("8", {"gpu": "8"}, 2)
        assert status["waiting"][0]["position"] == 1
        return "reservations" not in status

    wait_until(check_status)
    kube.patch(RAY_QUOTA, quota, {"spec": {"limits": {"gpu": 2}}})
    wait_until(lambda: kube.get_status(RAY_QUOTA, quota)["limits"] == {"gpu": "2"})
    assert_remains_true(lambda: count_workers(kube, other) == 8)
    kube.patch(NAMESPACE, kube.namespace, {"metadata": {"labels": {"unrelated": "true"}}})
    kube.patch(RAY_QUOTA, quota, {"spec": {"limits": {"gpu": None}}})
    wait_until(lambda: count_workers(kube, other) == 16)
    kube.wait_for(RAY_CLUSTER, "c", "QuotaGranted", "True")


def test_idle_worker_is_handed_to_waiting_cluster(kube, other, create_quota, cleanups):
    create_quota(kube, other, limits={"cpu": 4})
    holder, waiter = (
        StubCluster(client, build_ray_cluster("c", build_group(), enableInTreeAutoscaling=True))
        for client in (kube, other)
    )
    cleanups.enter_context(holder.gcs)
    cleanups.enter_context(waiter.gcs)
    holder.gcs.set_demand({build_shape(CPU=1): 2})
    busy, idle = holder.join_workers(2)
    holder.gcs.set_busy(busy)
    holder.gcs.set_busy(idle)
    holder.gcs.set_demand()
    waiter.gcs.set_demand({build_shape(CPU=1): 5})
    assert "position 1 for 5 more" in wait_for_reason(other, RAY_CLUSTER, "c", "QuotaLimit")
    holder.gcs.set_idle(idle)
    other.wait_for_workers("c", 1, timeout=30)
    assert holder.list_workers() == [busy]
    visible = str([other.get(RAY_CLUSTER, "c")["status"], [event["note"] for event in other.list_events()]])
    assert busy not in visible


def test_team_below_its_share_drains_borrowed_workers_one_at_a_time(kube, other, create_quota, cleanups):
    teams = [{"name": other.namespace, "guaranteed": {"cpu": 5}}]
    create_quota(kube, other, limits={"cpu": 6}, teams=teams, preemption="Borrowed")
    holder, waiter = (
        StubCluster(client, build_ray_cluster("c", build_group(), enableInTreeAutoscaling=True))
        for client in (kube, other)
    )
    cleanups.enter_context(holder.gcs)
    cleanups.enter_context(waiter.gcs)
    holder.gcs.set_demand({build_shape(CPU=1): 4})
    driver, protected, *borrowed = workers = holder.join_workers(4)
    for name in workers:
        holder.gcs.set_busy(name)
    holder.gcs.set_demand()
    holder.gcs.set_drivers(driver)
    kube.patch(POD, protected, {"metadata": {"annotations": {"rayward.io/do-not-disrupt": "true"}}})
    poll_count = holder.gcs.calls["GetAllJobInfo"]
    wait_until(lambda: holder.gcs.calls["GetAllJobInfo"] > poll_count + 1)
    waiter.gcs.set_demand({build_shape(CPU=1): 4})

    def list_draining():
        return [name for name in holder.list_workers() if holder.gcs.nodes[name].state == "DRAINING"]

    for worker_count in (1, 2):
        (victim,) = wait_until(list_draining)
        assert_remains_true(lambda victim=victim: list_draining() == [victim])
        assert count_workers(kube, other) == 4
        holder.gcs.set_idle(victim)
        other.wait_for_workers("c", worker_count)
    assert_remains_true(lambda: not list_draining())
    assert {drain.pod for drain in holder.gcs.drains if drain.deadline} == set(borrowed)


def test_pod_counts_and_is_relabeled_when_its_labels_are_edited(kube, create_quota):
    create_quota(kube, limits={"gpu": 2})
    kube.create(build_ray_cluster("c", build_gpu_group(replicas=2)))
    kube.create(build_ray_cluster("waiting", build_gpu_group(replicas=0)))
    names = set(map(get_name, kube.wait_for_workers("c", 2)))
    kube.edit_group("waiting", replicas=1)
    wait_for_reason(kube, RAY_CLUSTER, "waiting", "QuotaLimit")
    for labels in (
        {"ray.io/node-type": None},
        {"ray.io/node-type": "redis-cleanup", "ray.io/cluster": None},
        {"ray.io/cluster": "waiting"},
        {"ray.io/is-ray-node": None, "ray.io/identifier": None, "app.kubernetes.io/created-by": None},
    ):
        kube.patch(POD, min(names), {"metadata": {"labels": labels}})
        kube.wait_for_workers("c", 2)
        assert_remains_true(lambda: list_gpu_pods(kube) == names)
    for labels in ({"ray.io/group": None}, {"ray.io/node-type": "head"}):
        kube.patch(POD, min(list_gpu_pods(kube)), {"metadata": {"labels": labels}})
        assert_remains_true(lambda: len(list_gpu_pods(kube)) <= 2)


def test_label_edits_while_operator_is_down_free_no_capacity(kube_without_operator, create_quota, start_operator):
    kube = kube_without_operator
    quota = create_quota(kube, limits={"gpu": 2}, selector={"matchLabels": {"tier": "batch"}})
    operator = start_operator(kube)
    manifests = [build_ray_cluster(name, build_gpu_group(replicas=2)) for name in ("holder", "waiting")]
    for manifest in manifests:
        manifest["metadata"]["labels"] = {"tier": "batch"}
    kube.create(manifests[0])
    orphan, owned = map(get_name, kube.wait_for_workers("holder", 2))
    wait_until(lambda: "reservations" not in kube.get_status(RAY_QUOTA, quota))
    operator.stop()
    kube.patch(POD, orphan, {"metadata": {"labels": {"ray.io/node-type": None}, "ownerReferences": None}})
    kube.patch(RAY_CLUSTER, "holder", {"metadata": {"labels": {"tier": None}}})
    kube.create(manifests[1])
    start_operator(kube)
    wait_for_reason(kube, RAY_CLUSTER, "waiting", "QuotaLimit")
    assert_remains_true(lambda: list_gpu_pods(kube) == {orphan, owned})
    kube.edit_group("holder", replicas=0)
    kube.delete(POD, orphan)
    kube.wait_for_workers("waiting", 2)
    wait_until(lambda: kube.get_status(RAY_QUOTA, quota)["clusterCount"] == 1)


def test_job_waits_without_pods_until_its_minimum_fits(kube, create_quota):
    quota = create_quota(kube, limits={"gpu": 4})
    kube.create(build_gpu_job("first", 3))
    wait_until(lambda: count_workers(kube) == 3)
    kube.create(build_gpu_job("oversized", 5))
    kube.create(build_gpu_job("second", 2))
    assert "can never fit" in wait_for_reason(kube, RAY_JOB, "oversized", "ExceedsQuota")
    assert "position 1" in wait_for_reason(kube, RAY_JOB, "second", "QuotaLimit")
    assert len(kube.list_pods()) == 4
    wait_until(
        lambda: (
            [entry["ownerName"] for entry in kube.get_status(RAY_QUOTA, quota)["waiting"]] == ["second", "oversized"]
        )
    )
    cluster = kube.get_status(RAY_JOB, "second")["rayClusterName"]
    kube.patch(RAY_JOB, "first", {"spec": {"suspend": True, "shutdownAfterJobFinishes": True}})
    kube.wait_for_workers(cluster, 2)


def test_large_job_is_not_overtaken_when_finished_job_awaits_deletion(kube, create_quota):
    quota = create_quota(kube, limits={"gpu": 4})
    first = build_gpu_job("first", 3)
    first["spec"] |= {"shutdownAfterJobFinishes": True, "ttlSecondsAfterFinished": 200}
    kube.create(first)
    wait_until(lambda: count_workers(kube) == 3)
    for name, gpu_count in (("large", 4), ("small", 1)):
        kube.create(build_gpu_job(name, gpu_count))
        wait_for_reason(kube, RAY_JOB, name, "QuotaLimit")
    kube.patch(RAY_JOB, "first", {"spec": {"activeDeadlineSeconds": 1}})
    wait_until(lambda: kube.get_status(RAY_JOB, "first")["jobDeploymentStatus"] == "Failed")
    assert_remains_true(lambda: count_workers(kube) == 3)
    assert [entry["ownerName"] for entry in kube.get_status(RAY_QUOTA, quota)["waiting"]] == ["large", "small"]


def test_labels_do_not_exempt_cluster_unless_kueue_admitted_it(kube, create_quota, cleanups):
    schema = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
    crd = build_crds()[0] | {"metadata": {"name": "workloads.kueue.x-k8s.io"}}
    crd["metadata"]["annotations"] = {"api-approved.kubernetes.io": "unapproved"}
    crd["spec"] = {
        "group": "kueue.x-k8s.io",
        "scope": "Namespaced",
        "names": {"kind": "Workload", "plural": "workloads"},
        "versions": [{"name": "v1beta2", "served": True, "storage": True, "schema": {"openAPIV3Schema": schema}}],
    }
    kube.create(crd)
    cleanups.callback(kube.delete, kinds.CRD, get_name(crd))
    kube.wait_for(kinds.CRD, get_name(crd), "Established")
    quota = create_quota(kube, limits={"gpu": 2})
    manifest = build_ray_cluster("c", build_gpu_group(replicas=3))
    manifest["metadata"]["labels"] = {"kueue.x-k8s.io/queue-name": "queue"}
    uid = kube.create(manifest)["metadata"]["uid"]
    kube.wait_for(RAY_CLUSTER, "c", "QuotaGranted", "False")
    kube.wait_for_workers("c", 2)
    assert_remains_true(lambda: count_workers(kube) == 2)

    owner = {"apiVersion": "ray.io/v1", "kind": "RayCluster", "name": "c", "uid": uid, "controller": True}
    admitted = {"type": "Admitted", "status": "True", "reason": "Admitted", "message": ""}
    workload = build_resource("Workload", "c", {}, kinds.KUEUE_WORKLOAD.api_version, ownerReferences=[owner])
    kube.create(workload | {"status": {"conditions": [admitted | {"lastTransitionTime": "2027-01-01T00:00:00Z"}]}})
    kube.wait_for(RAY_CLUSTER, "c", "QuotaGranted", "True", "ManagedByKueue")
    kube.wait_for_workers("c", 3)
    wait_until(lambda: kube.get_status(RAY_QUOTA, quota)["holders"][0]["managedByKueue"])


def test_budget_blocks_new_work_and_last_known_spend_stands(kube, kubelet, create_quota, tmp_path):
    kube.create(build_ray_policy(groups=[{"name": "workers", "pricePerHour": 36_000}]))
    kube.create(build_ray_cluster("c", build_group(replicas=1)))
    kubelet.start_all(node="node")
    kube.wait_for(RAY_CLUSTER, "c", "Ready")
    with HistoryProcess(kube.cluster, tmp_path) as history:
        wait_until(lambda: history.get(kube.namespace, "cost").json()["total"]["spend"] > 1)
        quota = create_quota(kube, budget={"amount": 1, "period": "Month"})
        kube.wait_for(RAY_QUOTA, quota, "BudgetExhausted")
    kube.wait_for(RAY_QUOTA, quota, "BudgetWarning")
    kube.patch(RAY_QUOTA, quota, {"spec": {"budget": {"warningPercent": 50}}})
    assert "last known figure" in kube.wait_for(RAY_QUOTA, quota, "SpendCurrent", "False")["message"]
    kube.edit_group("c", replicas=2)
    kube.create(build_resource("RayJob", "job", {"entrypoint": "true", "clusterSelector": {"ray.io/cluster": "c"}}))
    wait_for_reason(kube, RAY_CLUSTER, "c", "BudgetExhausted")
    wait_for_reason(kube, RAY_JOB, "job", "BudgetExhausted")
    assert (count_workers(kube), kube.list(kinds.JOB)) == (1, [])
    (lost,) = kube.list_workers("c")
    kube.delete(POD, get_name(lost))
    kubelet.finish_termination(lost)
    wait_until(lambda: [pod for pod in kube.list_workers("c") if get_name(pod) != get_name(lost)])
    assert_remains_true(lambda: count_workers(kube) == 1)
    assert kube.with_namespace("default").list_events("BudgetExhausted", quota)
    kube.patch(RAY_QUOTA, quota, {"spec": {"budget": {"amount": 1e9}}})
    kube.wait_for_workers("c", 2)
    wait_until(lambda: "budget" not in str(kube.get_status(RAY_JOB, "job")))
    kubelet.stop()
    for pod in kube.list_pods():
        kubelet.finish_termination(pod)


def test_job_on_shared_cluster_remains_blocked_by_budget_when_operator_restarts(
    kube_without_operator, create_quota, start_operator, kubelet_without_operator
):
    kube = kube_without_operator
    operator = start_operator(kube)
    kube.create(build_ray_cluster("c"))
    kubelet_without_operator.start(kube.wait_for_head("c"))
    kube.wait_for(RAY_CLUSTER, "c", "Ready")
    kube.wait_for(RAY_QUOTA, create_quota(kube, budget={"amount": 0, "period": "Day"}), "BudgetExhausted")
    operator.stop()
    kube.create(build_resource("RayJob", "job", {"entrypoint": "true", "clusterSelector": {"ray.io/cluster": "c"}}))
    start_operator(kube)
    wait_for_reason(kube, RAY_JOB, "job", "BudgetExhausted")
    assert kube.list(kinds.JOB) == []


def kill_operator_during_worker_creation(kube, start_operator, directory):
    """Return the manifest of the worker whose creation the operator requested, and which was not applied."""
    bodies = []

    def delay_creation(request):
        if request.method == "POST" and b"-worker-" in request.body and request.path.endswith("/pods"):
            bodies.append(request.body)
            return 504 if len(bodies) > 1 else None  # The first is the dry run.
        return None

    with FaultProxy(kube.cluster, directory) as proxy:
        proxy.fault = delay_creation
        operator = start_operator(kube, kubeconfig=proxy.kubeconfig)
        wait_until(lambda: len(bodies) > 1)
        operator.kill()
    return json.loads(bodies[1])


def test_new_leader_counts_creation_that_is_applied_late(kube_without_operator, create_quota, start_operator, tmp_path):
    kube = kube_without_operator
    quota = create_quota(kube, limits={"gpu": 1})
    kube.create(build_ray_cluster("old", build_gpu_group(replicas=1)))
    late_pod = kill_operator_during_worker_creation(kube, start_operator, tmp_path)
    kube.patch(RAY_CLUSTER, "old", {"metadata": {"annotations": {"rayward.io/paused": "true"}}})
    kube.create(build_ray_cluster("new", build_gpu_group(replicas=1)))
    operator = start_operator(kube, *PORT_FLAGS)
    wait_for_reason(kube, RAY_CLUSTER, "new", "QuotaLimit")
    kube.create(late_pod, POD)
    assert_remains_true(lambda: count_workers(kube) == 1)
    wait_until(lambda: f'rayward_quota_used{{quota="{quota}",resource="gpu"}} 1.0' in operator.get("/metrics")[1])


def test_late_creation_stays_within_limit_when_pod_is_lost_after_failover(
    kube_without_operator, create_quota, start_operator, tmp_path
):
    kube = kube_without_operator
    quota = create_quota(kube, limits={"gpu": 1})
    kube.create(build_ray_cluster("c", build_gpu_group(replicas=1)))
    late_pod = kill_operator_during_worker_creation(kube, start_operator, tmp_path)
    start_operator(kube)
    kube.delete(POD, get_name(kube.wait_for_workers("c", 1)[0]))
    assert_remains_true(lambda: count_workers(kube) == 0)
    kube.patch(RAY_QUOTA, quota, {"spec": {"limits": {"gpu": 2}}})
    kube.wait_for_workers("c", 1)  # There is capacity for both pods now.
    kube.create(late_pod, POD)
    assert_remains_true(lambda: count_workers(kube) <= 2)


def test_namespace_scoped_operator_creates_no_pod_when_quota_selects_other_namespaces(
    kube_without_operator, create_quota, start_operator
):
    kube = kube_without_operator
    quota = create_quota(kube, kube.with_namespace("default"), limits={"gpu": 8})
    start_operator(kube)
    kube.create(build_ray_cluster("c", build_gpu_group(replicas=1)))
    assert "does not watch" in wait_for_reason(kube, RAY_CLUSTER, "c", "QuotaUnavailable")
    kube.wait_for(RAY_QUOTA, quota, "Ready", "False")
    assert kube.list_pods() == []


def test_operator_without_quota_adds_only_one_watch(kube_without_operator, start_operator, tmp_path):
    kube = kube_without_operator
    with FaultProxy(kube.cluster, tmp_path) as proxy:
        operator = start_operator(kube, kubeconfig=proxy.kubeconfig)
        kube.create(build_ray_cluster("c", build_gpu_group(replicas=1)))
        kube.wait_for_workers("c", 1)
        operator.stop()
    paths = {request.path for request in proxy.requests}
    assert not paths & {"/api/v1/namespaces", kinds.KUEUE_WORKLOAD.build_path(kube.namespace)}
    assert "QuotaGranted" not in str(kube.get_status(RAY_CLUSTER, "c"))


def test_forbidden_quotas_fail_closed_unless_operator_is_namespace_scoped(
    kube_without_operator, start_operator, tmp_path
):
    kube = kube_without_operator
    kube.create(build_ray_cluster("c"))
    with FaultProxy(kube.cluster, tmp_path) as proxy:
        proxy.fault = lambda request: 403 if request.path.endswith("/rayquotas") else None
        operator = start_operator(kube, "--watch-namespace=", kubeconfig=proxy.kubeconfig)
        assert "cannot be read" in wait_for_reason(kube, RAY_CLUSTER, "c", "QuotaUnavailable")
        assert kube.list_pods() == []
        operator.stop()
        operator = start_operator(kube, kubeconfig=proxy.kubeconfig)
        kube.wait_for_head("c")
        assert "RayQuotas do not apply" in operator.read_output()
        operator.stop()
