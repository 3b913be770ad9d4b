"""Validation messages quote user-provided values, so they must not expose credentials."""

import pytest
from aiohttp.test_utils import TestClient, TestServer

from rayward.api.validation import FieldError, ValidationContext, summarize_errors
from rayward.api.validation.errors import format_value
from rayward.telemetry.recorder import MetricsRecorder
from rayward.webhook.server import build_webhook_app
from tests.api.manifests import HEAD, build_cluster, build_cron_job, build_job

PASSWORD = "Zq7" * 30
URL = f"https://user:{PASSWORD}@example.com/archive.zip"


async def send_review(manifest):
    app = build_webhook_app(None, lambda *_: ValidationContext(), MetricsRecorder())
    async with TestClient(TestServer(app)) as client:
        reply = await client.post("/validate", json={"request": {"uid": "1", "object": manifest}})
        return (await reply.json())["response"]


@pytest.mark.parametrize("value", [URL, [URL], {"working_dir": URL}], ids=["string", "list", "mapping"])
def test_format_value_redacts_before_truncating(value):
    text = format_value(value)
    assert "user:***@" in text
    assert "zq7" not in text.lower()


def test_summary_redacts_before_truncating():
    assert "Zq7" not in summarize_errors([FieldError(("spec",), f"is {URL}", "remove it")], limit=80)


@pytest.mark.parametrize(
    "manifest",
    [
        build_cluster({f"{HEAD}.serviceType": URL}),
        build_cluster({f"{HEAD}.rayStartParams.redis-password": 777777}),
        build_job({"spec.runtimeEnvYAML": f"working_dir: !!int {URL}"}),
        build_cron_job({"spec.schedule": f"@every {URL}"}),
    ],
    ids=["string", "numeric password", "embedded YAML", "duration"],
)
async def test_webhook_denial_is_redacted(manifest):
    response = await send_review(manifest)
    message = response["status"]["message"]
    assert not response["allowed"]
    assert "***" in message
    assert "Zq7" not in message
    assert "777" not in message


async def test_webhook_warning_is_redacted():
    response = await send_review(build_cluster({"spec.rayVersion": URL}))
    (warning,) = response["warnings"]
    assert response["allowed"]
    assert "user:***@" in warning
    assert "Zq7" not in warning
