"""Reads a job's logs from its pods, through the API server, when the history service does not have them."""

from __future__ import annotations

import asyncio
import re
import time
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing, asynccontextmanager
from typing import TYPE_CHECKING

import msgspec

from . import kinds, well_known
from .errors import NotFoundError
from .head import fetch_token, open_dashboard
from .kube.paths import build_path
from .model import Manifest
from .node_logs import (
    CHUNK_BYTES,
    AgentEndpoint,
    NodeLogClient,
    NodeLogError,
    WorkerLogReader,
    format_driver_log_name,
    parse_agent_address,
)
from .ports import AGENT
from .url_path import encode_path_segment

if TYPE_CHECKING:
    from .head import Dashboard
    from .session import Session

_TERMINAL_STATUSES = ("SUCCEEDED", "FAILED", "STOPPED")
_MIN_POLL_SECONDS, _MAX_POLL_SECONDS = 0.1, 1.0
_MAX_POD_LOG_BYTES = 64 << 20
_AGENT_PORT_FLAG = re.compile(r"--dashboard-agent-listen-port[= ](\d{1,5})")


def compute_poll_interval(started_at: float) -> float:
    return min(max((time.monotonic() - started_at) / 50, _MIN_POLL_SECONDS), _MAX_POLL_SECONDS)


async def stream_driver_log(session: Session, job: Manifest, offset: int, follow: bool) -> AsyncGenerator[bytes, None]:
    """Yield the driver's log from `offset`: to its current end, or with `follow` until the driver has exited."""
    cluster_name, submission_id = job["status"]["rayClusterName"], job["status"]["jobId"]
    job_path, started_at = f"/api/jobs/{encode_path_segment(submission_id, 'job ID')}", time.monotonic()
    async with open_dashboard(session, cluster_name) as dashboard:
        details = await _fetch_details(dashboard, job_path)
        while not details.get("driver_agent_http_address") and details["status"] not in _TERMINAL_STATUSES:
            if not follow:
                return
            await asyncio.sleep(compute_poll_interval(started_at))
            details = await _fetch_details(dashboard, job_path)
        ip, port = parse_agent_address(details.get("driver_agent_http_address"))
        pod = dashboard.pod
        if ip and ip != pod["status"].get("podIP"):
            pod = await _fetch_cluster_pod(session, cluster_name, f"status.podIP={ip}", f"with the driver's IP {ip}")
        async with _open_agent(session, cluster_name, pod, port) as agent:
            while True:
                result = await agent.read_range(format_driver_log_name(submission_id), offset, CHUNK_BYTES)
                if result and result.data:
                    offset += len(result.data)
                    yield result.data
                if result and result.data and offset < result.file_size:
                    continue
                if not follow or details["status"] in _TERMINAL_STATUSES:
                    return
                await asyncio.sleep(compute_poll_interval(started_at))
                details = await _fetch_details(dashboard, job_path)


async def stream_worker_log(
    session: Session, job: Manifest, pod_name: str, should_continue: Callable[[], Awaitable[bool]]
) -> AsyncGenerator[bytes, None]:
    """Yield the logs of the worker `pod_name`, and then their changes for as long as `should_continue` says."""
    cluster_name = job["status"]["rayClusterName"]
    pod = await _fetch_cluster_pod(session, cluster_name, f"metadata.name={pod_name}", pod_name)
    if pod["status"].get("phase") in ("Failed", "Succeeded"):
        yield await _read_pod_log(session, pod)
        return
    async with _open_agent(session, cluster_name, pod, 0) as agent:
        reader, is_last_read = WorkerLogReader(agent), False
        while not is_last_read:
            is_last_read = not await should_continue()
            async with aclosing(reader.read_changes(None, read_all=is_last_read)) as chunks:
                async for chunk in chunks:
                    yield chunk
            await asyncio.sleep(0 if is_last_read else _MAX_POLL_SECONDS)


async def fetch_submitter_log(session: Session, job: Manifest, offset: int) -> tuple[bytes, bool]:
    """Return the driver's log from `offset` as the submitter pod printed it, and whether that reaches its end."""
    submission_id = job["status"].get("jobId", "")
    selector = f"ray.io/originated-from-cr-name={job['metadata']['name']},job-name"
    variable = {"name": "RAY_JOB_SUBMISSION_ID", "value": submission_id}
    pods = [
        pod
        for pod in await session.list(kinds.POD, label_selector=selector)
        if any(variable in container.get("env", ()) for container in pod["spec"]["containers"])
    ]
    if not pods:
        return b"", False
    output = await _read_pod_log(session, max(pods, key=lambda pod: pod["metadata"]["creationTimestamp"]))
    return extract_driver_log(output, submission_id, offset)


def extract_driver_log(output: bytes, submission_id: str, offset: int) -> tuple[bytes, bool]:
    """Cut the submitter's own lines from its `output`. They are printed by `rayclient/programs/submit_job.py`."""
    prefix = re.escape(f"Job '{submission_id}' ".encode())
    start = re.search(b"(?m)^" + prefix + b"(?:submitted successfully|was submitted earlier)\n", output)
    if start is None:  # The kubelet has rotated the log, or the submitter has a custom command.
        return b"" if offset else output, False
    ends = [match.start() for match in re.finditer(prefix + b"(?:succeeded|failed|stopped)\n", output)]
    return output[start.end() : ends[-1] if ends else None][offset:], bool(ends)


async def _fetch_details(dashboard: Dashboard, job_path: str) -> Manifest:
    try:
        details = msgspec.json.decode(await dashboard.request("GET", job_path, timeout=10), type=Manifest)
    except msgspec.DecodeError:
        raise NodeLogError("Ray's dashboard sent an invalid description of the job") from None
    return {"status": "", **details}


async def _fetch_cluster_pod(session: Session, cluster_name: str, field_selector: str, description: str) -> Manifest:
    """Check the owner too: any pod can have the cluster's label, and would receive the token."""
    cluster_uid = (await session.get(kinds.RAY_CLUSTER, cluster_name))["metadata"]["uid"]
    label_selector = f"{well_known.CLUSTER}={cluster_name}"
    for pod in await session.list(kinds.POD, label_selector=label_selector, field_selector=field_selector):
        if any(owner["uid"] == cluster_uid for owner in pod["metadata"].get("ownerReferences", ())):
            return pod
    raise NotFoundError(f"RayCluster {cluster_name} has no pod {description}", 404)


@asynccontextmanager
async def _open_agent(
    session: Session, cluster_name: str, pod: Manifest, port: int
) -> AsyncGenerator[NodeLogClient, None]:
    """Connect to the agent of `pod` at `port`, or else at the port in its start command."""
    flag = _AGENT_PORT_FLAG.search(str(pod["spec"]["containers"]))
    port = port or (int(flag[1]) if flag else AGENT.default)
    token = await fetch_token(session, cluster_name)
    async with session.open_http(session.namespace, pod["metadata"]["name"], port) as tunnel:

        async def get_endpoint() -> AgentEndpoint:
            return AgentEndpoint(tunnel.session, "http://localhost", token)

        yield NodeLogClient(get_endpoint)


async def _read_pod_log(session: Session, pod: Manifest) -> bytes:
    metadata = pod["metadata"]
    container = metadata.get("annotations", {}).get(well_known.RAY_CONTAINER) or pod["spec"]["containers"][0]["name"]
    path = build_path(kinds.POD, session.namespace, metadata["name"], "log")
    params = {"container": container, "limitBytes": str(_MAX_POD_LOG_BYTES)}
    return b"".join([chunk async for chunk in session.stream(path, params)])
