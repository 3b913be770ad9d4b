"""The handle of a RayService."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from . import kinds, well_known
from .cluster_spec import ClusterOptions, normalize_cluster_options, resolve_cluster_spec
from .errors import ConflictError, InvalidSpecError, ServiceFailedError
from .handle import Handle, build_manifest, check_spec_condition, compute_request_hash, get_annotation
from .model import Manifest, Manifests
from .names import validate_name
from .progress import Progress, ProgressCallback
from .runtime_env import encode_yaml
from .status import ServiceStatus, parse_service_status

if TYPE_CHECKING:
    from .session import Session

_FAILURE_REASONS = ("ApplicationFailed", "InitializingTimeout")


class AsyncService(Handle):
    """A RayService."""

    kind = kinds.RAY_SERVICE

    async def get_status(self) -> ServiceStatus:
        return parse_service_status(await self._fetch_manifest())

    async def wait_until_ready(
        self, timeout: float | None = None, *, on_progress: ProgressCallback | None = None
    ) -> ServiceStatus:
        """Return the status once the current spec serves requests. Raises ServiceFailedError if it fails to deploy."""

        async def check_progress(manifest: Manifest) -> Progress | None:
            check_spec_condition(manifest)
            status = parse_service_status(manifest)
            if status.reason in _FAILURE_REASONS:
                raise ServiceFailedError(f"RayService {self.name} failed: {status.message}")
            return None if status.is_ready else Progress("waiting", status.message or "Waiting for the operator.")

        return parse_service_status(await self._wait_until(check_progress, timeout, on_progress))


async def deploy_service(
    session: Session, name: str, serve_config: Mapping[str, object] | str, options: ClusterOptions
) -> AsyncService:
    """Create or update the RayService `name`. Its cluster config changes only if `options` are set and have changed."""
    validate_name(name)
    if not serve_config:
        raise InvalidSpecError("serve_config is empty; pass a Serve config with `applications`", "serve_config")
    config_text = serve_config if isinstance(serve_config, str) else encode_yaml(serve_config, "serve_config")
    normalized = normalize_cluster_options(dict(options))
    request_hash = compute_request_hash(normalized)
    existing = await session.find(kinds.RAY_SERVICE, name)
    if existing is None:
        spec = {"serveConfigV2": config_text, "rayClusterConfig": await resolve_cluster_spec(session, normalized)}
        manifest = build_manifest(kinds.RAY_SERVICE, session.namespace, name, request_hash, spec)
        return AsyncService(session, await session.create(kinds.RAY_SERVICE, manifest), created=True)
    if "deletionTimestamp" in existing["metadata"]:
        raise ConflictError(f"RayService {name} is being deleted; try again when it is gone", 409)
    patch: Manifests = [{"op": "add", "path": "/spec/serveConfigV2", "value": config_text}]
    if normalized and get_annotation(existing, well_known.REQUEST_HASH) != request_hash:
        annotations = {**(existing["metadata"].get("annotations") or {}), well_known.REQUEST_HASH: request_hash}
        patch += [
            {"op": "add", "path": "/spec/rayClusterConfig", "value": await resolve_cluster_spec(session, normalized)},
            {"op": "add", "path": "/metadata/annotations", "value": annotations},
        ]
    return AsyncService(session, await session.patch(kinds.RAY_SERVICE, name, patch))
