import pytest
from msgspec.structs import replace

from rayward.api import well_known
from rayward.api.feature_gates import FeatureGates
from rayward.core.packing.model import MAX_SHAPES
from rayward.core.ray.state import GangRequest, ResourceDemand
from rayward.core.settings import Settings
from tests.core.cluster.simulator import ClusterSimulator, build_task_demand, start_autoscaling_cluster
from tests.harness.manifests import build_group, build_template

QUOTA = 'pods "x" is forbidden: exceeded quota: gpus'


def start_two_group_cluster(**options):
    cluster = start_autoscaling_cluster(build_group("first", priority=10), build_group("second"), **options)
    cluster.demand = ResourceDemand(shapes=build_task_demand(3, CPU=1))
    return cluster


def test_burst_is_launched_once_in_one_decision():
    cluster = start_autoscaling_cluster(build_group(maxReplicas=500, template=build_template(cpu=2)))
    cluster.demand = ResourceDemand(shapes=build_task_demand(400, CPU=1))
    cluster.run_step()
    assert (len(cluster.list_workers()), cluster.get_replicas()) == (200, 200)
    assert "200 workers to group workers for 400 x (1 CPU)" in cluster.events[-1].message
    assert len(cluster.wait(50).list_workers()) == cluster.status.desired_worker_replicas == 200


def test_pending_pods_are_cancelled_only_when_demand_stays_absent():
    cluster = start_autoscaling_cluster(build_group())
    cluster.demand = ResourceDemand(shapes=build_task_demand(10, CPU=1))
    launched = cluster.run_until_stable().list_workers()
    for name in launched[:2]:
        cluster.start(name)
    cluster.demand = ResourceDemand()
    cluster.wait(2).demand = ResourceDemand(shapes=build_task_demand(10, CPU=1))
    assert cluster.wait(10).list_workers() == launched
    cluster.demand = ResourceDemand()
    assert cluster.wait(6).list_workers() == launched[:2]
    assert cluster.get_replicas() == 2


def test_user_requested_workers_are_removed_as_idle_instead_of_cancelled():
    cluster = ClusterSimulator(build_group(replicas=2), enableInTreeAutoscaling=True).run_until_stable()
    cluster.start_all(well_known.HEAD_GROUP)
    assert len(cluster.wait(600).list_workers()) == 2
    cluster.start_all()
    assert not cluster.wait(61).list_workers()
    cluster.edit_spec(0, replicas=3)
    assert len(cluster.run_until_ready().list_workers()) == 3


def test_lowered_replicas_removes_no_worker():
    cluster = start_autoscaling_cluster(build_group(replicas=3))
    for name in cluster.list_workers():
        cluster.set_busy(name)
    cluster.edit_spec(0, replicas=0)
    assert (len(cluster.wait(400).list_workers()), cluster.get_replicas()) == (3, 3)


@pytest.mark.parametrize(("requested_replicas", "busy"), [(0, 3), (4, 0)])
def test_replicas_sync_backs_off_when_field_is_repeatedly_reverted(requested_replicas, busy):
    cluster = start_autoscaling_cluster(build_group(replicas=requested_replicas))
    cluster.demand = ResourceDemand(shapes=build_task_demand(busy, CPU=1) if busy else {})
    working = cluster.run_until_ready().list_workers()[:busy]
    for name in working:
        cluster.set_busy(name)
    cluster.demand, reverts = ResourceDemand(), 0
    for _ in range(600):
        cluster.wait(3).start_all()
        if cluster.get_replicas() != requested_replicas:
            cluster.edit_spec(0, replicas=requested_replicas)
            reverts += 1
    assert cluster.list_workers() == working
    assert reverts <= 10
    assert any(event.reason == "ReplicasReverted" for event in cluster.events)


def test_conservative_upscaling_doubles_worker_count():
    cluster = start_autoscaling_cluster(build_group(), autoscalerOptions={"upscalingMode": "Conservative"})
    cluster.demand = ResourceDemand(shapes=build_task_demand(10, CPU=1))
    sizes = []
    for _ in range(5):
        sizes.append(len(cluster.run_until_stable().list_workers()))
        cluster.start_all()
    assert sizes == [1, 2, 4, 8, 10]


def test_policy_prices_select_the_group():
    policy = {"groups": [{"name": "spot", "pricePerHour": 0.01}]}
    cluster = start_autoscaling_cluster(
        build_group("plain"), build_group("spot", template=build_template(cpu=2)), policy=policy
    )
    cluster.demand = ResourceDemand(shapes=build_task_demand(1, CPU=1))
    assert cluster.run_until_stable().count_workers() == {"spot": 1}


def test_quota_rejection_falls_back_immediately_and_preferred_group_is_retried():
    cluster = start_two_group_cluster()
    cluster.rejections["first"] = QUOTA
    assert cluster.run_until_stable().count_workers() == {"second": 3}
    assert (cluster.get_replicas(0), cluster.status.worker_groups[0].unavailable.reason) == (0, "QuotaExceeded")

    cluster.rejections.clear()
    cluster.restart_operator()
    cluster.demand = ResourceDemand(shapes=build_task_demand(4, CPU=1))
    assert cluster.run_until_ready().count_workers() == {"second": 4}
    cluster.wait(61).demand = ResourceDemand(shapes=build_task_demand(5, CPU=1))
    assert cluster.run_until_ready().count_workers() == {"second": 4, "first": 1}
    assert cluster.status.worker_groups[0].unavailable is None


def test_rejected_group_is_retried_and_reported_when_no_fallback_exists():
    cluster = start_autoscaling_cluster(build_group())
    cluster.rejections["workers"] = QUOTA
    cluster.demand = ResourceDemand(shapes=build_task_demand(3, CPU=1))
    assert cluster.wait(100).get_condition("ScalingLimited").reason == "QuotaExceeded"
    writes = cluster.writes
    assert cluster.wait(5000).writes == writes
    cluster.rejections.clear()
    assert len(cluster.run_until_stable().list_workers()) == 3


@pytest.mark.parametrize(
    ("inject_fault", "timeout"),
    [
        (ClusterSimulator.set_unschedulable, 60),
        (lambda cluster, name: cluster.update_pod(name, gated=True), 60),
        (lambda cluster, name: cluster.set_waiting(name, "ImagePullBackOff"), 60),
        (lambda cluster, name: cluster.set_waiting(name, "ContainerCreating"), 1800),
        (lambda c, name: (c.set_unschedulable(name), c.record_node_event(name, "TriggeredScaleUp")), 1800),
    ],
    ids=["unschedulable", "gated", "bad image", "pulling", "node on its way"],
)
def test_demand_falls_back_when_pods_stall(inject_fault, timeout):
    cluster = start_two_group_cluster().run_until_stable()
    for name in cluster.list_workers():
        inject_fault(cluster, name)
    assert cluster.wait(timeout - 1).count_workers() == {"first": 3}
    assert cluster.wait(3).count_workers() == {"first": 3, "second": 3}
    assert cluster.wait(40).count_workers() == {"second": 3}


def test_gang_retains_stalled_and_running_pods_when_no_fallback_exists():
    cluster = start_autoscaling_cluster(build_group())
    cluster.demand = ResourceDemand(
        gangs=(GangRequest(id="g", strategy="STRICT_SPREAD", options=((*build_task_demand(1, CPU=1),) * 3,)),)
    )
    *running, stuck = launched = cluster.run_until_stable().list_workers()
    for name in running:
        cluster.start(name)
    cluster.set_unschedulable(stuck)
    assert cluster.wait(3000).list_workers() == launched
    assert "0/3 nodes are available" in cluster.get_condition("ScalingLimited").message


def test_suspended_group_has_no_capacity_until_resumed():
    cluster = start_autoscaling_cluster(
        build_group("gpu", template=build_template(gpu=1), priority=5), build_group("cpu")
    )
    cluster.edit_spec(0, suspend=True)
    cluster.demand = ResourceDemand(shapes=build_task_demand(1, CPU=1) | build_task_demand(2, GPU=1))
    assert cluster.run_until_stable().count_workers() == {"cpu": 1}
    assert cluster.get_condition("ScalingLimited").reason == "GroupSuspended"
    assert cluster.get_condition("DemandInfeasible").status == "False"
    cluster.edit_spec(0, suspend=False)
    assert cluster.run_until_stable().count_workers()["gpu"] == 2


@pytest.mark.parametrize(
    "options",
    [
        {"policy": {"autoscaler": "Sidecar"}},
        {"settings": Settings(gates=FeatureGates.from_string("RayJobDeletionPolicy=false"))},
    ],
)
def test_suspended_group_is_invalid_when_sidecar_runs_or_gate_is_disabled(options):
    cluster = start_autoscaling_cluster(build_group(replicas=2), **options)
    before = cluster.list_workers()
    cluster.edit_spec(0, suspend=True)
    assert cluster.wait(1000).list_workers() == before
    assert cluster.events[-1].reason == cluster.get_condition("SpecValid").reason == "InvalidRayClusterSpec"


@pytest.mark.parametrize("autoscaler", ["BuiltIn", "Sidecar"])
def test_infeasible_demand_is_reported_once(autoscaler):
    cluster = start_autoscaling_cluster(build_group("small"), policy={"autoscaler": autoscaler})
    cluster.demand = ResourceDemand(shapes=build_task_demand(7, CPU=2))
    infeasible = cluster.wait(100).get_condition("DemandInfeasible")
    assert infeasible.status == "True"
    assert all(expected_text in infeasible.message for expected_text in ("7 tasks", "2 CPU", "small", "cpu"))
    assert [event.reason for event in cluster.events if event.warning] == ["DemandInfeasible"]
    cluster.reachable = False
    assert cluster.run_until_stable().get_condition("DemandInfeasible").reason == "ReportUnavailable"


def test_max_replicas_is_reported_and_remaining_demand_uses_other_group():
    cluster = start_autoscaling_cluster(build_group("a", maxReplicas=2, priority=1), build_group("b", maxReplicas=1))
    cluster.demand = ResourceDemand(shapes=build_task_demand(5, CPU=1))
    assert cluster.run_until_stable().count_workers() == {"a": 2, "b": 1}
    assert "maxReplicas (2)" in cluster.get_condition("ScalingLimited").message
    assert (cluster.status.autoscaler.waiting, cluster.status.autoscaler.unmet[0].count) == (5, 2)


@pytest.mark.parametrize(
    ("limits", "workers"), [({"cpu": 5}, 4), ({"memory": "4Gi"}, 2), ({"gpu": 7}, 3), ({"pricePerHour": 1.0}, 2)]
)
@pytest.mark.parametrize("replicas", [0, 10])
def test_policy_limits_apply_to_demand_and_replicas(limits, workers, replicas):
    policy = {"limits": limits, "groups": [{"name": "workers", "pricePerHour": 0.5}]}
    cluster = start_autoscaling_cluster(build_group(replicas=replicas, template=build_template(gpu=2)), policy=policy)
    cluster.demand = ResourceDemand(shapes=build_task_demand(20, GPU=1))
    assert len(cluster.wait(100).list_workers()) == workers
    assert f"limits.{next(iter(limits))}" in cluster.get_condition("ScalingLimited").message
    assert cluster.status.autoscaler.policies == ("policy",)


def test_spare_workers_are_retained_in_addition_to_demand():
    cluster = start_autoscaling_cluster(build_group(), policy={"groups": [{"name": "workers", "spareWorkers": 2}]})
    first, _ = cluster.wait(500).list_workers()
    cluster.set_busy(first)
    assert len(cluster.run_until_ready().wait(500).list_workers()) == 3
    assert cluster.status.worker_groups[0].kept == {"Busy": 1, "Spare": 2}
    cluster.set_idle(first)
    assert len(cluster.wait(61).list_workers()) == 2


def test_group_size_is_limited_and_launched_in_bounded_batches():
    cluster = start_autoscaling_cluster(build_group(maxReplicas=2**31 - 1))
    cluster.edit_spec(0, replicas=2**31 - 1)
    assert (cluster.run_until_stable().list_workers(), cluster.get_replicas()) == ([], 0)
    cluster.edit_spec(0, replicas=100_000)
    cluster.run_step()
    assert 0 < len(cluster.list_workers()) <= 512


def test_launches_stop_when_workers_lack_declared_resources():
    cluster = start_autoscaling_cluster(build_group(maxReplicas=1000, resources={"CPU": "1", "licence": "1"}))
    cluster.demand = ResourceDemand(shapes=build_task_demand(1, licence=1))
    (name,) = cluster.run_until_stable().list_workers()
    cluster.start(name)
    cluster.ray_nodes[name] = replace(cluster.ray_nodes[name], total={"CPU": 1}, available={"CPU": 1})
    assert cluster.wait(30).list_workers() == [name]
    assert "licence" in cluster.get_condition("DemandInfeasible").message


def test_needed_pods_are_not_cancelled_when_workers_join_sequentially():
    cluster = start_autoscaling_cluster(build_group())
    cluster.demand = ResourceDemand(shapes=build_task_demand(10, CPU=1))
    launched = cluster.run_until_stable().list_workers()
    for remaining, name in zip(reversed(range(10)), launched, strict=True):
        cluster.start(name)
        cluster.set_busy(name)
        cluster.joined_at[name] = cluster.now
        cluster.demand = ResourceDemand(shapes=build_task_demand(remaining, CPU=1) if remaining else {})
        assert cluster.wait(1.5).list_workers() == launched


def test_demand_is_partly_served_and_reported_when_shapes_exceed_limit():
    cluster = start_autoscaling_cluster(build_group())
    shapes = [build_task_demand(1, CPU=0.001, memory=amount + 1) for amount in range(MAX_SHAPES + 7)]
    cluster.demand = ResourceDemand(shapes={shape: 1 for demand in shapes for shape in demand})
    limited = cluster.run_until_stable().get_condition("ScalingLimited")
    assert (cluster.count_workers(), limited.reason) == ({"workers": 2}, "TooManyShapes")
    assert "7 requests" in limited.message


def test_infeasible_demand_is_written_within_seconds():
    cluster = start_autoscaling_cluster(build_group())
    cluster.demand = ResourceDemand(shapes=build_task_demand(1, CPU=2))
    cluster.run_step()
    assert cluster.get_condition("DemandInfeasible").status == "True"
    assert cluster.plan.status_delay_seconds <= 1


def test_demand_is_backlog_only_when_no_worker_can_be_added_or_cancelled():
    cluster = start_autoscaling_cluster(build_group(maxReplicas=2))
    cluster.demand = ResourceDemand(shapes=build_task_demand(10, CPU=1))
    assert not cluster.run_until_stable().plan.poll_request.backlog
    for name in cluster.list_workers():
        cluster.start(name)
    assert cluster.run_until_stable().plan.poll_request.backlog == cluster.demand.shapes.keys()
    cluster.demand = ResourceDemand(shapes=build_task_demand(1, CPU=1))
    assert not cluster.run_until_stable().plan.poll_request.backlog


@pytest.mark.parametrize(
    "pod_fields",
    [
        {"resources": {"requests": {"cpu": "4"}}},
        {"initContainers": [{"name": "proxy", "restartPolicy": "Always", "resources": {"requests": {"cpu": "3"}}}]},
        {"initContainers": [{"name": "download", "resources": {"limits": {"cpu": "4"}}}]},
    ],
    ids=["pod-level", "native-sidecar", "init-container"],
)
def test_cpu_limit_counts_the_requests_that_the_scheduler_reserves(pod_fields):
    template = build_template(cpu=1)
    template["spec"] |= pod_fields
    group = build_group(replicas=8, maxReplicas=8, template=template)
    cluster = ClusterSimulator(group, policy={"limits": {"cpu": "9"}}).run_until_ready()
    assert len(cluster.list_workers()) == 2


def test_backoff_is_cleared_when_the_group_reaches_its_maximum_after_a_rejection():
    cluster = start_autoscaling_cluster(build_group("first", priority=10, maxReplicas=2), build_group("second"))
    cluster.rejections["first"] = QUOTA
    cluster.demand = ResourceDemand(shapes=build_task_demand(1, CPU=1))
    assert cluster.run_until_stable().status.worker_groups[0].unavailable
    cluster.rejections.clear()
    cluster.edit_spec(0, minReplicas=2)
    assert cluster.wait(5).run_until_ready().count_workers()["first"] == 2
    assert cluster.wait(11).status.worker_groups[0].unavailable is None
