"""The OCI registry from which containerd pulls every image, whichever registry the image name specifies."""

import hashlib
import json
import re
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any
from urllib.parse import urlsplit

from rayward.local import images
from rayward.local.binaries import NodeBinaries

MISSING_IMAGE_PATTERN = re.compile("no-such|does-not-exist")
"""Pulls of images whose name matches fail, so that users and tests can produce ImagePullBackOff."""


class Registry(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, binaries: NodeBinaries, host_mounts: tuple[str, ...]) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self._binaries, self._host_mounts = binaries, host_mounts
        self._blobs: dict[str, tuple[str, bytes]] = {}
        self._layer = self._store_blob("layer.v1.tar", images.build_layer(binaries))

    def find_blob(self, path: str) -> tuple[str, str, bytes] | None:
        """Return the digest, media type and content of the manifest or blob at the URL `path`, or None."""
        match = re.fullmatch(r"/v2/(.+)/(?:manifests|blobs)/([^/]+)", path)
        if not match or MISSING_IMAGE_PATTERN.search(path):
            return None
        repository, reference = match.groups()
        digest = reference if reference.startswith("sha256:") else self._publish_image(repository, reference)
        return (digest, *self._blobs[digest]) if digest in self._blobs else None

    def _publish_image(self, repository: str, tag: str) -> str:
        image = {
            "architecture": "amd64",
            "os": "linux",
            "config": images.build_image_config(repository, tag, self._binaries, self._host_mounts),
            "rootfs": {"type": "layers", "diff_ids": [self._layer["digest"]]},
        }
        manifest = {
            "schemaVersion": 2,
            "mediaType": "application/vnd.oci.image.manifest.v1+json",
            "config": self._store_blob("config.v1+json", json.dumps(image).encode()),
            "layers": [self._layer],
        }
        return str(self._store_blob("manifest.v1+json", json.dumps(manifest).encode())["digest"])

    def _store_blob(self, kind: str, content: bytes) -> dict[str, Any]:
        digest, media_type = f"sha256:{hashlib.sha256(content).hexdigest()}", f"application/vnd.oci.image.{kind}"
        self._blobs[digest] = media_type, content
        return {"mediaType": media_type, "digest": digest, "size": len(content)}


class _Handler(BaseHTTPRequestHandler):
    server: Registry

    def do_HEAD(self) -> None:
        self._send_headers()

    def do_GET(self) -> None:
        self.wfile.write(self._send_headers())

    def _send_headers(self) -> bytes:
        blob = self.server.find_blob(urlsplit(self.path).path)
        if blob is None:
            self.send_error(HTTPStatus.NOT_FOUND)
            return b""
        digest, media_type, content = blob
        self.send_response(HTTPStatus.OK)
        self.send_header("Content-Type", media_type)
        self.send_header("Content-Length", str(len(content)))
        self.send_header("Docker-Content-Digest", digest)
        self.end_headers()
        return content
