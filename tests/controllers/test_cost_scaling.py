"""Enlarged pods and the return to the preferred group on a real API server, with a stub of Ray's GCS."""

import time
from contextlib import closing

import pytest

from rayward.api.kinds import RAY_CLUSTER, RAY_QUOTA
from tests.cli.commands import run_rayward
from tests.harness.client import get_name
from tests.harness.manifests import build_group, build_ray_cluster, build_ray_policy
from tests.harness.polling import assert_remains_true, wait_until
from tests.harness.quotas import build_ray_quota
from tests.harness.stub_cluster import StubCluster
from tests.harness.stub_gcs import build_shape


def explain_cluster(kube):
    return " ".join(run_rayward(kube, "explain", "c").stdout.split())


def test_enlarged_pods_count_at_true_size_and_are_removed_when_idle(kube, request):
    kube.create(build_ray_quota(kube.namespace, kube.namespace, limits={"cpu": 10}))
    request.addfinalizer(lambda: kube.delete(RAY_QUOTA, kube.namespace))
    manifest = build_ray_cluster("c", build_group(idleTimeoutSeconds=1), enableInTreeAutoscaling=True)
    cluster = StubCluster(kube, manifest)
    with closing(cluster.gcs):
        cluster.gcs.set_demand({build_shape(CPU=4): 3})
        assert "groups[].maxPodSize" in kube.wait_for(RAY_CLUSTER, "c", "DemandInfeasible")["message"]

        kube.create(build_ray_policy(groups=[{"name": "workers", "pricePerHour": 1, "maxPodSize": {"cpu": 8}}]))
        pods = kube.wait_for_workers("c", 2)
        assert [pod["spec"]["containers"][0]["resources"]["requests"]["cpu"] for pod in pods] == ["4", "4"]
        kube.wait_for(RAY_CLUSTER, "c", "DemandInfeasible", "False")
        kube.wait_for(RAY_CLUSTER, "c", "QuotaGranted", "False")
        cluster.join_workers(2)
        wait_until(lambda: kube.get_status(RAY_CLUSTER, "c")["workerGroups"][0]["ready"] == 2)
        assert kube.get_status(RAY_CLUSTER, "c")["workerGroups"][0]["pricePerHour"] == pytest.approx(7.3, abs=0.01)
        assert f"{get_name(pods[0])}: 4 CPU" in explain_cluster(kube)

        cluster.gcs.set_demand()
        kube.wait_for_workers("c", 0)


@pytest.mark.slow
def test_work_returns_after_a_probe_and_actor_is_untouched(kube):
    kube.create(build_ray_policy(fallback={"unschedulableSeconds": 3}, scaleDown={"drainSeconds": 1}))
    groups = build_group("spot", priority=1), build_group("on-demand")
    cluster = StubCluster(kube, build_ray_cluster("c", *groups, enableInTreeAutoscaling=True))
    with closing(cluster.gcs) as gcs:
        gcs.set_demand({build_shape(CPU=1): 2})
        for pod in kube.wait_for_workers("c", 2, "spot"):
            cluster.kubelet.set_unschedulable(pod)
        with_task, with_actor = map(cluster.start, kube.wait_for_workers("c", 2, "on-demand"))
        gcs.set_busy(with_task)
        gcs.set_actors(with_actor, restartable=1)
        gcs.set_demand()
        kube.wait_for_workers("c", 0, "spot")
        wait_until(lambda: "2 replicas in place of group spot" in explain_cluster(kube), interval=1)

        (probe,) = kube.wait_for_workers("c", 1, "spot", timeout=90)
        assert not gcs.drains
        cluster.start(probe)
        (drain,) = wait_until(lambda: gcs.drains)
        assert drain.pod == with_task
        assert drain.deadline > time.time() + 365 * 86_400
        assert_remains_true(lambda: with_task in cluster.list_workers(), 3)
        assert "is deleted only when its work has ended" in explain_cluster(kube)

        gcs.set_busy(get_name(probe))
        gcs.set_idle(with_task)
        wait_until(lambda: set(cluster.list_workers()) == {with_actor, get_name(probe)})
        wait_until(lambda: "1 retained, as it has an actor" in explain_cluster(kube), interval=1)
        assert len(gcs.drains) == 1
        assert "returns to the preferred group spot" in kube.list_events("DrainingWorkerPod")[0]["note"]
