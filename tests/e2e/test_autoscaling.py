"""The built-in autoscaler on one real Ray cluster. Each test starts and ends with no workers."""

import json

import pytest

from rayward.api import kinds, well_known
from tests.e2e.cluster_environment import (
    IDLE_SECONDS,
    NAME,
    build_autoscaling_cluster,
    build_worker_group,
    create_cluster_environment,
    parse_group_name,
)
from tests.harness.client import get_name
from tests.harness.manifests import build_ray_policy, build_template
from tests.harness.polling import assert_remains_true, wait_until

pytestmark = pytest.mark.ray


def build_resource_params(**resources):
    return {"resources": f"'{json.dumps(resources)}'"}


GROUPS = (
    build_worker_group("cpu", 2, labels={"zone": "a"}, priority=1),
    build_worker_group("gpu", 2, gpu=1),
    build_worker_group("widgets", rayStartParams=build_resource_params(widget=2), labels={"zone": "b"}),
    build_worker_group("pair", rayStartParams=build_resource_params(half=1) | {"num-cpus": "0"}, numOfHosts=2),
    build_worker_group(
        "five", rayStartParams=build_resource_params(five=1) | {"num-cpus": "0"}, idleTimeoutSeconds=3600, maxReplicas=0
    ),
)


@pytest.fixture(scope="module")
def shared_environment(ray_cluster_with_crds, tmp_path_factory):
    with create_cluster_environment(
        ray_cluster_with_crds, tmp_path_factory.mktemp("environment"), build_autoscaling_cluster(*GROUPS)
    ) as environment:
        yield environment


@pytest.fixture
def environment(shared_environment, request):
    failed = request.session.testsfailed
    yield shared_environment
    if request.session.testsfailed > failed:
        shared_environment.print_diagnostics()
        shared_environment.end_driver()
        shared_environment.kube.patch(kinds.RAY_CLUSTER, NAME, {"spec": {"workerGroupSpecs": GROUPS}})
        shared_environment.kube.request(
            "DELETE", kinds.POD.build_path(shared_environment.kube.namespace), labelSelector="ray.io/node-type=worker"
        )


def test_head_has_token_but_no_sidecar_or_permissions(environment):
    environment.wait_for_condition("AutoscalerReady")
    head = environment.kube.wait_for_head(NAME)
    assert environment.cluster["spec"]["authOptions"]["mode"] == "token"
    assert [container["name"] for container in head["spec"]["containers"]] == ["ray"]
    account = f"system:serviceaccount:{environment.kube.namespace}:{head['spec']['serviceAccountName']}"
    assert (
        environment.kube.run_kubectl("auth", "can-i", "list", "pods", f"--as={account}", check=False).stdout.strip()
        == "no"
    )


def test_cpu_task_burst_scales_up_and_down_without_gpu_workers(environment):
    with environment.expect_launches(cpu=2):
        assert len(set(environment.run("get(submit_tasks(4))"))) == 2
    assert any("idle for" in event["note"] for event in environment.kube.list_events("DeletedWorkerPod"))


def test_fractional_gpus_custom_resources_and_label_fallbacks_select_matching_groups(environment):
    with environment.expect_launches(gpu=1, widgets=1):
        halves, actor, fallback = environment.run("""
            halves = submit_tasks(2, num_gpus=0.5)
            actor = PodActor.options(resources={"widget": 2}).remote()
            fallbacks = [{"label_selector": {"zone": "b"}}]
            fallback = submit_tasks(1, num_cpus=0, label_selector={"zone": "nowhere"}, fallback_strategy=fallbacks)
            get(halves), get(actor.get_pod.remote()), get(fallback[0])
        """)
        assert [parse_group_name(pod) for pod in (*halves, actor, fallback)] == ["gpu", "gpu", "widgets", "widgets"]
        environment.wait_for_worker_set(actor)
        environment.run("del actor")


@pytest.mark.parametrize(
    ("strategy", "bundles", "nodes"),
    [
        ("STRICT_SPREAD", 2, 2),
        pytest.param("STRICT_PACK", 2, 1, marks=pytest.mark.slow),
        pytest.param("PACK", 3, 2, marks=pytest.mark.slow),
        pytest.param("SPREAD", 4, 2, marks=pytest.mark.slow),
    ],
)
def test_placement_group_launches_workers_and_retains_them_while_unused(environment, strategy, bundles, nodes):
    with environment.expect_launches(cpu=nodes):
        pods = set(
            environment.run(
                f"group = placement_group([dict(CPU=1)] * {bundles}, {strategy!r}); list_bundle_pods(group)"
            )
        )
        assert len(pods) == nodes
        wait_until(lambda: environment.get_group_status("cpu")["kept"] == {"PlacementGroup": nodes})
        assert_remains_true(lambda: environment.list_worker_names() == pods, IDLE_SECONDS + 1)
        environment.run("remove_placement_group(group)")


@pytest.mark.slow
def test_placement_group_respects_bundle_label_selectors(environment):
    with environment.expect_launches(cpu=1, widgets=1):
        pods = environment.run("""
            group = placement_group([dict(CPU=1)] * 2, bundle_label_selector=[{"zone": "b"}, {"zone": "a"}])
            list_bundle_pods(group)
        """)
        assert list(map(parse_group_name, pods)) == ["widgets", "cpu"]
        environment.run("remove_placement_group(group)")


@pytest.mark.slow
def test_request_resources_retains_idle_workers_until_withdrawn(environment):
    with environment.expect_launches(cpu=2):
        environment.run("request_resources(num_cpus=3)")
        wait_until(lambda: environment.run("ray.cluster_resources().get('CPU')") == 4)
        pods = environment.list_worker_names()
        assert_remains_true(lambda: environment.list_worker_names() == pods, 2 * IDLE_SECONDS + 1)
        environment.run("request_resources(num_cpus=0)")


@pytest.mark.slow
def test_multi_host_replica_is_retained_when_one_host_is_busy(environment):
    with environment.expect_launches(pair=2):
        environment.run(
            "actor = PodActor.options(num_cpus=0, resources={'half': 1}).remote(); get(actor.get_pod.remote())"
        )
        wait_until(lambda: environment.run("ray.cluster_resources().get('half')") == 2)
        pods = environment.list_worker_names()
        assert_remains_true(lambda: environment.list_worker_names() == pods and len(pods) == 2, 2 * IDLE_SECONDS + 1)
        environment.run("del actor")


@pytest.mark.slow
def test_short_task_batches_stay_within_max_replicas_and_reuse_workers(environment):
    environment.edit_group("cpu", maxReplicas=2, idleTimeoutSeconds=20)
    for name in "gpu", "widgets":
        environment.edit_group(name, maxReplicas=0)
    with environment.expect_launches(cpu=2):
        environment.run("""
            short_task = ray.remote(lambda: time.sleep(0.05))
            for _ in range(5):
                get([short_task.remote() for _ in range(200)])
        """)
        environment.edit_group("cpu", idleTimeoutSeconds=IDLE_SECONDS)
    for name in "cpu", "gpu", "widgets":
        environment.edit_group(name, maxReplicas=10)


def test_worker_is_retained_when_it_has_only_objects_or_a_driver(environment):
    with environment.expect_launches(cpu=1):
        environment.run("large = ray.remote(lambda: bytes(5_000_000)).remote(); ray.wait([large], fetch_local=False)")
        (pod,) = environment.list_worker_names()
        wait_until(lambda: environment.get_group_status("cpu")["kept"] == {"Objects": 1})
        assert_remains_true(lambda: environment.list_worker_names() == {pod}, IDLE_SECONDS + 1)
        with environment.start_driver(pod) as driver:
            environment.run("del large")
            wait_until(lambda: environment.get_group_status("cpu")["kept"] == {"Driver": 1})
            assert_remains_true(lambda: environment.list_worker_names() == {pod}, IDLE_SECONDS + 1)
            assert driver("len(ray.nodes())") > 1


def test_infeasible_tasks_are_reported_and_run_when_spec_is_fixed(environment):
    with environment.expect_launches(cpu=1):
        environment.run("large = [submit_tasks(1, num_cpus=3)[0] for _ in range(3)]")
        wait_until(lambda: "3 tasks" in environment.wait_for_condition("DemandInfeasible")["message"])
        message = environment.wait_for_condition("DemandInfeasible")["message"]
        assert "cpu" in message and "limits" in message, message
        assert wait_until(lambda: environment.kube.list_events("DemandInfeasible"))[-1]["type"] == "Warning"
        assert "infeasible (3 CPU)" in environment.exec_on_head("ray", "status")

        environment.edit_group("cpu", template=build_template(3, terminationGracePeriodSeconds=0), maxReplicas=1)
        assert len(environment.run("get(large)")) == 3
        environment.wait_for_condition("DemandInfeasible", "False")
    environment.edit_group("cpu", template=GROUPS[0]["template"], maxReplicas=10)


@pytest.mark.slow
def test_ray_status_and_dashboard_show_pending_worker(environment):
    environment.edit_group("gpu", template=build_template(2, gpu=1, nodeSelector={"pool": "none"}))
    with environment.expect_launches(gpu=1):
        environment.run("waiting = submit_tasks(1, num_gpus=1)[0]")
        (pod,) = wait_until(environment.list_worker_names)
        wait_until(lambda: f"{pod}: gpu," in environment.exec_on_head("ray", "status"))
        page = 'wget -qO- --header "Authorization: Bearer $RAY_AUTH_TOKEN" localhost:8265/api/cluster_status?format=1'
        assert f"{pod}: gpu," in environment.exec_on_head("bash", "-c", page)
        environment.wait_for_condition("ScalingLimited", reason="Unschedulable")
        environment.run("ray.cancel(waiting)")
    wait_until(lambda: "no pending nodes" in environment.exec_on_head("ray", "status"))
    environment.edit_group("gpu", template=GROUPS[1]["template"])


@pytest.mark.slow
def test_suspended_group_is_drained_and_its_demand_waits_or_falls_back(environment):
    with environment.expect_launches(widgets=2, cpu=1):
        environment.run("""
            running = join_barrier.options(resources={"widget": 1}).remote("suspended", 2)
            wait_for_barrier("suspended", 1)
        """)
        environment.edit_group("widgets", suspend=True)
        wait_until(lambda: environment.get_group_status("widgets")["draining"] == 1)
        wait_until(lambda: "DRAINING" in environment.run(NODE_STATES))
        environment.run("blocked_task = submit_tasks(1, resources={'widget': 2})")
        assert "suspended" in environment.wait_for_condition("ScalingLimited", reason="GroupSuspended")["message"]
        elsewhere = environment.run("get(submit_tasks(1, label_selector={'zone': 'in(a,b)'}))")
        assert parse_group_name(elsewhere[0]) == "cpu"
        assert parse_group_name(environment.run("signal_barrier('suspended'); get(running)")) == "widgets"
        environment.wait_for_worker_set()
        environment.edit_group("widgets", suspend=False)
        assert parse_group_name(environment.run("get(blocked_task)")[0]) == "widgets"


NODE_STATES = """
    from ray.autoscaler.v2.sdk import get_cluster_status
    [node.node_status for node in get_cluster_status(ray.get_runtime_context().gcs_address).active_nodes]
"""


def test_scale_down_loses_no_work_when_operator_restarts_during_drain(environment):
    with environment.expect_launches(five=5):
        environment.edit_group("five", minReplicas=5, maxReplicas=5)
        wait_until(lambda: environment.run("ray.cluster_resources().get('five')") == 5, timeout=150, interval=0.5)
        actors = environment.run("""
            actors = [PodActor.options(num_cpus=0, resources={"five": 1}).remote() for _ in range(2)]
            tasks = [join_barrier.options(num_cpus=0, resources={"five": 1}).remote("five", 3) for _ in range(2)]
            wait_for_barrier("five", 2)
            get([actor.get_pod.remote() for actor in actors])
        """)
        environment.edit_group("five", minReplicas=0, maxReplicas=2)
        wait_until(
            lambda: len(environment.list_worker_names()) == 4 and environment.run(NODE_STATES).count("DRAINING") == 2
        )
        environment.operator.restart_process()
        draining = environment.list_worker_names() - set(actors)
        assert_remains_true(lambda: len(environment.list_worker_names()) == 4, 1)

        assert set(environment.run("signal_barrier('five'); get(tasks)")) == draining
        environment.wait_for_worker_set(*actors)
        assert environment.run("get([actor.get_pod.remote() for actor in actors])") == actors
        environment.run("del actors")
        environment.edit_group("five", maxReplicas=0)


@pytest.mark.slow
def test_busy_worker_is_deleted_at_drain_deadline(environment):
    policy = environment.kube.create(build_ray_policy(scaleDown={"drainSeconds": 5}))
    with environment.expect_launches(widgets=1):
        pod = environment.run("actor = PodActor.options(resources={'widget': 1}).remote(); get(actor.get_pod.remote())")
        environment.edit_group("widgets", maxReplicas=0)
        wait_until(lambda: well_known.DRAIN_DEADLINE in environment.kube.get(kinds.POD, pod)["metadata"]["annotations"])
    deadline_events = wait_until(
        lambda: [event for event in environment.kube.list_events("DeletedWorkerPod") if "deadline" in event["note"]]
    )
    assert "deadline passed" in deadline_events[0]["note"]
    environment.kube.delete(kinds.RAY_POLICY, get_name(policy))
    environment.edit_group("widgets", maxReplicas=10)


@pytest.mark.slow
def test_worker_is_replaced_when_its_ray_node_is_stopped_externally(environment):
    """Simulate an operator crash between a drain and the deletion, which leaves a running pod without a Ray node."""
    with environment.expect_launches(widgets=2):
        environment.edit_group("widgets", idleTimeoutSeconds=3600)
        (first,) = environment.run("get(submit_tasks(1, resources={'widget': 1}))")
        node = environment.run(
            "[node['NodeID'] for node in ray.nodes() if node['Alive'] and 'widget' in node['Resources']]"
        )[0]
        reason = "--reason=DRAIN_NODE_REASON_PREEMPTION"
        environment.exec_on_head("ray", "drain-node", f"--node-id={node}", reason, "--reason-message=test")
        environment.wait_for_worker_set()
        assert environment.run("get(submit_tasks(1, resources={'widget': 1}))") != [first]
        environment.edit_group("widgets", idleTimeoutSeconds=IDLE_SECONDS)


@pytest.mark.slow
def test_autoscaling_continues_when_head_is_replaced(environment):
    with environment.expect_launches(cpu=2):
        environment.run("actor = PodActor.options(num_cpus=1).remote(); get(actor.get_pod.remote())")
        old = environment.head
        environment.kube.delete(kinds.POD, old)
        wait_until(
            lambda: (
                environment.head != old
                and environment.kube.wait_for_head(NAME)["status"]["containerStatuses"][0]["ready"]
            ),
            150,
        )
        environment.end_driver()
        assert parse_group_name(environment.run("get(submit_tasks(1))")[0]) == "cpu"
