import pytest

from rayward.core.builders.hashes import compute_spec_hash, compute_template_hash
from tests.core.builders.factories import build_cluster, build_group, build_template


def test_hashes_are_stable_across_releases():
    """A different value would replace the pods of every user who upgrades Rayward."""
    sample = build_cluster(
        worker={"template": build_template(resources={"limits": {"cpu": "500m"}}), "labels": {"a": "b"}}
    )
    assert compute_template_hash(sample.spec.worker_group_specs[0]) == "73e228f74f8ee6a617fd"
    assert compute_spec_hash(sample.spec) == "b3112947156876d12779"


@pytest.mark.parametrize(
    "edit",
    [
        {"replicas": 9, "minReplicas": 1, "maxReplicas": 9},
        {"scaleStrategy": {"workersToDelete": ["a"]}},
        {"suspend": True},
        {"template": build_template({"tolerations": [{"key": "gpu"}], "schedulingGates": [{"name": "kueue"}]})},
    ],
)
def test_hashes_ignore_replica_counts_and_admission_fields(edit):
    assert compute_template_hash(build_group(**edit)) == compute_template_hash(build_group())
    assert compute_spec_hash(build_cluster(worker=edit).spec) == compute_spec_hash(build_cluster().spec)


@pytest.mark.parametrize(
    "edit",
    [
        {"template": build_template(image="rayproject/ray:2.55.0")},
        {"template": build_template(args=[""])},
        {"template": build_template({"automountServiceAccountToken": False})},
        {"template": build_template({"terminationGracePeriodSeconds": 0})},
        {"template": build_template(metadata={"labels": {"tolerations": ""}})},
        {"rayStartParams": {"num-cpus": "1"}},
        {"resources": {"disk": "1"}},
        {"labels": {"team": "a"}},
    ],
)
def test_both_hashes_change_when_pod_template_is_edited(edit):
    assert compute_template_hash(build_group(**edit)) != compute_template_hash(build_group())
    assert compute_spec_hash(build_cluster(worker=edit).spec) != compute_spec_hash(build_cluster().spec)


def test_hashes_ignore_go_client_normalization():
    written = build_template(
        {"volumes": [{"name": "v", "emptyDir": {"sizeLimit": "1024Mi"}}], "initContainers": []},
        resources={"limits": {"cpu": 1, "memory": "0.5Gi"}, "requests": {"cpu": 0.5}},
        ports=[{"containerPort": 80}],
        env=[{"name": "EMPTY", "value": ""}],
        volumeMounts=[{"name": "v", "mountPath": "/v", "readOnly": False}],
    )
    rewritten = build_template(
        {"volumes": [{"emptyDir": {"sizeLimit": "1Gi"}, "name": "v"}]},
        {"creationTimestamp": None},
        resources={"requests": {"cpu": "500m"}, "limits": {"memory": "512Mi", "cpu": "1"}},
        ports=[{"containerPort": 80, "protocol": "TCP"}],
        env=[{"name": "EMPTY"}],
        volumeMounts=[{"name": "v", "mountPath": "/v"}],
    )
    assert compute_template_hash(build_group(template=written)) == compute_template_hash(
        build_group(template=rewritten)
    )
    after = build_cluster(worker={"template": rewritten, "scaleStrategy": {}}, upgradeStrategy={"type": "Recreate"})
    assert compute_spec_hash(build_cluster(worker={"template": written}).spec) == compute_spec_hash(after.spec)
