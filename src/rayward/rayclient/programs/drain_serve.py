"""Runs as a Ray job on a cluster that a RayService has replaced, and succeeds when its last request has ended.

A Service reroutes only new connections, and Serve has no API that closes open ones gracefully. So this patches each
proxy to respond with `Connection: close`, after which its clients reconnect to the new cluster.

With the argument `move`, it prepares a step of a rolling upgrade instead. Keep-alive is then disabled only while the
job runs, and afterwards on each proxy that Serve drains, since Serve stops such a proxy with its connections open.

The operator sends this file as text and never imports it. It must run on every Python and Ray that Rayward supports.
"""

from __future__ import annotations

import contextlib
import math
import sys
import time
from typing import Any

import ray  # type: ignore[import-not-found]

IDLE_SECONDS = 1.5
POLL_INTERVAL_SECONDS = 0.25
MOVE_SECONDS = 3.0
"""How long a busy client gets to receive `Connection: close` before idle connections are closed."""
LEASE_SECONDS = 2.0
CLOSE_HEADER = (b"connection", b"close")


def close_and_count(proxy: Any, close_idle: bool, seconds: float) -> int:
    """Patch the `proxy` actor to close connections for `seconds`, and count its in-flight requests. Runs inside it."""
    import uvicorn  # type: ignore[import-not-found]

    # Serve keeps no reference to its HTTP server, but the server calls this method ten times a second.
    if not hasattr(uvicorn.Server, "close_idle"):
        on_tick = uvicorn.Server.on_tick

        async def on_tick_with_close(server: Any, counter: int) -> Any:
            now, headers = time.time(), server.config.encoded_headers
            draining_since = getattr(getattr(proxy, "http_proxy", None), "_draining_start_time", None)
            is_leased = now < server.close_until
            if CLOSE_HEADER in headers:
                headers.remove(CLOSE_HEADER)
            if is_leased or draining_since:
                headers.append(CLOSE_HEADER)
            closes_idle = (is_leased and server.close_idle) or (draining_since and now > draining_since + MOVE_SECONDS)
            for connection in list(server.server_state.connections) if closes_idle else ():
                if getattr(connection, "cycle", None):  # Skips WebSockets and connections without a request yet.
                    connection.shutdown()  # Waits for an in-flight response.
            return await on_tick(server, counter)

        uvicorn.Server.close_idle, uvicorn.Server.on_tick = False, on_tick_with_close
    uvicorn.Server.close_idle, uvicorn.Server.close_until = close_idle, time.time() + seconds
    protocols = (getattr(proxy, name, None) for name in ("http_proxy", "grpc_proxy"))
    return sum(getattr(protocol, "_ongoing_requests", 0) for protocol in protocols)


def find_serve_actors(name_substring: str) -> list[Any]:
    actors = []
    for named_actor in ray.util.list_named_actors(all_namespaces=True):
        if named_actor["namespace"] == "serve" and name_substring in named_actor["name"]:
            with contextlib.suppress(ValueError):
                actors.append(ray.get_actor(**named_actor))
    return actors


def has_ongoing_requests(close_idle: bool, seconds: float) -> bool:
    """Return whether a proxy or replica has requests. A dead actor has none; one that times out counts as busy."""
    # The handles are kept in variables, because an older Ray's actor methods hold only weak references to them.
    proxies = find_serve_actors("SERVE_PROXY_ACTOR")
    refs = [proxy.__ray_call__.remote(close_and_count, close_idle, seconds) for proxy in proxies]
    replicas = find_serve_actors("SERVE_REPLICA::")
    refs += [replica.get_num_ongoing_requests.remote() for replica in replicas]
    ready_refs, pending_refs = ray.wait(refs, num_returns=len(refs), timeout=5) if refs else ([], [])
    in_flight = len(pending_refs)
    for ref in ready_refs:
        with contextlib.suppress(ray.exceptions.RayActorError):
            in_flight += ray.get(ref)
    return in_flight > 0


def wait_until_idle(lease_seconds: float, deadline: float) -> None:
    for close_idle, seconds in ((False, IDLE_SECONDS), (True, POLL_INTERVAL_SECONDS)):
        idle_since = time.monotonic()
        while time.monotonic() - idle_since < seconds and time.monotonic() < deadline:
            if has_ongoing_requests(close_idle, lease_seconds):
                idle_since = time.monotonic() + POLL_INTERVAL_SECONDS
            time.sleep(POLL_INTERVAL_SECONDS)


def drain_cluster(not_before: float) -> None:
    has_ongoing_requests(close_idle=False, seconds=math.inf)
    print("Every response now closes its connection.", flush=True)
    time.sleep(max(0.0, not_before - time.time()))
    wait_until_idle(math.inf, math.inf)
    print("No request is in flight.")


def move_connections(timeout: float) -> None:
    has_ongoing_requests(close_idle=False, seconds=MOVE_SECONDS + LEASE_SECONDS)
    time.sleep(MOVE_SECONDS)
    wait_until_idle(LEASE_SECONDS, time.monotonic() + timeout)
    # Closing an idle connection can race with its next request, so a cluster that keeps serving leaves them open.
    has_ongoing_requests(close_idle=timeout > 0, seconds=LEASE_SECONDS)
    print("The connections have moved.")


if __name__ == "__main__":
    ray.init(address="auto", log_to_driver=False)
    (move_connections if sys.argv[1] == "move" else drain_cluster)(float(sys.argv[-1]))
