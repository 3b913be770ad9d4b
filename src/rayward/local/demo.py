"""Runs an example on a local cluster and streams its progress."""

import json
import queue
import subprocess
import threading
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple, NoReturn

from rayward.api import well_known
from rayward.local import install, processes
from rayward.local.cluster import LocalCluster
from rayward.local.errors import LocalClusterError

TIMEOUT_SECONDS = 300
type WorkerPhase = Literal["starting", "ready", "terminating"]


class DemoEvent(NamedTuple):
    source: Literal["demo", "rayward", "warning", "pod", "program"]
    text: str


class Demo:
    """`run` yields events to display. While it runs, `workers` and `waiting_for` hold the current state."""

    def __init__(self, cluster: LocalCluster, example: Path) -> None:
        self.workers: dict[str, WorkerPhase] = {}
        self.waiting_for = "Kubernetes"
        self._cluster, self._example = cluster, example
        self._ready_head: Any = None
        self._callbacks: queue.SimpleQueue[Callable[[], DemoEvent | None]] = queue.SimpleQueue()
        self._exit_codes: dict[str, int] = {}
        self._resources = ExitStack()

    def run(self) -> Generator[DemoEvent]:
        manifest, program = self._example / "cluster.yaml", self._example / "program.py"
        with self._resources:
            self._resources.callback(self._cluster.stop)
            yield DemoEvent("demo", "Starting a real Kubernetes on this machine, and Rayward on it.")
            install.start_with_crds(self._cluster)
            operator = install.start_operator(self._cluster)
            threading.Thread(target=self._report_operator_exit, args=(operator,), daemon=True).start()
            self._watch_resource("pods", self._on_pod)
            self._watch_resource("events", self._on_event)

            yield DemoEvent("demo", f"Applying {manifest}.")
            install.apply_manifests(self._cluster, [str(manifest)])
            yield from self._wait_until("the head", lambda: self._ready_head)

            yield DemoEvent("demo", f"Running {program} on the head.")
            exec_arguments = ("exec", self._ready_head["metadata"]["name"], "--", "python", "-c", program.read_text())
            self._stream_kubectl("program", exec_arguments, lambda text: DemoEvent("program", text))
            yield from self._wait_until("the program", lambda: "program" in self._exit_codes)
            if code := self._exit_codes["program"]:
                raise LocalClusterError(f"{program} failed with exit code {code}.")

            yield DemoEvent("demo", "The program has ended, so its workers are idle.")
            yield from self._wait_until("idle workers to be removed", lambda: not self.workers)
            yield DemoEvent("demo", "The cluster is back at zero workers.")

    def _wait_until(self, description: str, predicate: Callable[[], object]) -> Iterator[DemoEvent]:
        self.waiting_for = description
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while not predicate():
            try:
                callback = self._callbacks.get(timeout=max(0, deadline - time.monotonic()))
            except queue.Empty:
                self._raise_failure(f"Timed out after {TIMEOUT_SECONDS} s waiting for {description}")
            if event := callback():
                yield event

    def _report_operator_exit(self, operator: subprocess.Popen[bytes]) -> None:
        self._callbacks.put(partial(self._raise_failure, f"The operator exited with code {operator.wait()}"))

    def _raise_failure(self, description: str) -> NoReturn:
        raise processes.build_failure_error(description, install.get_operator_log_path(self._cluster)) from None

    def _watch_resource(self, resource: str, handle: Callable[[str, Any], DemoEvent | None]) -> None:
        def on_change(text: str) -> DemoEvent | None:
            if not text.startswith("{"):
                raise LocalClusterError(f"The watch of the cluster's {resource} failed: {text}")
            change = json.loads(text)
            return handle(change["type"], change["object"])

        self._stream_kubectl(resource, ("get", f"--raw=/api/v1/{resource}?watch=true"), on_change)

    def _stream_kubectl(self, name: str, arguments: tuple[str, ...], handle: Callable[[str], DemoEvent | None]) -> None:
        """Run kubectl with `arguments`, and pass each output line to `handle` on the thread that runs the demo."""
        argv = [*self._cluster.kubectl_argv, *arguments]
        process = subprocess.Popen(
            argv, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )

        def read_output() -> None:
            with process:
                for text in process.stdout or ():
                    self._callbacks.put(partial(handle, text.rstrip()))
            self._callbacks.put(lambda: self._exit_codes.update({name: process.returncode}))

        self._resources.callback(process.kill)
        threading.Thread(target=read_output, daemon=True).start()

    def _on_event(self, change: str, event: Any) -> DemoEvent | None:
        if change != "ADDED" or event["involvedObject"]["kind"] != "RayCluster":
            return None
        return DemoEvent("warning" if event["type"] == "Warning" else "rayward", event["message"])

    def _on_pod(self, change: str, pod: Any) -> DemoEvent | None:
        name, role = pod["metadata"]["name"], pod["metadata"].get("labels", {}).get(well_known.NODE_TYPE)
        phase = _get_worker_phase(pod)
        if role == "head" and phase == "ready" and not self._ready_head:
            self._ready_head = pod
            return DemoEvent("pod", f"{name} is ready.")
        if role != "worker":
            return None
        if change == "DELETED":
            self.workers.pop(name, None)
            return DemoEvent("pod", f"{name} was deleted.")
        previous_phase, self.workers[name] = self.workers.get(name), phase
        became_ready = phase == "ready" and previous_phase != "ready"
        return DemoEvent("pod", f"{name} is ready.") if became_ready else None


def _get_worker_phase(pod: Any) -> WorkerPhase:
    if "deletionTimestamp" in pod["metadata"]:
        return "terminating"
    conditions = pod["status"].get("conditions", ())
    ready = any(condition["type"] == "Ready" and condition["status"] == "True" for condition in conditions)
    return "ready" if ready else "starting"
