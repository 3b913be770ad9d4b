import json
import secrets
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

from rayward.local.state import ProcessHandle
from tests.harness.polling import wait_until


class Kubectl:
    """Runs kubectl on the host, in the namespace of one test."""

    def __init__(self, cluster, namespace="default"):
        self.namespace = namespace
        self.argv = [*cluster.kubectl_argv, f"--namespace={namespace}"]

    def __call__(self, *arguments, stdin=None):
        result = subprocess.run([*self.argv, *arguments], input=stdin, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return result.stdout.strip()

    def create(self, *objects):
        self("create", "-f-", stdin=json.dumps({"apiVersion": "v1", "kind": "List", "items": objects}))

    def wait(self, condition, *names):
        self("wait", f"--for={condition}", "--timeout=200s", *names)


@contextmanager
def create_test_namespace(cluster):
    kubectl = Kubectl(cluster, f"local-{secrets.token_hex(3)}")
    kubectl("create", "namespace", kubectl.namespace)
    try:
        kubectl.wait("create", "serviceaccount/default")
        yield kubectl
    finally:
        kubectl("delete", "namespace", kubectl.namespace, "--wait=false")


def build_pod(name, image="rayproject/ray:latest", *, spec=None, **container):
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name, "labels": {"app": name}},
        "spec": {
            "restartPolicy": "Never",
            "terminationGracePeriodSeconds": 0,
            "containers": [{"name": "main", "image": image, **container}],
            **(spec or {}),
        },
    }


def wait_for_pod_log(kubectl, name):
    """Wait for the pod `name` to finish, assert that it succeeded, and return its log."""
    wait_until(lambda: get_pod_phase(kubectl, name) in {"Succeeded", "Failed"}, timeout=300, interval=0.35)
    log = kubectl("logs", name)
    assert get_pod_phase(kubectl, name) == "Succeeded", log
    return log


def get_pod_phase(kubectl, name):
    return kubectl("get", "pod", name, "-ojsonpath={.status.phase}")


def list_processes(record):
    """List the supervisor in `record` and all its descendants."""
    processes, pids = [], [record.supervisor.pid]
    for pid in pids:
        with suppress(FileNotFoundError, ProcessLookupError):
            processes.append(ProcessHandle.from_pid(pid))
            for children in Path(f"/proc/{pid}/task").glob("*/children"):
                pids.extend(map(int, children.read_text().split()))
    return processes
