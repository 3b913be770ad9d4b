"""A gRPC client for a head's GCS. Import this module lazily: gRPC uses memory that an operator may never need."""

import asyncio
import os
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

# Otherwise gRPC writes unstructured lines to the operator's log whenever a head disconnects.
os.environ.setdefault("GRPC_VERBOSITY", "NONE")

import grpc
from msgspec.structs import replace

from rayward.api.ray_version import Release
from rayward.core.ray.endpoint import HeadEndpoint
from rayward.core.ray.state import ActorCounts, AutoscalingState, ClusterResourceState, DriverList, DriverMessage
from rayward.rayclient import driver_output, gcs_decoding, gcs_encoding, protobufs
from rayward.rayclient.errors import (
    AuthenticationError,
    InvalidResponseError,
    NotFoundError,
    RayError,
    RejectedError,
    UnreachableError,
    format_excerpt,
)
from rayward.rayclient.protobufs import wire

TIMEOUT_SECONDS = 5.0

_MAX_REPLY_BYTES = 64 << 20
# Ray's own limit. A state above `_MAX_REPLY_BYTES` is fetched on a separate channel, from one head at a time.
_MAX_STATE_BYTES = 512 << 20
_LARGE_STATE_TIMEOUT_SECONDS = 30.0
# A state is copied several times while it is decoded, and exceeding the memory limit would stop every cluster.
_MEMORY_BYTES_PER_STATE_BYTE = 5
_MEMORY_LIMIT_PATH = Path("/sys/fs/cgroup/memory.max")
_MAX_INLINE_REPLY_BYTES = 512 << 10
_OPTIONS = (
    ("grpc.enable_http_proxy", 0),
    # A new channel must not inherit another's connection, or its back-off.
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.enable_retries", 0),
    ("grpc.enable_channelz", 0),
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", 4 << 20),
)
_JOBS_REQUEST = wire.JobsRequest(skip_submission_info=True, skip_running_tasks=True).SerializeToString()
_METADATA_KEY = wire.KeyRequest(namespace=b"cluster", key=b"CLUSTER_METADATA").SerializeToString()
_AUTOSCALER_V2_KEY = wire.KeyRequest(namespace=b"__autoscaler", key=b"__autoscaler_v2_enabled").SerializeToString()
_CONFIG_KEY = wire.KeyRequest(namespace=b"__autoscaler", key=b"__autoscaler_cluster_config").SerializeToString()
_ACTORS_REQUEST, *_STARTING_ACTORS_REQUESTS = (
    wire.ActorsRequest(filter=wire.ActorFilter(state=state)).SerializeToString()
    for state in (protobufs.ACTOR_ALIVE, *protobufs.ACTOR_STARTING_STATES)
)


class _ReplyTooLargeError(InvalidResponseError):
    """A reply exceeds the limit of its channel."""


class GcsClient:
    """Every method raises RayError on failure. The caller must call `close`."""

    def __init__(self, endpoint: HeadEndpoint) -> None:
        self.endpoint = endpoint
        self.state_bytes = self.jobs_bytes = self.actors_bytes = 0
        """The sizes of the latest replies, from which callers estimate the cost of a poll."""
        self._channel = _create_channel(endpoint, _MAX_REPLY_BYTES)
        self._large_channel: grpc.aio.Channel | None = None
        self._methods: dict[str, grpc.aio.UnaryUnaryMultiCallable[bytes, bytes]] = {}
        token = endpoint.credentials.token
        # A Ray without authentication rejects a request that has a token.
        self._metadata: tuple[tuple[str, str], ...] = (("authorization", f"Bearer {token}"),) if token else ()
        self._report_version: int | None = None
        self._log_format: driver_output.LogFormat | None = None

    async def close(self) -> None:
        await self._channel.close()
        if self._large_channel:
            await self._large_channel.close()

    async def fetch_cluster_id(self) -> bytes:
        """Fetch the cluster ID and send it with later requests, so another cluster at this address rejects them."""
        cluster_id = gcs_decoding.decode_cluster_id(await self.call_method(protobufs.GET_CLUSTER_ID, b""))
        self._metadata += (("ray_cluster_id", cluster_id.hex()),)
        return cluster_id

    async def fetch_resource_state(self) -> ClusterResourceState:
        # The request must be empty: the GCS aborts on a last-seen version above its own, as after its restart.
        if self.state_bytes <= _MAX_REPLY_BYTES:
            with suppress(_ReplyTooLargeError):
                return await self._decode_state(await self.call_method(protobufs.GET_STATE, b""))
        async with _get_large_state_lock(asyncio.get_running_loop()):
            return await self._decode_state(await self._fetch_large_state())

    async def _fetch_large_state(self) -> bytes:
        max_bytes = _compute_max_state_bytes()
        self._large_channel = self._large_channel or _create_channel(self.endpoint, max_bytes)
        try:
            return await self.call_method(protobufs.GET_STATE, b"", large_channel=self._large_channel)
        except _ReplyTooLargeError:
            hint = "; raise the operator's memory limit" if max_bytes < _MAX_STATE_BYTES else ""
            raise InvalidResponseError(
                f"Ray's GCS is overloaded, or sent a state of more than {max_bytes >> 20} MiB{hint}"
            ) from None

    async def _decode_state(self, reply: bytes) -> ClusterResourceState:
        self.state_bytes = len(reply)
        return await _decode_reply(gcs_decoding.decode_state, reply)

    async def fetch_drivers(self) -> DriverList:
        reply = await self.call_method(protobufs.GET_JOBS, _JOBS_REQUEST)
        self.jobs_bytes = len(reply)
        return await _decode_reply(gcs_decoding.decode_drivers, reply)

    async def fetch_actors(self) -> Mapping[bytes, ActorCounts]:
        """Count the actors by node. An actor that starts between two of the requests is in at least one reply."""
        replies = [await self.call_method(protobufs.GET_ACTORS, request) for request in _STARTING_ACTORS_REQUESTS]
        alive_reply = await self.call_method(protobufs.GET_ACTORS, _ACTORS_REQUEST)
        self.actors_bytes = len(alive_reply) + sum(map(len, replies))
        actors = await _decode_reply(gcs_decoding.decode_actors, alive_reply)
        for reply in replies:
            for node_id in await _decode_reply(gcs_decoding.decode_starting_actor_nodes, reply):
                counts = actors.get(node_id, ActorCounts())
                actors[node_id] = replace(counts, starting=counts.starting + 1)
        return actors

    async def fetch_actor_names(self, namespace: str) -> list[str]:
        """Fetch the names of the actors in the Ray `namespace`, including those that have yet to be scheduled."""
        request = wire.NamedActorsRequest(namespace=namespace).SerializeToString()
        return await _decode_reply(
            gcs_decoding.decode_actor_names, await self.call_method(protobufs.GET_NAMED_ACTORS, request)
        )

    async def send_autoscaling_state(self, report: AutoscalingState) -> None:
        if self._report_version is None:  # Ray silently drops a report whose version is below the last one's.
            status = gcs_decoding.parse_message(wire.StatusReply, await self.call_method(protobufs.GET_STATUS, b""))
            self._report_version = max(status.report.version, 0)
        self._report_version += 1
        await self.call_method(
            protobufs.REPORT_STATE, gcs_encoding.encode_report(report, self._report_version, time.time())
        )

    async def send_driver_messages(self, messages: Sequence[DriverMessage], head_ip: str) -> None:
        """Print `messages` in the output of every driver. The encoding follows the head's version, never the spec's."""
        if self._log_format is None:
            self._log_format = driver_output.LogFormat(
                release=await self.fetch_release(),
                is_autoscaler_v2=await self._fetch_value(_AUTOSCALER_V2_KEY) == b"1",
            )
        token = self.endpoint.credentials.token
        await self.call_method(*driver_output.encode_messages(messages, self._log_format, head_ip, token))

    async def fetch_log_channel(self) -> driver_output.LogChannel | None:
        """Fetch the head's version, and return its log channel, or None if that is unknown."""
        return driver_output.find_log_channel(await self.fetch_release())

    async def fetch_release(self) -> Release:
        """Fetch the head's version, which is empty for a development build."""
        return driver_output.decode_release(await self._fetch_value(_METADATA_KEY))

    async def delete_cluster_config(self) -> None:
        """Delete what `ReportClusterConfig` stored, which Ray's own autoscaler never calls.

        With a config, Ray Data requests a node of every group, GPU groups included, and Ray Train rejects a run that
        needs a resource which only Ray detects.
        """
        await self.call_method(protobufs.DELETE_KEY, _CONFIG_KEY)

    async def drain_node(self, node_id: bytes, message: str, deadline: float | None = None) -> None:
        """Drain `node_id`, irreversibly. Without a `deadline`, Ray accepts the request only for an idle node."""
        request = wire.DrainRequest(
            node_id=node_id,
            reason=protobufs.DRAIN_IDLE if deadline is None else protobufs.DRAIN_PREEMPTION,
            message=message,
            deadline_ms=max(int((deadline or 0) * 1000), 0),
        )
        reply = gcs_decoding.parse_message(
            wire.DrainReply, await self.call_method(protobufs.DRAIN_NODE, request.SerializeToString())
        )
        if not reply.accepted:
            details = format_excerpt(reply.rejection, self.endpoint.credentials.token) or "it is not idle"
            raise RejectedError(f"Ray refused to drain the node: {details}")

    async def _fetch_value(self, key_request: bytes) -> bytes:
        """Fetch a value from the key-value store. A missing key has an empty value."""
        reply = await self.call_method(protobufs.GET_KEY, key_request)
        return bytes(gcs_decoding.parse_message(wire.ValueReply, reply).value)

    async def call_method(
        self, method: str, request: bytes, *, large_channel: grpc.aio.Channel | None = None, timeout: float = 0
    ) -> bytes:
        """Send the encoded `request`, and return the encoded reply. A `timeout` of 0 selects the default."""
        stub: grpc.aio.UnaryUnaryMultiCallable[bytes, bytes]
        try:
            if large_channel:
                stub, timeout = large_channel.unary_unary(method), _LARGE_STATE_TIMEOUT_SECONDS
            else:
                if method not in self._methods:
                    self._methods[method] = self._channel.unary_unary(method)
                stub, timeout = self._methods[method], timeout or TIMEOUT_SECONDS
            return await stub(request, metadata=self._metadata, timeout=timeout) or b""
        except grpc.aio.AioRpcError as error:
            raise _translate_error(
                error.code(), format_excerpt(error.details() or "", self.endpoint.credentials.token)
            ) from None
        except grpc.aio.UsageError:
            raise UnreachableError("The connection to Ray's GCS is closed") from None
        except asyncio.CancelledError:
            task = asyncio.current_task()
            if task and task.cancelling():
                raise
            # gRPC cancels in-flight calls when their channel is closed.
            raise UnreachableError("The connection to Ray's GCS is closed") from None


async def _decode_reply[Value](decode: Callable[[bytes], Value], reply: bytes) -> Value:
    return decode(reply) if len(reply) <= _MAX_INLINE_REPLY_BYTES else await asyncio.to_thread(decode, reply)


@lru_cache(maxsize=1)
def _get_large_state_lock(_loop: asyncio.AbstractEventLoop) -> asyncio.Lock:
    return asyncio.Lock()


def _compute_max_state_bytes() -> int:
    try:
        memory_limit = int(_MEMORY_LIMIT_PATH.read_text())
    except OSError, ValueError:  # There is no limit.
        return _MAX_STATE_BYTES
    return max(min(memory_limit // _MEMORY_BYTES_PER_STATE_BYTE, _MAX_STATE_BYTES), _MAX_REPLY_BYTES)


def _create_channel(endpoint: HeadEndpoint, max_reply_bytes: int) -> grpc.aio.Channel:
    credentials, options = endpoint.credentials, (*_OPTIONS, ("grpc.max_receive_message_length", max_reply_bytes))
    scheme = "ipv6" if ":" in endpoint.host else "ipv4"
    target = f"unix:{endpoint.host}" if endpoint.tunnelled else f"{scheme}:{endpoint.authority}"
    if not credentials.tls_ca:
        return grpc.aio.insecure_channel(target, (*options, ("grpc.default_authority", endpoint.authority)))
    tls = grpc.ssl_channel_credentials(credentials.tls_ca, credentials.tls_key, credentials.tls_certificate)
    name = credentials.tls_server_name or ("localhost" if endpoint.tunnelled else endpoint.host)
    return grpc.aio.secure_channel(target, tls, (*options, ("grpc.ssl_target_name_override", name)))


def _translate_error(code: grpc.StatusCode, details: str) -> RayError:
    codes = grpc.StatusCode
    if "WrongClusterID" in details or (code == codes.ABORTED and "AuthError" in details):
        return RejectedError("Another Ray cluster now responds at the head's address")
    if code in (codes.UNAUTHENTICATED, codes.PERMISSION_DENIED):
        return AuthenticationError(f"Ray's GCS did not accept the operator's credentials: {details}")
    if code == codes.UNIMPLEMENTED:
        return NotFoundError("The head's port is not served by the GCS of Ray 2.10 or later")
    if code == codes.DEADLINE_EXCEEDED:
        return UnreachableError("Ray's GCS did not respond before the timeout")
    if code == codes.RESOURCE_EXHAUSTED:
        return _ReplyTooLargeError(
            f"Ray's GCS sent a response of more than {_MAX_REPLY_BYTES >> 20} MiB, or is overloaded"
        )
    if code in (codes.UNAVAILABLE, codes.CANCELLED):
        if any(keyword in details.lower() for keyword in ("ssl", "tls", "certificate", "peer name")):
            return UnreachableError("The TLS handshake with Ray's GCS failed")
        return UnreachableError("The connection to Ray's GCS failed")
    return RejectedError(f"Ray's GCS failed the request: {details or code.name}")
