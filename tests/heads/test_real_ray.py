"""The clients against real heads, without the operator. The test runs on the host, so it uses port-forwards."""

import asyncio
import json
import subprocess
import time

import msgspec
import pytest
from msgspec.structs import replace

from rayward.api.cluster import RayCluster
from rayward.controllers.cache import Cache
from rayward.core.plan import Cause
from rayward.core.ray.state import ActorCounts, AutoscalingState, DrainNode, PollRequest
from rayward.heads import poll_rate
from rayward.heads.pollers import PollerManager
from rayward.rayclient.errors import RejectedError
from rayward.rayclient.job_events import JobSubscription
from rayward.sdk.kube.client import KubeClient
from rayward.sdk.kube.credentials import ConfigLoader
from tests.harness.clusters import RAY_VERSIONS
from tests.harness.polling import wait_until_async
from tests.harness.ray_driver import RemoteDriver
from tests.harness.stub_gcs import build_shape
from tests.heads.fixtures import build_token_env, create_connections

pytestmark = [pytest.mark.ray, pytest.mark.slow]

REPORT = AutoscalingState(
    starting=(("coming", "cpu", "", "Pulling"),),
    launching=(("gpu", 3),),
    failed=(("tpu", "no quota", 1.7e9),),
    infeasible=(build_shape(GPU=8),),
)


class RealRayFixture:
    def __init__(self, local_cluster, version, client):
        self.local_cluster, self.version, self.cache = local_cluster, version, Cache(client)
        self.namespace = f"client-{version.replace('.', '-')}"
        self.key = (self.namespace, "demo")
        self.cluster = msgspec.convert({"metadata": {"namespace": self.namespace, "name": "demo"}}, RayCluster)
        self.connections = create_connections(client, self.cache, always_tunnel=True)
        self.pollers = PollerManager(self.connections, lambda key: None)

    def run_kubectl(self, *arguments, stdin=None):
        argv = [*self.local_cluster.kubectl_argv, "-n", self.namespace, *arguments]
        return subprocess.run(argv, input=stdin, text=True, check=True, stdout=subprocess.PIPE).stdout

    async def start(self, name, node_type, flags):
        values = {"RAY_CLOUD_INSTANCE_ID": name, "RAY_NODE_TYPE_NAME": node_type, "RAY_enable_autoscaler_v2": "true"}
        env = [{"name": name, "value": value} for name, value in values.items()]
        container = {
            "name": "ray",
            "image": f"rayproject/ray:{self.version}",
            "command": ["bash", "-c", f"ray start --block --object-store-memory=100000000 {flags}"],
            "env": env + (build_token_env("token") if self.version == RAY_VERSIONS[0] else []),
        }
        spec = {"containers": [container], "restartPolicy": "Never", "terminationGracePeriodSeconds": 0}
        metadata = {"name": name, "labels": {"ray.io/node-type": node_type}}
        owner = {"apiVersion": "v1", "kind": "Secret", "name": "token", "uid": self.cluster.metadata.uid}
        metadata["ownerReferences"] = [owner | {"controller": True}]
        self.run_kubectl(
            "create", "-f-", stdin=json.dumps({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec})
        )
        return await wait_until_async(
            lambda: (pod := self.cache.pods.get((self.namespace, name))) and pod.running and pod, 60
        )

    @property
    def view(self):
        return self.pollers.get_observed_state(self.key, self.head)

    def get_node(self, pod):
        return self.view.state and self.view.state.nodes.get(pod)

    async def wait_for_node_state(self, pod, state):
        await wait_until_async(lambda: self.get_node(pod) and self.get_node(pod).state == state, 90)

    async def drain_node(self, pod, deadline=None):
        action = DrainNode(cause=Cause("Test", "a test"), backoff_key=pod, node=self.get_node(pod), deadline=deadline)
        await self.pollers.drain_node(self.key, action)


@pytest.fixture(params=RAY_VERSIONS)
async def real_ray(local_cluster, request):
    async with KubeClient(ConfigLoader(str(local_cluster.kubeconfig))) as client:
        real_ray = RealRayFixture(local_cluster, request.param, client)
        real_ray.run_kubectl("create", "namespace", real_ray.namespace)
        real_ray.run_kubectl("wait", "--for=create", "serviceaccount/default")
        real_ray.run_kubectl("create", "secret", "generic", "token", "--from-literal=auth_token=0123456789abcdef")
        # The Secret replaces the RayCluster as the pods' owner, which must exist or they are garbage-collected.
        uid = real_ray.run_kubectl("get", "secret/token", "-ojsonpath={.metadata.uid}")
        real_ray.cluster = replace(real_ray.cluster, metadata=replace(real_ray.cluster.metadata, uid=uid))
        watch_task = asyncio.create_task(real_ray.cache.pods.run())
        yield real_ray
        watch_task.cancel()
        await real_ray.pollers.close()
        await real_ray.connections.close()
        real_ray.run_kubectl("delete", "pods", "--all")


async def test_client_reads_state_sends_reports_and_drains_nodes(real_ray):
    real_ray.head = await real_ray.start("head", "head", "--head --no-monitor --num-cpus=0")
    real_ray.pollers.poll_head(
        real_ray.cluster, real_ray.head, PollRequest(poll_rate="scaling", actors=True, report=REPORT)
    )
    await real_ray.wait_for_node_state("head", "IDLE")
    for name in "busy", "driving":
        await real_ray.start(
            name, "worker", f"--address={real_ray.head.ip}:6379 --num-cpus=1 --resources='{{\"{name}\":1}}'"
        )
    await real_ray.wait_for_node_state("busy", "IDLE")
    await real_ray.wait_for_node_state("driving", "IDLE")
    assert (real_ray.get_node("busy").total["CPU"], real_ray.view.drivers.ips) == (1, set())
    assert set(real_ray.view.joined_at) == {"busy", "driving"}

    dashboard = await real_ray.connections.get_dashboard(real_ray.cluster, real_ray.head)
    assert json.loads(await dashboard.request("GET", "/api/version"))["ray_version"] == real_ray.version
    status = real_ray.run_kubectl("exec", "head", "--", "ray", "status", "-v")
    assert all(line in status for line in ("coming: cpu, pulling", "gpu, 3 launching", "no quota")), status

    with RemoteDriver(real_ray.local_cluster, real_ray.namespace, "driving") as driver:
        await asyncio.to_thread(driver, WORKLOAD_SOURCE)
        await wait_until_async(
            lambda: len(real_ray.view.state.demand.gangs) == 1 and real_ray.view.state.demand.requested
        )
        await wait_until_async(lambda: real_ray.view.state.demand.shapes == {build_shape(CPU=4): 3})
        demand = real_ray.view.state.demand
        assert (demand.gangs[0].strategy, demand.gangs[0].options) == ("STRICT_SPREAD", ((build_shape(GPU=1),) * 2,))
        assert demand.requested == {build_shape(CPU=1): 5}
        await wait_until_async(
            lambda: real_ray.view.actors == {real_ray.get_node("busy").id: ActorCounts(restartable=1, unrestartable=1)}
        )
        await wait_until_async(lambda: real_ray.view.drivers.ips == {real_ray.get_node("driving").ip})
        assert len(real_ray.get_node("busy").placement_groups) == 1

        assert real_ray.get_node("driving").state == "IDLE"
        with pytest.raises(RejectedError, match="driver"):
            await real_ray.drain_node("driving")
        with pytest.raises(RejectedError, match="Ray refused"):
            await real_ray.drain_node("busy")
        await real_ray.drain_node("busy", deadline=time.time() + 300)
        assert real_ray.get_node("busy").state == "DRAINING"
        assert await asyncio.to_thread(driver, "ray.get(actors[0].ping.remote())") == "pong"

    await wait_until_async(lambda: not real_ray.view.drivers.ips and real_ray.view.drivers.last_ended_at)
    await real_ray.wait_for_node_state("busy", "DEAD")
    await real_ray.drain_node("driving")
    await wait_until_async(
        lambda: real_ray.run_kubectl("exec", "head", "--", "ray", "status").count("NodeTerminated") == 2
    )


async def test_rarely_polled_head_reports_each_start_and_end_of_a_driver(real_ray, monkeypatch):
    monkeypatch.setattr(poll_rate, "IDLE", poll_rate.IDLE._replace(period=3600))
    real_ray.head = await real_ray.start("head", "head", "--head --no-monitor --num-cpus=0 --include-dashboard=false")
    events, wait_for_event = [], JobSubscription.wait_for_event

    async def record_event(subscription):
        events.append("waiting")
        events.append(await wait_for_event(subscription))
        return events[-1]

    monkeypatch.setattr(JobSubscription, "wait_for_event", record_event)
    real_ray.pollers.poll_head(real_ray.cluster, real_ray.head, PollRequest(poll_rate="scaling"))
    await wait_until_async(lambda: events, 90)
    await asyncio.sleep(1)
    with RemoteDriver(real_ray.local_cluster, real_ray.namespace, "head") as driver:
        await asyncio.to_thread(driver, "task = ray.remote(lambda: 1).remote()")
        await wait_until_async(lambda: real_ray.view.drivers.ips and real_ray.view.state.demand.shapes)
    # The second poll returns the end. The third would return at once unless Ray accepted the acknowledgement.
    await wait_until_async(lambda: len(events) >= 5)
    await asyncio.sleep(1)
    assert events == ["waiting", True, "waiting", True, "waiting"]


WORKLOAD_SOURCE = """
from ray.autoscaler.sdk import request_resources
from ray.util.placement_group import placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

@ray.remote(num_cpus=0, resources={"busy": 0.1})
class Actor:
    def ping(self):
        return "pong"

@ray.remote
def task():
    time.sleep(3600)

actors = [Actor.remote(), Actor.options(max_restarts=2).remote()]
ray.get([actor.ping.remote() for actor in actors])
placed = placement_group([{"CPU": 1, "busy": 0.1}])
assert placed.wait(30)
inside = [task.options(scheduling_strategy=PlacementGroupSchedulingStrategy(placed)).remote() for _ in range(3)]
too_big = [task.options(num_cpus=4).remote() for _ in range(3)]
waiting = placement_group([{"GPU": 1}] * 2, strategy="STRICT_SPREAD")
request_resources(num_cpus=5)
"""
