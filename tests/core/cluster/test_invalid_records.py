"""An undecodable stored record is reported on the cluster, which keeps running."""

import pytest

from rayward.api import well_known
from rayward.api.feature_gates import FeatureGates
from rayward.core.ray.state import ResourceDemand
from rayward.core.settings import Settings
from tests.core.cluster.simulator import ClusterSimulator, build_task_demand, start_autoscaling_cluster
from tests.harness.manifests import build_group


def assert_reported(cluster, key):
    condition = cluster.get_condition("RecordsValid")
    assert (condition.status, condition.reason) == ("False", "InvalidRecord")
    assert key in condition.message


@pytest.mark.parametrize("record", ["", "{", "[]", '{"cpu": -1}'])
def test_limits_block_launches_when_requests_record_is_undecodable(record):
    cluster = ClusterSimulator(
        build_group(replicas=1, maxReplicas=5), policy={"limits": {"cpu": "100"}}
    ).run_until_ready()
    (name,) = cluster.list_workers()
    cluster.annotate_pod(name, {well_known.REQUESTS: record})
    cluster.edit_spec(0, replicas=2)
    assert cluster.run_until_stable().list_workers() == [name]
    assert_reported(cluster, well_known.REQUESTS)
    cluster.annotate_pod(name, {well_known.REQUESTS: None})
    assert len(cluster.run_until_stable().list_workers()) == 2
    assert cluster.get_condition("RecordsValid") is None


def test_replicas_record_is_preserved_when_undecodable():
    cluster = start_autoscaling_cluster(build_group(replicas=0, minReplicas=0, maxReplicas=5))
    annotations = cluster.manifest["metadata"]["annotations"] = {well_known.AUTOSCALED_REPLICAS: "{"}
    cluster.demand = ResourceDemand(shapes=build_task_demand(1, CPU=1))
    assert len(cluster.run_until_stable().list_workers()) == 1
    assert annotations[well_known.AUTOSCALED_REPLICAS] == "{"
    assert_reported(cluster, well_known.AUTOSCALED_REPLICAS)


def test_busy_worker_finishes_draining_when_deadline_is_undecodable():
    cluster = ClusterSimulator(build_group(replicas=1, minReplicas=0, maxReplicas=5)).run_until_ready()
    (name,) = cluster.list_workers()
    cluster.set_busy(name)
    cluster.annotate_pod(name, {well_known.DRAIN_CAUSE: "replicas is 0", well_known.DRAIN_DEADLINE: "soon"})
    assert name in cluster.wait(3600).list_workers()
    assert_reported(cluster, well_known.DRAIN_DEADLINE)
    cluster.set_idle(name)
    assert name not in cluster.run_until_stable().list_workers()
    assert not cluster.interrupted_workers


@pytest.mark.parametrize("value", ["soon", "9" * 5000])
def test_undecodable_renewal_time_is_reported_and_rewritten(value):
    settings = Settings(gates=FeatureGates.from_string("RayClusterMTLS=true"))
    cluster = ClusterSimulator(settings=settings, tlsOptions={"enabled": True}).run_until_ready()
    (key,) = (key for key, obj in cluster.children.items() if well_known.RENEW_AT in obj.metadata.annotations)
    cluster.store.patch(*key, {"metadata": {"annotations": {well_known.RENEW_AT: value}}})
    (warning,) = (event for event in cluster.run_until_stable().events if event.warning)
    assert (warning.reason, well_known.RENEW_AT in warning.message) == ("InvalidRecord", True)
    assert int(cluster.children[key].metadata.annotations[well_known.RENEW_AT]) > cluster.now
