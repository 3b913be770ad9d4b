"""Reads log files from the HTTP server of a Ray node's agent.

The agent serves byte ranges in every Ray from 2.10, so a reader can resume at an offset. The dashboard's log endpoints
cannot: they start at offset 0 or count lines from the end.
"""

import asyncio
import re
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Collection, Mapping
from contextlib import suppress
from ipaddress import ip_address
from typing import NamedTuple
from urllib.parse import quote, urlsplit

import aiohttp

CHUNK_BYTES = 256 << 10

_TIMEOUT = aiohttp.ClientTimeout(total=60, sock_connect=2, sock_read=5)
_MAX_INDEX_BYTES = 8 << 20
_INDEX_ENTRY = re.compile(rb'href="/logs/((?:worker-[0-9a-f-]+\.(?:out|err)|raylet\.err|runtime_env_setup-\w+\.log))"')
_WORKER_FILE = re.compile(r"worker-[0-9a-f]+-([0-9a-f]{8})-\d+\.(?:out|err)")
_CONTENT_RANGE = re.compile(r"bytes (?:\*|(\d{1,18})-\d+)/(\d{1,18})")
_JOB_ID_LINE = re.compile(rb"^:job_id:([0-9a-f]+)$", re.MULTILINE)
_UNASSIGNED_JOB_ID = "ffffffff"
_MAX_FILE_POLL_SECONDS = 15


class NodeLogError(Exception):
    """The agent could not be reached, or sent an unexpected response."""


class AgentEndpoint(NamedTuple):
    session: aiohttp.ClientSession
    origin: str
    token: str


class FileRange(NamedTuple):
    data: bytes
    file_size: int


def format_driver_log_name(submission_id: str) -> str:
    return f"job-driver-{submission_id}.log"


def parse_agent_address(address: str | None) -> tuple[str, int]:
    """Return the IP and the port in a job's `driver_agent_http_address`. An empty IP stands for the head."""
    ip, port = "", 0
    with suppress(ValueError):
        parts = urlsplit(address or "")
        port = parts.port or 0
        ip = str(ip_address(parts.hostname or ""))
    return ip, port


class NodeLogClient:
    """The log directory of one node. `get_endpoint` is called for each request, and may raise NodeLogError."""

    def __init__(self, get_endpoint: Callable[[], Awaitable[AgentEndpoint]]) -> None:
        self._get_endpoint = get_endpoint

    async def read_range(self, name: str, offset: int, size: int) -> FileRange | None:
        """Read up to `size` bytes of the file `name` from `offset`. Return None if the file does not exist."""
        status, content_range, data = await self._send_request(name, size, f"bytes={offset}-{offset + size - 1}")
        if status == 404:
            return None
        match = _CONTENT_RANGE.fullmatch(content_range)
        if match is None or status not in (206, 416) or int(match[1] or offset) != offset:
            raise NodeLogError(f"Ray's agent responded to a request for a log with status {status}")
        return FileRange(data if status == 206 else b"", int(match[2]))

    async def list_worker_files(self) -> list[str]:
        """List the files with the output of tasks and actors, and with the errors of the node."""
        status, _, index = await self._send_request("", _MAX_INDEX_BYTES)
        if status != 200:
            raise NodeLogError(f"Ray's agent responded to a request for its log files with status {status}")
        return [name.decode() for name in _INDEX_ENTRY.findall(index)]

    async def _send_request(self, name: str, max_bytes: int, byte_range: str = "") -> tuple[int, str, bytes]:
        endpoint = await self._get_endpoint()
        headers = {"Accept-Encoding": "identity", "Range": byte_range}
        headers["Authorization"] = endpoint.token and f"Bearer {endpoint.token}"
        try:
            async with endpoint.session.get(
                f"{endpoint.origin}/logs/{quote(name, safe='')}",
                headers={key: value for key, value in headers.items() if value},
                timeout=_TIMEOUT,
                allow_redirects=False,  # Users' code on the node controls the response.
            ) as response:
                try:
                    data = await response.content.readexactly(max_bytes)
                except asyncio.IncompleteReadError as short_read:
                    data = short_read.partial
                return response.status, response.headers.get("Content-Range", ""), data
        except (aiohttp.ClientError, OSError, asyncio.TimeoutError):
            raise NodeLogError("The connection to Ray's agent failed") from None


class WorkerLogReader:
    """Merges the log files of a worker into one stream, with a heading wherever the file changes, as `tail` does.

    `offsets` is where reading resumes in each file. Of a file that is more than `max_backlog` bytes ahead, only that
    many final bytes are read.
    """

    def __init__(
        self,
        client: NodeLogClient,
        offsets: Mapping[str, int] | None = None,
        *,
        chunk_size: int = CHUNK_BYTES,
        max_backlog: int = 1 << 62,
    ) -> None:
        self.offsets = dict(offsets or {})
        """Includes each chunk from the moment that it is yielded."""
        self._client = client
        self._chunk_size = chunk_size
        self._max_backlog = max_backlog
        self._current_name = ""
        self._file_job_ids: dict[str, str] = {}
        self._changed_at: dict[str, float] = {}
        self._next_poll_at: dict[str, float] = {}

    async def read_changes(
        self, ray_job_ids: Collection[str] | None, *, read_all: bool = True, changed_pids: Collection[str] = ()
    ) -> AsyncGenerator[bytes, None]:
        """Yield what was written since the last call: by the jobs `ray_job_ids`, or by anything if that is None.

        Unless `read_all`, a file is skipped with a backoff while it does not change. Most belong to ended processes.
        The files of the processes `changed_pids` are never skipped.
        """
        for name in await self._client.list_worker_files():
            now = time.monotonic()
            pid = name.rpartition("-")[2].partition(".")[0]
            if not (read_all or pid in changed_pids) and now < self._next_poll_at.get(name, 0):
                continue
            self._changed_at.setdefault(name, now)
            if ray_job_ids is None or await self._find_job_id(name) in ray_job_ids:
                async for chunk in self._read_file(name):
                    self._changed_at[name] = now
                    yield chunk
            self._next_poll_at[name] = now + min((now - self._changed_at[name]) / 10, _MAX_FILE_POLL_SECONDS)

    def add_heading(self, name: str, data: bytes) -> bytes:
        """Return `data`, after a heading with `name` unless the previous chunk came from that source too."""
        previous_name, self._current_name = self._current_name, name
        return data if previous_name == name else f"\n==> {name} <==\n".encode() + data

    async def _read_file(self, name: str) -> AsyncIterator[bytes]:
        offset, end, notice = self.offsets.get(name, 0), None, b""
        while end is None or offset < end:
            result = await self._client.read_range(name, offset, self._chunk_size)
            if result and result.file_size < offset and end is None:  # A restarted container has new files.
                offset = 0
                continue
            if not result or not result.data:
                return
            end = end or result.file_size
            offset = self.offsets[name] = offset + len(result.data)
            yield self.add_heading(name, notice + result.data)
            omitted = max(end - offset - self._max_backlog, 0)
            notice = f"\n[rayward] {format_omission(omitted)}\n".encode() if omitted else b""
            offset += omitted

    async def _find_job_id(self, name: str) -> str:
        """Return the ID of the job that writes the file `name`. A prestarted process names it only inside the file."""
        match = _WORKER_FILE.fullmatch(name)
        if match is None or match[1] != _UNASSIGNED_JOB_ID:
            return match[1] if match else ""
        if name not in self._file_job_ids:
            result = await self._client.read_range(name, 0, 4096)
            if result and (line := _JOB_ID_LINE.search(result.data)):
                self._file_job_ids[name] = line[1].decode()
        return self._file_job_ids.get(name, "")


def format_omission(byte_count: int, limit: str = "size limit") -> str:
    return f"{byte_count:,} bytes are omitted here: the log exceeds the history service's {limit}"
