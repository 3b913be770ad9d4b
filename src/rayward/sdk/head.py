"""Finds a cluster's head and its token, and reaches its ports through the API server."""

from __future__ import annotations

import asyncio
import os
from collections.abc import AsyncGenerator
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING

import aiohttp
import msgspec

from . import kinds, well_known
from .connection import Connection, TargetKind
from .errors import DashboardError, InvalidSpecError, NotFoundError, build_permission_error
from .head_token import MODE_ENV, TOKEN_ENV, find_token_file_secret, get_token_secret_ref
from .model import Manifest
from .names import resolve_job_name
from .ports import CLIENT, DASHBOARD, RayPort
from .redaction import redact_text

if TYPE_CHECKING:
    from .session import HttpTunnel, Session

_KINDS_BY_NAME = {"cluster": kinds.RAY_CLUSTER, "job": kinds.RAY_JOB, "service": kinds.RAY_SERVICE}
_MAX_EXCERPT_LENGTH = 600


class Dashboard:
    """Ray's dashboard on the head pod `pod`. `session` and `headers` serve streams and WebSockets."""

    def __init__(self, tunnel: HttpTunnel, pod: Manifest, token: str) -> None:
        self.session, self.pod = tunnel.session, pod
        self.headers = {"Authorization": f"Bearer {token}"} if token else {}
        self._tunnel, self._token = tunnel, token

    async def request(self, method: str, path: str, data: object = None, *, timeout: float | None = 30) -> bytes:
        """Send a request to the percent-encoded `path`. A dict in `data` is sent as JSON. Raises DashboardError."""
        try:
            async with self.session.request(
                method,
                f"http://localhost{path}",
                data=msgspec.json.encode(data) if isinstance(data, dict) else data,
                headers=self.headers,
                timeout=aiohttp.ClientTimeout(timeout),
                allow_redirects=False,
            ) as response:
                body = await response.read()
        except (aiohttp.ClientError, OSError, asyncio.TimeoutError) as error:
            if self._tunnel.port_forward.is_forbidden:
                raise build_permission_error("create", "pods/portforward", self._tunnel.failure) from None
            cause = self._tunnel.failure or str(error) or "the request timed out"
            raise DashboardError(f"cannot reach Ray's dashboard: {cause}") from None
        if response.status >= 300:
            excerpt = redact_text(body.decode(errors="replace"), [self._token])[-_MAX_EXCERPT_LENGTH:].strip()
            message = f"Ray's dashboard responded to {method} {path} with status {response.status}: {excerpt}"
            raise DashboardError(message, response.status)
        return body


async def resolve_cluster_name(session: Session, name: str, kind: TargetKind | None = None) -> str:
    """Return the name of the current RayCluster of the cluster, job or service `name`."""
    if kind is not None and kind not in _KINDS_BY_NAME:
        raise InvalidSpecError(f"kind is {kind!r}; use one of {', '.join(_KINDS_BY_NAME)}", "kind")
    candidates = [kind] if kind else list(_KINDS_BY_NAME)
    names = {
        candidate: await resolve_job_name(session, name) if candidate == "job" else name for candidate in candidates
    }
    manifests = await asyncio.gather(*(session.find(_KINDS_BY_NAME[key], value) for key, value in names.items()))
    matches = {candidate: manifest for candidate, manifest in zip(candidates, manifests, strict=True) if manifest}
    if not matches:
        raise NotFoundError(f"there is no {' or '.join(candidates)} {name} in namespace {session.namespace}", 404)
    if len(matches) > 1:
        raise InvalidSpecError(f"a {' and a '.join(matches)} are named {name}; specify the kind", "kind")
    match_kind, manifest = matches.popitem()
    if match_kind == "cluster":
        return name
    status = manifest.get("status") or {}
    cluster_name = status.get("rayClusterName")
    if status.get("endTime") and cluster_name and not await session.find(kinds.RAY_CLUSTER, cluster_name):
        raise NotFoundError(f"job {name} has ended, and its cluster is deleted; see `rayward logs {name}`", 404)
    for entry in (status, status.get("activeServiceStatus") or {}, status.get("pendingServiceStatus") or {}):
        if entry.get("rayClusterName"):
            return str(entry["rayClusterName"])
    raise NotFoundError(f"{match_kind} {name} has no cluster at the moment", 404)


async def find_head_pod(session: Session, cluster_name: str) -> Manifest | None:
    """Return the running head of the RayCluster `cluster_name`. Raises NotFoundError if there is no such cluster."""
    return await _find_owned_head(session, await session.get(kinds.RAY_CLUSTER, cluster_name))


async def fetch_token(session: Session, cluster_name: str) -> str:
    """Return the token of the running head of `cluster_name`, or "" if it requires none."""
    return await _read_token(session, (await _fetch_cluster_and_head(session, cluster_name))[1])


@asynccontextmanager
async def open_dashboard(session: Session, cluster_name: str) -> AsyncGenerator[Dashboard, None]:
    cluster, pod = await _fetch_cluster_and_head(session, cluster_name)
    token = await _read_token(session, pod)
    async with session.open_http(session.namespace, pod["metadata"]["name"], _get_port(cluster, DASHBOARD)) as tunnel:
        yield Dashboard(tunnel, pod, token)


@asynccontextmanager
async def open_connection(
    session: Session, name: str, kind: TargetKind | None, dashboard_port: int, client_port: int
) -> AsyncGenerator[Connection, None]:
    """Forward two local ports to the head of `name`. Each TCP connection goes to the head that is current then."""

    async def fetch_head_name() -> str:
        _, current_pod = await _fetch_cluster_and_head(session, await resolve_cluster_name(session, name, kind))
        return str(current_pod["metadata"]["name"])

    cluster_name = await resolve_cluster_name(session, name, kind)
    cluster, pod = await _fetch_cluster_and_head(session, cluster_name)
    token = await _read_token(session, pod)
    await _check_port_forward_right(session, pod)
    async with (
        session.forward_port(fetch_head_name, _get_port(cluster, DASHBOARD), local_port=dashboard_port) as http,
        session.forward_port(fetch_head_name, _get_port(cluster, CLIENT), local_port=client_port) as grpc,
    ):
        yield Connection(
            cluster_name=cluster_name, dashboard_url=http.url, address=f"ray://127.0.0.1:{grpc.port}", token=token
        )


async def _check_port_forward_right(session: Session, pod: Manifest) -> None:
    """Report a missing right now. Later it would only show as a closed connection in another program."""
    attributes = {"namespace": session.namespace, "resource": "pods", "subresource": "portforward", "verb": "get"}
    review = {"spec": {"resourceAttributes": attributes | {"name": pod["metadata"]["name"]}}}
    result = await session.request("POST", "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews", review)
    if not result["status"]["allowed"]:
        raise build_permission_error("get", "pods/portforward", f"in namespace {session.namespace}")


async def _fetch_cluster_and_head(session: Session, cluster_name: str) -> tuple[Manifest, Manifest]:
    cluster = await session.get(kinds.RAY_CLUSTER, cluster_name)
    if (pod := await _find_owned_head(session, cluster)) is None:
        raise NotFoundError(f"RayCluster {cluster_name} has no running head; see `rayward explain {cluster_name}`", 404)
    return cluster, pod


async def _find_owned_head(session: Session, cluster: Manifest) -> Manifest | None:
    """Check the owner too: any pod can have a head's labels, and would receive the token."""
    selector = f"{well_known.CLUSTER}={cluster['metadata']['name']},{well_known.NODE_TYPE}=head"
    pods = [
        pod
        for pod in await session.list(kinds.POD, label_selector=selector, field_selector="status.phase=Running")
        if any(owner["uid"] == cluster["metadata"]["uid"] for owner in pod["metadata"].get("ownerReferences", ()))
    ]
    return min(pods, key=lambda pod: "deletionTimestamp" in pod["metadata"], default=None)


async def _read_token(session: Session, pod: Manifest) -> str:
    containers, name = pod["spec"]["containers"], pod["metadata"].get("annotations", {}).get(well_known.RAY_CONTAINER)
    container = next((entry for entry in containers if entry["name"] == name), containers[0])
    env = {entry["name"]: entry for entry in container.get("env") or ()}
    mode = env.get(MODE_ENV, {}).get("value", "").lower()
    if mode == "disabled":
        return ""
    if secret := get_token_secret_ref(env) or find_token_file_secret(pod["spec"], container, env):
        return (await session.read_secret(secret["name"], secret["key"])).strip()
    # A head that accepts Kubernetes tokens has no token to read. The user's own is sent only if they export it.
    return str(env.get(TOKEN_ENV, {}).get("value") or (os.environ.get(TOKEN_ENV, "") if mode == "token" else ""))


def _get_port(cluster: Manifest, port: RayPort) -> int:
    value = str((cluster["spec"]["headGroupSpec"].get("rayStartParams") or {}).get(port.flag, ""))
    return int(value) if value.isdecimal() else port.default
