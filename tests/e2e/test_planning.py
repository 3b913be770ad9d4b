"""Cases in which the planner's model of free capacity could differ from that of Ray's scheduler."""

import pytest

from tests.e2e.cluster_environment import build_autoscaling_cluster, build_worker_group, create_cluster_environment

pytestmark = [pytest.mark.ray, pytest.mark.slow]


@pytest.fixture(scope="module")
def environment(ray_cluster_with_crds, tmp_path_factory):
    manifest = build_autoscaling_cluster(
        build_worker_group("six", 6), build_worker_group("gpu", 4, gpu=2), options={"idleTimeoutSeconds": 5}
    )
    with create_cluster_environment(
        ray_cluster_with_crds, tmp_path_factory.mktemp("environment"), manifest
    ) as environment:
        yield environment


def test_mixed_shapes_run_on_exactly_the_launched_workers(environment):
    with environment.expect_launches(six=1, gpu=1):
        environment.run("""
            sizes = [dict(num_cpus=1, num_gpus=1)] * 2 + [dict(num_cpus=5), dict(num_cpus=1)]
            get([join_barrier.options(**size).remote("mix", len(sizes)) for size in sizes])
        """)


def test_bundle_gets_new_worker_when_free_gpu_is_split_across_devices(environment):
    with environment.expect_launches(gpu=2):
        environment.run("""
            first = [join_barrier.options(num_cpus=0, num_gpus=0.6).remote("shares", 3) for _ in range(2)]
            wait_for_barrier("shares", 2)
            group = placement_group([dict(GPU=0.6)])
            list_bundle_pods(group)
            signal_barrier("shares")
            get(first)
            remove_placement_group(group)
        """)


def test_used_implicit_resource_is_not_counted_as_free(environment):
    with environment.expect_launches(six=2):
        environment.run("""
            exclusive_task = join_barrier.options(resources={"node:__internal_implicit_resource_app": 1})
            first = exclusive_task.remote("exclusive", 2)
            wait_for_barrier("exclusive", 1)
            get([first, exclusive_task.remote("exclusive", 2)])
        """)


@pytest.mark.parametrize(("strategy", "pods"), [("PACK", 2), ("SPREAD", 3)])
def test_mixed_bundles_get_worker_count_that_ray_placement_requires(environment, strategy, pods):
    with environment.expect_launches(six=pods):
        placed = environment.run(f"""
            group = placement_group([dict(CPU=cpus) for cpus in (3, 3, 2, 2, 2)], strategy="{strategy}")
            pods = list_bundle_pods(group)
            remove_placement_group(group)
            pods
        """)
        assert len(set(placed)) == pods
