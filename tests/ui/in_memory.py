"""The page's server on in-memory objects, for tests that need no Kubernetes."""

import asyncio
import itertools
import socket
import threading
from contextlib import contextmanager, nullcontext, suppress
from datetime import UTC, datetime, timedelta
from typing import override

import aiohttp
import msgspec

from rayward.api import kinds
from rayward.diagnostics.lookup import MODELS, decode_object
from rayward.history.keys import Access
from rayward.sdk.kube.credentials import ConfigLoader
from rayward.sdk.kube.errors import KubeError
from rayward.ui.fleet import Fleet
from rayward.ui.server import UiServer
from tests.harness.manifests import build_group, build_ray_cluster
from tests.harness.server_thread import BackgroundServer, run_on_server_thread

NAMESPACE = "research"
_resource_versions = itertools.count(1)


class InMemoryClient:
    """Returns the manifests in `objects`, by kind, and ignores selectors. Pods are forbidden unless it has some."""

    config_loader = ConfigLoader()

    def __init__(self):
        self.objects = {}
        self.readable_namespace = ""

    def get(self, kind, namespace, name):
        return None

    def request(self, path, **parameters):
        if self.readable_namespace and f"/namespaces/{self.readable_namespace}/" not in path:
            raise KubeError("forbidden", 403)

    def list(self, kind, namespace="", **selectors):
        if kind == kinds.POD and kind not in self.objects:
            raise KubeError("forbidden", 403)
        return map(msgspec.json.encode, self.objects.get(kind, ()))


class SecretReader:
    """Takes the place of the async client, and finds nothing but `secrets`."""

    config_loader = ConfigLoader()

    def __init__(self):
        self.secrets, self.forbidden_names = {}, set()

    async def request(self, method, path, *_, **__):
        name = path.rpartition("/")[2]
        if name in self.forbidden_names:
            raise KubeError('cannot get resource "secrets"', 403)
        if name not in self.secrets:
            raise KubeError("not found", 404)
        return msgspec.json.encode(self.secrets[name])


class InMemoryFleet(Fleet):
    def __init__(self, namespace):
        super().__init__(InMemoryClient(), namespace)
        self.summary_cache.run_informers = nullcontext

    @override
    async def watch_connection(self):
        await asyncio.Event().wait()


class InMemoryUi(BackgroundServer):
    """Serves the page at `link`."""

    def __init__(self, namespace=NAMESPACE):
        self.fleet = InMemoryFleet(namespace)
        self.kube = self.fleet.summary_cache.client = SecretReader()
        self.server = UiServer(self.fleet, f"production / {namespace or 'all namespaces'}")

    @override
    async def start_server(self):
        self.kube.session = aiohttp.ClientSession()
        link = asyncio.Future()
        self._task = asyncio.create_task(
            self.server.serve_forever(socket.create_server(("127.0.0.1", 0)), link.set_result)
        )
        self.link = await link
        self.origin = self.link.partition("#")[0]

    @override
    async def stop_server(self):
        self._task.cancel()
        with suppress(asyncio.CancelledError):
            await self._task
        await self.kube.session.close()

    def publish_history_keys(self, history):
        for access in Access:
            key = history.create_key(self.fleet.namespace, access)
            self.kube.secrets[access.secret_name] = {"data": {"key": key.encode(), "url": history.url.encode()}}

    def put(self, *manifests):
        for manifest in manifests:
            metadata = manifest["metadata"]
            metadata |= {"namespace": NAMESPACE, "uid": metadata["name"]}
            metadata["resourceVersion"] = str(next(_resource_versions))
            (kind,) = (kind for kind in MODELS if kind.name == manifest["kind"])
            _call_on_server_thread(self._get_informer(kind).put, decode_object(kind, msgspec.json.encode(manifest)))

    def delete(self, name, kind=kinds.RAY_CLUSTER):
        _call_on_server_thread(self._get_informer(kind).remove, (NAMESPACE, name), next(_resource_versions))

    def _get_informer(self, kind):
        return self.fleet.summary_cache._listed[kind]


def _call_on_server_thread(function, *arguments):
    async def call_function():
        return function(*arguments)

    return run_on_server_thread(call_function())


@contextmanager
def pause_server_thread():
    """Block every background server. Their sockets stay open, as those of a stopped process do."""
    resumed = threading.Event()
    _call_on_server_thread(asyncio.get_running_loop).call_soon_threadsafe(resumed.wait)
    try:
        yield
    finally:
        resumed.set()


def format_past_time(seconds):
    return (datetime.now(UTC) - timedelta(seconds=seconds)).strftime("%Y-%m-%dT%H:%M:%SZ")


def build_reconciled_cluster(name, *, ready=True, demand="False", mode="BuiltIn", waiting=0, decisions=()):
    """Build a cluster whose condition DemandInfeasible has the status `demand`."""
    defaults = {"reason": "Unschedulable", "message": "No node fits", "lastTransitionTime": format_past_time(100)}
    conditions = [
        defaults | {"type": "Ready", "status": str(ready)},
        defaults | {"type": "DemandInfeasible", "status": demand},
    ]
    status = {
        "state": "ready",
        "conditions": conditions,
        "desiredWorkerReplicas": 2,
        "workerGroups": [{"name": "workers", "desired": 2, "ready": 2, "pricePerHour": 3, "used": {"CPU": "12/16"}}],
        "autoscaler": {"mode": mode, "waiting": waiting, "decisions": list(decisions)},
    }
    return build_ray_cluster(name, build_group(replicas=2), enableInTreeAutoscaling=mode != "Off") | {"status": status}
