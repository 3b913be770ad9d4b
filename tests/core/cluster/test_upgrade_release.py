import pytest
from msgspec.structs import replace

from rayward.api import well_known
from tests.core.cluster.simulator import ClusterSimulator, build_task_demand, start_autoscaling_cluster
from tests.harness.manifests import build_group


def start_cluster(autoscaled=False, **fields):
    group = build_group("gpu", 3, minReplicas=3)
    cluster = start_autoscaling_cluster(group, **fields) if autoscaled else ClusterSimulator(group, **fields)
    cluster.run_until_ready()
    for name in cluster.list_workers():
        cluster.set_busy(name, unrestartable=1)
    return cluster


def set_sizes(cluster, value):
    cluster.manifest["metadata"].setdefault("annotations", {})[well_known.UPGRADE_SIZES] = value
    return cluster


def list_draining(cluster):
    return [
        name for name in cluster.list_workers() if well_known.DRAIN_CAUSE in cluster.pods[name].metadata.annotations
    ]


@pytest.mark.parametrize("autoscaled", [False, True])
def test_only_idle_workers_are_released_and_spec_applies_again_afterwards(autoscaled):
    cluster = start_cluster(autoscaled, policy={"scaleDown": {"order": [{"policy": "Oldest"}]}})
    *busy, idle = cluster.list_workers()
    assert len(set_sizes(cluster, '{"gpu":1}').wait(600).list_workers()) == 3
    cluster.set_idle(idle)
    assert (cluster.wait(5).list_workers(), list_draining(cluster), cluster.get_replicas()) == (busy, [], 3)
    del cluster.manifest["metadata"]["annotations"][well_known.UPGRADE_SIZES]
    assert cluster.wait(1).count_workers() == {"gpu": 3}


@pytest.mark.parametrize(
    ("version", "placement_group", "is_drained"),
    [("2.61.0", False, True), ("2.61.0", True, False), ("2.55.0", False, False)],
)
def test_worker_is_drained_when_serve_can_move_its_replicas(version, placement_group, is_drained):
    cluster = start_cluster(rayVersion=version)
    _, destination, victim = cluster.list_workers()
    cluster.set_busy(victim, unrestartable=1, placement_group=placement_group)
    for name, free_cpus in ((destination, 0.25), (victim, 0.75)):
        node = cluster.ray_nodes[name]
        cluster.ray_nodes[name] = replace(node, available={**node.total, "CPU": free_cpus})
    assert list_draining(set_sizes(cluster, '{"gpu":2}').wait(10)) == []
    assert (victim in list_draining(cluster.wait(10))) == is_drained


def test_demand_adds_workers_above_upgrade_size():
    cluster = set_sizes(start_cluster(autoscaled=True), '{"gpu":1}')
    cluster.demand = replace(cluster.demand, shapes=build_task_demand(1, CPU=1))
    assert cluster.wait(30).count_workers() == {"gpu": 4}


@pytest.mark.parametrize("value", ["{", '{"gpu":-1}', '{"other":0}'])
def test_spec_applies_when_annotation_has_no_size_for_group(value):
    cluster = start_cluster()
    cluster.set_idle(cluster.list_workers()[0])
    assert set_sizes(cluster, value).wait(30).count_workers() == {"gpu": 3}
