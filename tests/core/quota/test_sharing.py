"""Limits, reclaiming, queue order, preemption and budgets, on simulated clusters."""

import pytest

from rayward.api import well_known
from rayward.core.plan import Cause
from rayward.core.quota.decide import FIRST_HOLD_SECONDS
from rayward.core.ray.state import ResourceDemand
from rayward.core.standby_marks import STANDBY_LABEL
from tests.core.cluster.simulator import build_task_demand
from tests.core.quota.simulator import FleetSimulator
from tests.harness.manifests import build_group
from tests.harness.quotas import build_gpu_group
from tests.harness.stub_gcs import build_gang, build_shape

EXHAUSTED = Cause("BudgetExhausted", "the budget is exhausted")
TEAMS = [{"name": "a", "guaranteed": {"gpu": 2}}, {"name": "b", "guaranteed": {"gpu": 2}}]


def set_gpu_demand(cluster, task_count):
    cluster.demand = ResourceDemand(shapes=build_task_demand(task_count, GPU=1))


def add_busy_cluster(fleet, name, worker_count, **options):
    cluster = fleet.add_cluster(name, build_gpu_group(minReplicas=options.pop("minimum", 0)), **options)
    set_gpu_demand(cluster, worker_count)
    fleet.run_until_stable()
    cluster.set_all_busy().demand = ResourceDemand()
    fleet.advance_clock(5).run_until_stable()
    assert len(cluster.list_workers()) == worker_count
    return cluster


def add_waiting_cluster(fleet, name, task_count, **options):
    cluster = fleet.add_cluster(name, build_gpu_group(), **options)
    set_gpu_demand(cluster, task_count)
    fleet.run_until_stable().advance_clock(5)
    return cluster


def release_workers(fleet, cluster, worker_count):
    for name in cluster.list_workers()[:worker_count]:
        cluster.set_idle(name)
    fleet.run_until_stable()


def count_workers(*clusters):
    return [len(cluster.list_workers()) for cluster in clusters]


@pytest.mark.parametrize(
    ("limits", "expected_count"),
    [({"gpu": 5}, 5), ({"cpu": "6500m"}, 4), ({"memory": "7Gi"}, 3), ({"gpuTypes": {"a100": 2}}, 2), ({"gpu": 0}, 0)],
)
def test_limit_applies_to_sum_of_clusters(limits, expected_count):
    fleet = FleetSimulator(limits=limits)
    clusters = [fleet.add_cluster(name, build_gpu_group(), autoscaling=False) for name in "ab"]
    fleet.run_until_stable()
    for cluster in clusters:
        cluster.edit_spec(0, replicas=4)
    fleet.run_until_stable()
    assert sum(count_workers(*clusters)) == expected_count
    assert clusters[1].get_condition("ScalingLimited").status == "True"
    assert "RayQuota quota" in clusters[1].quota_message


def test_price_limit_uses_policy_prices():
    fleet = FleetSimulator(limits={"pricePerHour": 0.3})
    policy = {"groups": [{"name": "gpu", "pricePerHour": 0.1}]}
    cluster = fleet.add_cluster("a", build_gpu_group(replicas=9), autoscaling=False, policy=policy)
    fleet.run_until_stable()
    assert count_workers(cluster) == [3]


def test_overlapping_quotas_all_apply():
    fleet = FleetSimulator(limits={"gpu": 5})
    fleet.set_quota("team", "a", limits={"gpu": 2})
    first, second = (add_waiting_cluster(fleet, name, 9) for name in "ab")
    assert count_workers(first, second) == [2, 3]


def test_quota_that_awaits_claims_does_not_delay_another():
    fleet = FleetSimulator()
    unclaimed, unrelated = (fleet.add_cluster(name, build_gpu_group(replicas=1), autoscaling=False) for name in "ab")
    postponed = fleet.add_cluster("c", namespace="a")
    for name in "ab":
        fleet.set_quota(name, name, limits={"gpu": 1})
    postponed.run_until_stable()
    unrelated.run_until_stable()
    assert (unclaimed.pods, postponed.pods, count_workers(unrelated)) == ({}, {}, [1])


def test_planner_uses_another_type_when_type_limit_is_reached():
    fleet = FleetSimulator(limits={"gpuTypes": {"A100": 1}})
    groups = build_gpu_group("a100", gpu_type="A100-SXM4-80GB", priority=1), build_gpu_group("l4", gpu_type="L4")
    cluster = fleet.add_cluster("a", *groups)
    set_gpu_demand(cluster, 3)
    fleet.run_until_stable()
    assert cluster.count_workers() == {"a100": 1, "l4": 2}


def test_lowered_limit_removes_no_busy_worker():
    fleet = FleetSimulator(limits={"gpu": 4}, teams=TEAMS)
    cluster = add_busy_cluster(fleet, "a", 4)
    fleet.set_quota(limits={"gpu": 1})
    set_gpu_demand(cluster, 2)
    fleet.run_until_stable().advance_clock(1000).run_until_stable()
    assert (count_workers(cluster), cluster.interrupted_workers) == ([4], [])


def test_idle_workers_are_reclaimed_at_once_down_to_minimum():
    fleet = FleetSimulator(limits={"gpu": 4})
    holder = add_busy_cluster(fleet, "a", 4, minimum=1)
    waiter = add_waiting_cluster(fleet, "b", 9)
    assert waiter.quota_message == "It waits at position 1 for 9 more: limits.gpu of RayQuota quota is 4, with 4 in use"
    release_workers(fleet, holder, 4)
    assert count_workers(holder, waiter) == [1, 3]
    assert holder.interrupted_workers == []


def test_only_needed_idle_workers_are_reclaimed():
    fleet = FleetSimulator(limits={"gpu": 4})
    holder = add_busy_cluster(fleet, "a", 4)
    holder.delay_termination = True
    release_workers(fleet, holder, 4)
    waiter = add_waiting_cluster(fleet, "b", 1)
    assert count_workers(holder, waiter) == [3, 0]
    holder.finish_terminating()
    fleet.run_until_stable()
    assert count_workers(holder, waiter) == [3, 1]


def test_another_idle_worker_is_reclaimed_when_termination_is_stuck():
    fleet = FleetSimulator(limits={"gpu": 2})
    holder = add_busy_cluster(fleet, "a", 2, autoscalerOptions={"idleTimeoutSeconds": 999})
    holder.delay_termination = True
    release_workers(fleet, holder, 2)
    waiter = add_waiting_cluster(fleet, "b", 1)
    holder.delay_termination = False
    fleet.advance_clock(100).run_until_stable()
    assert count_workers(holder, waiter) == [0, 1]


def test_spare_workers_yield_to_demand_and_return():
    fleet = FleetSimulator(limits={"gpu": 2})
    holder = fleet.add_cluster("a", build_gpu_group(), policy={"groups": [{"name": "gpu", "spareWorkers": 2}]})
    fleet.run_until_stable()
    waiter = add_waiting_cluster(fleet, "b", 2)
    assert count_workers(holder, waiter) == [0, 2]
    waiter.demand = ResourceDemand()
    fleet.run_until_stable()
    assert count_workers(holder, waiter) == [0, 2]
    fleet.advance_clock(100).run_until_stable()
    assert count_workers(holder, waiter) == [2, 0]


def test_idle_clusters_with_raised_replicas_converge():
    fleet = FleetSimulator(limits={"gpu": 4})
    clusters = [fleet.add_cluster(name, build_gpu_group(replicas=4)) for name in "abc"]
    fleet.run_until_stable()
    assert sum(count_workers(*clusters)) == 4


def test_cpu_work_is_not_blocked_by_request_for_gpus():
    fleet = FleetSimulator(limits={"gpu": 1, "cpu": 10})
    add_busy_cluster(fleet, "a", 1)
    add_waiting_cluster(fleet, "b", 9)
    cluster = fleet.add_cluster("c", build_group(replicas=3), autoscaling=False)
    fleet.run_until_stable()
    assert count_workers(cluster) == [3]


@pytest.mark.parametrize("restarts", [False, True])
def test_queue_is_ordered_by_share_then_priority_then_age(restarts):
    fleet = FleetSimulator(limits={"gpu": 4}, teams=TEAMS)
    holder = add_busy_cluster(fleet, "a", 4)
    old, new = add_waiting_cluster(fleet, "z", 1), add_waiting_cluster(fleet, "y", 1)
    urgent, guaranteed = add_waiting_cluster(fleet, "x", 1, priority=5), add_waiting_cluster(fleet, "b", 1)
    expected_order = [guaranteed, urgent, old, new]
    for served_count in range(1, 5):
        if restarts:
            fleet.restart_operator()
        release_workers(fleet, holder, 1)
        assert count_workers(*expected_order) == [1] * served_count + [0] * (4 - served_count)


def test_placement_group_is_not_starved_by_small_requests():
    fleet = FleetSimulator(limits={"gpu": 4})
    holder = add_busy_cluster(fleet, "a", 4)
    set_gpu_demand(holder, 100)
    small = add_waiting_cluster(fleet, "b", 1)
    gang = fleet.add_cluster("c", build_gpu_group())
    gang.demand = ResourceDemand(gangs=(build_gang("STRICT_SPREAD", *[build_shape(GPU=1)] * 4),))
    fleet.run_until_stable()
    for _ in range(8):
        fleet.advance_clock(5)
        if victims := [(cluster, name) for cluster in (holder, small) for name in cluster.list_workers()]:
            del victims[0][0].pods[victims[0][1]]
            victims[0][0].ray_nodes.pop(victims[0][1])
        fleet.run_until_stable()
        holder.set_all_busy()
        small.set_all_busy()
        assert count_workers(gang) in ([0], [4])
    assert count_workers(gang) == [4]


def test_hold_is_suspended_so_that_running_work_can_finish():
    fleet = FleetSimulator(limits={"gpu": 4})
    running = add_busy_cluster(fleet, "a", 2)
    job = fleet.add_job("j", build_gpu_group(replicas=4))
    fleet.run_until_stable().advance_clock(5)
    set_gpu_demand(running, 1)
    fleet.run_until_stable()
    assert count_workers(running) == [2]
    fleet.advance_clock(FIRST_HOLD_SECONDS - 4).run_until_stable()
    assert (count_workers(running), job.pods) == ([3], {})


def test_job_has_no_pod_until_its_minimum_fits_and_is_not_overtaken():
    fleet = FleetSimulator(limits={"gpu": 4})
    first = fleet.add_job("first", build_gpu_group(replicas=3))
    fleet.run_until_stable().advance_clock(5)
    large = fleet.add_job("large", build_gpu_group(replicas=4))
    fleet.run_until_stable().advance_clock(5)
    small = fleet.add_job("small", build_gpu_group(replicas=1))
    fleet.run_until_stable()
    assert (large.pods, small.pods) == ({}, {})
    assert "position 2" in small.quota_message
    fleet.delete_cluster(first)
    fleet.run_until_stable()
    assert (count_workers(large), small.pods) == ([4], {})


def test_admitted_job_is_completed_first_after_restart():
    fleet = FleetSimulator(limits={"gpu": 4})
    admitted = fleet.add_job("z", build_gpu_group(replicas=3))
    while not admitted.pods:
        admitted.run_step()
    urgent = fleet.add_job("a", build_gpu_group(replicas=3), priority=9)
    fleet.restart_operator()
    urgent.run_step()
    fleet.run_until_stable()
    assert (count_workers(admitted), urgent.pods) == ([3], {})


def test_job_that_can_never_fit_reports_cause_and_blocks_nothing():
    fleet = FleetSimulator(limits={"gpu": 4})
    oversized = fleet.add_job("a", build_gpu_group(replicas=5))
    fleet.run_until_stable().advance_clock(5)
    later = fleet.add_job("b", build_gpu_group(replicas=4))
    fleet.run_until_stable()
    assert oversized.quota_message == "It can never fit: it needs at least 5, but limits.gpu of RayQuota quota is 4"
    assert (oversized.pods, count_workers(later)) == ({}, [4])


def test_autoscaling_job_starts_below_its_initial_replicas():
    fleet = FleetSimulator(limits={"gpu": 3})
    job = fleet.add_job("a", build_gpu_group(replicas=8, minReplicas=2), autoscaling=True)
    fleet.run_until_stable()
    assert (count_workers(job), job.status.state) == ([3], "ready")


def test_head_waits_when_admission_raises_its_requests_past_limit():
    def add_sidecar(manifest):
        containers = [*manifest["spec"]["containers"], {"name": "mesh", "resources": {"requests": {"cpu": "1"}}}]
        return manifest | {"spec": manifest["spec"] | {"containers": containers}}

    fleet = FleetSimulator(limits={"cpu": "1500m"})
    cluster = fleet.add_cluster("a")
    cluster.admit_pod = add_sidecar
    fleet.run_until_stable()
    assert (cluster.pods, cluster.get_condition("QuotaGranted").reason) == ({}, "ExceedsQuota")


def test_multi_host_replica_is_granted_whole():
    fleet = FleetSimulator(limits={"gpu": 5})
    cluster = fleet.add_cluster("a", build_gpu_group(replicas=3, numOfHosts=2), autoscaling=False)
    fleet.run_until_stable()
    assert count_workers(cluster) == [4]


def test_rejected_pods_do_not_withhold_capacity():
    fleet = FleetSimulator(limits={"gpu": 4})
    rejected = fleet.add_cluster("a", build_gpu_group(replicas=4), autoscaling=False)
    rejected.rejections["gpu"] = "denied by a policy"
    fleet.run_until_stable().advance_clock(5)
    assert count_workers(add_waiting_cluster(fleet, "b", 4)) == [4]


@pytest.mark.parametrize("owner", ["RayJob", "RayService"])
def test_lost_worker_is_replaced_when_waiting_job_needs_cluster_to_end(owner):
    fleet = FleetSimulator(limits={"gpu": 4})
    fleet.add_job("other", build_gpu_group(replicas=2))
    running = fleet.add_cluster("a", build_gpu_group(replicas=2), owner=owner, autoscaling=False)
    fleet.run_until_stable().advance_clock(5)
    waiting = fleet.add_job("b", build_gpu_group(replicas=2))
    fleet.run_until_stable().advance_clock(5)
    del running.pods[running.list_workers()[0]]
    fleet.run_until_stable()
    assert (count_workers(running), waiting.pods) == ([2], {})


def test_rejected_creation_retains_its_backoff_and_is_retried_when_another_job_waits():
    fleet = FleetSimulator(limits={"gpu": 4})
    rejected = fleet.add_job("a", build_gpu_group("other", replicas=1), build_gpu_group(replicas=2))
    rejected.rejections["gpu"] = "exceeded quota"
    fleet.run_until_stable().advance_clock(5)
    waiting = fleet.add_job("b", build_gpu_group(replicas=4))
    fleet.run_until_stable()
    (failure,) = rejected.failures.values()
    assert failure.count > 3
    rejected.rejections.clear()
    fleet.advance_clock(5).run_until_stable()
    assert (count_workers(rejected), rejected.failures, waiting.pods) == ([3], {}, {})


def test_admitted_job_retains_its_grant_after_one_failed_creation():
    fleet = FleetSimulator(limits={"gpu": 4})
    admitted = fleet.add_job("a", build_gpu_group(replicas=3))
    admitted.rejections["gpu"] = "the request timed out"
    while not admitted.failures:
        admitted.run_step()
    admitted.rejections.clear()
    waiting = fleet.advance_clock(5).add_job("b", build_gpu_group(replicas=3))
    waiting.run_step()
    fleet.run_until_stable()
    assert (count_workers(admitted), waiting.pods) == ([3], {})


@pytest.mark.parametrize(("gang_size", "other_team_size"), [(2, 2), (3, 1)])
def test_job_is_not_starved_by_smaller_jobs_within_share_of_its_team(gang_size, other_team_size):
    fleet = FleetSimulator(limits={"gpu": 4}, teams=TEAMS)
    add_busy_cluster(fleet, "b", other_team_size)
    running = fleet.add_job("running", build_gpu_group(replicas=1), namespace="a")
    fleet.run_until_stable().advance_clock(5)
    large = fleet.add_job("large", build_gpu_group(replicas=gang_size), namespace="a")
    fleet.run_until_stable().advance_clock(5)
    small = fleet.add_job("small", build_gpu_group(replicas=1), namespace="a")
    fleet.run_until_stable().delete_cluster(running)
    fleet.run_until_stable()
    assert (count_workers(large), small.pods) == ([gang_size], {})


def test_team_retains_its_share_when_its_larger_job_waits_for_other_teams():
    fleet = FleetSimulator(limits={"gpu": 4}, teams=TEAMS)
    add_busy_cluster(fleet, "b", 3)
    fleet.add_job("large", build_gpu_group(replicas=4), namespace="a")
    fleet.run_until_stable().advance_clock(5)
    small = fleet.add_job("small", build_gpu_group(replicas=1), namespace="a")
    fleet.run_until_stable()
    assert count_workers(small) == [1]


def test_rollout_reports_that_its_surge_waits_at_limit():
    fleet = FleetSimulator(limits={"gpu": 2})
    cluster = fleet.add_cluster("a", build_gpu_group(replicas=2, minReplicas=2), policy={"rollout": {}})
    fleet.run_until_stable()
    cluster.edit_spec(0, template=build_gpu_group(gpu_type="L4")["template"])
    fleet.run_until_stable()
    assert "its surge waits for unused capacity in a RayQuota" in cluster.status.worker_groups[0].message
    fleet.set_quota(limits={"gpu": 3})
    fleet.run_until_stable().advance_clock(5).run_until_stable()
    assert (count_workers(cluster), cluster.status.worker_groups[0].outdated) == ([2], 0)


def list_draining(cluster):
    return [name for name, node in cluster.ray_nodes.items() if node.state == "DRAINING"]


def test_busy_workers_are_not_preempted_by_default():
    fleet = FleetSimulator(limits={"gpu": 4}, teams=TEAMS)
    holder = add_busy_cluster(fleet, "a", 4)
    add_waiting_cluster(fleet, "b", 2)
    assert (count_workers(holder), list_draining(holder)) == ([4], [])


def test_preemption_drains_one_borrowed_replica_at_a_time_down_to_share():
    fleet = FleetSimulator(limits={"gpu": 4}, teams=TEAMS, preemption="Borrowed")
    holder = add_busy_cluster(fleet, "a", 4)
    add_waiting_cluster(fleet, "borrower", 4)
    assert list_draining(holder) == []
    set_gpu_demand(holder, 9)
    waiter = add_waiting_cluster(fleet, "b", 4)
    for expected_count in (1, 2):
        (victim,) = list_draining(holder)
        holder.set_idle(victim)
        fleet.run_until_stable()
        assert count_workers(waiter.set_all_busy()) == [expected_count]
    fleet.run_until_stable()
    assert (count_workers(holder, waiter), list_draining(holder), holder.interrupted_workers) == ([2, 2], [], [])


def test_preemption_takes_no_driver_or_protected_worker():
    fleet = FleetSimulator(limits={"gpu": 2}, teams=[{"name": "b", "guaranteed": {"gpu": 2}}], preemption="Borrowed")
    holder = add_busy_cluster(fleet, "a", 2)
    driver, protected = holder.list_workers()
    holder.drivers.add(driver)
    holder.annotate_pod(protected, {well_known.DO_NOT_DISRUPT: "true"})
    add_waiting_cluster(fleet, "b", 2)
    fleet.advance_clock(1000).run_until_stable()
    assert (holder.list_workers(), list_draining(holder)) == ([driver, protected], [])


def test_exhausted_budget_starts_nothing_but_service_keeps_its_replicas():
    fleet = FleetSimulator(limits={"gpu": 9})
    running = add_busy_cluster(fleet, "a", 2)
    service = fleet.add_cluster("s", build_gpu_group(replicas=2), owner="RayService", autoscaling=False)
    fleet.run_until_stable().set_quota(limits={"gpu": 9}, blocker=EXHAUSTED)
    job = fleet.add_job("j", build_gpu_group(replicas=0))
    set_gpu_demand(running, 3)
    service.edit_spec(0, replicas=5)
    fleet.run_until_stable()
    del service.pods[service.list_workers()[0]]
    fleet.run_until_stable()
    assert (count_workers(running, service), job.pods) == ([2, 2], {})
    assert job.get_condition("QuotaGranted").reason == "BudgetExhausted"
    fleet.set_quota(limits={"gpu": 20})
    fleet.run_until_stable()
    assert count_workers(running, service) == [5, 5]


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize("autoscaling", [False, True])
def test_running_job_replaces_lost_worker_but_does_not_grow_when_budget_is_exhausted(autoscaling, restarts):
    fleet = FleetSimulator(limits={"gpu": 9}, teams=TEAMS)
    job = fleet.add_job("a", build_gpu_group(replicas=3), autoscaling=autoscaling)
    fleet.run_until_stable()
    job.set_all_busy()
    fleet.advance_clock(15).run_until_stable().set_quota(limits={"gpu": 9}, teams=TEAMS, blocker=EXHAUSTED)
    fleet.run_until_stable()
    for name in job.list_workers()[:2]:
        del job.pods[name], job.ray_nodes[name]
    if restarts:
        fleet.restart_operator()
    fleet.run_until_stable().advance_clock(30)
    set_gpu_demand(job, 5)
    job.edit_spec(0, **({} if autoscaling else {"replicas": 5}))
    fleet.run_until_stable()
    assert count_workers(job) == [3]


def test_idle_worker_is_not_replaced_when_budget_is_exhausted():
    fleet = FleetSimulator(limits={"gpu": 9})
    cluster = add_busy_cluster(fleet, "a", 2)
    fleet.set_quota(limits={"gpu": 9}, blocker=EXHAUSTED)
    release_workers(fleet, cluster, 1)
    fleet.advance_clock(100).run_until_stable()
    set_gpu_demand(cluster, 2)
    fleet.run_until_stable()
    assert count_workers(cluster) == [1]


def test_standby_is_reclaimed_before_idle_worker_and_starts_only_on_unrequested_capacity():
    def add_standby(name):
        group = build_gpu_group(replicas=1, minReplicas=1)
        cluster = fleet.add_cluster(name, group, owner="RayClusterTemplate", priority=9)
        cluster.manifest["metadata"]["labels"] = {STANDBY_LABEL: "small"}
        return cluster

    fleet = FleetSimulator(limits={"gpu": 2})
    holder = add_busy_cluster(fleet, "a", 1)
    release_workers(fleet, holder, 1)
    standby, successor = add_standby("s"), add_standby("t")
    fleet.run_until_stable()
    assert (count_workers(holder, standby), successor.pods) == ([1, 1], {})
    waiter = fleet.add_job("b", build_gpu_group(replicas=1))
    for cluster in (waiter, holder, successor, standby):
        cluster.run_step()
    assert standby.is_deleted
    fleet.delete_cluster(standby)
    fleet.run_until_stable()
    assert (count_workers(holder, waiter), successor.pods) == ([1, 1], {})
