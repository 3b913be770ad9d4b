"""Admission, preemption and elastic workloads under Kueue's real controller and webhooks, with simulated pods."""

import time
from collections import Counter
from contextlib import ExitStack

import pytest

from rayward.api.kinds import JOB, RAY_CLUSTER, RAY_JOB, RAY_POLICY, RAY_SERVICE
from rayward.local.cluster import LocalCluster
from tests.core.service.manifests import build_ray_service
from tests.harness.client import get_name
from tests.harness.clusters import CONTROL_PLANE
from tests.harness.endpoints import publish_endpoints
from tests.harness.fixtures import create_test_namespace, install_crds
from tests.harness.kubelet import FakeKubelet
from tests.harness.kueue import (
    RESOURCE_FLAVOR,
    assign_queue,
    create_queue,
    get_pod_counts,
    list_workloads,
    print_queue_state,
    requires_kueue,
    run_kueue,
)
from tests.harness.manifests import (
    build_cluster_spec,
    build_group,
    build_ray_cluster,
    build_ray_policy,
    build_resource,
    build_template,
)
from tests.harness.operator import OperatorProcess
from tests.harness.polling import assert_remains_true, wait_until
from tests.harness.stub_cluster import StubCluster
from tests.harness.stub_gcs import build_shape
from tests.harness.stub_jobs import StubJobs
from tests.harness.stub_serve import StubServe

pytestmark = [pytest.mark.cluster, pytest.mark.slow, requires_kueue]

QUOTA_CPUS = 5
RAY_PODS = "ray.io/is-ray-node=yes"
TOLERATION = {"key": "spot", "operator": "Exists", "effect": "NoSchedule"}
NO_AUTH = {"authOptions": {"mode": "disabled"}}


@pytest.fixture(scope="module")
def control_plane_with_kueue(tmp_path_factory):
    """A separate cluster, because Kueue's webhooks apply to every namespace."""
    directory = tmp_path_factory.mktemp("kueue")
    with LocalCluster(CONTROL_PLANE) as cluster, run_kueue(install_crds(cluster), directory) as log_path:
        operator = OperatorProcess(cluster, directory / "operator.log")
        yield cluster, log_path
        operator.stop()
        assert "Traceback" not in operator.read_output(), operator.read_output()


@pytest.fixture
def kube(control_plane_with_kueue):
    cluster, log_path = control_plane_with_kueue
    with create_test_namespace(cluster) as kube:
        create_queue(kube, QUOTA_CPUS, nodeLabels={"flavor": "spot"}, tolerations=[TOLERATION])
        yield kube
        print_queue_state(kube, log_path)


@pytest.fixture
def stack(kube):
    with ExitStack() as stack:
        yield stack


def start_pods(kube, stack, create_stub=None):
    """Start each ungated Ray pod. Return a list that receives `create_stub(ip)` for each head."""
    stubs = []

    def start_stub(pod, ip):
        if create_stub and pod["metadata"]["labels"]["ray.io/node-type"] == "head":
            stubs.append(stub_stack.enter_context(create_stub(ip)))

    stub_stack, kubelet = stack.enter_context(ExitStack()), FakeKubelet(kube)
    stack.callback(kubelet.stop)
    kubelet.start_all(start_stub)
    return stubs


def wait_for_admitted_pods(kube, name, flavor):
    """Wait until Kueue reports the pods of `name` as ready, and check that they are the two pods of `flavor`."""
    wait_until(lambda: list_workloads(kube, name, "Admitted", "PodsReady"))
    wait_until(lambda: [pod["status"]["phase"] for pod in kube.list_pods(RAY_PODS)] == ["Running"] * 2)
    for pod in kube.list_pods(RAY_PODS):
        assert pod["spec"]["nodeSelector"] == {"flavor": flavor}
        assert TOLERATION in pod["spec"]["tolerations"]


def evict_and_readmit(kube, name, on_admission=lambda: None):
    """Preempt `name` with a cluster that needs the whole quota, then readmit it with another node label."""
    on_admission()
    wait_for_admitted_pods(kube, name, "spot")
    preemptor = build_ray_cluster("preemptor")
    preemptor["spec"]["headGroupSpec"]["template"] = build_template(cpu=QUOTA_CPUS)
    kube.create(assign_queue(preemptor, high_priority=True))
    head_name = get_name(kube.wait_for_head("preemptor"))
    wait_until(lambda: list(map(get_name, kube.list_pods())) == [head_name])
    assert list_workloads(kube, name, "Evicted")
    kube.patch(RESOURCE_FLAVOR, kube.namespace, {"spec": {"nodeLabels": {"flavor": "reserved"}}})
    kube.delete(RAY_CLUSTER, "preemptor")
    wait_until(lambda: not kube.list_pods("ray.io/cluster=preemptor"))
    on_admission()
    wait_for_admitted_pods(kube, name, "reserved")


def count_workers_by_gate(kube):
    workers = kube.list_pods("ray.io/node-type=worker")
    return Counter("gated" if pod["spec"].get("schedulingGates") else "ungated" for pod in workers)


def wait_for_admitted_workers(kube, name, worker_count):
    def check_workers():
        assert count_workers_by_gate(kube) == Counter(ungated=worker_count)
        replaced = list_workloads(kube, name, "Finished")
        admitted = [workload for workload in list_workloads(kube, name, "Admitted") if workload not in replaced]
        assert [get_pod_counts(workload)["workers"] for workload in admitted] == [worker_count]
        return True

    wait_until(check_workers)


@pytest.mark.parametrize("elastic", [False, True])
def test_cluster_is_admitted_preempted_and_readmitted(kube, stack, elastic):
    start_pods(kube, stack)
    kube.create(assign_queue(build_ray_cluster("c", build_group(replicas=1)), elastic=elastic))
    evict_and_readmit(kube, "c")


@pytest.mark.parametrize("elastic", [False, True])
def test_service_is_admitted_preempted_and_readmitted(kube, stack, elastic):
    start_pods(kube, stack, lambda ip: StubServe(ip, time.time, ""))
    service = build_ray_service(rayClusterConfig=build_cluster_spec(build_group(replicas=1), **NO_AUTH))
    kube.create(assign_queue(service, elastic=elastic))
    evict_and_readmit(kube, "shop", lambda: publish_endpoints(kube, "shop-serve-svc", "IPv4", "192.0.2.", {"a": True}))
    kube.wait_for(RAY_SERVICE, "shop", "Ready")
    assert len(kube.list(RAY_CLUSTER)) == 1


def test_job_is_admitted_preempted_and_readmitted_and_releases_quota(kube, stack):
    stubs = start_pods(kube, stack, StubJobs)
    cluster_spec = build_cluster_spec(build_group(replicas=1))
    spec = {"entrypoint": "true", "submissionMode": "HTTPMode", "shutdownAfterJobFinishes": True}
    kube.create(assign_queue(build_resource("RayJob", "train", spec | {"rayClusterSpec": cluster_spec})))
    wait_until(lambda: kube.get_status(RAY_JOB, "train")["jobStatus"] == "RUNNING")
    evict_and_readmit(kube, "train")
    wait_until(lambda: kube.get_status(RAY_JOB, "train")["jobStatus"] == "RUNNING")
    stubs[-1].set_status(kube.get_status(RAY_JOB, "train")["jobId"], "SUCCEEDED")
    wait_until(lambda: list_workloads(kube, "train", "Finished") and not kube.list_pods())
    status = kube.get_status(RAY_JOB, "train")
    assert (status["jobDeploymentStatus"], status.get("failed", 0)) == ("Complete", 0)


def test_submitter_runs_in_admitted_flavor_with_pull_secrets_of_head(kube, stack):
    start_pods(kube, stack, StubJobs)
    cluster_spec = build_cluster_spec()
    cluster_spec["headGroupSpec"]["template"]["spec"]["imagePullSecrets"] = [{"name": "pull"}]
    spec = {"entrypoint": "true", "shutdownAfterJobFinishes": True, "rayClusterSpec": cluster_spec}
    kube.create(assign_queue(build_resource("RayJob", "train", spec), elastic=True))
    (pod,) = wait_until(lambda: kube.list_pods("job-name=train"))
    assert (pod["spec"]["nodeSelector"], pod["spec"]["imagePullSecrets"]) == ({"flavor": "spot"}, [{"name": "pull"}])
    assert not kube.get(JOB, "train")["spec"]["suspend"]
    assert "schedulingGates" not in pod["spec"]


def test_elastic_cluster_autoscales_and_rolls_out_within_quota(kube, stack):
    kube.create(build_ray_policy(rollout={"maxSurge": 1, "maxUnavailable": 0}), RAY_POLICY)
    manifest = build_ray_cluster("c", build_group(), enableInTreeAutoscaling=True)
    cluster = StubCluster(kube, assign_queue(manifest, elastic=True))
    stack.callback(cluster.gcs.close)
    wait_until(lambda: not kube.wait_for_head("c")["spec"].get("schedulingGates"))
    cluster.gcs.set_demand({build_shape(CPU=1): 10})
    wait_until(lambda: count_workers_by_gate(kube) == {"gated": 10})
    assert_remains_true(lambda: count_workers_by_gate(kube) == {"gated": 10})
    cluster.gcs.set_demand({build_shape(CPU=1): 2})
    wait_for_admitted_workers(kube, "c", 2)
    outdated = set(cluster.join_workers(2))
    cluster.gcs.set_demand()

    def start_ungated_workers():
        for pod in kube.list_workers("c"):
            if pod["status"]["phase"] == "Pending" and not pod["spec"].get("schedulingGates"):
                cluster.start(pod)
        return outdated.isdisjoint(cluster.list_workers())

    kube.edit_group("c", rayStartParams={"num-cpus": "1"})
    wait_until(start_ungated_workers)
    wait_for_admitted_workers(kube, "c", 2)


def test_elastic_service_gets_workers_before_it_first_serves(kube):
    cluster_spec = build_cluster_spec(build_group(minReplicas=2), enableInTreeAutoscaling=True)
    kube.create(assign_queue(build_ray_service(rayClusterConfig=cluster_spec), elastic=True))
    wait_for_admitted_workers(kube, "shop", 2)
