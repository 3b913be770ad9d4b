"""The event recorder, with an in-memory client."""

import asyncio
import json

import pytest

from rayward.api import kinds
from rayward.api.meta import ObjectMeta
from rayward.core.plan import Cause
from rayward.kube import events
from rayward.kube.events import EARLIER_EVENTS, EventRecorder
from rayward.sdk.kube.errors import KubeError

CLUSTER = ObjectMeta(name="demo", namespace="ml", uid="1")


class StubClient:
    def __init__(self):
        self.events, self.error_codes = [], []

    async def request(self, method, path, event):
        if self.error_codes:
            raise KubeError("failed", self.error_codes.pop())
        self.events.append(event)

    def list_messages(self):
        messages = []
        for event in self.events:
            earlier = event["metadata"].get("annotations", {}).get(EARLIER_EVENTS, "[]")
            assert len(earlier.encode()) < 256 << 10
            messages += [*(entry["message"] for entry in json.loads(earlier)), event["note"]]
        return messages

    async def wait_for_messages(self, count):
        async with asyncio.timeout(30):
            while len(self.list_messages()) < count:  # noqa: ASYNC110
                await asyncio.sleep(0.05)
        return self.list_messages()


@pytest.fixture
def client():
    return StubClient()


@pytest.fixture
async def recorder(client):
    recorder = EventRecorder(client)
    task = asyncio.create_task(recorder.run())
    yield recorder
    task.cancel()
    await asyncio.wait([task])


def record_messages(recorder, messages):
    for message in messages:
        recorder.record_event(kinds.RAY_CLUSTER, CLUSTER, Cause("DeletedWorkerPod", message))


async def test_events_past_the_burst_are_aggregated(client, recorder):
    record_messages(recorder, messages := [f"decision {number}" for number in range(200)])
    assert await client.wait_for_messages(200) == messages
    assert len(client.events) < 60


async def test_flush_sends_deferred_events_within_the_annotation_limit(client, recorder):
    record_messages(recorder, messages := [f"{number} " + '"\n' * 400 for number in range(300)])
    await recorder.flush()
    assert client.list_messages() == messages


async def test_event_is_retried_only_when_the_failure_is_transient(client, recorder, monkeypatch):
    monkeypatch.setattr(events, "_RETRY_DELAYS_SECONDS", (0, 0, 0))
    client.error_codes = [403]
    record_messages(recorder, ["forbidden"])
    await recorder.flush()
    client.error_codes = [0, 429, 503]
    record_messages(recorder, ["retried"])
    assert await client.wait_for_messages(1) == ["retried"]


async def test_dropped_events_are_counted_when_the_buffer_is_full(client, recorder, monkeypatch):
    monkeypatch.setattr(events, "MAX_UNSENT_BYTES", 2000)
    record_messages(recorder, ["decision"] * 10)
    *retained, summary = await client.wait_for_messages(3)
    assert (retained, summary.split()[0], client.events[-1]["reason"]) == (["decision"] * 2, "8", "EventsDropped")
