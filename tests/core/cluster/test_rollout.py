import pytest

from rayward.api import well_known
from tests.core.cluster.simulator import ClusterSimulator
from tests.harness.manifests import build_group, build_template

NEW_TEMPLATE = build_template(memory="2Gi")


def start_rollout_cluster(*groups, autoscaled=False, **rollout):
    options = {"enableInTreeAutoscaling": autoscaled, "autoscalerOptions": {"idleTimeoutSeconds": 100_000}}
    return ClusterSimulator(*groups, policy={"rollout": rollout}, **options).run_until_ready()


def test_outdated_pods_are_counted_and_retained_when_no_policy_is_set():
    cluster = ClusterSimulator(build_group(replicas=2)).run_until_ready()
    before = cluster.list_workers()
    cluster.edit_spec(0, template=NEW_TEMPLATE)
    assert (cluster.wait(1000).list_workers(), cluster.status.worker_groups[0].outdated) == (before, 2)


@pytest.mark.parametrize("autoscaled", [False, True])
@pytest.mark.parametrize(
    ("maximum", "rollout", "max_count", "min_count"),
    [
        (10, {}, 5, 3),
        (4, {}, 4, 3),
        (10, {"maxSurge": 2, "maxUnavailable": 0}, 6, 4),
        (5, {"maxSurge": "100%", "maxUnavailable": 0}, 5, 4),
        (10, {"maxSurge": 0, "maxUnavailable": "50%"}, 4, 2),
    ],
)
def test_rollout_replaces_only_changed_group_within_limits(autoscaled, maximum, rollout, max_count, min_count):
    cluster = start_rollout_cluster(
        build_group("a", 4, maxReplicas=maximum), build_group("b", 1), autoscaled=autoscaled, **rollout
    )
    old = set(cluster.list_workers("a"))
    untouched = set(cluster.pods) - old
    cluster.edit_spec(0, template=NEW_TEMPLATE)
    totals, ready = [], []
    for round_ in range(40):
        cluster.run_step()
        totals.append(len(cluster.list_workers("a")))
        ready.append(sum(cluster.pods[name].ready for name in cluster.list_workers("a")))
        if round_ % 4 == 3:
            cluster.start_all()
    assert (max(totals), min(ready), totals[-1], cluster.get_replicas()) == (max_count, min_count, 4, 4)
    assert old.isdisjoint(cluster.pods)
    assert untouched <= set(cluster.pods)


def test_rollout_orders_idle_before_busy_and_skips_do_not_disrupt():
    cluster = start_rollout_cluster(build_group(replicas=3), maxSurge=1, maxUnavailable=0)
    busy, marked, idle = cluster.list_workers()
    cluster.set_busy(busy)
    cluster.annotate_pod(marked, {well_known.DO_NOT_DISRUPT: "true"})
    cluster.edit_spec(0, template=NEW_TEMPLATE)
    cluster.run_until_stable().start_all()
    assert (idle in cluster.run_until_stable().pods, cluster.ray_nodes[busy].state) == (False, "RUNNING")
    assert cluster.run_until_ready().ray_nodes[busy].state == "DRAINING"
    cluster.set_idle(busy)
    after = cluster.wait(1000).list_workers()
    assert (len(after), marked in after, busy in after, cluster.interrupted_workers) == (3, True, False, [])


@pytest.mark.parametrize("autoscaled", [False, True])
def test_rollout_stops_and_can_be_reverted_when_new_pods_fail(autoscaled):
    cluster = start_rollout_cluster(build_group(replicas=4), autoscaled=autoscaled, maxSurge=1, maxUnavailable=1)
    old = set(cluster.list_workers())
    cluster.edit_spec(0, template=NEW_TEMPLATE)
    for name in set(cluster.run_until_stable().list_workers()) - old:
        cluster.set_waiting(name, "ImagePullBackOff")
    retained = old & set(cluster.wait(5000).list_workers())
    assert len(retained) == 3
    assert "rollout has stopped" in cluster.status.worker_groups[0].message

    cluster.edit_spec(0, template=build_template())
    after = set(cluster.run_until_ready().list_workers())
    assert (len(after), retained <= after, cluster.status.worker_groups[0].outdated) == (4, True, 0)


def test_rollout_reports_blocker_when_surge_is_impossible():
    cluster = start_rollout_cluster(build_group(replicas=2, maxReplicas=2), maxUnavailable=0)
    cluster.edit_spec(0, template=NEW_TEMPLATE)
    assert "maxReplicas allows no surge" in cluster.run_until_stable().status.worker_groups[0].message


def test_rollout_is_blocked_when_ray_version_differs_from_head():
    cluster = start_rollout_cluster(build_group(replicas=2))
    before, older = set(cluster.pods), build_template(image="rayproject/ray:2.55.0")
    cluster.edit_spec(headGroupSpec={"template": older})
    cluster.edit_spec(0, template=older)
    assert set(cluster.wait(1000).pods) == before
    assert "running head has 2.61.0" in cluster.status.worker_groups[0].message
