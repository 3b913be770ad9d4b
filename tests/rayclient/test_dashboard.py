import asyncio
import socket

import pytest
from aiohttp import web

from rayward.core.ray.endpoint import HeadCredentials, HeadEndpoint
from rayward.rayclient import dashboard as dashboard_module
from rayward.rayclient.dashboard import DashboardClient, create_session
from rayward.rayclient.errors import (
    AuthenticationError,
    InvalidResponseError,
    NotFoundError,
    PortClosedError,
    RejectedError,
    UnreachableError,
)

TOKEN = "s3cret-token"


async def handle_request(request):
    match request.path.split("/")[1:]:
        case ["status", code]:
            return web.Response(status=int(code), text=f"no:\n{request.headers['Authorization']}" + "." * 5000 + "why")
        case ["redirect"]:
            raise web.HTTPFound("/echo")
        case ["hang"]:
            await asyncio.Event().wait()
        case ["large"]:
            return web.Response(body=bytes(2 << 20))
    return web.json_response([request.method, request.headers.get("Authorization", ""), await request.text()])


@pytest.fixture
async def server():
    runner = web.ServerRunner(web.Server(handle_request), shutdown_timeout=0.01)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    yield runner
    await runner.cleanup()


@pytest.fixture
async def dashboard(server):
    async with create_session() as session:
        yield DashboardClient(
            session,
            HeadEndpoint(host="127.0.0.1", port=server.addresses[0][1], credentials=HeadCredentials(token=TOKEN)),
        )


async def test_request_sends_the_token_and_a_json_body(dashboard):
    assert await dashboard.request_as(list[str], "PUT", "/echo", {"a": 1}) == ["PUT", f"Bearer {TOKEN}", '{"a":1}']


async def test_request_uses_a_unix_socket_and_omits_authorization_when_there_is_no_token(server, tmp_path_factory):
    path = str(tmp_path_factory.mktemp("s") / "port")
    await web.UnixSite(server, path).start()
    async with create_session(path) as session:
        assert (
            await DashboardClient(session, HeadEndpoint(host=path, port=8265)).request("GET", "/echo")
            == b'["GET", "", ""]'
        )


@pytest.mark.parametrize(
    ("status", "error_type"),
    [(401, AuthenticationError), (403, AuthenticationError), (404, NotFoundError), (500, RejectedError)],
)
async def test_error_response_is_reported_as_one_short_redacted_line(dashboard, status, error_type):
    with pytest.raises(error_type) as caught:
        await dashboard.request("GET", f"/status/{status}")
    text = str(caught.value)
    assert caught.value.status == status
    assert TOKEN not in text and "\n" not in text and len(text) < 800 and text.endswith("why")


async def test_request_does_not_follow_redirects(dashboard):
    with pytest.raises(RejectedError, match="302"):
        await dashboard.request("GET", "/redirect")


async def test_request_fails_when_the_response_is_late_oversized_or_malformed(dashboard, monkeypatch):
    monkeypatch.setattr(dashboard_module, "MAX_REPLY_BYTES", 1 << 20)
    with pytest.raises(UnreachableError, match="before the timeout"):
        await dashboard.request("GET", "/hang", timeout=0.05)
    with pytest.raises(InvalidResponseError, match="more than 1 MiB"):
        await dashboard.request("GET", "/large")
    with pytest.raises(InvalidResponseError, match="Expected `object`"):
        await dashboard.request_as(dict[str, str], "GET", "/echo")


async def test_closed_port_raises_port_closed_error_and_calls_on_failure():
    failures = []
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        async with create_session() as session:
            dashboard = DashboardClient(
                session, HeadEndpoint(host="127.0.0.1", port=closed.getsockname()[1]), failures.append
            )
            with pytest.raises(PortClosedError) as caught:
                await dashboard.request("POST", "/api/jobs/")
    assert failures == [caught.value]
