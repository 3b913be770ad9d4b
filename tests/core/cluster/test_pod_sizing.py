"""Pods that are larger than their template, up to a RayPolicy's maxPodSize."""

import copy

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rayward.api import well_known
from rayward.api.policy import RayPolicy
from rayward.api.quantity import parse_quantity
from rayward.api.validation.policy import validate_policy
from rayward.core.accounting.prices import compute_rate
from rayward.core.cluster.decide import decide_cluster
from rayward.core.policy import get_effective_policy
from rayward.core.ray.state import GangRequest, ResourceDemand
from rayward.simulator.reconciler import ActionRejectedError
from tests.core.cluster.simulator import build_task_demand, start_autoscaling_cluster
from tests.core.cluster.test_properties import STEPS, run_until_converged
from tests.core.quota.simulator import FleetSimulator
from tests.harness.manifests import build_group, build_ray_policy, build_template
from tests.harness.stub_gcs import build_shape

GIBIBYTE = 2**30
CEILING = {"cpu": 8, "memory": "16Gi", "gpu": 4}


def build_policy(ceiling=CEILING, price=None, names=("workers",), **spec):
    return {"groups": [{"name": name, "maxPodSize": ceiling, "pricePerHour": price} for name in names], **spec}


def start_cluster(*groups, **policy):
    cluster = start_autoscaling_cluster(*groups or [build_group()], policy=build_policy(**policy))
    cluster.manifests = {}

    def record_pod(manifest):
        cluster.manifests[manifest["metadata"]["name"]] = manifest
        return manifest

    cluster.admit_pod = record_pod
    return cluster


def set_demand(cluster, count=1, **resources):
    cluster.demand = ResourceDemand(shapes=build_task_demand(count, **resources))
    return cluster.run_until_stable()


def list_cpus(cluster, group=None):
    return sorted(compute_rate(cluster.pods[name], None, cluster.policy).cpu for name in cluster.list_workers(group))


@pytest.mark.parametrize(
    ("request_amounts", "expected_limits", "expected_flag"),
    [
        ({"CPU": 4}, {"cpu": "4", "memory": "1Gi"}, "--num-cpus=4"),
        ({"CPU": 2.5}, {"cpu": "3", "memory": "1Gi"}, "--num-cpus=3"),
        ({"CPU": 8}, {"cpu": "8", "memory": "1Gi"}, "--num-cpus=8"),
        ({"memory": 5 * GIBIBYTE}, {"cpu": "1", "memory": "6Gi"}, f"--memory={6 * GIBIBYTE}"),
        ({"memory": 16 * GIBIBYTE}, {"cpu": "1", "memory": "16Gi"}, f"--memory={16 * GIBIBYTE}"),
        ({"CPU": 1, "GPU": 2}, {"cpu": "1", "memory": "1Gi", "nvidia.com/gpu": "2"}, "--num-gpus=2"),
    ],
)
def test_pod_is_enlarged_only_in_the_lacking_resources(request_amounts, expected_limits, expected_flag):
    cluster = set_demand(start_cluster(), **request_amounts)
    (name,) = cluster.wait(30).list_workers()
    container = cluster.manifests[name]["spec"]["containers"][0]
    assert container["resources"]["limits"] == expected_limits
    assert expected_flag in container["args"][0].split()
    assert cluster.get_condition("DemandInfeasible").status == "False"
    assert not cluster.plan.poll_request.report.infeasible
    assert any("enlarged beyond its template" in event.message for event in cluster.events)


@pytest.mark.parametrize(
    ("fields", "expected_cpus"),
    [({"rayStartParams": {"num-cpus": "2"}}, 7), ({"resources": {"cpu": "2"}}, 7), ({"resources": {"CPU": "4"}}, 5)],
)
def test_declared_amount_is_raised_and_keeps_its_distance_from_the_limit(fields, expected_cpus):
    cluster = set_demand(start_cluster(build_group(template=build_template(cpu=4), **fields)), CPU=5)
    (name,) = cluster.list_workers()
    assert "--num-cpus=5" in cluster.manifests[name]["spec"]["containers"][0]["args"][0].split()
    assert list_cpus(cluster) == [expected_cpus]


def test_pod_level_resources_grow_with_the_container():
    template = build_template(resources={"limits": {"cpu": "2"}})
    cluster = set_demand(start_cluster(build_group(template=template)), CPU=4)
    assert cluster.manifests[cluster.list_workers()[0]]["spec"]["resources"] == {"limits": {"cpu": "5"}}


def test_each_request_gets_one_pod_across_restarts_and_template_pods_keep_their_size():
    cluster = start_cluster()
    cluster.demand = ResourceDemand(shapes={build_shape(CPU=4): 2, build_shape(CPU=6): 1})
    assert list_cpus(cluster.run_until_stable()) == [4, 4, 6]
    assert list_cpus(cluster.restart_operator().wait(30)) == [4, 4, 6]
    for name in cluster.run_until_ready().list_workers():
        cluster.set_busy(name)
    assert list_cpus(set_demand(cluster, CPU=1)) == [1, 4, 4, 6]
    assert (cluster.status.desired_cpu, cluster.status.worker_groups[0].outdated) == ("16", 0)
    assert not cluster.status.autoscaler.shapes


def test_another_pod_is_launched_when_the_enlarged_one_is_busy():
    cluster = set_demand(start_cluster(), CPU=4).run_until_ready()
    cluster.set_busy(cluster.list_workers()[0])
    assert list_cpus(cluster.run_until_stable()) == [4, 4]


@pytest.mark.parametrize("spare_count", [0, 1])
def test_enlarged_pod_is_removed_when_idle_and_is_neither_minimum_nor_spare(spare_count):
    cluster = start_cluster(build_group(minReplicas=1 - spare_count))
    cluster.set_policy({"groups": [{"name": "workers", "maxPodSize": CEILING, "spareWorkers": spare_count}]})
    (regular,) = cluster.run_until_ready().list_workers()
    (enlarged,) = set(set_demand(cluster, CPU=4).run_until_ready().list_workers()) - {regular}
    cluster.set_busy(enlarged)
    cluster.demand = ResourceDemand()
    assert set(cluster.wait(500).list_workers()) == {regular, enlarged}
    cluster.set_idle(enlarged)
    assert cluster.wait(500).list_workers() == [regular]


def test_pending_enlarged_pod_is_cancelled_when_demand_ends():
    cluster = set_demand(start_cluster(), CPU=4)
    cluster.demand = ResourceDemand()
    assert cluster.wait(10).list_workers() == []


@pytest.mark.parametrize(
    ("strategy", "bundle_cpus", "expected_cpus"),
    [("STRICT_PACK", [1, 1, 1], [3]), ("STRICT_SPREAD", [4, 4, 1], [1, 4, 4]), ("PACK", [2, 6], [6, 6])],
)
def test_placement_group_gets_pods_for_all_bundles(strategy, bundle_cpus, expected_cpus):
    cluster = start_cluster()
    bundles = tuple(build_shape(CPU=cpus) for cpus in bundle_cpus)
    cluster.demand = ResourceDemand(gangs=(GangRequest(id="g", strategy=strategy, options=(bundles,)),))
    assert list_cpus(cluster.wait(30)) == expected_cpus
    assert not cluster.status.autoscaler.unmet


def test_placement_group_gets_no_pod_when_it_exceeds_max_replicas():
    cluster = start_cluster(build_group(maxReplicas=2))
    bundles = (build_shape(CPU=4), build_shape(CPU=4), build_shape(CPU=1))
    cluster.demand = ResourceDemand(gangs=(GangRequest(id="g", strategy="STRICT_SPREAD", options=(bundles,)),))
    assert cluster.wait(30).list_workers() == []
    assert cluster.get_condition("ScalingLimited").reason == "MaxReplicasReached"


def test_request_resources_retains_enlarged_pods():
    cluster = start_cluster()
    cluster.demand = ResourceDemand(requested={build_shape(CPU=4): 2})
    assert list_cpus(cluster.run_until_ready().wait(500)) == [4, 4]


def test_template_that_fits_is_used_before_any_enlargement():
    cluster = start_cluster(build_group(priority=10), build_group("large", template=build_template(cpu=16)))
    assert set_demand(cluster, CPU=4).count_workers() == {"large": 1}


@pytest.mark.parametrize(
    ("policy", "group_fields", "expected_text"),
    [
        (None, {}, "Or set groups[].maxPodSize in a RayPolicy"),
        (build_policy({"cpu": 3}), {}, "Or raise the RayPolicy's groups[workers].maxPodSize"),
        (build_policy({"memory": "64Gi"}), {}, "Or raise the RayPolicy's groups[workers].maxPodSize"),
        (build_policy({"cpu": "many"}), {}, "Or raise the RayPolicy's groups[workers].maxPodSize"),
        (build_policy(), {"numOfHosts": 2}, "maxPodSize does not apply to group workers: its replicas have several"),
    ],
)
def test_demand_is_infeasible_and_message_mentions_ceiling(policy, group_fields, expected_text):
    cluster = set_demand(start_autoscaling_cluster(build_group(**group_fields), policy=policy), CPU=4)
    assert cluster.list_workers() == []
    assert expected_text in cluster.get_condition("DemandInfeasible").message


def test_no_request_is_reported_for_early_exit_while_policies_cannot_be_read():
    snapshot = set_demand(start_autoscaling_cluster(build_group()), CPU=4).build_snapshot()
    assert decide_cluster(snapshot).poll_request.report.infeasible
    snapshot = msgspec.structs.replace(snapshot, policy=get_effective_policy({}, [], "forbidden"))
    assert not decide_cluster(snapshot).poll_request.report.infeasible


def test_message_omits_ceiling_when_no_size_would_fit():
    cluster = set_demand(start_cluster(), CPU=4, widget=1)
    assert cluster.list_workers() == []
    assert "maxPodSize" not in cluster.get_condition("DemandInfeasible").message


def test_launches_stop_when_enlarged_pod_registers_less():
    cluster = start_cluster()
    cluster.registrations = {"workers": ({"CPU": 2}, {})}
    assert len(set_demand(cluster, CPU=4).run_until_ready().list_workers()) == 1
    assert "registered less CPU" in cluster.get_condition("DemandInfeasible").message


@pytest.mark.parametrize("limits", [{"cpu": 10}, {"pricePerHour": 8}])
def test_limits_count_true_size(limits):
    cluster = set_demand(start_cluster(price=1.0, limits=limits), 5, CPU=4)
    assert list_cpus(cluster) == [4, 4]
    assert f"limits.{next(iter(limits))}" in cluster.get_condition("ScalingLimited").message
    assert cluster.get_condition("DemandInfeasible").status == "False"


def test_limit_counts_what_admission_adds_to_an_enlarged_pod():
    cluster = start_cluster(limits={"cpu": 10})

    def inject_sidecar(manifest):
        manifest = copy.deepcopy(manifest)
        manifest["spec"]["containers"].append({"name": "mesh", "resources": {"requests": {"cpu": "2"}}})
        return manifest

    cluster.admit_pod = inject_sidecar
    assert list_cpus(set_demand(cluster, 2, CPU=4).wait(30)) == [6]


def test_price_is_scaled_in_status_and_cost_reports():
    cluster = set_demand(start_cluster(price=2.0), CPU=4)
    expected_price = pytest.approx(2.0 * (4 * 0.03 + 0.004) / (0.03 + 0.004), rel=1e-4)
    assert cluster.status.worker_groups[0].price_per_hour == expected_price
    assert compute_rate(cluster.pods[cluster.list_workers()[0]], None, cluster.policy).price_per_hour == expected_price


def test_quota_counts_true_size_and_reclaims_idle_workers_for_it():
    fleet = FleetSimulator(limits={"cpu": 11})
    idle = fleet.add_cluster("idle", build_group(replicas=9, idleTimeoutSeconds=3600))
    fleet.run_until_stable()
    cluster = fleet.add_cluster("large", build_group(), policy=build_policy())
    cluster.demand = ResourceDemand(shapes=build_task_demand(3, CPU=4))
    for _ in range(5):
        fleet.run_until_stable().advance_clock(10)
    assert list_cpus(cluster) == [4, 4]
    assert len(idle.list_workers()) <= 1
    assert "RayQuota" in cluster.get_condition("ScalingLimited").message


def test_unschedulable_enlarged_pod_falls_back_without_diverting_other_demand():
    cluster = start_cluster(build_group("a", priority=1), build_group("b"), names=("a",))
    (stalled,) = set_demand(cluster, CPU=4).list_workers()
    cluster.set_unschedulable(stalled)
    cluster.wait(200).demand = ResourceDemand(shapes={build_shape(CPU=4): 1, build_shape(CPU=1): 1})
    assert list_cpus(cluster.wait(10), "a") == [1, 4]
    cluster.set_policy(build_policy(names=("a", "b")))
    assert (list_cpus(cluster.wait(10), "a"), list_cpus(cluster, "b")) == ([1], [4])


def test_rejected_size_blocks_neither_template_nor_smaller_size():
    cluster = start_cluster()

    def reject_large_pods(manifest):
        if manifest["spec"]["containers"][0]["resources"]["limits"]["cpu"] == "8":
            raise ActionRejectedError("maximum cpu usage per Container is 4")
        return manifest

    cluster.admit_pod = reject_large_pods
    set_demand(cluster, CPU=8).wait(5)
    assert "maximum cpu usage" in cluster.get_condition("ScalingLimited").message
    cluster.demand = ResourceDemand(shapes={build_shape(CPU=8): 1, build_shape(CPU=3): 1, build_shape(CPU=1): 1})
    assert list_cpus(cluster.wait(100)) == [1, 3]


def test_undecodable_size_record_is_reported():
    cluster = set_demand(start_cluster(), CPU=4).run_until_ready()
    cluster.annotate_pod(cluster.list_workers()[0], {well_known.POD_SIZE: "{"})
    assert well_known.POD_SIZE in cluster.run_until_stable().get_condition("RecordsValid").message


@pytest.mark.parametrize("ceiling", [{"cpu": "many"}, {"memory": "-1Gi"}, {"gpu": "1.5"}])
def test_invalid_ceiling_is_rejected(ceiling):
    policy = msgspec.convert(build_ray_policy(**build_policy(ceiling)), RayPolicy)
    assert [error.path for error in validate_policy(policy)] == [("spec", "groups", 0, "maxPodSize", *ceiling)]


demands = st.dictionaries(
    st.builds(build_shape, CPU=st.integers(1, 10), memory=st.sampled_from([1, 3 * GIBIBYTE, 20 * GIBIBYTE])),
    st.integers(1, 3),
    max_size=3,
)
STEP_NAMES = ["wait", "start", "restart", "set busy", "set idle", "fail", "quota", "clear demand", "interruption"]


@settings(max_examples=30)
@given(
    st.lists(demands | st.tuples(st.sampled_from(STEP_NAMES), st.integers(0, 9)), max_size=15),
    st.integers(0, 2),
    st.sampled_from([12, 100]),
)
def test_ceiling_and_limit_hold_and_only_template_pods_remain_for_any_step_sequence(steps, minimum, cpu_limit):
    groups = [build_group("a", minReplicas=minimum, maxReplicas=4), build_group("b", maxReplicas=3)]
    cluster = start_cluster(*groups, names=("a", "b"), limits={"cpu": cpu_limit})
    for step in steps:
        if isinstance(step, dict):
            cluster.demand = ResourceDemand(shapes=step)
        else:
            STEPS[step[0]](cluster, step[1])
        assert sum(list_cpus(cluster.run_until_stable())) + 1 <= cpu_limit
    for manifest in cluster.manifests.values():
        for name, amount in manifest["spec"]["containers"][0]["resources"]["limits"].items():
            assert parse_quantity(amount) <= parse_quantity(CEILING[name])
    run_until_converged(cluster)
    assert list_cpus(cluster) == [1] * minimum


@settings(max_examples=25)
@given(demands)
def test_request_is_infeasible_exactly_when_it_exceeds_the_ceiling_and_launches_stop(shapes):
    cluster = start_cluster()
    cluster.demand = ResourceDemand(shapes=shapes)
    workers = cluster.run_until_stable().list_workers()
    excessive = {
        shape for shape in shapes if dict(shape.resources)["CPU"] > 8 or dict(shape.resources)["memory"] > 16 * GIBIBYTE
    }
    assert set(cluster.plan.poll_request.report.infeasible) == excessive
    assert len(cluster.status.autoscaler.unmet) == len(excessive)
    assert len(workers) <= sum(count for shape, count in shapes.items() if shape not in excessive)
    assert set(cluster.run_until_ready().restart_operator().wait(30).list_workers()) <= set(workers)
