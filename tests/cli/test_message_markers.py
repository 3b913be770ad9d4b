"""Rewording a message must not turn off its redaction in a bundle."""

import json
from pathlib import Path

import pytest

import rayward
from rayward.api.pod import decode_pod
from rayward.core.message_markers import QUOTING_REASONS, Quotation
from rayward.core.pods.diagnosis import diagnose_pod
from rayward.diagnostics.bundle.redact import Redactor

OUTPUT = "confidential"
FIELDS = {"code": -1, "container": "ray-head", "serve_status": "UNHEALTHY", "running": 0, "needed": "1,000 replicas"}


def redact_message(message, reason=""):
    manifest = {"status": {"conditions": [{"reason": reason, "message": message}]}}
    return Redactor([manifest]).redact_object(manifest)["status"]["conditions"][0]["message"]


@pytest.mark.parametrize("quotation", Quotation)
def test_bundle_omits_quoted_text(quotation):
    redacted = redact_message(f"Subject {quotation.format_message(OUTPUT, **FIELDS)}")
    assert redacted.startswith("Subject ")
    assert OUTPUT not in redacted


@pytest.mark.parametrize(
    "quotation", sorted(set(Quotation) - {Quotation.CONTAINER_EXIT, Quotation.CONTAINER_START}, key=str)
)
def test_operator_formats_message_from_its_quotation(quotation):
    sources = Path(rayward.__file__).parent.rglob("*.py")
    assert any(f"Quotation.{quotation.name}.format_message(" in path.read_text() for path in sources)


@pytest.mark.parametrize("reason", sorted(QUOTING_REASONS))
def test_bundle_omits_message_when_wording_is_unknown(reason):
    assert OUTPUT not in redact_message(f"Different wording, {OUTPUT}", reason)


@pytest.mark.parametrize(
    "state",
    [
        {"terminated": {"exitCode": 1, "message": OUTPUT}},
        {"waiting": {"reason": "RunContainerError", "message": OUTPUT}},
    ],
)
def test_bundle_omits_container_output_from_pod_diagnosis(state):
    pod = {
        "metadata": {"name": "worker"},
        "spec": {"containers": [{"name": "ray"}]},
        "status": {"phase": "Running", "containerStatuses": [{"name": "ray", "state": state}]},
    }
    message = diagnose_pod(decode_pod(json.dumps(pod).encode())).clause
    assert OUTPUT in message
    assert OUTPUT not in redact_message(message)
