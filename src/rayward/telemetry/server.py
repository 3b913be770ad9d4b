"""The /metrics endpoint."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from aiohttp import web

from rayward.telemetry.families import ScrapeInput

# It loads `prometheus_client`, which costs memory in an operator that is never scraped.
lazy from rayward.telemetry.exposition import render_metrics

_SCRAPE_TIMEOUT_SECONDS = 30


def build_metrics_app(get_scrape_input: Callable[[], ScrapeInput]) -> web.Application:
    scrape_lock = asyncio.Lock()

    async def handle_scrape(request: web.Request) -> web.StreamResponse:
        response = web.StreamResponse(headers={"Content-Type": "text/plain; version=0.0.4; charset=utf-8"})
        async with scrape_lock, asyncio.timeout(_SCRAPE_TIMEOUT_SECONDS):
            with suppress(ConnectionError):
                await response.prepare(request)
                async for chunk in render_metrics(get_scrape_input()):
                    if chunk:
                        await response.write(chunk)
        return response

    app = web.Application()
    app.router.add_get("/metrics", handle_scrape, allow_head=False)
    return app
