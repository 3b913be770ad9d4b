"""Simultaneous failures and unusual specs."""

from collections import Counter

import pytest
from msgspec.structs import replace

from rayward.api import well_known
from rayward.api.meta import to_timestamp
from rayward.core.ray.state import ObservedRayState, ResourceDemand
from tests.core.cluster.simulator import ClusterSimulator, build_task_demand, start_autoscaling_cluster
from tests.harness.manifests import build_group, build_template

QUOTA = 'pods "x" is forbidden: exceeded quota: pods'


def override_snapshot(cluster, transform):
    """Apply `transform` to Ray's observed state, until `del cluster.build_snapshot`."""
    build_original_snapshot = cluster.build_snapshot
    cluster.build_snapshot = lambda: replace(snapshot := build_original_snapshot(), ray=transform(snapshot.ray))


@pytest.mark.parametrize("names", ["ab", "abc"])
def test_writes_are_bounded_when_all_groups_share_an_exhausted_quota(names):
    cluster = start_autoscaling_cluster(*(build_group(name, priority=10 - index) for index, name in enumerate(names)))
    cluster.rejections = dict.fromkeys(names, QUOTA)
    cluster.demand = ResourceDemand(shapes=build_task_demand(3, CPU=1))
    writes = cluster.wait(3600).writes
    assert cluster.wait(3600).writes - writes < 60
    assert cluster.get_condition("ScalingLimited").reason == "QuotaExceeded"
    del cluster.rejections[names[-1]]
    assert cluster.wait(901).count_workers() == {names[-1]: 3}


@pytest.mark.parametrize(
    "transform",
    [
        lambda ray: replace(ray, drivers=None),
        lambda ray: ObservedRayState(error="no answer", error_since=ray.observed_at - 20),
    ],
    ids=["the drivers are not listed yet", "an old background poll failed"],
)
def test_busy_worker_is_drained_when_ray_state_is_briefly_incomplete(transform):
    cluster = ClusterSimulator(build_group(replicas=1)).run_until_ready()
    (busy,) = cluster.list_workers()
    cluster.set_busy(busy)
    override_snapshot(cluster, transform)
    cluster.edit_spec(0, replicas=0)
    cluster.wait(2)
    del cluster.build_snapshot
    assert (cluster.run_until_stable().interrupted_workers, cluster.ray_nodes[busy].state) == ([], "DRAINING")


def reject_pods_over_limit(cluster, name, pods):
    """Simulate a quota of `pods` pods for group `name`."""
    create = cluster._apply_create

    def create_within_limit(action):
        cluster.rejections = {name: QUOTA} if len(cluster.list_workers(name, terminating=True)) >= pods else {}
        return create(action)

    cluster._apply_create = create_within_limit


def test_cluster_is_not_ready_when_replica_lacks_hosts():
    cluster = ClusterSimulator(build_group(replicas=1, numOfHosts=4))
    reject_pods_over_limit(cluster, "workers", 3)
    assert len(cluster.run_until_ready().list_workers()) == 3
    assert cluster.get_condition("Ready").reason == cluster.get_condition("ScalingLimited").reason == "QuotaExceeded"


def test_demand_falls_back_when_quota_allows_only_partial_replica():
    cluster = start_autoscaling_cluster(build_group("first", priority=1, numOfHosts=4), build_group("second"))
    reject_pods_over_limit(cluster, "first", 3)
    cluster.demand = ResourceDemand(shapes=build_task_demand(4, CPU=1))
    assert cluster.wait(10).count_workers() == {"second": 4}


def test_missing_hosts_count_against_limits():
    cluster = ClusterSimulator(
        build_group(replicas=3, numOfHosts=4, template=build_template(gpu=1)), policy={"limits": {"gpu": 10}}
    )
    reject_pods_over_limit(cluster, "workers", 1)
    cluster.run_until_stable()
    del cluster._apply_create
    cluster.rejections = {}
    assert len(cluster.run_until_stable().list_workers()) == 8


@pytest.mark.parametrize("name", ["workers", "renamed"])
def test_pod_counts_against_limits_with_its_recorded_requests(name):
    cluster = ClusterSimulator(
        build_group(replicas=1, template=build_template(gpu=8)), policy={"limits": {"gpu": 10}}
    ).run_until_ready()
    cluster.set_busy(cluster.list_workers()[0])
    cluster.edit_spec(workerGroupSpecs=[build_group(name, 9, template=build_template(gpu=1))])
    assert len(cluster.run_until_stable().list_workers()) == 3


@pytest.mark.parametrize("limit", ["quota", "policy"])
def test_idle_workers_are_removed_when_initial_replicas_was_never_reached(limit):
    policy = {"limits": {"cpu": 4}} if limit == "policy" else None
    cluster = ClusterSimulator(build_group(replicas=8), enableInTreeAutoscaling=True, policy=policy)
    reject_pods_over_limit(cluster, "workers", 3 if limit == "quota" else 10)
    cluster.delay_termination = True
    assert len(cluster.run_until_ready().wait(50).list_workers()) == 3
    cluster.wait(20).finish_terminating()
    assert (cluster.run_until_stable().list_workers(), cluster.get_replicas()) == ([], 0)


def test_pending_pod_does_not_count_towards_minimum():
    cluster = start_autoscaling_cluster(build_group(replicas=1, minReplicas=1))
    (joined,) = cluster.wait(100).list_workers()
    cluster.edit_spec(0, replicas=2)
    assert joined in cluster.wait(1000).list_workers()
    assert len(cluster.run_until_ready().wait(100).list_workers()) == 1


@pytest.mark.parametrize("taint", [{"cordon": True}, {"key": "cloud.google.com/impending-node-termination"}])
def test_idle_worker_is_retained_when_it_tolerates_the_taint(taint):
    cluster = ClusterSimulator(
        build_group(replicas=1, template=build_template(tolerations=[{"operator": "Exists"}]))
    ).run_until_ready()
    (name,) = cluster.list_workers()
    cluster.taint_node(name, **taint)
    assert cluster.wait(100).list_workers() == [name]
    cluster.set_busy(name)
    assert cluster.run_until_stable().ray_nodes[name].state == ("DRAINING" if "key" in taint else "RUNNING")


@pytest.mark.parametrize(("before", "after"), [(1, 2), (2, 1), (2, 3)])
def test_busy_replica_is_drained_when_host_count_changes(before, after):
    cluster = ClusterSimulator(build_group(replicas=1, numOfHosts=before)).run_until_ready()
    busy = cluster.list_workers()[0]
    cluster.set_busy(busy)
    cluster.edit_spec(0, numOfHosts=after)
    assert (cluster.run_until_stable().interrupted_workers, cluster.ray_nodes[busy].state) == ([], "DRAINING")
    cluster.set_idle(busy)
    assert len(cluster.run_until_ready().list_workers()) == after


def test_rollout_deletes_no_busy_worker_when_head_is_unreachable():
    cluster = ClusterSimulator(build_group(replicas=4), policy={"rollout": {"enabled": True}}).run_until_ready()
    for name in cluster.list_workers():
        cluster.set_busy(name)
    cluster.reachable = False
    cluster.edit_spec(0, template=build_template(memory="2Gi"))
    assert cluster.wait(10).run_until_ready().wait(100).interrupted_workers == []


def test_status_reports_outdated_head():
    cluster = ClusterSimulator(build_group()).run_until_ready()
    assert cluster.get_condition("HeadPodReady").message == ""
    cluster.edit_spec(headGroupSpec={"template": build_template(memory="4Gi")})
    assert "out of date" in cluster.run_until_stable().get_condition("HeadPodReady").message


def test_status_reports_missing_sidecar():
    cluster = start_autoscaling_cluster(build_group())
    cluster.edit_spec(autoscalerOptions={"args": ["my-autoscaler"]})
    assert "Nothing scales" in cluster.run_until_stable().status.autoscaler.message


def test_quota_is_consolidated_into_complete_replicas():
    cluster = ClusterSimulator(build_group(replicas=3, numOfHosts=4)).run_until_stable()
    for name in cluster.list_workers()[::4]:
        del cluster.pods[name]
    reject_pods_over_limit(cluster, "workers", 9)
    hosts = Counter(
        cluster.pods[name].metadata.labels[well_known.REPLICA_NAME] for name in cluster.wait(100).list_workers()
    )
    assert sorted(hosts.values()) == [1, 4, 4]


def test_rejected_group_backs_off_when_demand_is_assigned_to_stalled_pods():
    cluster = start_autoscaling_cluster(build_group("rejected"), build_group("stalled", minReplicas=1))
    cluster.rejections["rejected"] = QUOTA
    cluster.fail_pod(cluster.list_workers()[0])
    cluster.set_unschedulable(cluster.run_until_stable().list_workers()[0])
    cluster.demand = ResourceDemand(shapes=build_task_demand(1, CPU=1))
    writes = cluster.wait(3600).writes
    assert cluster.wait(3600).writes - writes < 60


@pytest.mark.parametrize("host_count", [1, 4])
def test_replacement_waits_for_terminating_workers_index_until_timeout(host_count):
    cluster = ClusterSimulator(build_group(replicas=2, numOfHosts=host_count)).run_until_ready()

    def list_replica_indexes():
        return sorted({cluster.pods[name].metadata.labels[well_known.REPLICA_INDEX] for name in cluster.list_workers()})

    first = cluster.pods[cluster.list_workers()[0]]
    cluster.update_pod(first.name, metadata=replace(first.metadata, deletion_timestamp=to_timestamp(cluster.now + 30)))
    cluster.edit_spec(0, replicas=3)
    assert cluster.wait(4) and list_replica_indexes() == ["1", "2"]
    assert cluster.wait(2) and list_replica_indexes() == ["0", "1", "2"]


def test_status_is_not_routine_when_condition_transitions():
    cluster = ClusterSimulator(build_group(replicas=2))
    cluster.run_step()
    assert cluster.plan.status_is_routine
    cluster.run_until_ready().fail_pod(cluster.list_workers()[0])
    cluster.run_step()
    assert (cluster.get_condition("Ready").status, cluster.plan.status_is_routine) == ("False", False)


def test_demand_infeasible_is_unknown_when_spec_is_invalid():
    cluster = start_autoscaling_cluster(build_group())
    cluster.demand = ResourceDemand(shapes=build_task_demand(1, CPU=2))
    assert cluster.run_until_stable().get_condition("DemandInfeasible").status == "True"
    cluster.edit_spec(0, minReplicas=11)
    assert cluster.run_until_stable().get_condition("DemandInfeasible").status == "Unknown"
    assert (cluster.status.autoscaler.waiting, cluster.status.autoscaler.unmet) == (0, ())


def test_replica_failure_reports_head_before_workers():
    cluster = ClusterSimulator(build_group(replicas=1))
    cluster.rejections = {"headgroup": QUOTA, "workers": QUOTA}
    cluster.failures = dict(reversed(cluster.run_until_stable().failures.items()))
    cluster.run_step()
    assert cluster.get_condition("ReplicaFailure").reason == "FailedCreateHeadPod"


def test_status_is_not_routine_when_replica_failure_first_appears():
    cluster = ClusterSimulator(build_group(replicas=1)).run_until_stable()
    cluster.rejections = {"workers": QUOTA}
    cluster.edit_spec(0, replicas=2)
    cluster.run_until_stable()
    cluster.status = replace(
        cluster.status,
        conditions=tuple(condition for condition in cluster.status.conditions if condition.type != "ReplicaFailure"),
    )
    cluster.run_step()
    assert (cluster.get_condition("ReplicaFailure").status, cluster.plan.status_is_routine) == ("True", False)


def test_resumed_cluster_retains_pending_workers():
    cluster = start_autoscaling_cluster(build_group(replicas=3))
    cluster.edit_spec(suspend=True)
    cluster.run_until_stable().edit_spec(suspend=False)
    cluster.run_until_stable().start_all("headgroup")
    assert (len(cluster.wait(20).list_workers()), cluster.get_replicas()) == (3, 3)
