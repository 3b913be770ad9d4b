import json
from collections import Counter

import pytest
from click.testing import CliRunner

from rayward.api.yaml_codec import dump_all, load_all
from rayward.cli.main import main
from tests.api.manifests import (
    INCREMENTAL,
    WORKERS,
    build_cluster,
    build_cron_job,
    build_job,
    build_policy,
    build_service,
)

CLUSTER = {"Service": 1, "Secret": 1, "Pod": 2}
JOB = {"RayCluster": 1, "Service": 2, "Secret": 1, "Pod": 2, "Job": 1}


def run_render(*manifests, args=()):
    return CliRunner().invoke(main, ["render", "-", *args], input=dump_all(manifests), catch_exceptions=False)


def render_objects(*manifests, args=()):
    return [document.value for document in load_all(run_render(*manifests, args=args).stdout)]


def filter_by_kind(kind, objects):
    return [obj for obj in objects if obj["kind"] == kind]


@pytest.mark.parametrize(
    ("manifest", "kinds"),
    [
        (build_cluster(), CLUSTER),
        (build_cluster({"spec.suspend": True}), {"Service": 1, "Secret": 1}),
        (build_cluster({"spec.managedBy": "kueue.x-k8s.io/multikueue"}), {}),
        (build_job(), JOB),
        (build_job({"spec.submissionMode": "HTTPMode"}), JOB | {"Job": 0}),
        (build_cron_job(), JOB | {"RayJob": 1}),
        (build_cron_job({"spec.suspend": True}), {}),
        (build_service(), {"RayCluster": 1, "Service": 3, "Secret": 3, "Pod": 2}),
        (
            build_service(INCREMENTAL),
            {"RayCluster": 1, "Service": 3, "Secret": 3, "Pod": 2, "ServiceAccount": 1, "Gateway": 1, "HTTPRoute": 1},
        ),
    ],
)
def test_render_prints_owned_objects_recursively(manifest, kinds):
    objects = render_objects(manifest, args=["-n", "team"])
    assert Counter(obj["kind"] for obj in objects) == Counter(kinds)
    assert all(obj["metadata"]["namespace"] == "team" for obj in objects)


def test_render_applies_replica_bounds_and_host_count():
    result = run_render(build_cluster({f"{WORKERS}.replicas": 9, f"{WORKERS}.numOfHosts": 2}), args=["-o", "json"])
    head, *workers = filter_by_kind("Pod", json.loads(result.stdout)["items"])
    assert "ray start --head" in head["spec"]["containers"][0]["args"][0]
    assert len({pod["metadata"]["name"] for pod in workers}) == 10
    assert len({pod["metadata"]["labels"]["ray.io/worker-group-replica-name"] for pod in workers}) == 5
    assert "maxReplicas allows only 5" in result.stderr


def test_one_per_group_prints_one_replica_of_empty_and_large_groups():
    huge = build_cluster({f"{WORKERS}.replicas": 5000, f"{WORKERS}.maxReplicas": 5000})
    assert "limit of 2,000; pass --one-per-group" in run_render(huge).stderr
    for manifest in (huge, build_cluster({f"{WORKERS}.replicas": 0})):
        assert len(filter_by_kind("Pod", render_objects(manifest, args=["--one-per-group"]))) == 2


def test_policy_applies_only_in_its_namespace():
    autoscaling = build_cluster({"spec.enableInTreeAutoscaling": True})
    for namespace, containers in (("default", ["ray", "autoscaler"]), ("other", ["ray"])):
        sidecar = build_policy({"metadata.namespace": namespace, "spec.autoscaler": "Sidecar"})
        head = filter_by_kind("Pod", render_objects(autoscaling, sidecar))[0]
        assert [container["name"] for container in head["spec"]["containers"]] == containers


def test_render_prints_pod_group_when_batch_scheduler_is_set():
    (gang,) = filter_by_kind("PodGroup", render_objects(build_job(), args=["--batch-scheduler", "volcano"]))
    assert gang["spec"]["minMember"] == 2


def test_render_omits_secret_values():
    secrets = filter_by_kind(
        "Secret", render_objects(build_service(), build_cluster({"spec.tlsOptions.enabled": True}))
    )
    assert not any("stringData" in secret for secret in secrets)
    values = {key: value for secret in secrets for key, value in secret["data"].items()}
    assert {"auth_token", "tls.key"} <= set(values)
    assert set(values.values()) == {"<made by the operator>"}


def test_render_is_deterministic():
    assert run_render(build_job(), build_service()).stdout == run_render(build_job(), build_service()).stdout


def test_render_prints_no_objects_when_manifest_is_invalid():
    result = run_render(build_cluster(), build_job({"spec.backoffLimit": -1}))
    assert (result.exit_code, result.stdout) == (1, "")
    assert "error: RayJob/demo: spec.backoffLimit is -1" in result.stderr
