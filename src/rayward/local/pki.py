"""The cluster's CA, its serving and administrator certificates, and the key that signs service account tokens."""

import secrets
import time
from base64 import b64encode
from typing import Any

from rayward.core.builders import x509
from rayward.local import network
from rayward.local.namespaces import RUNTIME_DIRECTORY

CA = RUNTIME_DIRECTORY / "ca.crt"
SERVER_CERT, SERVER_KEY = RUNTIME_DIRECTORY / "server.crt", RUNTIME_DIRECTORY / "server.key"
ADMIN_CERT, ADMIN_KEY = RUNTIME_DIRECTORY / "admin.crt", RUNTIME_DIRECTORY / "admin.key"
TOKEN_CERT, TOKEN_KEY = RUNTIME_DIRECTORY / "token.crt", RUNTIME_DIRECTORY / "token.key"

CONTEXT = "rayward-local"
_LIFETIME_SECONDS = 365 * 86400
_HOSTS = (
    "localhost",
    "node",
    "kubernetes",
    "kubernetes.default",
    "kubernetes.default.svc",
    "kubernetes.default.svc.cluster.local",
    "127.0.0.1",
    str(network.NODE_ADDRESS),
    str(network.API_SERVICE_ADDRESS),
)


def create_certificates() -> None:
    ca_key, server_key, admin_key, token_key = (x509.derive_private_key(secrets.token_bytes(32)) for _ in range(4))
    now = time.time()
    authority = x509.CertificateAuthority(CONTEXT, ca_key, now, now + _LIFETIME_SECONDS)
    CA.write_bytes(authority.issue_root_certificate())
    SERVER_KEY.write_bytes(server_key)
    SERVER_CERT.write_bytes(authority.issue_certificate("node", server_key, _HOSTS))
    ADMIN_KEY.write_bytes(admin_key)
    ADMIN_CERT.write_bytes(authority.issue_certificate("admin", admin_key, ["admin"], organization="system:masters"))
    TOKEN_KEY.write_bytes(token_key)
    TOKEN_CERT.write_bytes(authority.issue_certificate("token-signer", token_key, ["token-signer"]))


def build_kubeconfig(server: str) -> dict[str, Any]:
    ca, cert, key = (b64encode(path.read_bytes()).decode() for path in (CA, ADMIN_CERT, ADMIN_KEY))
    return {
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": CONTEXT,
        "contexts": [{"name": CONTEXT, "context": {"cluster": CONTEXT, "user": CONTEXT}}],
        "clusters": [{"name": CONTEXT, "cluster": {"server": server, "certificate-authority-data": ca}}],
        "users": [{"name": CONTEXT, "user": {"client-certificate-data": cert, "client-key-data": key}}],
    }
