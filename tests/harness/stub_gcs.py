"""A stub of a head's GCS, for tests that run no Ray.

    with StubGcs("127.1.0.1", head="demo-head-x7k2p") as gcs:
        gcs.add_node("demo-cpu-worker-a1b2c", {"CPU": 2}, idle=120)
        gcs.set_demand({build_shape(CPU=1): 10})
        ...
        assert [drain.pod for drain in gcs.drains] == ["demo-cpu-worker-a1b2c"]

All public methods are synchronous and thread-safe.
"""

import asyncio
import hashlib
import itertools
import json
import threading
import time
from collections import Counter
from dataclasses import dataclass, field

import grpc

from rayward.core.ray.state import AutoscalingState, GangRequest, LabelConstraint, ResourceShape
from rayward.rayclient import gcs_decoding, protobufs
from rayward.rayclient.gcs_encoding import encode_counts, encode_gang
from rayward.rayclient.protobufs import wire
from tests.harness.server_thread import run_on_server_thread

_serial = itertools.count()


def build_shape(*selectors, **resources):
    """Build a ResourceShape. `selectors` are a label selector and its fallbacks, as `{"zone": "a"}, {"zone": "!b"}`."""
    rules = tuple(
        tuple(
            LabelConstraint(key, frozenset([value.lstrip("!")]), value[0] == "!")
            for key, value in sorted(selector.items())
        )
        for selector in selectors
    )
    return ResourceShape(tuple(sorted((name, float(amount)) for name, amount in resources.items())), rules)


def build_gang(strategy, *bundles):
    return GangRequest(id=_generate_id().hex()[:36], strategy=strategy, options=(bundles,))


def encode_state(state):
    """Encode the ClusterResourceState `state` as a GCS reply. This is the inverse of `decode_state`."""
    return _encode_state_reply(
        map(_encode_node, state.nodes.values()), state.demand.shapes, state.demand.gangs, state.demand.requested
    )


@dataclass
class StubNode:
    id: bytes
    pod: str
    ip: str
    total: dict
    available: dict
    labels: dict
    state: str = "IDLE"
    idle_since: float = 0.0
    placement_groups: frozenset = frozenset()
    restart_limits: list = field(default_factory=list)
    starting_actor_count: int = 0

    @property
    def idle_seconds(self):
        return time.time() - self.idle_since if self.state == "IDLE" else 0


@dataclass(frozen=True)
class DrainRecord:
    pod: str
    deadline: float | None
    """None for an idle drain."""
    message: str
    accepted: bool


class StubGcs:
    """A server that listens from its creation until `close`. It starts with one node, of the head pod named `head`.

    Like Ray, it requires `token` if one is set and otherwise rejects any token. `tls` enables mutual TLS, and holds
    a CA certificate, a certificate and its key, in PEM. Port 0 selects a free port.
    """

    def __init__(self, ip, port=6379, *, head="", head_resources=None, token="", tls=None):
        self.ip, self.token, self.head = ip, token, head
        self.drains = []
        self.reports = []
        """Each reported AutoscalingState, except those dropped for an outdated version."""
        self.values = {
            (b"cluster", b"CLUSTER_METADATA"): b'{"ray_version": "2.61.0"}',
            (b"__autoscaler", b"__autoscaler_v2_enabled"): b"1",
        }
        """The key-value store, by namespace and key."""
        self.driver_lines = []
        """Each line that a driver of Ray 2.61 would print."""
        self.subscriber_ids = set()
        self._publications = []
        self._job_event_count, self._job_cursors, self._job_waiters = 0, {}, []
        self.calls = Counter()
        """Call counts by method name."""
        self.crashed = False
        """Whether a request was received that would abort a real GCS."""
        self._head_resources = {**(head_resources or {}), "node:__internal_head__": 1}
        self._lock = threading.RLock()
        self.restart_process()
        self.port = run_on_server_thread(self._start_server(port, tls))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        run_on_server_thread(self._server.stop(None))

    def restart_process(self, head=None):
        """Reset to a new Ray cluster at the same address, with only a head node."""
        with self._lock:
            self.head = self.head if head is None else head
            self.cluster_id = _generate_id()
            self.report_version = 0
            self.nodes = {}
            """The latest StubNode of each pod."""
            self._replaced = []
            self._shapes, self._gangs, self._requested = {}, (), {}
            self._drivers, self._driver_end_times = [], []
            self.actor_names = {}
            """The names of the named actors, by Ray namespace."""
            self._faults = {}
            self.add_node(self.head, self._head_resources, ip=self.ip)

    def add_node(self, pod, resources=None, *, ip="", labels=None, idle=0.0):
        """Add a node for `pod` that has been idle for `idle` seconds. Mark the pod's previous node as dead."""
        total = dict({"CPU": 1} if resources is None else resources)
        serial = next(_serial)
        ip = ip or f"127.200.{serial // 250 % 250}.{serial % 250 + 1}"
        with self._lock:
            if pod in self.nodes:
                self.kill(pod)
                self._replaced.append(self.nodes[pod])
            self.nodes[pod] = StubNode(
                _generate_id(), pod, ip, total, dict(total), labels or {}, idle_since=time.time() - idle
            )
            return self.nodes[pod]

    def kill(self, pod):
        with self._lock:
            node = self.nodes[pod]
            node.state, node.restart_limits = "DEAD", []

    def set_busy(self, pod, used=None, *, placement_groups=()):
        """Mark the resources `used` as in use, by default all CPUs and GPUs. Objects use object_store_memory."""
        with self._lock:
            node = self.nodes[pod]
            used = {name: node.total.get(name, 0) for name in ("CPU", "GPU")} if used is None else used
            node.available = {
                name: remaining for name in node.total if (remaining := node.total[name] - used.get(name, 0)) > 0
            }
            node.placement_groups = frozenset(placement_groups)
            node.state = "RUNNING" if node.state == "IDLE" else node.state

    def set_idle(self, pod, seconds=0.0):
        """Mark the node of `pod` as idle for `seconds`. A draining node exits."""
        with self._lock:
            node = self.nodes[pod]
            node.available, node.placement_groups, node.restart_limits = dict(node.total), frozenset(), []
            node.state = "DEAD" if node.state in ("DRAINING", "DEAD") else "IDLE"
            node.idle_since = time.time() - seconds

    def set_actors(self, pod, *, restartable=0, unrestartable=0, used=None):
        with self._lock:
            self.set_busy(pod, used)
            self.nodes[pod].restart_limits = [-1] * restartable + [0] * unrestartable

    def set_demand(self, shapes=None, *, gangs=(), requested=None):
        """Replace all demand. `shapes` and `requested` map each ResourceShape to a count."""
        with self._lock:
            self._shapes, self._gangs, self._requested = dict(shapes or {}), tuple(gangs), dict(requested or {})

    def set_drivers(self, *pods):
        """Run one driver on the node of each of `pods`, and end all others. As in Ray, the nodes stay idle."""
        with self._lock:
            ips = [self.nodes[pod].ip for pod in pods]
            self._driver_end_times += [time.time() for ip in self._drivers if ip not in ips]
            self._drivers = ips
            self._job_event_count += 1
            while self._job_waiters:
                waiter = self._job_waiters.pop()
                waiter.get_loop().call_soon_threadsafe(lambda waiter=waiter: waiter.done() or waiter.set_result(None))

    def publish_output(self, ip, pid, *lines, job_id="01000000"):
        """Publish `lines` as the log monitor of Ray 2.61 does for the standard output of process `pid`."""
        with self._lock:
            batch = wire.LogBatch(ip=ip, pid=str(pid), job_id=job_id, lines=lines)
            sequence_id = len(self._publications) + 1
            self._publications.append(wire.Publication(channel=7, batch_2_57=batch, sequence_14=sequence_id))

    def block_calls(self, method=""):
        """Block calls to `method`, or to all methods, until `clear_faults`."""
        self._faults[method] = None

    def set_malformed_reply(self, reply=b"\xff\xfe not protobuf", method=""):
        self._faults[method] = reply

    def clear_faults(self):
        self._faults = {}

    async def _start_server(self, port, tls):
        responders = {
            protobufs.GET_CLUSTER_ID: lambda _: wire.ClusterIdReply(cluster_id=self.cluster_id).SerializeToString(),
            protobufs.GET_STATE: self._get_state,
            protobufs.GET_STATUS: self._get_status,
            protobufs.GET_JOBS: self._get_jobs,
            protobufs.GET_ACTORS: self._get_actors,
            protobufs.GET_NAMED_ACTORS: self._get_named_actors,
            protobufs.REPORT_STATE: self._report_state,
            protobufs.GET_KEY: self._get_key,
            protobufs.DELETE_KEY: self._delete_key,
            protobufs.PUBLISH: self._publish_logs,
            protobufs.PUBLISH.replace("GcsPublish", "GcsSubscriberCommandBatch"): self._run_commands,
            protobufs.PUBLISH.replace("GcsPublish", "GcsSubscriberPoll"): self._poll_publications,
            protobufs.DRAIN_NODE: self._drain_node,
        }
        self._server = grpc.aio.server(options=[("grpc.so_reuseport", 0)])
        for path, responder in responders.items():
            _, service, method = path.split("/")
            handler = grpc.unary_unary_rpc_method_handler(self._build_handler(method, responder))
            self._server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(service, {method: handler})])
        job_handlers = {
            "GcsSubscriberCommandBatch": grpc.unary_unary_rpc_method_handler(self._subscribe_to_jobs),
            "GcsSubscriberPoll": grpc.unary_unary_rpc_method_handler(self._poll_job_events),
        }
        self._server.add_generic_rpc_handlers(
            [grpc.method_handlers_generic_handler("ray.rpc.ControlPlanePubSubGcsService", job_handlers)]
        )
        if tls:
            authority, certificate, key = tls
            credentials = grpc.ssl_server_credentials([(key, certificate)], authority, require_client_auth=True)
            port = self._server.add_secure_port(f"{self.ip}:{port}", credentials)
        else:
            port = self._server.add_insecure_port(f"{self.ip}:{port}")
        await self._server.start()
        return port

    def _build_handler(self, method, responder):
        async def handle_call(request, context):
            metadata = dict(context.invocation_metadata())
            if metadata.get("authorization") != (f"Bearer {self.token}" if self.token else None):
                await context.abort(grpc.StatusCode.UNAUTHENTICATED, "InvalidAuthToken")
            if metadata.get("ray_cluster_id", self.cluster_id.hex()) != self.cluster_id.hex():
                await context.abort(grpc.StatusCode.UNAUTHENTICATED, "WrongClusterID")
            with self._lock:  # The reply is computed first, so that a blocked call returns stale state.
                reply = responder(request)
                self.calls[method] += 1
            while (fault := self._faults.get(method, self._faults.get("", reply))) is None:  # noqa: ASYNC110
                await asyncio.sleep(0.01)
            return fault

        return handle_call

    def _get_state(self, request):
        self.crashed |= bool(request)
        nodes = map(_encode_node, [*self.nodes.values(), *self._replaced])
        return _encode_state_reply(nodes, self._shapes, self._gangs, self._requested)

    def _get_status(self, _):
        return wire.StatusReply(report=wire.Report(version=self.report_version)).SerializeToString()

    def _get_jobs(self, _):
        jobs = [wire.Job(driver_ip=self.ip, config=wire.JobConfig(namespace="_ray_internal_dashboard"))]
        jobs += [wire.Job(driver_address=wire.Address(ip=ip)) for ip in self._drivers]
        jobs += [wire.Job(is_dead=True, end_ms=int(end_time * 1000)) for end_time in self._driver_end_times]
        return wire.JobsReply(jobs=jobs).SerializeToString()

    def _get_actors(self, request):
        state = wire.ActorsRequest.FromString(request).filter.state
        actors = [
            wire.Actor(state=protobufs.ACTOR_ALIVE, max_restarts=limit, address=wire.Address(node_id=node.id))
            for node in self.nodes.values()
            for limit in node.restart_limits
        ]
        actors += [
            wire.Actor(state=protobufs.ACTOR_PENDING_CREATION, address=wire.Address(node_id=node.id))
            for node in self.nodes.values()
            for _ in range(node.starting_actor_count)
        ]
        return wire.ActorsReply(actors=[actor for actor in actors if actor.state == state]).SerializeToString()

    def _get_named_actors(self, request):
        names = self.actor_names.get(wire.NamedActorsRequest.FromString(request).namespace, ())
        return wire.NamedActorsReply(actors=[wire.NamedActor(name=name) for name in names]).SerializeToString()

    def _report_state(self, request):
        report = wire.ReportRequest.FromString(request).report
        if report.version >= self.report_version:
            self.report_version = report.version
            self.reports.append(_decode_report(report))
        return b""

    def _get_key(self, request):
        key = wire.KeyRequest.FromString(request)
        return wire.ValueReply(value=self.values.get((key.namespace, key.key), b"")).SerializeToString()

    def _delete_key(self, request):
        key = wire.KeyRequest.FromString(request)
        self.values.pop((key.namespace, key.key), None)
        return b""

    def _publish_logs(self, request):
        for publication in wire.PublishRequest.FromString(request).publications:
            self.crashed |= publication.channel != 7
            self.driver_lines += [json.loads(line)["message"] for line in publication.batch_2_57.lines]
        return b""

    def _run_commands(self, request):
        batch = wire.CommandRequest.FromString(request)
        for command in batch.commands:
            self.crashed |= command.channel != 7 or len(batch.subscriber_id) != 28
            update = self.subscriber_ids.add if command.HasField("subscribe") else self.subscriber_ids.discard
            update(batch.subscriber_id)
        return b""

    def _poll_publications(self, request):
        """Unlike Ray, respond at once if there is no message."""
        poll = wire.PollRequest.FromString(request)
        publications = self._publications[poll.sequence_id :] if poll.subscriber_id in self.subscriber_ids else []
        return wire.PollReply(publications=publications, publisher_id=self.cluster_id).SerializeToString()

    async def _subscribe_to_jobs(self, request, _):
        batch = wire.CommandRequest.FromString(request)
        with self._lock:
            self.crashed |= [command.channel for command in batch.commands] != [3] or len(batch.subscriber_id) != 28
            self._job_cursors.setdefault(batch.subscriber_id, self._job_event_count)
        return b""

    async def _poll_job_events(self, request, _):
        """As Ray does, wait for an event that follows both the subscription and the acknowledged sequence ID."""
        poll, waiter = wire.PollRequest.FromString(request), asyncio.get_running_loop().create_future()
        with self._lock:
            self.calls["PollJobEvents"] += 1
            if self._job_event_count > max(self._job_cursors[poll.subscriber_id], poll.sequence_id):
                waiter.set_result(None)
            else:
                self._job_waiters.append(waiter)
        await waiter
        publication = wire.Publication(channel=3, sequence_14=self._job_event_count)
        return wire.PollReply(publications=[publication], publisher_id=self.cluster_id).SerializeToString()

    def _drain_node(self, request):
        drain = wire.DrainRequest.FromString(request)
        node = next((node for node in self.nodes.values() if node.id == drain.node_id), None)
        only_if_idle = drain.reason == protobufs.DRAIN_IDLE
        busy = node is not None and node.state in ("RUNNING", "DRAINING")
        accepted = not (busy and only_if_idle)
        if node and accepted:
            node.state = "DRAINING" if busy else "DEAD"
        deadline = None if only_if_idle else drain.deadline_ms / 1000
        self.drains.append(DrainRecord(node.pod if node else "", deadline, drain.message, accepted))
        rejection = "" if accepted else "The node to be idle terminated is no longer idle."
        return wire.DrainReply(accepted=accepted, rejection=rejection).SerializeToString()


def _generate_id():
    return hashlib.sha224(str(next(_serial)).encode()).digest()


def _encode_node(node):
    status = getattr(protobufs, f"NODE_{node.state}")
    if node.state == "DEAD":
        return wire.Node(id=node.id, instance_id=node.pod, ip=node.ip, status=status)
    return wire.Node(
        id=node.id,
        instance_id=node.pod,
        ip=node.ip,
        status=status,
        total=node.total,
        available=node.available,
        labels=node.labels,
        dynamic_labels={f"_PG_{group}": "" for group in node.placement_groups},
        idle_ms=int(node.idle_seconds * 1000),
    )


def _encode_state_reply(nodes, shapes, gangs, requested):
    state = wire.State(
        nodes=nodes,
        requests=encode_counts(shapes.items()),
        gangs=map(encode_gang, gangs),
        constraints=[wire.Constraint(requests=encode_counts(requested.items()))] if requested else [],
    )
    return wire.StateReply(state=state).SerializeToString()


def _decode_report(report):
    as_demand = wire.State(
        requests=[wire.CountedRequest(request=request, count=1) for request in report.infeasible],
        gangs=report.infeasible_gangs,
        constraints=report.infeasible_constraints,
    )
    infeasible = gcs_decoding.decode_state(wire.StateReply(state=as_demand).SerializeToString()).demand
    launching = Counter()
    for launch in report.launching:
        launching[launch.group] += launch.count
    return AutoscalingState(
        starting=tuple(
            (instance.instance_id, instance.group, instance.ip, instance.details) for instance in report.starting
        ),
        launching=tuple(launching.items()),
        failed=tuple((instance.group, instance.reason, instance.failed_at) for instance in report.failed),
        infeasible=tuple(infeasible.shapes),
        infeasible_gangs=infeasible.gangs,
        infeasible_requested=tuple(infeasible.requested.items()),
    )
