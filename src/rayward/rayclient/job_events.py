"""A subscription to the starts and ends of a Ray cluster's drivers."""

import secrets

from rayward.api.ray_version import Release
from rayward.rayclient.gcs import GcsClient
from rayward.rayclient.gcs_decoding import parse_message
from rayward.rayclient.protobufs import wire

_SUBSCRIBER_ID_BYTES = 28  # The GCS aborts on any other length.
_POLL_TIMEOUT_SECONDS = 900
"""Ray ends an idle poll with an empty response after 5 to 10 minutes."""


class JobSubscription:
    def __init__(self, gcs: GcsClient) -> None:
        self._gcs = gcs
        self._subscriber_id = secrets.token_bytes(_SUBSCRIBER_ID_BYTES)
        self._release: Release | None = None
        self._publisher_id, self._sequence_id = b"", 0

    async def wait_for_event(self) -> bool:
        """Wait for Ray's response, and return whether a driver has started or ended. Raises RayError."""
        if self._release is None:
            self._release = await self._gcs.fetch_release()
        service, channel = _select_channel(self._release)
        # Ray forgets a subscriber that has not polled for 5 minutes. Subscribing again has no other effect.
        command = wire.Command(channel=channel, subscribe=wire.Empty())
        commands = wire.CommandRequest(subscriber_id=self._subscriber_id, commands=[command])
        await self._gcs.call_method(f"{service}/GcsSubscriberCommandBatch", commands.SerializeToString())
        request = wire.PollRequest(
            subscriber_id=self._subscriber_id, sequence_id=self._sequence_id, publisher_id=self._publisher_id
        )
        encoded_reply = await self._gcs.call_method(
            f"{service}/GcsSubscriberPoll", request.SerializeToString(), timeout=_POLL_TIMEOUT_SECONDS
        )
        reply = parse_message(wire.PollReply, encoded_reply)
        if reply.publications:
            last = reply.publications[-1]
            self._publisher_id = reply.publisher_id
            self._sequence_id = max(last.sequence_14, last.sequence_15, last.sequence_16)
        return bool(reply.publications)


def _select_channel(release: Release) -> tuple[str, int]:
    """Return the service and the number of the job channel. An unknown `release` is taken as the latest.

    Both numbers are channels that every GCS from Ray 2.10 on serves, so a wrong guess cannot abort it.
    """
    if release and release < (2, 56):
        return "/ray.rpc.InternalPubSubGcsService", 4
    return "/ray.rpc.ControlPlanePubSubGcsService", 4 if release and release < (2, 57) else 3
