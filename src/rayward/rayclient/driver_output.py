"""Encodes requests that print lines in the output of every driver of a Ray cluster."""

from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from rayward.api.ray_version import Release, parse_release
from rayward.core.ray.state import DriverMessage
from rayward.rayclient import protobufs
from rayward.rayclient.protobufs import wire
from rayward.sdk.redaction import redact_text

_NIL_JOB_ID = b"\xff" * 4
_LOG_PID = "autoscaler"


class LogChannel(NamedTuple):
    method: str
    number: int
    batch_field: str


# Ray renumbers its channels and message fields, and the GCS aborts on a channel that it does not serve. So each entry
# applies from its first version, inclusive, to its second, exclusive. Check a new release's pubsub.proto to add it.
_LOG_CHANNELS = frozendict(
    {
        ((2, 10), (2, 50)): LogChannel(protobufs.PUBLISH_BEFORE_2_56, 8, "batch_2_10"),
        ((2, 50), (2, 56)): LogChannel(protobufs.PUBLISH_BEFORE_2_56, 8, "batch_2_50"),
        ((2, 56), (2, 57)): LogChannel(protobufs.PUBLISH, 8, "batch_2_50"),
        ((2, 57), (2, 62)): LogChannel(protobufs.PUBLISH, 7, "batch_2_57"),
    }
)


class LogFormat(NamedTuple):
    """What determines the encoding for one head."""

    release: Release
    is_autoscaler_v2: bool


class _ClusterMetadata(msgspec.Struct):
    ray_version: str


def decode_release(metadata: bytes) -> Release:
    """Return the release in Ray's cluster `metadata`, or an empty tuple for a development build or invalid data."""
    try:
        version = msgspec.json.decode(metadata, type=_ClusterMetadata).ray_version
    except ValueError:
        return ()
    return () if "dev" in version else parse_release(version)


def find_log_channel(release: Release) -> LogChannel | None:
    return next((entry for (low, high), entry in _LOG_CHANNELS.items() if low <= release < high), None)


def encode_messages(messages: Sequence[DriverMessage], log_format: LogFormat, ip: str, token: str) -> tuple[str, bytes]:
    """Return the method and request that print `messages`, without `token`, as coming from the node at `ip`."""
    lines = [_format_line(message, token) for message in messages]
    channel = find_log_channel(log_format.release)
    if channel is None:  # This method needs no channel number, but drivers attribute its text to the raylet.
        text = "\n".join(f"{_LOG_PID}: {line}" for line in lines)
        error = wire.JobError(job_id=_NIL_JOB_ID, type=_LOG_PID, message=text)
        return protobufs.REPORT_JOB_ERROR, wire.JobErrorRequest(error=error).SerializeToString()
    if log_format.is_autoscaler_v2:
        lines = [
            msgspec.json.encode({"severity": "INFO" if message.decided_at else "WARNING", "message": line}).decode()
            for message, line in zip(messages, lines, strict=True)
        ]
    else:
        lines = [f":event_summary:{line}" for line in lines]
    batch = wire.LogBatch(ip=ip, pid=_LOG_PID, lines=lines)
    publication = wire.Publication(channel=channel.number, **{channel.batch_field: batch})
    return channel.method, wire.PublishRequest(publications=[publication]).SerializeToString()


def _format_line(message: DriverMessage, token: str) -> str:
    text = " ".join(redact_text(message.text, [token]).split())
    return text if message.decided_at else f"Warning: {text}"
