"""The service simulator with a model of Serve and the gateway. It checks the invariants at every write."""

import contextlib
import itertools
from typing import override

import msgspec
from msgspec.structs import replace

from rayward.api import kinds, well_known
from rayward.api.meta import ObjectMeta, OwnerReference
from rayward.api.pod import HeadRuntimeConfig, Pod
from rayward.core import conditions
from rayward.core.plan import Create, Delete
from rayward.core.random_source import RandomSource
from rayward.core.ray.serve import DeployApplications, ServeState
from rayward.core.settings import Settings
from rayward.rayclient import serve
from rayward.rayclient.errors import NotFoundError
from rayward.simulator import service
from rayward.simulator.reconciler import ActionRejectedError
from rayward.simulator.store import ObjectStore
from tests.core.service.manifests import build_cluster_spec, build_ray_service
from tests.core.simulation import KilledError, StoreAccessors
from tests.harness.stub_serve import FakeServeController

START_TIME = 1_800_000_000.0


class FakeDashboard:
    def __init__(self, model):
        self.model = model

    async def request_as(self, kind, method, path):
        if path.startswith("/api/serve"):
            return msgspec.convert(self.model.get_details(), kind)
        if (job := self.model.jobs.get(path.rpartition("/")[2])) is None:
            raise NotFoundError("no such job", 404)
        return msgspec.convert(job, kind)

    async def request(self, method, path, body):
        self.model.submit_job(body)


def _run_coroutine(coroutine):
    try:
        coroutine.send(None)
    except StopIteration as stop:
        return stop.value


class ServiceSimulator(StoreAccessors, service.ServiceSimulator):
    def __init__(self, settings=None, **fields):
        manifest = build_ray_service(**fields)
        super().__init__(ObjectStore("team", START_TIME), manifest["metadata"]["name"], settings or Settings())
        self.store.create(self.kind, manifest | {"metadata": manifest["metadata"] | {"uid": "service"}})
        self.drain_seconds = 300
        self.serve_controllers, self.poll_requests, self.serve_states = {}, {}, {}
        self.created, self.writes = [], []
        self.heads_start, self.gateway_accepts, self.unreadable, self.unhealthy_proxies = True, True, set(), set()
        self.on_serve_start = lambda model: None
        """Called with the Serve controller of each new head."""
        self.writes_until_killed = None
        self._serial = itertools.count()

    # Changes by users and the environment.

    def edit_spec(self, **spec):
        self.manifest["spec"] |= spec
        self.manifest["metadata"]["generation"] += 1
        return self

    def upgrade_cluster(self, image="b", **spec):
        return self.edit_spec(rayClusterConfig=build_cluster_spec(image), **spec)

    @override
    def restart_operator(self):
        self.poll_requests, self.serve_states = {}, {}
        return super().restart_operator()

    def kill_head(self, cluster):
        self.store.pods.pop(f"{cluster}-head", None)
        self.serve_controllers.pop(cluster, None)
        self.serve_states.pop(cluster, None)
        return self

    def remove(self, cluster):
        self.store.remove(kinds.RAY_CLUSTER, cluster)
        return self.kill_head(cluster)

    @override
    def get_requeue_time(self):
        """Return the plan's requeue time, or the earlier time at which a drain job can finish."""
        assert self.plan.requeue_at is None or self.plan.requeue_at > self.now
        job_times = [job["not_before"] for model in self.serve_controllers.values() for job in model.jobs.values()]
        return min((time for time in (self.plan.requeue_at, *job_times) if time and time > self.now), default=None)

    @override
    def wait(self, seconds):
        return super().wait(seconds).run_until_stable()

    @override
    def run_step(self):
        """Advance the environment, then reconcile once. Return whether anything changed."""
        before = (len(self.writes), dict(self.serve_states), self.poll_requests, set(self.failures))
        self._advance_environment()
        with contextlib.suppress(KilledError):
            super().run_step()
        return before != (len(self.writes), self.serve_states, self.poll_requests, set(self.failures))

    # Observations.

    @property
    def service(self):
        return self.get_object()

    @property
    def objects(self):
        return {key: manifest for key, manifest in self.store.objects.items() if key[0] != self.kind}

    @property
    def heads(self):
        """The `ray.io/serve` label of each cluster's head."""
        return {pod.metadata.uid: pod.metadata.labels[well_known.SERVE] for pod in self.store.pods.values()}

    @property
    def active(self):
        return self.status.active_service_status.ray_cluster_name

    @property
    def pending(self):
        return self.status.pending_service_status.ray_cluster_name

    @property
    def clusters(self):
        return self.list_names(kinds.RAY_CLUSTER)

    def list_names(self, kind):
        return [name for object_kind, name in self.objects if object_kind == kind]

    def get_cluster(self, name=None):
        return self.objects[kinds.RAY_CLUSTER, name or self.active]

    def get_condition(self, condition_type):
        return conditions.find_condition(self.status.conditions, condition_type)

    def get_status_and_reason(self, condition_type):
        condition = self.get_condition(condition_type)
        return condition and (condition.status, condition.reason)

    def get_traffic(self):
        """Return the percentage of requests that each cluster receives."""
        route = self.objects.get((kinds.HTTP_ROUTE, "shop-httproute"))
        if route:
            backends = route["spec"]["rules"][0]["backendRefs"]
            return {
                backend["name"].removesuffix("-serve-svc"): backend["weight"]
                for backend in backends
                if backend["weight"]
            }
        service = self.objects.get((kinds.SERVICE, "shop-serve-svc"))
        return {service["spec"]["selector"][well_known.CLUSTER]: 100} if service else {}

    # The simulation.

    def _advance_environment(self):
        for name in self.clusters:
            if self.heads_start and name not in self.heads:
                self._start_head(name)
                self.serve_controllers[name] = FakeServeController()
                self.on_serve_start(self.serve_controllers[name])
        for (kind, _), obj in self.objects.items():
            if kind in (kinds.GATEWAY, kinds.HTTP_ROUTE) and self.gateway_accepts:
                generation = obj["metadata"]["generation"]
                types = ("Accepted", "Programmed", "ResolvedRefs")
                status = {
                    "conditions": [
                        {"type": condition_type, "status": "True", "observedGeneration": generation}
                        for condition_type in types
                    ]
                }
                obj["status"] = {**status, "parents": [{"parentRef": {"name": "shop-gateway"}, **status}]}
        self.serve_states = {
            name: self._poll_serve(name, poll_request)
            for name, poll_request in self.poll_requests.items()
            if name in self.serve_controllers
        }
        for model in self.serve_controllers.values():
            model.run_control_loop().finish_jobs(self.now)
        for name, poll_request in self.poll_requests.items():
            if name in self.serve_controllers and self._poll_serve(name, poll_request) != self.serve_states[name]:
                self.writes.append(("Serve state changed", name))

    def _poll_serve(self, name, poll_request):
        if name in self.unreadable:
            return ServeState(error="Ray's dashboard did not answer in time")
        return _run_coroutine(
            serve.fetch_serve_state(FakeDashboard(self.serve_controllers[name]), poll_request.drain_job)
        )

    def _start_head(self, cluster):
        owner = OwnerReference(uid=self.get_cluster(cluster)["metadata"]["uid"], controller=True)
        labels = {well_known.CLUSTER: cluster, well_known.SERVE: "false"}
        metadata = ObjectMeta(name=f"{cluster}-head", uid=cluster, labels=labels, owner_references=(owner,))
        head = HeadRuntimeConfig(image="", container_names=(), env={})
        self.store.pods[metadata.name] = Pod(metadata=metadata, ip="127.0.0.1", phase="Running", ready=True, head=head)

    @override
    def observe_serve(self, cluster_name):
        poll_request, proxy_healthy = self.poll_requests.get(cluster_name), None
        if cluster_name in self.heads and poll_request and poll_request.proxy_port:
            has_routes = self.serve_controllers[cluster_name].has_routes
            proxy_healthy = has_routes and cluster_name not in self.unhealthy_proxies
        return self.serve_states.get(cluster_name), proxy_healthy

    @override
    def build_snapshot(self):
        return replace(super().build_snapshot(), drain_seconds=self.drain_seconds)

    @override
    def create_random_source(self):
        """Return the seeds with which tests/compatibility/format_v1.json was generated."""
        return RandomSource(b"%d" % next(self._serial))

    @override
    def decide_plan(self):
        plan = super().decide_plan()
        self.poll_requests = plan.poll_requests
        return plan

    @override
    def write_status(self, status):
        super().write_status(status)
        self._record_write("status")

    @override
    def apply_action(self, action):
        deletes_cluster = isinstance(action, Delete) and action.kind == kinds.RAY_CLUSTER
        if isinstance(action, Delete):
            assert self.objects[action.kind, action.name]["metadata"]["uid"] == action.uid
        if deletes_cluster:
            is_suspending = self.get_status_and_reason("Suspending") in _SUSPENDING
            is_shutting_down = is_suspending or self.manifest["metadata"].get("deletionTimestamp")
            assert is_shutting_down or action.name not in self.get_traffic(), "deleted a cluster that has traffic"
        super().apply_action(action)
        if deletes_cluster and action.name not in self.clusters:
            self.kill_head(action.name)
        if isinstance(action, Create):
            next(self._serial)
        if isinstance(action, Create) and action.kind == kinds.RAY_CLUSTER:
            self.created.append(action.body["metadata"]["name"])
        self._record_write(action.cause.message)

    @override
    def perform_ray_action(self, action):
        controller = self.serve_controllers[action.cluster]
        if isinstance(action, DeployApplications):
            try:
                controller.put(action.config)
            except ValueError as error:
                raise ActionRejectedError(str(error), 400) from None
        else:
            _run_coroutine(serve.start_drain_job(FakeDashboard(controller), action))

    def _record_write(self, description):
        self.writes.append(description)
        if self.writes_until_killed is not None:
            self.writes_until_killed -= 1
            if self.writes_until_killed <= 0:
                self.writes_until_killed = None
                self.restart_operator()
                raise KilledError


_SUSPENDING = (("True", "SuspendRequested"), ("True", "SuspendInProgress"))
