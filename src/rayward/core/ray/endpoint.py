"""The address and credentials of a Ray head."""

from msgspec import Struct


class HeadCredentials(Struct, frozen=True, kw_only=True):
    token: str = ""
    tls_ca: bytes = b""
    tls_certificate: bytes = b""
    tls_key: bytes = b""
    tls_server_name: str = ""

    def __repr__(self) -> str:
        return "HeadCredentials(...)"


class HeadEndpoint(Struct, frozen=True, kw_only=True):
    host: str
    """An address, or the path of a Unix socket that is forwarded to the head's port."""
    port: int
    credentials: HeadCredentials = HeadCredentials()

    @property
    def tunnelled(self) -> bool:
        return self.host.startswith("/")

    @property
    def authority(self) -> str:
        host = "localhost" if self.tunnelled else f"[{self.host}]" if ":" in self.host else self.host
        return f"{host}:{self.port}"
