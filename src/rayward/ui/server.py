"""The web page's HTTP server.

Every local user can connect to loopback, and every site can make a browser do so, so API requests require a token.
It is sent in a header, because a cookie would also go to servers on this host's other ports. The link carries it in
the URL fragment, which browsers do not send, and the page keeps it in `localStorage`, which is private to the port.
"""

import asyncio
import hmac
import re
import secrets
import socket
from collections.abc import Callable
from importlib.resources import files
from pathlib import PurePath

from aiohttp import web
from aiohttp.typedefs import Handler

from rayward.ui.fleet import Fleet
from rayward.ui.history_routes import HistoryRoutes
from rayward.ui.responses import build_json_response, translate_errors

_LOOPBACK_HOST = re.compile(r"(127\.0\.0\.1|localhost)(:\d+)?")
_CONTENT_TYPES = frozendict(
    {".html": "text/html", ".css": "text/css", ".svg": "image/svg+xml", ".js": "text/javascript"}
)
_SECURITY_HEADERS = frozendict(
    {
        "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'",
        "Cross-Origin-Opener-Policy": "same-origin",
        "Cross-Origin-Resource-Policy": "same-origin",
        "Referrer-Policy": "no-referrer",
        "X-Content-Type-Options": "nosniff",
        "Cache-Control": "no-store",
    }
)


class UiServer:
    def __init__(self, fleet: Fleet, scope: str) -> None:
        self._fleet, self._scope = fleet, scope
        self._history_routes = HistoryRoutes(fleet)
        self._token = secrets.token_urlsafe(32)

    async def serve_forever(self, listener: socket.socket, on_ready: Callable[[str], None]) -> None:
        """Serve on `listener` until cancelled. `on_ready` receives the page's URL, including the token."""
        app = web.Application(middlewares=[self._authenticate_request, translate_errors])
        app.router.add_get("/api/fleet", self._handle_list)
        app.router.add_get("/api/quotas", self._handle_quotas)
        app.add_routes(self._history_routes.list_routes())
        app.router.add_get("/api/{kind}/{namespace}/{name}", self._handle_detail)
        app.router.add_get("/{file:[a-z_.]{0,64}}", _serve_static_file)
        app.on_response_prepare.append(_add_headers)
        runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
        await runner.setup()
        try:
            async with self._fleet.summary_cache.run_informers(), asyncio.TaskGroup() as tasks:
                tasks.create_task(self._history_routes.log_cache.close_idle_logs())
                await web.SockSite(runner, listener).start()
                on_ready(f"http://127.0.0.1:{listener.getsockname()[1]}/#token={self._token}")
                await self._fleet.watch_connection()
        finally:
            await runner.cleanup()

    @web.middleware
    async def _authenticate_request(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        # DNS rebinding: a site that resolves its own name to 127.0.0.1 still sends that name as Host.
        if not _LOOPBACK_HOST.fullmatch(request.headers.get("Host", "")):
            raise web.HTTPMisdirectedRequest(text="The Host header must be 127.0.0.1 or localhost.")
        authorization = request.headers.get("Authorization", "").encode(errors="replace")
        is_public = request.match_info.handler is _serve_static_file
        if not is_public and not hmac.compare_digest(authorization, f"Bearer {self._token}".encode()):
            raise web.HTTPUnauthorized(text="Open the link that `rayward ui` printed. It changes with every start.")
        return await handler(request)

    async def _handle_list(self, request: web.Request) -> web.Response:
        summary_cache = self._fleet.summary_cache
        summary_cache.refresh_summaries()
        is_unchanged = request.query.get("version") == str(summary_cache.version)
        items = None if is_unchanged else list(summary_cache.summaries.values())
        return build_json_response(
            {
                "scope": self._scope,
                "namespace": self._fleet.namespace,
                "version": summary_cache.version,
                "isConnected": summary_cache.is_connected,
                "warnings": summary_cache.list_warnings(),
                "items": items,
            }
        )

    async def _handle_quotas(self, request: web.Request) -> web.Response:
        return build_json_response(await self._fleet.fetch_quota_view())

    async def _handle_detail(self, request: web.Request) -> web.Response:
        key = request.match_info["kind"], request.match_info["namespace"], request.match_info["name"]
        if (view := await self._fleet.fetch_object_view(key)) is None:
            raise web.HTTPNotFound(text=f"There is no {key[0]} {key[2]} in namespace {key[1]}.")
        return build_json_response(view)


async def _serve_static_file(request: web.Request) -> web.Response:
    name = request.match_info["file"] or "index.html"
    file, content_type = files("rayward.ui") / "static" / name, _CONTENT_TYPES.get(PurePath(name).suffix)
    if not content_type or not file.is_file():
        raise web.HTTPNotFound
    return web.Response(body=file.read_bytes(), content_type=content_type, charset="utf-8")


async def _add_headers(request: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(_SECURITY_HEADERS)
