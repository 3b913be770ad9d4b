"""What the autoscaler tells Ray: lines for the drivers, the infeasible list and failures."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from rayward.api.meta import to_timestamp
from rayward.api.scaling_status import AutoscalerStatus, ScalingDecision
from rayward.core.ray.state import AutoscalingState, ResourceDemand
from rayward.core.scaling.driver_messages import list_driver_messages
from tests.core.cluster.simulator import ClusterSimulator, build_task_demand, start_autoscaling_cluster
from tests.harness.manifests import build_group
from tests.harness.stub_gcs import build_gang, build_shape

QUOTA = 'pods "x" is forbidden: exceeded quota: gpus'


def start_known_cluster(**fields):
    """Start a cluster with one worker, so that the shape of its group is known."""
    return start_autoscaling_cluster(build_group(minReplicas=1, replicas=1, **fields)).run_until_ready()


def list_blockers(cluster):
    return [message for message in cluster.run_until_stable().plan.poll_request.messages if not message.decided_at]


def list_infeasible(cluster, **demand):
    cluster.demand = ResourceDemand(**demand)
    return cluster.run_until_stable().plan.poll_request.report.infeasible


def test_driver_message_reports_pending_node_until_worker_starts():
    cluster = start_autoscaling_cluster(build_group())
    cluster.demand = ResourceDemand(shapes=build_task_demand(1, CPU=1))
    assert list_blockers(cluster) == []
    cluster.set_unschedulable(pod := cluster.list_workers()[0])
    (blocker,) = list_blockers(cluster)
    assert blocker.text == f"Waiting for group workers: pod {pod} cannot be scheduled: 0/3 nodes are available"
    cluster.start(pod)
    assert list_blockers(cluster) == []


def test_driver_messages_list_each_worker_decision_when_two_have_same_time_and_message():
    first = ScalingDecision(time=to_timestamp(1000), reason="CreatedWorkerPod", message="Added 1 worker", workers=1)
    decisions = replace(first, reason="CreatedHeadPod", workers=0), first, replace(first, workers=2)
    messages = list_driver_messages(None, AutoscalerStatus(mode="BuiltIn", decisions=decisions), [])
    assert len({message.key for message in messages}) == len(messages) == 2


def test_driver_message_reports_exceeded_quota():
    cluster = start_autoscaling_cluster(build_group())
    cluster.rejections["workers"] = QUOTA
    cluster.demand = ResourceDemand(shapes=build_task_demand(1, CPU=1))
    assert [QUOTA in blocker.text for blocker in list_blockers(cluster)] == [True]


@pytest.mark.parametrize(("cpu", "expected_text"), [(1, "maxReplicas (1)"), (2, "workerGroupSpecs")])
def test_driver_message_of_unmet_demand_has_one_key_for_any_count(cpu, expected_text):
    cluster, blockers = start_known_cluster(maxReplicas=1), []
    for count in 5, 9:
        cluster.demand = ResourceDemand(shapes=build_task_demand(count, CPU=cpu))
        blockers += list_blockers(cluster)
    assert [expected_text in blocker.text for blocker in blockers] == [True, True]
    assert blockers[0].key == blockers[1].key


@given(st.sets(st.tuples(st.sampled_from([1, 2]), st.sampled_from([None, "q", "r"]))))
def test_infeasible_list_has_every_infeasible_shape_unless_it_would_fail_feasible_task(requests):
    shapes = {build_shape(*[{"zone": zone}] if zone else [], CPU=cpu): (cpu, zone) for cpu, zone in requests}
    expected = {shape for shape, (cpu, zone) in shapes.items() if cpu == 2 or (zone and (1, None) not in requests)}
    assert set(list_infeasible(start_known_cluster(), shapes=dict.fromkeys(shapes, 1))) == expected


def test_infeasible_list_has_oversized_bundles_and_tasks_of_each_infeasible_placement_group():
    small, large = build_shape(CPU=1), build_shape(CPU=8)
    infeasible = [build_gang("PACK", small, large), build_gang("PACK", small, large)]
    gangs = (*infeasible, build_gang("STRICT_PACK", small, small), feasible := build_gang("PACK", small))
    tasks = {gang.id: frozenset([build_shape(**{f"CPU_group_{gang.id}": 1})]) for gang in gangs}
    expected = {large}.union(*(shapes for gang_id, shapes in tasks.items() if gang_id != feasible.id))
    assert set(list_infeasible(start_known_cluster(), gangs=gangs, gang_tasks=tasks)) == expected


def test_failure_has_time_of_its_backoff():
    cluster = start_autoscaling_cluster(build_group("first", priority=10), build_group("second")).wait(5000)
    cluster.rejections["first"], failed_at = QUOTA, cluster.now
    cluster.demand = ResourceDemand(shapes=build_task_demand(1, CPU=1))
    ((group, _, reported_at),) = cluster.run_until_ready().wait(20).plan.poll_request.report.failed
    assert (group, reported_at) == ("first", pytest.approx(failed_at, abs=2))


def test_report_and_cluster_config_are_cleared_when_autoscaling_is_turned_off():
    cluster = start_autoscaling_cluster(build_group())
    assert cluster.plan.poll_request.deletes_config
    cluster.edit_spec(enableInTreeAutoscaling=False)
    cluster.restart_operator()
    poll_request = cluster.run_until_stable().plan.poll_request
    assert (poll_request.report, poll_request.deletes_config, poll_request.messages) == (AutoscalingState(), True, ())


def test_head_without_workers_is_not_polled_when_it_was_never_autoscaled():
    assert ClusterSimulator(build_group()).run_until_ready().plan.poll_request is None
