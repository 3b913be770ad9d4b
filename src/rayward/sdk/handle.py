"""What the handles of jobs, clusters and services share: identity, creation by name, and waiting."""

from __future__ import annotations

import json
from collections.abc import Awaitable, Callable
from contextlib import aclosing
from typing import TYPE_CHECKING, ClassVar

from . import well_known
from .errors import ConflictError, InvalidSpecError, NotFoundError, SpecConflictError, WaitTimeoutError
from .kinds import Kind
from .model import Manifest
from .progress import Progress, ProgressCallback
from .status import find_condition

if TYPE_CHECKING:
    from .session import Session


class Handle:
    """One object. After its deletion, the handle does not refer to another object of the same name."""

    kind: ClassVar[Kind]

    def __init__(self, session: Session, manifest: Manifest, *, created: bool = False) -> None:
        self._session = session
        self.name: str = manifest["metadata"]["name"]
        self.namespace: str = manifest["metadata"]["namespace"]
        self.uid: str = manifest["metadata"]["uid"]
        self.created = created
        """Whether the call that returned this handle created the object."""

    def __repr__(self) -> str:
        return f"<{self.kind.name} {self.namespace}/{self.name}>"

    async def delete(self) -> None:
        """Delete the object and what it owns, without waiting. Succeeds if it is already deleted."""
        await self._session.delete(self.kind, self.name, uid=self.uid)

    async def _fetch_manifest(self) -> Manifest:
        return self._check_identity(await self._session.find(self.kind, self.name))

    async def _patch_manifest(self, patch: Manifest) -> None:
        await self._fetch_manifest()
        metadata = {**patch.get("metadata", {}), "uid": self.uid}
        await self._session.patch(self.kind, self.name, {**patch, "metadata": metadata})

    def _check_identity(self, manifest: Manifest | None) -> Manifest:
        if manifest is None or manifest["metadata"]["uid"] != self.uid:
            raise NotFoundError(f"{self.kind.name} {self.name} in namespace {self.namespace} was deleted", 404)
        return manifest

    async def _wait_until(
        self,
        check_progress: Callable[[Manifest], Awaitable[Progress | None]],
        timeout: float | None,
        on_progress: ProgressCallback | None,
    ) -> Manifest:
        """Return the first manifest for which `check_progress` returns None. Report each other distinct result."""
        import asyncio

        latest: Progress | None = None

        async def watch_progress() -> Manifest:
            nonlocal latest
            async with aclosing(self._session.watch_object(self.kind, self.name)) as changes:
                while progress := await check_progress(manifest := self._check_identity(await anext(changes))):
                    if progress != latest and on_progress:
                        on_progress(progress)
                    latest = progress
            return manifest

        if timeout is not None and timeout <= 0:
            # A timeout of 0 checks once, instead of expiring before the first response.
            manifest = await self._fetch_manifest()
            if (latest := await check_progress(manifest)) is None:
                return manifest
        try:
            return await asyncio.wait_for(watch_progress(), timeout)
        except asyncio.TimeoutError:
            detail = f": {latest.message}" if latest else ""
            raise WaitTimeoutError(
                f"timed out after {timeout:g} s waiting for {self.kind.name} {self.name}{detail}"
            ) from None


def check_spec_condition(manifest: Manifest) -> None:
    """Raise InvalidSpecError if the operator has rejected the current spec of `manifest`."""
    if (condition := find_condition(manifest, "SpecValid")).get("status") == "False":
        raise InvalidSpecError(f"{manifest['kind']} {manifest['metadata']['name']} is invalid: {condition['message']}")


def compute_request_hash(arguments: object) -> str:
    """Hash a call's `arguments`. Its spec is no substitute: templates change, and controllers edit specs."""
    import hashlib

    return hashlib.sha256(json.dumps(arguments, sort_keys=True).encode()).hexdigest()[:32]


def build_manifest(kind: Kind, namespace: str, name: str, request_hash: str, spec: Manifest) -> Manifest:
    metadata = {"name": name, "namespace": namespace, "annotations": {well_known.REQUEST_HASH: request_hash}}
    return {"apiVersion": kind.api_version, "kind": kind.name, "metadata": metadata, "spec": spec}


async def find_same_request(session: Session, kind: Kind, name: str, request_hash: str) -> Manifest | None:
    """Return the object `name` if it exists. Raises SpecConflictError if it was created with other arguments."""
    if (existing := await session.find(kind, name)) is None:
        return None
    if "deletionTimestamp" in existing["metadata"]:
        raise ConflictError(f"{kind.name} {name} is being deleted; try again when it is gone, or use another name", 409)
    if get_annotation(existing, well_known.REQUEST_HASH) != request_hash:
        contents = "entrypoint, code or options" if "entrypoint" in existing["spec"] else "options"
        message = (
            f"{kind.name} {name} already exists with a different spec ({contents}); use another name, or delete it"
        )
        raise SpecConflictError(message, 409)
    return existing


async def create_once(session: Session, kind: Kind, manifest: Manifest) -> tuple[Manifest, bool]:
    """Create `manifest`, unless the same request did so concurrently. Return the object and whether it is new."""
    try:
        return await session.create(kind, manifest), True
    except ConflictError:
        request_hash = get_annotation(manifest, well_known.REQUEST_HASH)
        if existing := await find_same_request(session, kind, manifest["metadata"]["name"], request_hash):
            return existing, False
        raise


def get_annotation(manifest: Manifest, key: str) -> str:
    return str((manifest["metadata"].get("annotations") or {}).get(key, ""))
