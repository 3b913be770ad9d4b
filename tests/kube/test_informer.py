"""Informers against a real API server, with faults injected by a proxy."""

import asyncio
import json
import socket
import time
from functools import partial
from itertools import pairwise

import msgspec
import pytest
from aiohttp import web
from msgspec.structs import replace

from rayward.api.kinds import CONFIG_MAP, Kind
from rayward.api.meta import KubeObject, Unstructured
from rayward.kube import informer as informer_module
from rayward.kube.informer import Informer
from rayward.kube.sync_client import SyncKubeClient
from rayward.sdk.kube.client import KubeClient
from rayward.sdk.kube.credentials import ConfigLoader
from rayward.sdk.kube.errors import KubeError
from tests.harness.fault_proxy import FaultProxy, build_expired_watch_response
from tests.harness.polling import wait_until, wait_until_async

WATCH_SELECTOR = {"labelSelector": "watched"}


class NumericConfigMap(KubeObject):
    data: dict[str, int] = {}


def build_config_map(name, **data):
    return {
        "apiVersion": "v1",
        "kind": "ConfigMap",
        "metadata": {"name": name, "labels": {"watched": ""}},
        "data": data,
    }


@pytest.fixture
def proxy(kube_without_operator, tmp_path):
    with FaultProxy(kube_without_operator.cluster, tmp_path) as proxy:
        yield proxy


@pytest.fixture
async def client(proxy):
    async with KubeClient(ConfigLoader(str(proxy.kubeconfig))) as client:
        yield client


@pytest.fixture
async def start_informer(client, kube_without_operator):
    tasks = []

    async def run_informer(kind=CONFIG_MAP, model=Unstructured, **options):
        decode = partial(msgspec.json.decode, type=model)
        informer = Informer(
            client, kind, decode, namespaces=[kube_without_operator.namespace], selectors=WATCH_SELECTOR, **options
        )
        tasks.append(asyncio.create_task(informer.run()))
        await asyncio.wait_for(informer.synced.wait(), 60)
        return informer

    yield run_informer
    for task in tasks:
        assert task.cancel(), task.exception()


async def wait_for_cache_contents(informer, *names):
    await asyncio.to_thread(wait_until, lambda: {obj.metadata.name for obj in list(informer.list_all())} == set(names))


async def test_informer_relists_when_its_resource_version_expires(kube_without_operator, proxy, start_informer):
    kube_without_operator.create(build_config_map("deleted"))
    informer = await start_informer()
    await asyncio.to_thread(wait_until, lambda: any(request.watch for request in proxy.requests))
    proxy.fault = lambda request: 410 if request.watch else None
    proxy.watch_delay["configmaps"] = 1000
    kube_without_operator.delete(CONFIG_MAP, "deleted")
    kube_without_operator.create(build_config_map("created"))

    def expire_until_listed():
        proxy.end_watches(expired=True)
        return informer.get((kube_without_operator.namespace, "created"))

    await asyncio.to_thread(wait_until, expire_until_listed)
    await wait_for_cache_contents(informer, "created")


@pytest.mark.parametrize("code", [429, 500, 403])
async def test_informer_backs_off_when_requests_are_rejected(kube_without_operator, proxy, start_informer, code):
    informer = await start_informer()
    proxy.fault = lambda request: code
    proxy.end_watches()
    await asyncio.sleep(1)
    assert len(proxy.requests) < 15
    proxy.fault = lambda request: None
    kube_without_operator.create(build_config_map("later"))
    await wait_for_cache_contents(informer, "later")
    await asyncio.to_thread(wait_until, lambda: not informer.errors)


async def test_client_reloads_the_token_when_it_expires(kube_without_operator, proxy, client, start_informer):
    informer = await start_informer()
    proxy.rotate_token("second")
    proxy.end_watches()
    kube_without_operator.create(build_config_map("watched"))
    await wait_for_cache_contents(informer, "watched")
    proxy.rotate_token("third")
    assert await client.request("GET", CONFIG_MAP.build_path(kube_without_operator.namespace, "watched"))


async def test_informer_misses_no_change_when_the_api_server_restarts(kube_without_operator, start_informer):
    kube_without_operator.create(build_config_map("before"))
    informer = await start_informer()
    await asyncio.to_thread(kube_without_operator.cluster.restart_api_server)
    kube_without_operator.delete(CONFIG_MAP, "before")
    kube_without_operator.create(build_config_map("after"))
    await wait_for_cache_contents(informer, "after")


async def test_informer_skips_only_the_objects_that_cannot_be_decoded(kube_without_operator, start_informer):
    kube_without_operator.create(build_config_map("bad", count="many"))
    kube_without_operator.create(build_config_map("good"))
    informer = await start_informer(model=NumericConfigMap)
    kube_without_operator.create(build_config_map("worse", count="more"))
    kube_without_operator.create(build_config_map("better"))
    await wait_for_cache_contents(informer, "good", "better")


async def test_optional_informer_is_empty_when_the_kind_is_not_installed(start_informer):
    informer = await start_informer(Kind("Absent", "example.com/v1", "absents"), optional=True)
    assert not informer.list_all()


async def test_assumed_writes_precede_the_watch_and_never_restore_a_deleted_object(
    kube_without_operator, proxy, client, start_informer
):
    informer, key = await start_informer(), (kube_without_operator.namespace, "ours")
    path = CONFIG_MAP.build_path(kube_without_operator.namespace)
    proxy.watch_delay["configmaps"] = 0.3
    created = await client.request("POST", path, build_config_map("ours", step="1"))
    informer.assume_written(created)
    informer.assume_written(await client.patch(f"{path}/ours", {"data": {"step": "2"}}))
    steps = []
    informer.on_change(lambda old, new: steps.append(new and new.data["step"]))
    informer.assume_deleted(key, informer.get(key).metadata.uid)
    assert informer.get(key).metadata.deletion_timestamp

    kube_without_operator.delete(CONFIG_MAP, "ours")
    await wait_for_cache_contents(informer)
    informer.assume_written(created)
    assert steps == ["2", None]


async def test_watch_lag_is_the_age_of_an_own_write_until_the_watch_delivers_it(
    kube_without_operator, client, proxy, start_informer
):
    informer = await start_informer()
    assert informer.measure_watch_lag() == 0
    proxy.delay_watch("configmaps")
    path = CONFIG_MAP.build_path(kube_without_operator.namespace)
    informer.assume_written(await client.request("POST", path, build_config_map("ours")))
    assert informer.measure_watch_lag() > 0
    await wait_until_async(lambda: informer.measure_watch_lag() == 0)


async def test_idle_watch_is_reopened_without_error_or_list_when_proxy_drops_it(
    kube_without_operator, proxy, start_informer, monkeypatch
):
    warnings = []
    monkeypatch.setattr(informer_module, "_WATCH_IDLE_SECONDS", 2)
    monkeypatch.setattr(informer_module.log, "warning", lambda event, **fields: warnings.append(fields), raising=False)
    proxy.idle_timeout_seconds = 0.5
    informer = await start_informer()
    await wait_until_async(lambda: proxy.dropped_watch_count >= 2)
    kube_without_operator.create(build_config_map("later"))
    await wait_for_cache_contents(informer, "later")
    assert (warnings, sum(not request.watch for request in proxy.requests)) == ([], 1)


async def test_connection_has_tcp_keepalive_below_load_balancer_timeout(client):
    options = client.build_request_options(CONFIG_MAP.build_path())
    async with client.session.get(**options, params={"watch": "true"}) as response:
        connection = response.connection.transport.get_extra_info("socket")
        assert connection.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
        assert connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE) < 240


async def test_informer_backs_off_when_every_watch_opens_and_expires(proxy, start_informer):
    list_times = []

    def expire_watches(request):
        list_times.extend([] if request.watch else [time.monotonic()])
        return build_expired_watch_response() if request.watch else None

    proxy.fault = expire_watches
    await start_informer()
    await wait_until_async(lambda: len(list_times) >= 4)
    assert [later - earlier >= 0.5 for earlier, later in pairwise(list_times[1:4])] == [True, True]


@pytest.mark.parametrize("outage", [False, True], ids=["disconnection", "outage"])
async def test_informer_replaces_newer_objects_when_etcd_is_restored(
    kube_without_operator, proxy, start_informer, outage
):
    informer = await start_informer()
    kube_without_operator.create(build_config_map("reverted", step="1"))
    await wait_for_cache_contents(informer, "reverted")
    # Cache what the watch would have delivered between the backup and the restore.
    [stored], lost_version = informer.list_all(), 10**12
    for name in ("reverted", "lost"):
        metadata = replace(stored.metadata, name=name, resource_version=str(lost_version))
        informer.put(replace(stored, metadata=metadata, data={"step": "2"}))
    if outage:  # The restored server's version has already passed the watched one.
        proxy.fault = lambda request: 503
    else:
        informer._resource_versions[kube_without_operator.namespace] = lost_version
    proxy.end_watches()
    await wait_until_async(lambda: informer.errors or not outage)
    proxy.fault = lambda request: None
    await wait_for_cache_contents(informer, "reverted")
    assert list(informer.list_all()) == [stored]


@pytest.mark.parametrize("watch", [False, True], ids=["list", "watch"])
@pytest.mark.parametrize(
    "body", ["<html>Sign in</html>", '{"metadata": {', '{"metadata": {}}\n', '{"type": "ADDED", "object": 1}\n']
)
async def test_informer_recovers_when_response_is_malformed(kube_without_operator, proxy, start_informer, watch, body):
    responses = [web.Response(text=body)]
    proxy.fault = lambda request: responses.pop() if responses and request.watch == watch else None
    informer = await start_informer()
    kube_without_operator.create(build_config_map("later"))
    await wait_for_cache_contents(informer, "later")
    assert responses == []


async def test_clients_impersonate_user_of_kubeconfig(kube_without_operator, tmp_path):
    config = json.loads(kube_without_operator.cluster.kubeconfig.read_text())
    config["users"][0]["user"] |= {"as": "ada", "as-groups": ["a", "b"], "as-uid": "7", "as-user-extra": {"x/y": ["z"]}}
    (tmp_path / "kubeconfig").write_text(json.dumps(config))
    loader = ConfigLoader(str(tmp_path / "kubeconfig"))
    async with KubeClient(loader) as client:
        review = await client.request("POST", "/apis/authentication.k8s.io/v1/selfsubjectreviews", {})
    expected = {"username": "ada", "uid": "7", "groups": ["a", "b", "system:authenticated"], "extra": {"x/y": ["z"]}}
    assert json.loads(review)["status"]["userInfo"] == expected
    with pytest.raises(KubeError, match='User "ada" cannot list'):
        list(SyncKubeClient(loader).list(CONFIG_MAP))
