"""A fake kubelet and Ray for one trial: pods start, join a stub head, and terminate after a short delay."""

import asyncio
import base64
import time
from contextlib import ExitStack
from typing import override

from rayward.api import kinds, well_known
from tests.harness.client import get_name
from tests.harness.kubelet import FakeKubelet, allocate_address
from tests.harness.stub_gcs import StubGcs
from tests.harness.stub_jobs import StubJobs
from tests.harness.stub_serve import StubServe

NODE_NAME = "fake-node"
_TERMINATING_SECONDS = 0.4


def get_node_type(pod):
    return pod["metadata"].get("labels", {}).get(well_known.NODE_TYPE)


def get_controller_reference(obj):
    return next(
        (reference for reference in obj["metadata"].get("ownerReferences", ()) if reference.get("controller")), {}
    )


class RestartingJobsStub(StubJobs):
    """Loses each job on accepting it, so only the operator's submission record prevents a second submission."""

    @override
    def start_job(self, job_id):
        self.restart_process()


class WorkerServeStub(StubServe):
    """Runs one replica on each worker of `gcs`, and keeps `busy_workers` equal to the workers that have one."""

    def attach_workers(self, gcs, busy_workers):
        self._gcs, self._busy_workers = gcs, busy_workers
        self.list_slots = lambda: [node.ip for node in self._list_workers()]

    def _list_workers(self):
        return [node for node in list(self._gcs.nodes.values()) if node.pod != self._gcs.head and node.state != "DEAD"]

    @override
    def run_control_loop(self):
        super().run_control_loop()
        used = self.list_used_nodes() + self.list_used_nodes("stopping")
        for node in self._list_workers():
            if node.ip in used:
                self._gcs.set_busy(node.pod)
                self._busy_workers.add(node.pod)
            elif node.state != "IDLE":
                self._busy_workers.discard(node.pod)
                self._gcs.set_idle(node.pod)
        return self


class FakeHead:
    def __init__(self, pod, token, dashboard):
        self.ip, self._stack = allocate_address(), ExitStack()
        self.gcs = self._stack.enter_context(StubGcs(self.ip, head=get_name(pod), token=token))
        if dashboard and issubclass(dashboard, StubServe):
            self.dashboard = self._stack.enter_context(dashboard(self.ip, time.time, token))
        else:
            self.dashboard = dashboard and self._stack.enter_context(dashboard(self.ip, token=token))

    @property
    def alive(self):
        return self.gcs.nodes[self.gcs.head].state != "DEAD"

    def close(self):
        self._stack.close()


class FakeNode:
    def __init__(self, trial):
        self.heads = {}
        """The latest FakeHead of each cluster, by the cluster's UID."""
        self.all_heads = []
        self.can_pull = True
        self._trial, self._kubelet = trial, FakeKubelet(trial.kube)
        self._pods = {}

    def observe_object(self, pod):
        if pod["metadata"]["uid"] not in self._pods and get_controller_reference(pod):
            self._pods[pod["metadata"]["uid"]] = asyncio.create_task(self._run_pod(pod))

    async def close(self):
        for task in self._pods.values():
            task.cancel()
        results = await asyncio.gather(*self._pods.values(), return_exceptions=True)
        for head in self.all_heads:
            await asyncio.to_thread(head.close)
        for result in results:
            if isinstance(result, Exception):
                raise result

    async def _run_pod(self, pod):
        starting = asyncio.create_task(self._start_pod(pod))
        try:
            while self._is_active(pod):
                await self._trial.wait_for_change()
            await asyncio.sleep(_TERMINATING_SECONDS)
        finally:
            if not starting.cancel():
                starting.result()
        if (head := self.heads.get(get_controller_reference(pod)["uid"])) and get_name(pod) in head.gcs.nodes:
            head.gcs.kill(get_name(pod))
        await self._call_api(self._kubelet.finish_termination, pod)

    def _is_active(self, pod):
        current = self._trial.get(kinds.POD, get_name(pod))
        return current and "deletionTimestamp" not in current["metadata"]

    async def _start_pod(self, pod):
        cluster, role = get_controller_reference(pod)["uid"], get_node_type(pod)
        if role == "head":
            await self._start_head(pod, cluster)
        elif role == "worker":
            while not (cluster in self.heads and self.heads[cluster].alive):
                await self._trial.wait_for_change()
            node = self.heads[cluster].gcs.add_node(get_name(pod), {"CPU": 1}, ip=allocate_address())
            await self._call_api(self._kubelet.start, pod, ip=node.ip)
        else:
            await self._call_api(self._kubelet.set_status, pod, phase="Succeeded")

    async def _start_head(self, pod, cluster):
        if not self.can_pull:
            await self._call_api(self._kubelet.set_waiting, pod)
        while not self.can_pull:  # noqa: ASYNC110 - a scenario step sets it
            await asyncio.sleep(0.1)
        env = {variable["name"]: variable for variable in pod["spec"]["containers"][0]["env"]}
        while not (secret := self._trial.get(kinds.SECRET, env["RAY_AUTH_TOKEN"]["valueFrom"]["secretKeyRef"]["name"])):
            await self._trial.wait_for_change()
        token = base64.b64decode(secret["data"]["auth_token"]).decode()
        self.heads[cluster] = head = FakeHead(pod, token, self._trial.scenario.dashboard)
        self.all_heads.append(head)
        if isinstance(head.dashboard, WorkerServeStub):
            head.dashboard.attach_workers(head.gcs, self._trial.busy_workers)
        await self._call_api(self._kubelet.start, pod, ip=head.ip)

    async def _call_api(self, call, *arguments, **options):
        await self._trial.call_api(call, *arguments, ignored_status=404, **options)
