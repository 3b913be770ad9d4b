"""Runs the commands in subprocesses, and creates a degraded cluster for them to diagnose."""

import json
import os
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress

from rayward.api import kinds
from tests.harness.client import get_name
from tests.harness.manifests import build_group, build_ray_cluster, build_template
from tests.harness.polling import wait_until
from tests.harness.stub_cluster import StubCluster
from tests.harness.stub_gcs import build_shape

RAYWARD = [sys.executable, "-m", "rayward"]


def build_argv(kube, *arguments, kubeconfig=None):
    return [*RAYWARD, *arguments, "-n", kube.namespace, "--kubeconfig", str(kubeconfig or kube.cluster.kubeconfig)]


def run_rayward(kube, *arguments, kubeconfig=None, code=0):
    result = subprocess.run(
        build_argv(kube, *arguments, kubeconfig=kubeconfig), capture_output=True, text=True, timeout=120
    )
    assert (result.returncode, "Traceback" in result.stderr) == (code, False), result.stderr
    return result


@contextmanager
def run_in_background(command, **options):
    process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=os.environ, **options)
    try:
        yield process
    finally:
        process.kill()
        process.communicate()


def run_in_terminal(command, **options):
    """Run `command` with a pseudo-terminal as its standard error, and return the CompletedProcess."""
    controller, terminal = os.openpty()
    with tempfile.TemporaryFile("w+") as stdout, os.fdopen(controller, "rb", buffering=0) as screen:
        with subprocess.Popen(
            ["timeout", "--foreground", "240", *command], stdout=stdout, stderr=terminal, **options
        ) as process:
            os.close(terminal)
            stderr = b""
            with suppress(OSError):  # Linux reports the terminal's closing as EIO.
                while chunk := screen.read(4096):
                    stderr += chunk
        stdout.seek(0)
        return subprocess.CompletedProcess(command, process.returncode, stdout.read(), stderr.decode())


def write_reader_kubeconfig(kube, directory, *resources):
    """Write the kubeconfig of a user who can read only `resources`, in the test's namespace."""
    kube.run_kubectl("create", "serviceaccount", "user")
    kube.run_kubectl("create", "role", "user", "--verb=get,list,watch", f"--resource={','.join(resources)}")
    kube.run_kubectl("create", "rolebinding", "user", "--role=user", f"--serviceaccount={kube.namespace}:user")
    config = json.loads(kube.run_kubectl("config", "view", "--raw", "-o", "json").stdout)
    config["users"][0]["user"] = {"token": kube.run_kubectl("create", "token", "user").stdout.strip()}
    (path := directory / "kubeconfig").write_text(json.dumps(config))
    return path


@contextmanager
def create_node(kube, name, allocatable, **spec):
    body = {"metadata": {"name": name}, "spec": spec, "status": {"allocatable": allocatable}}
    kube.create(body, kinds.NODE)
    try:
        yield
    finally:
        kube.delete(kinds.NODE, name)


@contextmanager
def create_degraded_cluster(kube, name="train"):
    """Create a cluster with one busy worker, a GPU pod that fits only a tainted node, and an infeasible task."""
    groups = (
        build_group("cpu", template=build_template(cpu=2)),
        build_group("gpu", template=build_template(cpu=4, gpu=1)),
    )
    cluster = StubCluster(kube, build_ray_cluster(name, *groups, enableInTreeAutoscaling=True))
    taints = [{"key": "dedicated", "value": "ml", "effect": "NoSchedule"}]
    with cluster.gcs, create_node(kube, "gpu-1", {"cpu": "8", "memory": "32Gi", "nvidia.com/gpu": "1"}, taints=taints):
        cluster.gcs.set_demand({build_shape(CPU=1): 1})
        cluster.gcs.set_busy(cluster.join_workers(1)[0])
        cluster.gcs.set_demand({build_shape(GPU=1): 1, build_shape(CPU=64): 2})
        (pod,) = kube.wait_for_workers(name, 1, "gpu")
        cluster.kubelet.set_unschedulable(pod, "0/1 nodes are available: 1 node(s) had untolerated taint(s).")
        kube.wait_for(kinds.RAY_CLUSTER, name, "Ready", "False", "Unschedulable")
        wait_until(lambda: kube.get_status(kinds.RAY_CLUSTER, name)["autoscaler"]["waiting"] == 3)
        wait_until(lambda: kube.get_status(kinds.RAY_CLUSTER, name)["workerGroups"][0]["kept"] == {"Busy": 1})
        cluster.unschedulable_pod_name = get_name(pod)
        yield cluster
