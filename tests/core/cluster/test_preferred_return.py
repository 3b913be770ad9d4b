"""The return of work to the preferred group after a fallback."""

from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rayward.api import well_known
from rayward.core.ray.state import ActorCounts, DrainNode, ResourceDemand
from tests.core.cluster.simulator import ClusterSimulator, build_task_demand
from tests.core.cluster.test_properties import STEPS, build_worker_step, run_until_converged
from tests.core.quota.simulator import FleetSimulator
from tests.core.quota.test_sharing import add_busy_cluster, add_waiting_cluster
from tests.harness.manifests import build_group, build_template

YEAR_SECONDS = 365 * 86_400


class SpotSimulator(ClusterSimulator):
    """A cluster whose group `spot` has nodes for only `spot_capacity` pods. It checks each drain."""

    def __init__(self, *groups, **options):
        super().__init__(*groups, enableInTreeAutoscaling=True, **options)
        self.spot_capacity, self.drains, self.spot_creation_times = 0, [], []

    def advance(self, seconds, step_seconds=5):
        """Advance the clock, and start the pods that have a node."""
        for _ in range(seconds // step_seconds):
            self.run_until_stable()
            for name in self.list_workers():
                if (pod := self.pods[name]).phase != "Pending":
                    continue
                running_count = sum(self.pods[other].phase == "Running" for other in self.list_workers("spot"))
                if pod.group != "spot" or running_count < self.spot_capacity:
                    self.start(name)
                elif not pod.unscheduled:
                    self.set_unschedulable(name)
            self.wait(step_seconds)
        return self

    def list_draining(self):
        return [name for name, node in self.ray_nodes.items() if node.state == "DRAINING"]

    def get_return_message(self):
        return self.status.worker_groups[1].return_message

    def apply_action(self, action):
        if isinstance(action, DrainNode) and action.deadline is not None:
            self.drains.append(action)
        spot_names = set(self.list_workers("spot"))
        super().apply_action(action)
        self.spot_creation_times += [self.now for name in self.list_workers("spot") if name not in spot_names]


def fall_back(worker_count=1, *, spot=None, on_demand=None, task_cpus=1, **options):
    """Return a cluster with `worker_count` busy workers in the fallback group."""
    groups = build_group("spot", **{"priority": 10, **(spot or {})}), build_group("on-demand", **(on_demand or {}))
    cluster = SpotSimulator(*groups, **options).run_until_ready()
    cluster.demand = ResourceDemand(shapes=build_task_demand(worker_count * task_cpus, CPU=1))
    cluster.advance(70)
    for name in cluster.list_workers("on-demand"):
        cluster.set_busy(name)
    cluster.demand = ResourceDemand()
    assert cluster.advance(10).count_workers() == {"on-demand": worker_count}
    cluster.spot_creation_times.clear()
    return cluster


def test_probes_are_single_and_back_off_across_restarts_without_affecting_readiness():
    cluster = fall_back(8)
    for _ in range(220):
        cluster.advance(10, 10).restart_operator()
        assert len(cluster.list_workers("spot")) <= 1
        assert cluster.get_condition("Ready").status == "True"
        assert cluster.get_condition("ScalingLimited").status == "False"
    intervals = [later - earlier for earlier, later in pairwise(cluster.spot_creation_times)]
    assert intervals == pytest.approx([120 + 70, 240 + 70, 480 + 70, 900 + 70], abs=15)
    assert "8 replicas in place of group spot: 8 waiting for the next probe, at" in cluster.get_return_message()
    assert any("to group spot as a probe, to return work from group on-demand" in e.message for e in cluster.events)
    assert not cluster.drains


def test_busy_worker_is_drained_after_its_replacement_joins_and_has_no_deadline():
    cluster = fall_back()
    (fallback,) = cluster.list_workers()
    (probe,) = cluster.wait(55).list_workers("spot")
    assert not cluster.drains
    cluster.start(probe)
    assert cluster.run_until_stable().list_draining() == [fallback]
    assert cluster.drains[0].deadline > cluster.now + YEAR_SECONDS
    assert cluster.drains[0].unless_user_actors
    assert "its work returns to the preferred group spot" in cluster.events[-1].message

    assert probe in cluster.restart_operator().wait(3000).list_workers()
    assert cluster.wait(30 * 86_400).list_workers() == [fallback]
    cluster.set_idle(fallback)
    assert cluster.run_until_stable().list_workers() == []
    assert not cluster.interrupted_workers


@pytest.mark.parametrize(
    ("budget", "expected_count"),
    [(None, 2), ({"maxUnavailable": 1}, 1), ({"maxUnavailable": "50%"}, 4), ({"maxUnavailable": 0}, 0)],
)
def test_drains_stay_within_disruption_budget(budget, expected_count):
    cluster = fall_back(8, policy={"disruptionBudget": budget})
    cluster.spot_capacity = 8
    assert len(cluster.advance(100).list_draining()) == len(cluster.list_workers("spot")) == expected_count
    for _ in range(8):
        for name in cluster.list_draining():
            cluster.set_idle(name)
        for name in cluster.list_workers("spot"):
            cluster.set_busy(name)
        assert len(cluster.advance(20).list_draining()) <= expected_count
    assert cluster.count_workers() == ({"spot": 8} if expected_count else {"on-demand": 8})


def test_long_drain_does_not_take_the_replacement_of_another_worker():
    cluster = fall_back(2, policy={"disruptionBudget": {"maxUnavailable": 1}})
    cluster.spot_capacity = 2
    assert cluster.advance(100).wait(4000).count_workers() == {"on-demand": 2}
    cluster.set_policy({"disruptionBudget": {"maxUnavailable": 2}})
    assert len(cluster.advance(20).drains) == len(cluster.spot_creation_times) == 2


def test_idle_workers_are_removed_before_busy_ones_are_drained():
    cluster = fall_back(2, on_demand={"idleTimeoutSeconds": 3600})
    busy, idle = cluster.list_workers()
    cluster.set_idle(idle)
    (probe,) = cluster.wait(55).list_workers("spot")
    cluster.start(probe)
    assert cluster.run_until_stable().list_workers("on-demand") == [busy]
    assert not cluster.drains


def test_idle_worker_with_short_timeout_causes_no_probe():
    cluster = fall_back(on_demand={"idleTimeoutSeconds": 100})
    cluster.set_idle(cluster.list_workers()[0])
    assert cluster.advance(200).list_workers() == cluster.spot_creation_times == []


def set_actors(cluster, name, **counts):
    cluster.actors[cluster.ray_nodes[name].id] = ActorCounts(**counts)


@pytest.mark.parametrize(
    ("add_state", "expected_text"),
    [
        (lambda cluster, name: cluster.set_busy(name, restartable=1), "actor"),
        (lambda cluster, name: cluster.set_busy(name, unrestartable=1), "actor"),
        (lambda cluster, name: set_actors(cluster, name, starting=1), "actor"),
        (lambda cluster, name: set_actors(cluster, name, unrestartable=2, serve_replicas=1), "actor"),
        (lambda cluster, name: cluster.set_busy(name, placement_group=True), "placement group"),
        (lambda cluster, name: cluster.set_busy(name, objects=10), "objects"),
        (lambda cluster, name: cluster.drivers.add(name), "driver"),
        (lambda cluster, name: cluster.annotate_pod(name, {well_known.DO_NOT_DISRUPT: "true"}), "do-not-disrupt"),
    ],
)
def test_worker_with_state_is_neither_drained_nor_replaced(add_state, expected_text):
    cluster = fall_back()
    add_state(cluster, cluster.list_workers()[0])
    cluster.spot_capacity = 1
    assert expected_text in cluster.advance(2000, 100).get_return_message()
    assert not cluster.drains
    assert not cluster.spot_creation_times


@pytest.mark.parametrize(("version", "is_drained"), [("2.61.0", True), ("2.55.0", False)])
def test_serve_worker_is_drained_only_when_serve_moves_replicas(version, is_drained):
    image = f"rayproject/ray:{version}"
    fields = {"template": build_template(image=image)}
    cluster = fall_back(spot=fields, on_demand=fields, image=image)
    cluster.set_busy(cluster.list_workers()[0], objects=10)
    set_actors(cluster, cluster.list_workers()[0], unrestartable=3, serve_replicas=2, serve_proxies=1)
    cluster.spot_capacity = 1
    assert bool(cluster.advance(100).drains) == is_drained


def test_nothing_is_drained_while_actors_are_unknown():
    cluster = fall_back()
    cluster.spot_capacity, cluster.view_fields = 1, {"actors": None}
    assert not cluster.advance(200).drains
    assert cluster.plan.poll_request.actors


def test_drain_is_cancelled_when_actor_arrives_before_the_request():
    cluster = fall_back()
    (fallback,) = cluster.list_workers()
    cluster.start(cluster.wait(55).list_workers("spot")[0])
    cluster.run_step()
    assert well_known.RETURNING_SINCE in cluster.pods[fallback].metadata.annotations
    cluster.set_busy(fallback, unrestartable=1)
    assert not cluster.restart_operator().wait(100).drains
    assert well_known.DRAIN_CAUSE not in cluster.pods[fallback].metadata.annotations


def test_lowered_maximum_gives_returning_worker_a_deadline():
    cluster = fall_back()
    cluster.spot_capacity = 1
    cluster.advance(100).edit_spec(1, maxReplicas=0)
    assert cluster.wait(290).list_workers("on-demand")
    assert not cluster.wait(20).list_workers("on-demand")


def test_quota_preemption_gives_returning_worker_a_deadline():
    teams = [{"name": "a", "guaranteed": {"gpu": 0}}, {"name": "b", "guaranteed": {"gpu": 1}}]
    fleet = FleetSimulator(limits={"gpu": 1}, teams=teams, preemption="Borrowed")
    holder = add_busy_cluster(fleet, "a", 1)
    annotations = {well_known.DRAIN_CAUSE: "its work returns", well_known.RETURNING_SINCE: str(int(holder.now))}
    holder.annotate_pod(holder.list_workers()[0], annotations)
    fleet.run_until_stable().advance_clock(1000).run_until_stable()
    assert holder.list_workers()
    waiter = add_waiting_cluster(fleet, "b", 1)
    fleet.run_until_stable().advance_clock(400).run_until_stable()
    assert (len(holder.list_workers()), len(waiter.list_workers())) == (0, 1)


def test_large_worker_is_drained_only_when_all_its_replacements_have_joined():
    cluster = fall_back(on_demand={"template": build_template(cpu=4)}, task_cpus=4)
    cluster.spot_capacity = 3
    assert not cluster.advance(100).drains
    cluster.spot_capacity = 4
    assert len(cluster.advance(10).drains) == 1
    assert len(cluster.list_workers("spot")) == 4


def test_multi_host_replica_returns_as_a_whole():
    groups = build_group("spot", priority=1, numOfHosts=2), build_group("on-demand", numOfHosts=2)
    cluster = SpotSimulator(*groups).run_until_ready()
    cluster.demand = ResourceDemand(shapes=build_task_demand(2, CPU=1))
    first, second = cluster.advance(70).list_workers("on-demand")
    for name in (first, second):
        cluster.set_busy(name)
    cluster.demand = ResourceDemand()
    cluster.advance(10).spot_capacity = 2
    assert cluster.advance(100).list_draining() == [first, second]
    cluster.set_idle(first)
    assert second in cluster.advance(1000, 100).list_workers()
    cluster.set_idle(second)
    assert cluster.run_until_stable().list_workers("on-demand") == []
    assert not cluster.interrupted_workers


@pytest.mark.parametrize(("spot_price", "is_drained"), [(1.0, True), (3.0, False)])
def test_price_decides_between_groups_of_equal_priority(spot_price, is_drained):
    def build_prices(price):
        return {"groups": [{"name": "spot", "pricePerHour": price}, {"name": "on-demand", "pricePerHour": 3.0}]}

    cluster = fall_back(spot={"priority": 0}, policy=build_prices(1.0))
    cluster.set_policy(build_prices(spot_price))
    cluster.spot_capacity = 1
    assert bool(cluster.advance(100).drains) == is_drained


@pytest.mark.parametrize(
    ("policy", "on_demand_minimum", "expected_text"),
    [
        ({"fallback": {"returnToPreferred": False}}, 0, ""),
        ({"limits": {"cpu": 2}}, 0, "allows no replacement"),
        (None, 1, "minimum"),
    ],
)
def test_worker_stays_when_policy_or_minimum_requires_it(policy, on_demand_minimum, expected_text):
    cluster = fall_back()
    cluster.set_policy(policy)
    cluster.edit_spec(1, minReplicas=on_demand_minimum)
    cluster.spot_capacity = 1
    assert expected_text in cluster.advance(300, 20).get_return_message()
    assert not (cluster.drains or cluster.spot_creation_times)


def test_worker_stays_while_work_waits_for_the_full_cluster():
    cluster = fall_back(spot={"maxReplicas": 1}, on_demand={"maxReplicas": 1})
    cluster.spot_capacity, cluster.demand = 1, ResourceDemand(shapes=build_task_demand(5, CPU=1))
    assert not cluster.advance(300).drains


def test_workers_that_no_fallback_launched_are_not_moved():
    cluster = SpotSimulator(build_group("spot", priority=1), build_group("on-demand", 2)).run_until_ready()
    for name in cluster.list_workers():
        cluster.set_busy(name)
    cluster.spot_capacity = 2
    assert cluster.advance(1000, 100).count_workers() == {"on-demand": 2}
    assert not cluster.plan.poll_request.actors


def test_only_the_replicas_that_the_preferred_group_could_hold_are_marked():
    cluster = fall_back(5, spot={"maxReplicas": 2})
    assert sum(well_known.FALLBACK_FROM in pod.metadata.annotations for pod in cluster.pods.values()) == 2


def test_rejected_probe_backs_off_and_work_returns_when_it_is_admitted():
    cluster = fall_back()
    cluster.spot_capacity, cluster.rejections = 1, {"spot": "exceeded quota"}
    assert cluster.advance(500).status.worker_groups[0].unavailable.count == 4
    assert cluster.get_condition("Ready").status == "True"
    cluster.rejections = {}
    assert len(cluster.advance(500).drains) == 1


def test_partial_stockout_drains_only_as_many_workers_as_were_replaced():
    cluster = fall_back(8, policy={"disruptionBudget": {"maxUnavailable": "100%"}})
    cluster.spot_capacity = 3
    assert len(cluster.advance(300).drains) == 3


def set_state(cluster, name):
    if cluster.ray_nodes[name].state != "DRAINING":
        cluster.set_busy(name, unrestartable=1)


RETURN_STEPS = {
    name: STEPS[name] for name in ("restart", "reconcile", "demand", "clear demand", "set idle", "set reachability")
} | {
    "advance": lambda cluster, number: cluster.advance(number * 30, 30),
    "capacity": lambda cluster, number: setattr(cluster, "spot_capacity", number),
    "task": build_worker_step(
        lambda cluster, name: cluster.ray_nodes[name].state == "IDLE" and cluster.set_busy(name), needs_node=True
    ),
    "actor": build_worker_step(set_state, needs_node=True),
}


@settings(max_examples=30)
@given(
    st.integers(1, 4),
    st.integers(1, 2),
    st.lists(st.tuples(st.sampled_from([*RETURN_STEPS, *["advance"] * 4]), st.integers(0, 9)), max_size=20),
)
def test_no_work_is_lost_and_budget_holds_for_any_step_sequence(worker_count, budget, steps):
    cluster = fall_back(worker_count, policy={"disruptionBudget": {"maxUnavailable": budget}})
    cluster.spot_capacity = 1

    def check_drain(name):
        assert not cluster.actors.get(cluster.ray_nodes[name].id, ActorCounts()).has_user_actors

    cluster.before_drain = check_drain
    for step_name, number in steps:
        RETURN_STEPS[step_name](cluster, number)
        cluster.run_step()
        assert len(cluster.list_draining()) <= budget
    assert all(drain.deadline > cluster.now + YEAR_SECONDS for drain in cluster.drains)
    run_until_converged(cluster)
    assert not (cluster.interrupted_workers or cluster.list_workers())
