"""Workers that register other resources and labels than their spec predicts."""

import msgspec
import pytest
from msgspec.structs import replace

from rayward.api import well_known
from rayward.core.ray.state import GangRequest, LabelConstraint, ResourceDemand, ResourceShape
from rayward.core.scaling.shapes import MAX_ADDITIONS_PER_GROUP
from tests.core.cluster.simulator import build_task_demand, start_autoscaling_cluster
from tests.harness.manifests import build_group, build_template

A10G = {"GPU": 1, "accelerator_type:A10G": 1}
T4 = {"GPU": 1, "accelerator_type:T4": 1}
MODEL_LABEL = well_known.ACCELERATOR_TYPE
DRA_CLAIMS = [{"name": "gpu", "resourceClaimTemplateName": "gpu"}]
ZONE_VARIABLE = {"name": "RAY_NODE_ZONE", "valueFrom": {"fieldRef": {"fieldPath": "metadata.labels['zone']"}}}


def build_shape(selector=None, *, negated=False, **resources):
    (shape,) = build_task_demand(1, **resources)
    rules = tuple(LabelConstraint(key, frozenset([value]), negated) for key, value in (selector or {}).items())
    return ResourceShape(shape.resources, (rules,) if rules else ())


def build_container_template(limits=None, **container):
    template = build_template()
    template["spec"]["containers"][0]["resources"]["limits"] |= limits or {}
    template["spec"]["containers"][0] |= container
    return template


def build_gpu_group(name="workers", **fields):
    return build_group(name, template=build_template(gpu=1), **fields)


def build_dra_group(name="workers", **fields):
    return build_group(name, template=build_template(resourceClaims=DRA_CLAIMS), **fields)


def count_launches(cluster, seconds=1000):
    """Start every pod and let `seconds` pass, and return the number of workers that were created meanwhile."""
    existing, names = set(cluster.list_workers()), set()
    for _ in range(10):
        names.update(cluster.run_until_ready().list_workers())
        cluster.wait(seconds / 10)
    return len(names - existing)


DETECTED_CASES = {
    "GPU model": ({"template": build_template(gpu=1)}, (A10G, {}), build_shape(**A10G)),
    "GPU model label": (
        {"template": build_template(gpu=1)},
        ({}, {MODEL_LABEL: "A10G"}),
        build_shape({MODEL_LABEL: "A10G"}, GPU=1),
    ),
    "excluded GPU model": (
        {"template": build_template(gpu=1)},
        ({}, {MODEL_LABEL: "A10G"}),
        build_shape({MODEL_LABEL: "T4"}, negated=True, GPU=1),
    ),
    "model in group label": (
        {"template": build_template(gpu=1), "labels": {MODEL_LABEL: "nvidia-a10g"}},
        (A10G, {}),
        build_shape(**A10G),
    ),
    "DRA": ({"template": build_template(resourceClaims=DRA_CLAIMS)}, ({"GPU": 1}, {}), build_shape(GPU=1)),
    "shared GPU": (
        {"template": build_container_template({"nvidia.com/gpu.shared": "1"})},
        ({"GPU": 1}, {}),
        build_shape(GPU=1),
    ),
    "NVIDIA runtime": ({"template": build_template(runtimeClassName="nvidia")}, ({"GPU": 1}, {}), build_shape(GPU=1)),
    "Gaudi": ({"template": build_container_template({"habana.ai/gaudi": "1"})}, ({"HPU": 1}, {}), build_shape(HPU=1)),
    "Neuron": (
        {"template": build_container_template({"aws.amazon.com/neuron": "1"})},
        ({"neuron_cores": 2}, {}),
        build_shape(neuron_cores=2),
    ),
    "resources variable": ({"rayStartParams": {"resources": "$VAR"}}, ({"disk": 1}, {}), build_shape(disk=1)),
    "num-gpus variable": ({"rayStartParams": {"num-gpus": "$VAR"}}, ({"GPU": 1}, {}), build_shape(GPU=1)),
    "custom command": (
        {"template": build_container_template(args=["ray start --block --num-cpus=8"])},
        ({"CPU": 8}, {}),
        build_shape(CPU=8),
    ),
    "no limits": ({"template": build_container_template(resources={})}, ({"CPU": 8}, {}), build_shape(CPU=8)),
    "zone variable": (
        {"template": build_container_template(env=[ZONE_VARIABLE])},
        ({}, {"ray.io/availability-zone": "a"}),
        build_shape({"ray.io/availability-zone": "a"}, CPU=1),
    ),
}
detected_cases = pytest.mark.parametrize(
    ("fields", "registration", "shape"), DETECTED_CASES.values(), ids=DETECTED_CASES
)


@detected_cases
@pytest.mark.parametrize("kind", ["shapes", "requested", "gangs"])
def test_one_trial_pod_precedes_the_scale_up_when_demand_is_undeclared(fields, registration, shape, kind):
    cluster = start_autoscaling_cluster(build_group(**fields))
    cluster.registrations["workers"] = registration
    gang = GangRequest(id="g", strategy="SPREAD", options=((shape,) * 4,))
    cluster.demand = ResourceDemand(**{kind: (gang,) if kind == "gangs" else {shape: 4}})
    (trial,) = cluster.run_until_stable().list_workers()
    assert any("as a trial" in event.message for event in cluster.events)
    assert cluster.restart_operator().wait(4000).list_workers() == [trial]
    assert cluster.get_condition("DemandInfeasible").status == "False"
    report = cluster.plan.poll_request.report
    assert not (report.infeasible or report.infeasible_gangs or report.infeasible_requested)
    cluster.start(trial)
    assert len(cluster.run_until_stable().list_workers()) == 4


@detected_cases
def test_learned_shape_outlives_workers_operator_and_suspension(fields, registration, shape):
    cluster = start_autoscaling_cluster(build_group(**fields))
    cluster.registrations["workers"] = registration
    cluster.edit_spec(0, replicas=1)
    assert cluster.run_until_ready().wait(100).list_workers() == []
    cluster.edit_spec(suspend=True)
    cluster.wait(10).restart_operator().edit_spec(suspend=False)
    cluster.run_until_ready().restart_operator().demand = ResourceDemand(shapes={shape: 4})
    assert len(cluster.run_until_stable().list_workers()) == 4


@pytest.mark.parametrize(
    ("fields", "registration", "shape"),
    [
        ({"template": build_template(gpu=1), "labels": {MODEL_LABEL: "A10G"}}, ({}, {}), build_shape(**A10G)),
        ({"template": build_template(gpu=1)}, (T4, {}), build_shape(**A10G)),
        (
            {"template": build_template(gpu=1)},
            ({}, {MODEL_LABEL: "T4"}),
            build_shape({MODEL_LABEL: "T4"}, negated=True, GPU=1),
        ),
        ({"template": build_template(resourceClaims=DRA_CLAIMS)}, ({}, {}), build_shape(GPU=1)),
        ({"resources": {"disk": "1"}}, ({"disk": None}, {}), build_shape(disk=1)),
        ({"template": build_template(cpu=4)}, ({"CPU": 3}, {}), build_shape(CPU=4)),
        ({"labels": {"tier": "a"}}, ({}, {"tier": "b"}), build_shape({"tier": "a"}, CPU=0.1)),
        ({}, ({}, {"tier": "b"}), build_shape({"tier": "b"}, negated=True, CPU=0.1)),
        ({}, ({}, {well_known.NODE_GROUP: None}), build_shape({well_known.NODE_GROUP: "workers"}, CPU=0.1)),
        ({"resources": {"TPU": "4"}}, ({}, {}), build_shape({"ray.io/tpu-worker-id": "0"}, TPU=4)),
    ],
)
def test_launches_stop_and_are_reported_when_new_pod_does_not_satisfy_demand(fields, registration, shape):
    cluster = start_autoscaling_cluster(build_group(**fields))
    cluster.registrations["workers"] = registration
    cluster.demand = ResourceDemand(shapes={shape: 1})
    (name,) = cluster.run_until_stable().list_workers()
    assert count_launches(cluster) == count_launches(cluster.restart_operator()) == 0
    assert cluster.list_workers() == []
    assert f"Pod {name} of group workers joined Ray, but" in cluster.get_condition("DemandInfeasible").message
    writes = cluster.writes
    assert cluster.wait(5000).writes == writes


@pytest.mark.parametrize(
    "fields", [{"replicas": 1}, {"rayStartParams": {"verbose": "true"}}], ids=["replicas", "template"]
)
def test_shape_is_learned_again_when_user_requests_another_pod(fields):
    cluster = start_autoscaling_cluster(build_dra_group())
    cluster.demand = ResourceDemand(shapes={build_shape(GPU=1): 3})
    assert count_launches(cluster) == 1
    cluster.registrations["workers"] = ({"GPU": 1}, {})
    cluster.edit_spec(0, **fields)
    assert count_launches(cluster) == 3


def test_older_worker_does_not_restart_launches_when_new_pods_differ():
    cluster = start_autoscaling_cluster(build_gpu_group())
    cluster.registrations["workers"] = (A10G, {})
    cluster.demand = ResourceDemand(shapes={build_shape(**A10G): 1})
    (first,) = cluster.run_until_ready().list_workers()
    cluster.wait(5).set_busy(first)
    cluster.registrations["workers"] = (T4, {})
    assert count_launches(cluster) == 1
    assert count_launches(cluster.restart_operator()) == 0
    limited = cluster.get_condition("ScalingLimited")
    assert (cluster.list_workers(), limited.reason) == ([first], "WorkersDiffer")
    assert "has no accelerator_type:A10G" in limited.message


def test_groups_are_tried_in_turn_until_one_fits():
    cluster = start_autoscaling_cluster(*(build_gpu_group(name, priority=-index) for index, name in enumerate("abc")))
    cluster.registrations = {"a": (T4, {}), "b": (A10G, {})}
    cluster.demand = ResourceDemand(shapes={build_shape(**A10G): 3})
    for expected in ({"a": 1}, {"a": 1, "b": 1}, {"a": 1, "b": 3}):
        assert cluster.run_until_stable().count_workers() == expected
        cluster.start_all()


def test_next_group_is_tried_once_when_trial_pod_stalls():
    cluster = start_autoscaling_cluster(build_gpu_group("a", priority=1), build_gpu_group("b"))
    cluster.demand = ResourceDemand(shapes={build_shape(**A10G): 3})
    for _ in range(2):
        for name in cluster.run_until_stable().list_workers():
            cluster.set_unschedulable(name)
        cluster.wait(62)
    trials = cluster.list_workers()
    assert cluster.count_workers() == {"a": 1, "b": 1}
    assert cluster.wait(5000).list_workers() == trials
    assert cluster.get_condition("ScalingLimited").reason == "Unschedulable"


def test_next_group_is_tried_when_trial_pod_is_rejected():
    cluster = start_autoscaling_cluster(build_gpu_group("a", priority=1), build_gpu_group("b"))
    cluster.rejections["a"] = "exceeded quota"
    cluster.demand = ResourceDemand(shapes={build_shape(**A10G): 3})
    assert cluster.wait(100).count_workers() == {"b": 1}


def test_trial_pod_is_cancelled_when_demand_disappears():
    cluster = start_autoscaling_cluster(build_dra_group())
    cluster.demand = ResourceDemand(shapes={build_shape(GPU=1): 3})
    assert cluster.run_until_stable().list_workers()
    cluster.demand = ResourceDemand()
    assert cluster.wait(6).list_workers() == []


@pytest.mark.parametrize(
    ("options", "fields", "reason"),
    [
        ({}, {"maxReplicas": 0}, "MaxReplicasReached"),
        ({}, {"suspend": True}, "GroupSuspended"),
        ({"policy": {"limits": {"cpu": 1}}}, {}, "PolicyLimit"),
    ],
)
def test_blocked_trial_is_reported(options, fields, reason):
    cluster = start_autoscaling_cluster(build_dra_group(**fields), **options)
    cluster.demand = ResourceDemand(shapes={build_shape(GPU=1): 1})
    assert (cluster.wait(10).list_workers(), cluster.get_condition("ScalingLimited").reason) == ([], reason)


@pytest.mark.parametrize(
    ("group", "shape"),
    [
        (build_group(), build_shape(GPU=1)),
        (build_group(), build_shape({"tier": "a"}, CPU=1)),
        (build_dra_group(), build_shape(CPU=2, GPU=1)),
        (build_gpu_group(), build_shape(GPU=2)),
        (build_gpu_group(labels={MODEL_LABEL: "T4"}), build_shape(**A10G)),
        (
            build_group(template=build_template(gpu=1, nodeSelector={"nvidia.com/gpu.product": "Tesla-T4"})),
            build_shape(**A10G),
        ),
        (
            build_group(template=build_container_template(resources={"limits": {"nvidia.com/gpu": "1"}})),
            build_shape(CPU=8),
        ),
        (
            build_group(template=build_container_template({"amd.com/gpu": "1"}, args=["ray start"])),
            build_shape({"tier": "a"}, CPU=1),
        ),
        (build_group(template=build_container_template(args=["ray start"])), build_shape(**{"node:10.0.0.9": 1})),
    ],
)
def test_no_trial_is_launched_when_spec_excludes_it_or_cpu_demand_would_launch_accelerator(group, shape):
    cluster = start_autoscaling_cluster(group)
    cluster.demand = ResourceDemand(shapes={shape: 1})
    assert (cluster.wait(100).list_workers(), cluster.get_condition("DemandInfeasible").status) == ([], "True")


def test_cpu_demand_avoids_group_with_undeclared_gpu():
    cluster = start_autoscaling_cluster(build_dra_group("gpu", priority=9), build_group("cpu"))
    cluster.demand = ResourceDemand(shapes={build_shape(CPU=1): 3})
    assert cluster.run_until_stable().count_workers() == {"cpu": 3}


@pytest.mark.parametrize("resources", [{"GPU": 1}, A10G])
def test_declared_demand_is_launched_at_once_without_trial(resources):
    template = build_template(gpu=1, nodeSelector={"karpenter.k8s.aws/instance-gpu-name": "a10g"})
    cluster = start_autoscaling_cluster(build_group("declared", template=template), build_dra_group("other"))
    cluster.demand = ResourceDemand(shapes={build_shape(**resources): 5})
    cluster.run_step()
    assert cluster.count_workers() == {"declared": 5}


def test_nothing_is_stored_when_workers_match_a_complete_spec():
    cluster = start_autoscaling_cluster(build_group(replicas=1))
    (name,) = cluster.list_workers()
    per_node = {f"node:{cluster.pods[name].ip}": 1, f"CPU_group_0_{'a' * 36}": 1, f"pod-{name}": 1}
    cluster.ray_nodes[name] = replace(cluster.ray_nodes[name], total=cluster.ray_nodes[name].total | per_node)
    assert cluster.run_until_stable().status.autoscaler.shapes == ()


def test_labels_are_missing_only_after_a_launch_for_them_when_ray_reports_no_labels():
    cluster = start_autoscaling_cluster(build_group(labels={"tier": "a"}))
    cluster.registrations["workers"] = ({}, dict.fromkeys(["tier", "ray.io/node-id", well_known.NODE_GROUP]))
    cluster.edit_spec(0, replicas=1)
    assert cluster.run_until_ready().wait(5).status.autoscaler.shapes == ()
    cluster.demand = ResourceDemand(shapes={build_shape({"tier": "a"}, CPU=1): 1})
    assert count_launches(cluster) == 1
    assert cluster.get_condition("DemandInfeasible").status == "True"


def test_adopted_worker_does_not_override_the_spec():
    cluster = start_autoscaling_cluster(build_gpu_group())
    cluster.registrations["workers"] = ({"GPU": None}, {})
    cluster.edit_spec(0, replicas=1)
    (name,) = cluster.run_until_stable().list_workers()
    cluster.annotate_pod(name, {well_known.REQUESTS: None, well_known.TEMPLATE_HASH: None})
    cluster.start(name)
    cluster.demand = ResourceDemand(shapes={build_shape(GPU=1): 2})
    assert len(cluster.run_until_stable().list_workers()) == 3


def test_record_is_bounded_and_retains_demanded_names():
    cluster = start_autoscaling_cluster(build_group())
    names = [f"name-{index:04}" for index in range(1000)]
    cluster.registrations["workers"] = (dict.fromkeys([*names, "x" * 5000], 1), dict.fromkeys(names, "a"))
    cluster.demand = ResourceDemand(shapes={build_shape({names[-1]: "a"}, negated=True, CPU=1): 1})
    assert count_launches(cluster) == 1
    (shape,) = cluster.status.autoscaler.shapes
    assert len(shape.resources) == len(shape.labels) == MAX_ADDITIONS_PER_GROUP
    assert len(msgspec.json.encode(shape)) < 2000


def test_tpu_slice_is_learned_without_its_own_name():
    cluster = start_autoscaling_cluster(build_group(numOfHosts=2, resources={"TPU": "4"}))
    head_shape = build_shape(**{"TPU-v4-16-head": 1})
    cluster.demand = ResourceDemand(shapes={head_shape: 3})
    for index, name in enumerate(cluster.run_until_stable().list_workers()):
        labels = {"ray.io/tpu-slice-name": "slice-0", "ray.io/tpu-worker-id": str(index)}
        cluster.registrations["workers"] = ({"slice-0": 1, "TPU-v4-16-head": None if index else 1}, labels)
        cluster.start(name)
    cluster.demand = ResourceDemand(shapes={head_shape: 3, build_shape(**{"slice-0": 1}): 50})
    assert cluster.run_until_stable().count_workers() == {"workers": 6}


def start_cluster_with_undeclared_cpus(registered_cpus, kind="shapes", **fields):
    """Start a cluster with demand for 8 CPUs, which only the GPU group fits by its spec."""
    cluster = start_autoscaling_cluster(
        build_group("cpu", template=build_container_template(resources={}), **fields),
        build_group("gpu", template=build_container_template({"nvidia.com/gpu": "1", "cpu": "16"})),
    )
    cluster.registrations["cpu"] = ({"CPU": registered_cpus}, {})
    shape = build_shape(CPU=8)
    gang = GangRequest(id="g", strategy="PACK", options=((shape,) * 4,))
    cluster.demand = ResourceDemand(**{kind: (gang,) if kind == "gangs" else {shape: 4}})
    return cluster


@pytest.mark.parametrize("kind", ["shapes", "requested", "gangs"])
@pytest.mark.parametrize(("registered_cpus", "expected_counts"), [(16, {"cpu": 2}), (4, {"cpu": 1, "gpu": 2})])
def test_cpu_group_is_tried_before_cpu_demand_launches_accelerators(registered_cpus, expected_counts, kind):
    cluster = start_cluster_with_undeclared_cpus(registered_cpus, kind)
    assert cluster.run_until_stable().wait(30).count_workers() == {"cpu": 1}
    assert cluster.get_condition("DemandInfeasible").status == "False"
    assert cluster.run_until_ready().count_workers() == expected_counts


@pytest.mark.parametrize("fields", [{"maxReplicas": 0}, {"suspend": True}])
def test_cpu_demand_launches_accelerators_when_cpu_group_cannot_be_tried(fields):
    assert start_cluster_with_undeclared_cpus(16, **fields).run_until_stable().count_workers() == {"gpu": 2}


def test_cpu_demand_launches_accelerators_when_trial_of_cpu_group_stalls():
    cluster = start_cluster_with_undeclared_cpus(16)
    (trial,) = cluster.run_until_stable().list_workers("cpu")
    cluster.set_unschedulable(trial)
    assert cluster.wait(90).count_workers() == {"gpu": 2}
    gpu_pods = cluster.list_workers("gpu")
    assert cluster.wait(300).list_workers() == gpu_pods
