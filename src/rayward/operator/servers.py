"""The operator's HTTP servers."""

import ssl
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager

import structlog
from aiohttp import web

from rayward.operator.configuration import ConfigurationError

log = structlog.get_logger()

DISABLED_ADDRESS = "0"


def resolve_bind_address(address: str, port: int, *, in_cluster: bool) -> str:
    """Return `address`, or else `port` on all interfaces in a pod and on loopback only outside the cluster."""
    return address or f"{'' if in_cluster else '127.0.0.1'}:{port}"


@asynccontextmanager
async def serve_app(
    flag: str, address: str, app: web.Application, tls: ssl.SSLContext | None = None
) -> AsyncIterator[None]:
    if address == DISABLED_ADDRESS:
        yield
        return
    host, colon, port = address.rpartition(":")
    if not (colon and port.isdecimal() and int(port) < 1 << 16):
        raise ConfigurationError(f"{flag} is {address!r}; write HOST:PORT or :PORT, or {DISABLED_ADDRESS} for none")
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.5)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, host.strip("[]") or None, int(port), ssl_context=tls).start()
        except OSError as error:
            raise ConfigurationError(f"cannot listen on {address} ({error.strerror}); set {flag}") from None
        log.info("listening", flag=flag, port=runner.addresses[0][1])
        yield
    finally:
        await runner.cleanup()


def build_health_app(get_errors: Callable[[], Iterable[str]]) -> web.Application:
    """Serve /healthz and /readyz. The operator is ready when `get_errors` returns nothing.

    Liveness only shows that the event loop responds. That is sufficient, because a failed task ends the process.
    """

    async def handle_liveness(_: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def handle_readiness(_: web.Request) -> web.Response:
        errors = list(get_errors())
        return web.Response(status=503 if errors else 200, text="\n".join(errors or ["ok"]) + "\n")

    app = web.Application()
    app.add_routes([web.get("/healthz", handle_liveness), web.get("/readyz", handle_readiness)])
    return app
