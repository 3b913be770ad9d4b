import asyncio
import socket
import subprocess
import sys
import time

import pytest
from msgspec.structs import replace

from rayward.api.pod import ContainerStatus
from rayward.controllers.cache import Cache
from rayward.core.builders import tls, x509
from rayward.core.plan import Cause
from rayward.core.ray.state import (
    ActorCounts,
    AutoscalingState,
    DrainNode,
    DriverMessage,
    ObservedRayState,
    PollRequest,
)
from rayward.heads import poll_rate
from rayward.heads.pollers import PollerManager
from rayward.rayclient import gcs as gcs_module
from rayward.rayclient.errors import RejectedError
from rayward.sdk.kube.client import KubeClient
from rayward.sdk.kube.credentials import ConfigLoader
from rayward.sdk.redaction import MASK
from tests.harness.polling import wait_until_async
from tests.harness.stub_gcs import StubGcs, build_gang, build_shape
from tests.heads.fixtures import add_head, add_secret, build_token_env, create_connections

IP = "127.31.0.1"
KEY = ("default", "demo")
STATE = "GetClusterResourceState"
ACTIVE_POLLING = PollRequest(poll_rate="scaling")


class PollerFixture:
    """The test populates the cache; nothing here makes a request to Kubernetes."""

    def __init__(self):
        client = KubeClient(ConfigLoader())
        self.cache = Cache(client)
        self.connections = create_connections(client, self.cache)
        self.enqueued = []
        self.pollers = PollerManager(self.connections, self.enqueued.append)

    @property
    def view(self):
        return self.pollers.get_observed_state(KEY, self.head)

    def get_node(self, pod):
        return self.view.state and self.view.state.nodes.get(pod)

    def start_polling(self, port, poll_request=ACTIVE_POLLING, **head):
        self.cluster, self.head = add_head(self.cache, IP, port, **head)
        self.set_poll_request(poll_request)

    def set_poll_request(self, poll_request):
        self.pollers.poll_head(self.cluster, self.head, poll_request)

    async def poll_until_observed(self, gcs, poll_request=ACTIVE_POLLING, **head):
        self.start_polling(gcs.port, poll_request, **head)
        await wait_until_async(lambda: self.view.state and self.view.drivers)

    async def wait_for_polls(self, count):
        """Wait for the results of `count` polls that all start after this call."""
        for _ in range(count):
            since = time.time()
            await wait_until_async(lambda since=since: self.view.observed_at > since)

    async def drain_node(self, pod, deadline=None, **fields):
        action = DrainNode(
            cause=Cause("Idle", "it is idle"), backoff_key=pod, node=self.get_node(pod), deadline=deadline, **fields
        )
        await self.pollers.drain_node(KEY, action)


@pytest.fixture(autouse=True)
def short_poll_periods(monkeypatch):
    for name, period in ("IDLE", 0.05), ("READ_ONLY", 0.05), ("BACKGROUND", 0.3):
        monkeypatch.setattr(poll_rate, name, getattr(poll_rate, name)._replace(period=period))


@pytest.fixture
async def poller():
    before = asyncio.all_tasks()
    poller = PollerFixture()
    yield poller
    await poller.pollers.close()
    await poller.connections.close()
    assert asyncio.all_tasks() - before <= {asyncio.current_task()}


@pytest.fixture
def gcs():
    with StubGcs(IP, 0, head="demo-head") as stub:
        yield stub
    assert not stub.crashed


def find_free_port():
    with socket.socket() as unused:
        unused.bind((IP, 0))
        return unused.getsockname()[1]


async def test_observed_state_tracks_nodes_demand_drivers_and_actors(poller, gcs):
    gcs.add_node("old", idle=100)
    await poller.poll_until_observed(gcs)
    assert poller.get_node("old").idle_seconds >= 100
    assert poller.view.actors is None

    new = gcs.add_node("new", {"CPU": 2})
    gcs.set_actors("new", restartable=1, unrestartable=2)
    gcs.set_drivers("old")
    gcs.set_demand({build_shape(CPU=1): 7}, gangs=[build_gang("PACK", build_shape(GPU=1))])
    poller.set_poll_request(PollRequest(poll_rate="scaling", actors=True))
    await wait_until_async(lambda: poller.view.actors and poller.view.drivers.ips and poller.view.state.demand)

    assert poller.view.actors == {new.id: ActorCounts(restartable=1, unrestartable=2)}
    assert poller.view.drivers.ips == {gcs.nodes["old"].ip}
    assert poller.view.state.demand.pending_count == 8
    assert list(poller.view.joined_at) == ["new"]


async def test_cluster_is_enqueued_only_when_its_state_changes(poller, gcs):
    gcs.add_node("worker", {"CPU": 4})
    await poller.poll_until_observed(gcs)
    poller.enqueued.clear()
    idle = poller.get_node("worker").idle_seconds
    await poller.wait_for_polls(4)
    assert poller.get_node("worker").idle_seconds > idle
    assert not poller.enqueued

    for change in (
        lambda: gcs.set_busy("worker"),
        lambda: gcs.set_demand({build_shape(CPU=1): 1}),
        lambda: gcs.kill("worker"),
    ):
        change()
        await poller.wait_for_polls(2)
        assert poller.enqueued == [KEY]
        poller.enqueued.clear()


@pytest.mark.parametrize("deadline", [None, 2e9])
async def test_drain_is_rejected_when_a_driver_started_after_the_last_poll(poller, gcs, deadline):
    gcs.add_node("worker", idle=100)
    await poller.poll_until_observed(gcs)
    gcs.set_drivers("worker")
    with pytest.raises(RejectedError, match="driver"):
        await poller.drain_node("worker", deadline)
    assert not gcs.drains


async def test_actors_that_are_being_created_are_counted(poller, gcs):
    node = gcs.add_node("worker", {"CPU": 2})
    gcs.set_actors("worker", restartable=1)
    node.starting_actor_count = 2
    await poller.poll_until_observed(gcs)
    poller.set_poll_request(PollRequest(poll_rate="scaling", actors=True))
    await wait_until_async(lambda: poller.view.actors == {node.id: ActorCounts(restartable=1, starting=2)})


async def test_drain_for_cost_is_rejected_when_an_actor_started_after_the_last_poll(poller, gcs):
    gcs.add_node("worker", {"CPU": 1})
    await poller.poll_until_observed(gcs)
    gcs.set_actors("worker", restartable=1)
    with pytest.raises(RejectedError, match="actor"):
        await poller.drain_node("worker", 2e9, unless_user_actors=True)
    assert not gcs.drains


async def test_idle_drain_is_rejected_when_drivers_cannot_be_listed(poller, gcs):
    gcs.add_node("worker", idle=100)
    await poller.poll_until_observed(gcs)
    gcs.set_malformed_reply(method="GetAllJobInfo")
    with pytest.raises(RejectedError, match="cannot be listed"):
        await poller.drain_node("worker")
    await poller.wait_for_polls(1)
    assert poller.view.state and poller.view.drivers_error and not gcs.drains
    gcs.clear_faults()
    await wait_until_async(lambda: not poller.view.drivers_error)


async def test_node_stays_alive_when_its_drain_is_rejected(poller, gcs):
    gcs.add_node("worker", idle=100)
    await poller.poll_until_observed(gcs)
    gcs.set_busy("worker")
    with pytest.raises(RejectedError, match="no longer idle"):
        await poller.drain_node("worker")
    assert poller.get_node("worker").state != "DEAD"


async def test_drain_is_rejected_when_the_pod_has_a_new_node(poller, gcs):
    gcs.add_node("worker", idle=100)
    await poller.poll_until_observed(gcs)
    action = DrainNode(cause=Cause("Idle", ""), backoff_key="worker", node=poller.get_node("worker"))
    gcs.add_node("worker")
    await poller.wait_for_polls(2)
    with pytest.raises(RejectedError, match="no longer the one"):
        await poller.pollers.drain_node(KEY, action)


@pytest.mark.parametrize(("deadline", "expected_state"), [(None, "DEAD"), (2e9, "DRAINING")])
async def test_in_flight_poll_does_not_overwrite_a_drain(poller, gcs, deadline, expected_state):
    gcs.add_node("worker", idle=100)
    if deadline:
        gcs.set_busy("worker")
    await poller.poll_until_observed(gcs)
    gcs.block_calls(STATE)
    call_count = gcs.calls[STATE]
    await wait_until_async(lambda: gcs.calls[STATE] > call_count)
    await poller.drain_node("worker", deadline)
    assert poller.get_node("worker").state == expected_state
    assert [(drain.pod, drain.deadline, drain.message) for drain in gcs.drains] == [("worker", deadline, "it is idle")]

    states, observed_at = set(), poller.view.observed_at
    poller.pollers._pollers[KEY]._enqueue = lambda: states.add(poller.get_node("worker").state)
    gcs.clear_faults()
    await wait_until_async(lambda: poller.view.observed_at > observed_at)
    assert states | {poller.get_node("worker").state} == {expected_state}


async def test_concurrent_drains_share_driver_list_requests(poller, gcs):
    pods = [f"worker-{n}" for n in range(50)]
    for pod in pods:
        gcs.add_node(pod, idle=100)
    await poller.poll_until_observed(gcs)
    await asyncio.gather(*map(poller.drain_node, pods))
    assert {poller.get_node(pod).state for pod in pods} == {"DEAD"}
    assert gcs.calls["GetAllJobInfo"] < 25


async def test_report_is_sent_once_with_the_next_version_and_resent_when_the_gcs_restarts(poller, gcs):
    gcs.report_version = 41
    report = AutoscalingState(starting=(("worker", "cpu", "127.0.0.2", "Pulling"),), launching=(("cpu", 1500),))
    await poller.poll_until_observed(gcs, PollRequest(poll_rate="scaling", report=report))
    await wait_until_async(lambda: gcs.reports)
    await poller.wait_for_polls(8)
    assert (gcs.reports, gcs.report_version) == ([report], 42)

    gcs.restart_process()
    await wait_until_async(lambda: len(gcs.reports) == 2)
    poller.set_poll_request(PollRequest(poll_rate="scaling", report=AutoscalingState()))
    await wait_until_async(lambda: gcs.reports[-1] == AutoscalingState())


async def test_report_gives_a_failure_without_timestamp_the_current_time(poller, gcs):
    started_at, report = int(time.time()), AutoscalingState(failed=(("a", "no quota", 1000.0), ("b", "too big", 0.0)))
    await poller.poll_until_observed(gcs, PollRequest(poll_rate="scaling", report=report))
    earlier, current = (await wait_until_async(lambda: gcs.reports))[0].failed
    assert earlier[2] == 1000
    assert current[2] >= started_at


@pytest.mark.parametrize("rate", ["scaling", "background"])
async def test_stored_cluster_config_is_deleted_once(poller, gcs, rate, monkeypatch):
    monkeypatch.setattr(poll_rate, "BACKGROUND", poll_rate.BACKGROUND._replace(period=0.05))
    gcs.values[key := (b"__autoscaler", b"__autoscaler_cluster_config")] = b"config"
    await poller.poll_until_observed(gcs, PollRequest(poll_rate=rate, report=AutoscalingState(), deletes_config=True))
    await poller.wait_for_polls(4)
    assert key not in gcs.values
    assert (gcs.calls["InternalKVDel"], gcs.reports) == (1, [AutoscalingState()])


async def test_driver_message_is_published_once_and_without_the_token(poller, gcs):
    gcs.token = "0123456789abcdef"
    add_secret(poller.cache, "token", {"auth_token": gcs.token.encode()})
    messages = (DriverMessage(key="crash", text=f"a pod printed\n{gcs.token}"),)
    poll_request = PollRequest(poll_rate="scaling", report=AutoscalingState(), messages=messages)
    await poller.poll_until_observed(gcs, poll_request, env=build_token_env("token"))
    await wait_until_async(lambda: gcs.driver_lines)
    await poller.wait_for_polls(4)
    assert (gcs.driver_lines, gcs.crashed) == ([f"Warning: a pod printed {MASK}"], False)


async def test_read_only_polling_never_writes(poller, gcs):
    writes = {"report": AutoscalingState(), "messages": (DriverMessage(key="a", text="a"),), "deletes_config": True}
    await poller.poll_until_observed(gcs, PollRequest(poll_rate="read-only", **writes))
    await poller.wait_for_polls(3)
    assert set(gcs.calls) == {"GetClusterId", STATE, "GetAllJobInfo"}


async def test_background_polling_reconnects_for_each_poll_and_drains_immediately(poller, gcs):
    gcs.add_node("worker", idle=100)
    await poller.poll_until_observed(gcs, PollRequest(poll_rate="background"))
    await poller.wait_for_polls(1)
    assert gcs.calls["GetClusterId"] >= 2
    await poller.drain_node("worker")
    assert poller.get_node("worker").state == "DEAD"


async def test_background_wait_is_interrupted_when_polling_becomes_active(poller, gcs, monkeypatch):
    monkeypatch.setattr(poll_rate, "BACKGROUND", poll_rate.BACKGROUND._replace(period=3600))
    poller.start_polling(gcs.port, PollRequest(poll_rate="background"))
    await asyncio.sleep(0.1)
    assert not gcs.calls
    poller.set_poll_request(ACTIVE_POLLING)
    await wait_until_async(lambda: poller.view.state)


async def test_poller_connects_when_the_head_starts_late(poller):
    port = find_free_port()
    poller.start_polling(port)
    await wait_until_async(lambda: "not listening" in poller.view.error)
    with StubGcs(IP, port, head="demo-head"):
        await wait_until_async(lambda: poller.view.state)
        assert (poller.view.error, poller.view.error_since) == ("", 0)


@pytest.mark.parametrize(
    ("fault", "expected_error"),
    [
        (lambda gcs: gcs.block_calls(), "did not respond before the timeout"),
        (lambda gcs: gcs.set_malformed_reply(), "cannot be decoded"),
        (lambda gcs: gcs.set_malformed_reply(b"", STATE), "node"),
    ],
)
async def test_faulty_head_has_no_state_does_not_delay_other_heads_and_recovers(
    poller, gcs, monkeypatch, fault, expected_error
):
    with StubGcs(IP, 0, head="other-head") as other:
        cluster, head = add_head(poller.cache, IP, other.port, name="other")
        poller.pollers.poll_head(cluster, head, ACTIVE_POLLING)
        await poller.poll_until_observed(gcs)
        monkeypatch.setattr(gcs_module, "TIMEOUT_SECONDS", 0.5)
        fault(gcs)
        await wait_until_async(lambda: expected_error in poller.view.error)
        assert (poller.view.state, poller.view.drivers) == (None, None)
        other.set_demand({build_shape(CPU=1): 1})
        await wait_until_async(
            lambda: (state := poller.pollers.get_observed_state(cluster.metadata.key, head).state) and state.demand
        )
        monkeypatch.undo()
        gcs.clear_faults()
        await wait_until_async(lambda: poller.view.state and poller.view.drivers)


@pytest.mark.parametrize(("expected_head", "actual_head"), [("demo-head", "other-head"), ("demo-head", ""), ("", "")])
async def test_poller_neither_reads_nor_writes_when_another_cluster_has_the_address(
    poller, gcs, expected_head, actual_head
):
    gcs.restart_process(expected_head)
    gcs.add_node("worker", idle=100)
    await poller.poll_until_observed(gcs)
    action = DrainNode(cause=Cause("Idle", ""), backoff_key="worker", node=poller.get_node("worker"))
    gcs.restart_process(actual_head)
    await wait_until_async(lambda: "Another Ray cluster" in poller.view.error)
    poller.set_poll_request(PollRequest(poll_rate="scaling", report=AutoscalingState()))
    call_count = gcs.calls[STATE]
    await wait_until_async(lambda: gcs.calls[STATE] > call_count + 2)
    with pytest.raises(RejectedError, match="Another Ray cluster"):
        await poller.pollers.drain_node(KEY, action)
    assert (poller.view.state, gcs.reports, gcs.drains) == (None, [], [])


async def test_observed_state_is_reset_when_the_container_restarts_or_polling_stops(poller, gcs):
    await poller.poll_until_observed(gcs)
    before, poller.head = poller.head, replace(poller.head, ray=ContainerStatus(restart_count=1))
    assert poller.view == ObservedRayState()
    poller.set_poll_request(ACTIVE_POLLING)
    await wait_until_async(lambda: poller.view.state)
    assert poller.pollers.get_observed_state(KEY, before) == ObservedRayState()
    poller.pollers.stop_polling(KEY)
    assert poller.view == ObservedRayState()


async def test_polling_fails_with_a_wrong_token_until_the_secret_is_fixed(poller, gcs):
    gcs.token = "right"
    add_secret(poller.cache, "demo", {"auth_token": b"wrong"})
    poller.start_polling(gcs.port, env=build_token_env("demo"))
    await wait_until_async(lambda: "did not accept" in poller.view.error)
    add_secret(poller.cache, "demo", {"auth_token": b"right\n"})
    await wait_until_async(lambda: poller.view.state)


def issue_certificates(authority_name):
    """Return the PEM of a CA certificate, and of a certificate that it signed and its key."""
    ca_key, key = (
        x509.derive_private_key(f"{authority_name} {holder}".encode().ljust(32)) for holder in ("ca", "node")
    )
    authority = x509.CertificateAuthority(authority_name, ca_key, time.time(), time.time() + 3600)
    return authority.issue_root_certificate(), authority.issue_certificate("head", key, ["localhost"]), key


@pytest.mark.parametrize("refused_by", ["operator", "head"])
async def test_mutual_tls_fails_with_an_untrusted_certificate_until_the_secret_is_fixed(poller, refused_by):
    def store_secret(*material):
        add_secret(
            poller.cache, "ray-head-secret-demo", dict(zip(("ca.crt", "tls.crt", "tls.key"), material, strict=True))
        )

    trusted, untrusted = issue_certificates("trusted"), issue_certificates("untrusted")
    store_secret(*(untrusted[:1] + trusted[1:] if refused_by == "operator" else trusted[:1] + untrusted[1:]))
    add_secret(poller.cache, "demo", {"auth_token": b"at start"})
    with StubGcs(IP, 0, head="demo-head", token="at start", tls=trusted) as gcs:
        poller.start_polling(gcs.port, env=build_token_env("demo"), annotations={tls.ISSUED_FOR: IP})
        await wait_until_async(lambda: poller.view.error)
        assert not gcs.calls
        store_secret(*trusted)
        add_secret(poller.cache, "demo", {"auth_token": b"for the next head"})
        await wait_until_async(lambda: poller.view.state)


async def test_demand_is_polled_when_the_driver_list_request_hangs(poller, gcs, monkeypatch):
    await poller.poll_until_observed(gcs)
    monkeypatch.setattr(gcs_module, "TIMEOUT_SECONDS", 3600)
    gcs.block_calls("GetAllJobInfo")
    call_count = gcs.calls["GetAllJobInfo"]
    await wait_until_async(lambda: gcs.calls["GetAllJobInfo"] > call_count)
    gcs.set_demand({build_shape(CPU=1): 1})
    await wait_until_async(lambda: poller.view.state.demand)


async def test_poller_ignores_proxy_environment_variables(poller, gcs, monkeypatch):
    for name in "grpc_proxy", "https_proxy", "http_proxy":
        monkeypatch.setenv(name, f"http://{IP}:{find_free_port()}")
    for name in "no_proxy", "no_grpc_proxy":
        monkeypatch.delenv(name, raising=False)
    await poller.poll_until_observed(gcs)
    assert poller.get_node("demo-head")


def test_rate_limiter_bounds_cpu_per_rate_and_slows_only_the_expensive_head():
    limiter = poll_rate.PollRateLimiter()
    for _ in range(1000):
        limiter.switch_rate(None, poll_rate.IDLE)
    limiter.switch_rate(None, poll_rate.BUSY)
    limiter.switch_rate(None, poll_rate.BUSY)
    cost = poll_rate.CALL_CPU_SECONDS
    assert 1000 * cost / limiter.compute_period(poll_rate.IDLE, cost) == pytest.approx(poll_rate.IDLE.cpu_limit)
    assert (
        limiter.compute_period(poll_rate.BUSY, cost)
        == poll_rate.BUSY.period
        < limiter.compute_period(poll_rate.BUSY, 100 * cost)
    )


def test_pollers_module_does_not_import_grpc():
    program = "import sys, rayward.heads.pollers; sys.exit(any('grpc' in m or 'protobuf' in m for m in sys.modules))"
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0


async def test_jobs_and_serve_replicas_are_listed_only_on_request(poller, gcs):
    async def wait_for_work(expected):
        await wait_until_async(lambda: (poller.view.driverless_work and poller.view.driverless_work.exists) is expected)

    await poller.poll_until_observed(gcs)
    assert not gcs.calls["ListNamedActors"]
    gcs.actor_names = {"SUPERVISOR_ACTOR_RAY_NAMESPACE": ["_ray_internal_job_actor_train"]}
    poller.set_poll_request(replace(ACTIVE_POLLING, driverless_work=True))
    await wait_for_work(True)
    gcs.actor_names = {"user": ["cache"]}
    await wait_for_work(False)
    gcs.actor_names = {"serve": ["SERVE_CONTROLLER_ACTOR", "SERVE_REPLICA::app#Model#a1"]}
    await wait_for_work(True)
    gcs.set_malformed_reply(method="ListNamedActors")
    await wait_for_work(None)


async def test_rarely_polled_head_reports_new_driver_at_once(poller, gcs, monkeypatch):
    monkeypatch.setattr(poll_rate, "IDLE", poll_rate.IDLE._replace(period=3600))
    await poller.poll_until_observed(gcs)
    await wait_until_async(lambda: gcs.calls["PollJobEvents"])
    gcs.set_drivers(gcs.head)
    gcs.set_demand({build_shape(CPU=1): 1})
    await wait_until_async(lambda: poller.view.state.demand.shapes and poller.view.drivers.ips)
    assert (gcs.calls["PollJobEvents"], gcs.crashed) == (1, False)


async def test_rarely_polled_head_is_polled_at_once_when_job_is_submitted(poller, gcs, monkeypatch):
    monkeypatch.setattr(poll_rate, "IDLE", poll_rate.IDLE._replace(period=3600))
    await poller.poll_until_observed(gcs)
    poller.pollers.expect_demand(KEY)
    await poller.wait_for_polls(2)
    gcs.set_demand({build_shape(CPU=1): 1})
    await wait_until_async(lambda: poller.view.state.demand.shapes)


async def test_often_polled_head_gets_no_subscription(poller, gcs):
    await poller.poll_until_observed(gcs)
    await poller.wait_for_polls(3)
    assert gcs.calls["PollJobEvents"] == 0
