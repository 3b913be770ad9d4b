"""Inputs that would silently disable authentication, delete applications or lift limits."""

import json

import pytest

from rayward.api.cluster import RayCluster
from rayward.api.decoding import decode_resource
from rayward.api.policy import RayPolicy, ResourceLimits
from rayward.api.validation import ValidationContext, validate_object
from rayward.api.validation.manifest import validate_manifest
from rayward.install.handback import plan_handback
from rayward.operator.configuration import ConfigurationError, load_configuration
from rayward.webhook.admission import AdmissionRequest, find_new_errors
from tests.api.manifests import (
    HEAD,
    RAY_CONTAINER,
    WORKERS,
    build_cluster,
    build_cron_job,
    build_env,
    build_job,
    build_policy,
    build_service,
    convert_to_model,
)
from tests.core.cluster.simulator import ClusterSimulator

CONFIG = """\
applications:
- name: shop
  import_path: shop:app
  route_prefix: /shop
  deployments:
  - name: Model
    num_replicas: 3
"""


def list_blocking_errors(manifest):
    return [
        field_error
        for field_error in validate_object(convert_to_model(manifest), ValidationContext())
        if field_error.is_blocking()
    ]


@pytest.mark.parametrize(
    ("original", "replacement", "line"),
    [
        ("applications", "application", 1),
        ("applications", "services", 1),
        ("- name: shop", "- nmae: shop", 2),
        ("route_prefix", "routePrefix", 4),
        ("deployments", "deployment", 5),
        ("num_replicas", "replicas", 7),
        ("    num_replicas", "  num_replicas", 7),
        ("  route_prefix: /shop", "  name: other", 4),
        ("  deployments:", "  runtime_env:\n  env_vars: {A: b}\n  deployments:", 6),
        ("3\n", "3\n---\n- name: other\n", 9),
    ],
)
def test_serve_config_is_rejected_with_line_when_part_would_be_ignored(original, replacement, line):
    [field_error] = list_blocking_errors(build_service({"spec.serveConfigV2": CONFIG.replace(original, replacement)}))
    assert field_error.text_line == line


@pytest.mark.parametrize(
    "config", ["applications: []", CONFIG + "    future_option: 1\n", CONFIG + "    user_config: {nmae: 1}\n"]
)
def test_serve_config_is_accepted_when_no_key_is_near_miss(config):
    assert not list_blocking_errors(build_service({"spec.serveConfigV2": config}))


def test_webhook_rejects_update_when_serve_config_is_emptied():
    request = AdmissionRequest(uid="1", object=build_service({"spec.serveConfigV2": ""}), old_object=build_service())
    assert [field_error.is_blocking() for field_error in find_new_errors(request, ValidationContext())] == [True]


def test_webhook_rejects_pruned_typo_when_last_applied_annotation_has_it():
    applied = json.dumps(build_policy({"spec.selector.matchLabel": {"team": "a"}}))
    pruned = build_policy({"metadata.annotations": {"kubectl.kubernetes.io/last-applied-configuration": applied}})
    [field_error] = find_new_errors(AdmissionRequest(uid="1", object=pruned), ValidationContext())
    assert (field_error.field, field_error.is_blocking()) == ("spec.selector.matchLabel", True)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"spec.autoscaler": "Future"}, ResourceLimits(cpu=8, gpu=1)),
        ({"spec.selector": "x"}, ResourceLimits(cpu=8, gpu=1)),
        ({"spec.limits.gpu": []}, ResourceLimits(cpu=8, gpu=0)),
    ],
)
def test_policy_keeps_limits_when_undecodable(changes, expected):
    stored = build_policy({"spec.limits": {"cpu": 8, "gpu": 1}} | changes)
    assert decode_resource(RayPolicy, json.dumps(stored).encode()).spec.limits == expected


@pytest.mark.parametrize("text", ["tokenAuth: true\ntokenAuth: false\n", "qps: 1\n---\nwatchNamespace: a\n"])
def test_configuration_is_rejected_when_part_would_be_ignored(tmp_path, text):
    (file := tmp_path / "config.yaml").write_text(text)
    with pytest.raises(ConfigurationError, match="line"):
        load_configuration(file, {}, {})


@pytest.mark.parametrize(
    "changes",
    [
        {f"{group}.{RAY_CONTAINER}.image": "rayproject/ray:2.46.0" for group in (HEAD, WORKERS)},
        {"spec.rayVersion": "2.46.0", f"{HEAD}.{RAY_CONTAINER}.image": "myco/app"},
        {f"{HEAD}.{RAY_CONTAINER}.env": build_env(RAY_AUTH_MODE="tokn")},
        {f"{HEAD}.{RAY_CONTAINER}.env": build_env(RAY_AUTH_MODE="disabled"), "spec.authOptions.mode": "token"},
    ],
)
def test_validation_reports_missing_authentication(changes):
    assert any(
        "no authentication" in field_error.message
        for field_error in validate_object(convert_to_model(build_cluster(changes)), ValidationContext())
    )


def test_handback_corrects_stale_ray_version_when_cluster_has_token():
    stale = build_cluster({"spec.rayVersion": "2.46.0", "spec.authOptions.mode": "token"})
    assert plan_handback(decode_resource(RayCluster, json.dumps(stale).encode()), {}).fields == {"rayVersion": "2.61.0"}


def test_handback_warns_when_job_relies_on_default_token():
    assert "no authentication" in plan_handback(convert_to_model(build_job()), {}).warnings[0]


@pytest.mark.parametrize("text", ["pip: [a]\nenv_var: {A: b}\nmy_plugin: 1", "pip: [a]\npip: [b]"])
def test_runtime_env_gets_only_a_warning_when_key_is_ignored(text):
    field_errors = validate_object(convert_to_model(build_job({"spec.runtimeEnvYAML": text})), ValidationContext())
    assert [(error.text_line, error.is_blocking()) for error in field_errors if error.text_line] == [(2, False)]


@pytest.mark.parametrize(
    ("changes", "is_shown"),
    [
        ({f"{HEAD}.{RAY_CONTAINER}.env": [{"name": "DB_PASSWORD", "value": 918273}]}, False),
        ({f"{HEAD}.{RAY_CONTAINER}.args": ["--password", 918273]}, False),
        ({"spec.gcsFaultToleranceOptions.redisPassword.value": 918273}, False),
        ({f"{HEAD}.{RAY_CONTAINER}.env": [{"name": "BATCH_SIZE", "value": 918273}]}, True),
    ],
)
def test_type_error_shows_number_only_when_it_is_not_a_credential(changes, is_shown):
    field_errors = validate_manifest(build_cluster(changes), ValidationContext()).errors
    [message] = [str(error) for error in field_errors if "is the number" in error.message]
    assert ("918273" in message) == is_shown


@pytest.mark.parametrize("changes", [{"spec.autoscaler": "Future"}, {"spec.selector": "x"}, {"spec.limits.gpu": []}])
def test_cluster_reports_policy_while_it_is_undecodable(changes):
    simulator = ClusterSimulator()
    simulator.policies = [decode_resource(RayPolicy, json.dumps(build_policy(changes)).encode())]
    simulator.run_until_stable()
    message = simulator.get_condition("RecordsValid").message
    assert f"RayPolicy {simulator.policies[0].metadata.name} ({next(iter(changes))}:" in message
    simulator.policies = []
    simulator.run_until_stable()
    assert simulator.get_condition("RecordsValid") is None


@pytest.mark.parametrize(
    ("build_manifest", "field"),
    [
        (build_cluster, "spec.managedBy"),
        (build_job, "spec.rayClusterSpec.managedBy"),
        (build_service, "spec.rayClusterConfig.managedBy"),
        (build_cron_job, "spec.jobTemplate.rayClusterSpec.managedBy"),
    ],
)
def test_check_rejects_managed_by_when_it_is_empty(build_manifest, field):
    field_errors = validate_manifest(build_manifest({field: ""}), ValidationContext()).errors
    assert [error.field for error in field_errors if error.is_blocking()] == [field]
