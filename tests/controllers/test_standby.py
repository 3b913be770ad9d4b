"""Standby clusters on a real API server, with simulated pods and a stub of each head's Jobs API."""

from contextlib import ExitStack

import pytest

from rayward.api.kinds import RAY_CLUSTER, RAY_CLUSTER_TEMPLATE, RAY_JOB, RAY_QUOTA
from tests.cli.commands import run_rayward
from tests.harness.client import get_condition, get_name
from tests.harness.kubelet import allocate_address
from tests.harness.manifests import build_cluster_spec, build_ray_cluster, build_ray_policy, build_resource
from tests.harness.polling import assert_remains_true, wait_until
from tests.harness.quotas import build_ray_quota
from tests.harness.standby import build_standby_template, list_standbys, wait_for_standbys
from tests.harness.stub_jobs import StubJobs

SPEC = build_cluster_spec(authOptions={"mode": "disabled"})


@pytest.fixture
def cleanups():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def start_standbys(kube, kubelet, cleanups):
    """A function that starts the heads of `count` standbys, and returns their stubs by cluster name."""

    def start_heads(count):
        stubs = {}
        for name in wait_until(lambda: len(names := list_standbys(kube)) == count and names):
            stubs[name] = cleanups.enter_context(StubJobs(allocate_address()))
            kubelet.start(kube.wait_for_head(name), ip=stubs[name].host)
        wait_for_standbys(kube, count)
        return stubs

    return start_heads


def create_job(kube, name, **metadata):
    spec = {"entrypoint": "true", "submissionMode": "HTTPMode", "rayClusterSpec": SPEC}
    kube.create(build_resource("RayJob", name, spec, **metadata))


def wait_for_claim_condition(kube, name):
    return wait_until(lambda: get_condition(kube.get(RAY_JOB, name), "StandbyClaimed"))


def test_concurrent_jobs_claim_one_standby_each_and_the_rest_start_cold(kube, start_standbys):
    kube.create(build_standby_template(SPEC, 2))
    stubs, names = start_standbys(2), ["a", "b", "c", "d"]
    head_names = {get_name(kube.wait_for_head(name)) for name in stubs}
    for name in names:
        create_job(kube, name)
    reasons = sorted(wait_for_claim_condition(kube, name)["reason"] for name in names)
    assert reasons == ["NoStandbyReady"] * 2 + ["StandbyClaimed"] * 2
    wait_until(lambda: [len(stub.runs) for stub in stubs.values()] == [1, 1])
    clusters = {kube.get_status(RAY_JOB, name)["rayClusterName"] for name in names}
    assert (len(clusters), stubs.keys() <= clusters) == (4, True)
    assert {get_name(kube.wait_for_head(name)) for name in stubs} == head_names
    wait_until(lambda: len(list_standbys(kube)) == 2)
    kube.patch(RAY_CLUSTER_TEMPLATE, "small", {"spec": {"standbyClusters": 0}})
    wait_until(lambda: {get_name(cluster) for cluster in kube.list(RAY_CLUSTER)} == clusters)


def test_explain_reports_cause_when_job_is_not_eligible(kube, start_standbys):
    kube.create(build_ray_policy(selector={"matchLabels": {"team": "a"}}))
    kube.create(build_standby_template(SPEC))
    start_standbys(1)
    create_job(kube, "train", labels={"team": "a"})
    assert wait_for_claim_condition(kube, "train")["reason"] == "NotEligible"
    assert "select other RayPolicies" in run_rayward(kube, "explain", "rayjob/train").stdout


def test_quota_counts_standbys_and_reclaims_only_as_many_as_needed(kube, start_standbys, cleanups):
    quota = get_name(kube.create(build_ray_quota(kube.namespace, kube.namespace, limits={"cpu": 2})))
    cleanups.callback(kube.delete, RAY_QUOTA, quota)
    kube.create(build_standby_template(SPEC, 2))
    first = set(start_standbys(2))
    wait_until(lambda: kube.get_status(RAY_QUOTA, quota)["used"]["cpu"] == "2")
    kube.create(build_ray_cluster("c"))
    kube.wait_for_head("c")
    assert_remains_true(lambda: len(first & set(list_standbys(kube))) == 1 and len(kube.list_pods()) == 2)
    create_job(kube, "train")
    assert wait_for_claim_condition(kube, "train")["status"] == "True"
    kube.delete(RAY_CLUSTER, "c")
    wait_until(lambda: [pod for name in list_standbys(kube) for pod in kube.list_pods(f"ray.io/cluster={name}")])
    kube.patch(RAY_QUOTA, quota, {"spec": {"budget": {"amount": 0, "period": "Day"}}})
    wait_until(lambda: len(kube.list_pods()) == 1)
    assert_remains_true(lambda: len(kube.list_pods()) == 1)
