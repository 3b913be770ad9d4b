"""Subscribes to the output of tasks and actors, which each node's log monitor publishes through the GCS."""

import asyncio
import secrets
from contextlib import suppress
from typing import NamedTuple

from rayward.rayclient import gcs_decoding
from rayward.rayclient.driver_output import LogChannel
from rayward.rayclient.errors import RayError, RejectedError
from rayward.rayclient.gcs import GcsClient
from rayward.rayclient.protobufs import wire

_SUBSCRIBER_ID_BYTES = 28
"""The GCS aborts on an ID of another length."""
_POLL_SECONDS = 30
_UNSUBSCRIBE_TIMEOUT_SECONDS = 0.5


class OutputBatch(NamedTuple):
    """Consecutive lines of one process's standard output or standard error, without their line ends."""

    ip: str
    pid: str
    job_id: str
    is_error: bool
    lines: list[str]


class OutputSubscription:
    """Use as `async with`. Methods raise RayError."""

    def __init__(self, gcs: GcsClient, channel: LogChannel) -> None:
        self.received_bytes = 0
        self._gcs, self._channel = gcs, channel
        self._service = channel.method.rpartition("/")[0]
        self._poll_request = wire.PollRequest(subscriber_id=secrets.token_bytes(_SUBSCRIBER_ID_BYTES))

    async def __aenter__(self) -> OutputSubscription:
        await self._send_command("subscribe")
        return self

    async def __aexit__(self, *_: object) -> None:
        # Otherwise the GCS buffers the output for minutes, until the subscriber expires.
        with suppress(RayError, TimeoutError):
            await asyncio.wait_for(self._send_command("unsubscribe"), _UNSUBSCRIBE_TIMEOUT_SECONDS)

    async def fetch_batches(self) -> list[OutputBatch]:
        """Wait for output, and return it. The GCS repeats a message until a later call acknowledges it."""
        request = self._poll_request
        try:
            async with asyncio.timeout(_POLL_SECONDS):
                method = f"{self._service}/GcsSubscriberPoll"
                data = await self._gcs.call_method(method, request.SerializeToString(), timeout=2 * _POLL_SECONDS)
        except TimeoutError:
            await self._send_command("subscribe")  # The subscription may have expired.
            return []
        self.received_bytes += len(data)
        reply = gcs_decoding.parse_message(wire.PollReply, data)
        if request.publisher_id not in (b"", reply.publisher_id):
            raise RejectedError("Ray's GCS has restarted")
        request.publisher_id, batches = reply.publisher_id, []
        for message in reply.publications:
            request.sequence_id = max(
                request.sequence_id, message.sequence_14, message.sequence_15, message.sequence_16
            )
            batch = getattr(message, self._channel.batch_field)
            if batch.pid.isdecimal():  # Ray's own components have a name instead.
                batches.append(OutputBatch(batch.ip, batch.pid, batch.job_id, batch.is_error, list(batch.lines)))
        return batches

    async def _send_command(self, name: str) -> None:
        command = wire.Command(channel=self._channel.number, **{name: wire.Empty()})
        request = wire.CommandRequest(subscriber_id=self._poll_request.subscriber_id, commands=[command])
        await self._gcs.call_method(f"{self._service}/GcsSubscriberCommandBatch", request.SerializeToString())
