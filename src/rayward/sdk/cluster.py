"""The handle of a RayCluster."""

from __future__ import annotations

import re
import sys
from collections.abc import AsyncGenerator
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING

from . import kinds
from .cluster_spec import (
    DEFAULT_IMAGE,
    ClusterOptions,
    Workers,
    normalize_cluster_options,
    parse_workers,
    prepare_for_ray_client,
    resolve_cluster_spec,
    validate_integer,
)
from .connection import Connection
from .errors import InvalidSpecError
from .handle import Handle, build_manifest, check_spec_condition, compute_request_hash, create_once, find_same_request
from .model import Manifest
from .names import generate_name, validate_name
from .progress import Progress, ProgressCallback
from .status import ClusterStatus, parse_cluster_status

if TYPE_CHECKING:
    from .session import Session

DEFAULT_IDLE_TIMEOUT_SECONDS = 1800


class AsyncCluster(Handle):
    """A RayCluster."""

    kind = kinds.RAY_CLUSTER

    async def get_status(self) -> ClusterStatus:
        return parse_cluster_status(await self._fetch_manifest())

    async def wait_until_ready(
        self, timeout: float | None = None, *, on_progress: ProgressCallback | None = None
    ) -> ClusterStatus:
        """Return the status once the head and all desired workers are ready."""

        async def check_progress(manifest: Manifest) -> Progress | None:
            check_spec_condition(manifest)
            status = parse_cluster_status(manifest)
            return None if status.is_ready else Progress("waiting", status.message or "Waiting for the operator.")

        return parse_cluster_status(await self._wait_until(check_progress, timeout, on_progress))

    async def scale(self, workers: Workers, group: str | None = None) -> None:
        """Set a number of replicas, or the autoscaler's minimum and maximum. Several groups need `group`."""
        minimum, maximum = parse_workers(workers)
        spec = (await self._fetch_manifest())["spec"]
        index = self._get_group_index(spec, group)
        current, path = spec["workerGroupSpecs"][index], f"/spec/workerGroupSpecs/{index}"
        replicas = min(max(current.get("replicas") or 0, minimum), maximum)
        if not spec.get("enableInTreeAutoscaling"):
            if minimum < maximum:
                message = f"workers is a range, but RayCluster {self.name} does not autoscale; use one number"
                raise InvalidSpecError(message, "workers")
            minimum = min(current.get("minReplicas", 0), replicas)
            maximum = max(current.get("maxReplicas", replicas), replicas)
        fields = {"replicas": replicas, "minReplicas": minimum, "maxReplicas": maximum}
        patch = [
            {"op": "test", "path": "/metadata/uid", "value": self.uid},
            {"op": "test", "path": f"{path}/groupName", "value": current["groupName"]},
            *({"op": "add", "path": f"{path}/{name}", "value": value} for name, value in fields.items()),
        ]
        await self._session.patch(self.kind, self.name, patch)

    async def suspend(self) -> None:
        """Delete the cluster's pods, and keep its spec."""
        await self._patch_manifest({"spec": {"suspend": True}})

    async def resume(self) -> None:
        """End a suspension, including one for idleness."""
        await self._patch_manifest({"spec": {"suspend": None, "idleSuspend": None}})

    @asynccontextmanager
    async def connect(self, *, dashboard_port: int = 0, client_port: int = 0) -> AsyncGenerator[Connection, None]:
        """Forward local ports, by default free ones, to the dashboard and to the Ray Client server."""
        from .head import open_connection

        async with open_connection(self._session, self.name, "cluster", dashboard_port, client_port) as connection:
            yield connection

    def _get_group_index(self, spec: Manifest, group: str | None) -> int:
        names = [entry["groupName"] for entry in spec.get("workerGroupSpecs") or ()]
        if group is None and len(names) == 1:
            return 0
        if group not in names:
            hint = f"use one of {', '.join(names)}" if names else f"RayCluster {self.name} has no worker group"
            raise InvalidSpecError(f"group is {group!r}; {hint}", "group")
        return names.index(group)


async def create_cluster(
    session: Session, name: str | None, idle_timeout: int | None, options: ClusterOptions
) -> AsyncCluster:
    name = generate_name("cluster") if name is None else validate_name(name)
    normalized = normalize_cluster_options(dict(options))
    if idle_timeout is not None:
        validate_integer("idle_timeout", idle_timeout)
    request_hash = compute_request_hash([normalized, idle_timeout])
    if existing := await find_same_request(session, kinds.RAY_CLUSTER, name, request_hash):
        return AsyncCluster(session, existing)
    spec = await resolve_cluster_spec(session, normalized, _select_matching_image())
    prepare_for_ray_client(spec)
    if idle_timeout is not None:
        spec["enableInTreeAutoscaling"] = True  # Idleness is observed by the autoscaler.
        spec["idleTerminationOptions"] = {"timeoutSeconds": idle_timeout, "policy": "Delete"}
    manifest = build_manifest(kinds.RAY_CLUSTER, session.namespace, name, request_hash, spec)
    manifest, created = await create_once(session, kinds.RAY_CLUSTER, manifest)
    return AsyncCluster(session, manifest, created=created)


def _select_matching_image() -> str:
    """Return Ray's image for this process's Ray and Python versions, since Ray Client requires equal ones."""
    from importlib import metadata

    try:
        version = metadata.version("ray")
    except metadata.PackageNotFoundError:
        return DEFAULT_IMAGE
    is_release = re.fullmatch(r"\d+\.\d+\.\d+", version)
    return f"rayproject/ray:{version}-py3{sys.version_info.minor}" if is_release else DEFAULT_IMAGE
