"""Scheduling diagnoses and bundle redaction, without a cluster."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rayward.api import well_known
from rayward.api.job import RayJob, RayJobStatus
from rayward.diagnostics.bundle.redact import Redactor
from rayward.diagnostics.explain.collector import CollectedObjects
from rayward.diagnostics.explain.scheduling import explain_unschedulable
from rayward.diagnostics.explain.workloads import explain_object
from tests.harness.manifests import build_template


def build_node(cpu="8", labels=None, **spec):
    allocatable = {"cpu": cpu, "memory": "16Gi"}
    return {"metadata": {"name": "n", "labels": labels or {}}, "spec": spec, "status": {"allocatable": allocatable}}


TAINT = {"key": "spot", "effect": "NoSchedule"}
TERMS = {"nodeSelectorTerms": [{"matchExpressions": [{"key": "zone", "operator": "In", "values": ["a"]}]}]}


@pytest.mark.parametrize(
    ("pod", "nodes", "expected_text"),
    [
        (build_template(), [], "has no nodes"),
        (build_template(nodeSelector={"pool": "a"}), [build_node(labels={"pool": "b"})], "pool=a; there are only b"),
        (
            build_template(affinity={"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": TERMS}}),
            [build_node(labels={"zone": "b"})],
            "node affinity",
        ),
        (build_template(cpu=8), [build_node("4"), build_node("7910m")], "offers pods only 7.91 CPU"),
        (build_template(gpu=1), [build_node()], "no nvidia.com/gpu"),
        (build_template(), [build_node(unschedulable=True)], "is cordoned"),
        (build_template(), [build_node(taints=[TAINT])], "has the taint spot:NoSchedule"),
        (
            build_template(tolerations=[{"key": "spot", "operator": "Exists"}]),
            [build_node(taints=[TAINT])],
            "other pods use the capacity",
        ),
    ],
)
def test_unschedulable_explanation_names_failed_filter(pod, nodes, expected_text):
    assert expected_text in explain_unschedulable(pod["spec"], nodes, "1 Insufficient cpu", "template").cause


def test_explanation_redacts_credentials_in_excerpts_and_warnings():
    job = RayJob(status=RayJobStatus(job_deployment_status="Failed", message="It failed\npassword=hunter2"))
    explanation = explain_object(CollectedObjects(root_object=job, warnings=["password=hunter2"]), now=0)
    for text in explanation.sections[0].entries[0].excerpt, explanation.warnings[0]:
        assert text.startswith("password=") and "hunter2" not in text


def redact_object(obj):
    return json.dumps(Redactor([obj]).redact_object(obj))


@pytest.mark.parametrize(
    "message",
    [
        "Job entrypoint command failed with exit code 1, last available logs:\nhush",
        "On c, deployment d of a is DEPLOY_FAILED: ValueError: hush",
        "On c, deployment d of a has 0 of 2 replicas (hush)",
        "cannot reach redis://user:hush@redis:6379",
        "cannot fetch https://bucket/code.zip?signature=hush",
        "it sent Authorization: Bearer hush",
        "it ran with password=hush",
    ],
)
def test_message_redaction_removes_program_output_and_credentials(message):
    text = redact_object({"status": {"message": message}})
    assert "hush" not in text and message[:10] in text


@pytest.mark.parametrize("key", [well_known.LAST_APPLIED, well_known.KUBECTL_LAST_APPLIED, "example.com/note"])
def test_annotation_is_redacted_unless_allowlisted(key):
    text = redact_object({"metadata": {"annotations": {key: '{"value": "hush"}', well_known.PAUSED: "true"}}})
    assert "hush" not in text and '"true"' in text


@given(
    st.from_regex(r"[a-z]{4}[0-9][A-Za-z0-9]{8}", fullmatch=True),
    st.sampled_from(["serveConfigV2", "entrypoint", "value", "unknownField"]),
    st.sampled_from(["{}", "login {} now", "env:\n  A: '{}'\n"]),
)
def test_value_redacted_in_spec_is_redacted_in_messages(secret, field, text):
    assert secret not in redact_object(
        {"spec": {field: text.format(secret)}, "status": {"message": f"{secret!r} is wrong"}}
    )
