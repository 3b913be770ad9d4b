import json

import msgspec
import pytest

from rayward.api.autoscaler_mode import get_sidecar_reason
from rayward.api.cluster import RayCluster
from rayward.api.decoding import decode_resource
from rayward.api.job import RayJob
from rayward.api.meta import Unstructured
from rayward.api.ray_version import get_ray_version, is_ray_version_at_least
from rayward.api.service import RayService
from rayward.api.validation import ValidationContext, validate_object
from tests.api.manifests import (
    HEAD,
    RAY_CONTAINER,
    WORKERS,
    build_cluster,
    build_env,
    build_job,
    build_service,
    convert_to_model,
)


def decode_manifest(model, manifest):
    return decode_resource(model, json.dumps(manifest).encode())


def test_spec_round_trips_through_json():
    spec = build_cluster(
        {
            f"{HEAD}.rayStartParams": {},
            f"{HEAD}.template.spec.fieldOfTheFuture": {"a": [None]},
            f"{WORKERS}.rayStartParams": {},
            f"{WORKERS}.maxReplicas": 0,
            f"{WORKERS}.idleTimeoutSeconds": 0,
            "spec.authOptions": {"mode": "token", "enableK8sTokenAuth": True},
            "spec.gcsFaultToleranceOptions": {"storage": {"storageClassName": ""}},
            "spec.networkPolicy": {},
        }
    )["spec"]
    assert json.loads(msgspec.json.encode(decode_manifest(RayCluster, {"spec": spec}).spec)) == spec


def test_acronym_field_names_match_kuberay():
    status = {"desiredCPU": "1", "desiredGPU": "2", "desiredTPU": "3", "head": {"podIP": "a", "serviceIP": "b"}}
    manifest = build_job(
        {"spec.runtimeEnvYAML": "pip: []", "status": {"dashboardURL": "c", "rayClusterStatus": status}}
    )
    encoded = msgspec.to_builtins(decode_manifest(RayJob, manifest))
    assert encoded["status"] == manifest["status"] | {"rayJobInfo": {}}
    assert encoded["spec"]["runtimeEnvYAML"] == "pip: []"
    assert "malformed" not in encoded


def test_decode_preserves_lifecycle_fields_when_spec_is_malformed():
    changes = {f"{WORKERS}.replicas": "two", "spec.suspend": True, "spec.managedBy": "other", "status.state": "ready"}
    decoded = decode_manifest(RayCluster, build_cluster(changes))
    assert (decoded.metadata.name, decoded.status.state) == ("demo", "ready")
    assert (decoded.spec.suspend, decoded.spec.managed_by, decoded.spec.worker_group_specs) == (True, "other", ())
    (field_error,) = validate_object(decoded, ValidationContext())
    assert field_error.is_blocking(running=True)
    assert "spec.workerGroupSpecs[0].replicas: expected `int`, got `str`" in str(field_error)


def test_decode_drops_only_the_malformed_status_field():
    decoded = decode_manifest(
        RayJob, build_job({"status": {"jobDeploymentStatus": "Running", "startTime": "yesterday"}})
    )
    assert (decoded.malformed, decoded.status.job_deployment_status) == ("", "Running")
    assert decoded.spec == convert_to_model(build_job()).spec


@pytest.mark.parametrize("section", ["metadata", "spec", "status"])
@pytest.mark.parametrize("invalid_value", [None, 1, [], {"suspend": 1, "labels": 1, "conditions": [{}]}])
@pytest.mark.parametrize("model", [RayService, Unstructured])
def test_decode_does_not_raise_when_a_section_is_invalid(model, section, invalid_value):
    assert decode_manifest(model, build_service({section: invalid_value})).metadata.name == (
        "" if section == "metadata" else "demo"
    )


@pytest.mark.parametrize(
    ("stated", "image", "version"),
    [
        ("2.9.3", "rayproject/ray:2.61.0", (2, 9)),
        ("", "registry:5000/rayproject/ray-ml:2.46.0.0e19ea-py311-gpu@sha256:00", (2, 46)),
        ("nightly", "acme/trainer:2.46.0-py311", (2, 46)),
        ("", "acme/trainer:v7-ray2.40.0", (2, 40)),
        ("", "acme/trainer:2.1.0", None),
        ("", "rayproject/ray:nightly", None),
        ("", "registry:5000/ray", None),
    ],
)
def test_ray_version_is_parsed_from_spec_or_image(stated, image, version):
    spec = convert_to_model(build_cluster({"spec.rayVersion": stated, f"{HEAD}.{RAY_CONTAINER}.image": image})).spec
    assert get_ray_version(spec) == version
    assert is_ray_version_at_least(spec, (2, 52)) == (version is None)


@pytest.mark.parametrize(
    ("changes", "requested", "reason"),
    [
        ({}, "", None),
        ({}, "a policy asks for it", "a policy"),
        ({"spec.enableInTreeAutoscaling": False}, "a policy asks for it", None),
        ({"spec.rayVersion": "2.9.0"}, "", "this is Ray 2.9"),
        ({"spec.rayVersion": "2.10.0", "spec.autoscalerOptions.image": "other"}, "", None),
        ({"spec.autoscalerOptions.args": ["mine"]}, "", "command or args"),
        ({f"{HEAD}.{RAY_CONTAINER}.env": build_env(RAY_USE_TLS="1")}, "", "RAY_USE_TLS"),
        ({f"{HEAD}.{RAY_CONTAINER}.env": build_env(RAY_USE_TLS="0")}, "", None),
    ],
)
def test_sidecar_reason_reflects_spec_and_request(changes, requested, reason):
    actual = get_sidecar_reason(
        convert_to_model(build_cluster({"spec.enableInTreeAutoscaling": True} | changes)).spec, requested
    )
    assert reason in actual if reason else actual is None
