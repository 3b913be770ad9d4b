import json
import signal
import subprocess
import sys

import pytest

from rayward.local.cluster import LocalCluster
from rayward.local.errors import LocalClusterError
from rayward.local.options import Options
from rayward.local.state import ProcessHandle
from tests.local.fixtures import Kubectl, build_pod, create_test_namespace

pytestmark = pytest.mark.cluster


def run_in_cluster(cluster, *argv, **options):
    return subprocess.run(cluster.command(argv), capture_output=True, text=True, **options)


def test_command_preserves_working_directory_stdin_and_exit_code(control_plane, tmp_path):
    result = run_in_cluster(control_plane, "sh", "-c", "pwd; cat; exit 7", cwd=tmp_path, input="hello")
    assert (result.returncode, result.stdout) == (7, f"{tmp_path}\nhello")


def test_command_reaches_the_cluster_with_kubectl_and_helm(control_plane):
    assert run_in_cluster(control_plane, "sh", "-c", "helm list >&2 && kubectl get --raw /readyz").stdout == "ok"


def test_command_exits_with_127_when_the_program_is_missing(control_plane):
    result = run_in_cluster(control_plane, "no-such-program")
    assert result.returncode == 127
    assert "no-such-program" in result.stderr


def test_control_plane_has_no_routes_and_read_only_sysctls(control_plane):
    program = "import os; print(open('/proc/net/route').read().count('\\n'), os.statvfs('/proc/sys/vm').f_flag & 1)"
    lines_in_routing_table, read_only = map(
        int, run_in_cluster(control_plane, sys.executable, "-c", program).stdout.split()
    )
    assert lines_in_routing_table <= 1  # Only the header line.
    assert read_only


@pytest.mark.parametrize(("sent", "code"), [(signal.SIGTERM, 3), (signal.SIGKILL, -signal.SIGKILL)])
def test_command_receives_forwarded_signals(control_plane, sent, code):
    # A Python handler would not run if the signal arrived just before a blocking read.
    program = "import signal as s; s.pthread_sigmask(s.SIG_BLOCK, [15]); print(flush=True); s.sigwait([15]); exit(3)"
    argv = control_plane.command([sys.executable, "-c", program])
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.send_signal(sent)
        assert process.stdout.read() == b""  # Returns only when the command has exited.
        assert process.wait() == code


def test_control_plane_preserves_written_status_and_collects_garbage(control_plane):
    with create_test_namespace(control_plane) as kubectl:
        node = {"apiVersion": "v1", "kind": "Node", "metadata": {"name": kubectl.namespace}}
        created = json.loads(kubectl("create", "-f-", "-ojson", stdin=json.dumps(node)))
        kubectl("delete", "node", kubectl.namespace)
        assert "taints" not in created["spec"]

        uid = kubectl("create", "configmap", "owner", "-ojsonpath={.metadata.uid}")
        child = build_pod("child")
        child["metadata"]["ownerReferences"] = [{"apiVersion": "v1", "kind": "ConfigMap", "name": "owner", "uid": uid}]
        kubectl.create(child)
        kubectl("patch", "pod", "child", "--subresource=status", '--patch={"status":{"phase":"Running"}}')
        assert kubectl("get", "pod", "child", "-ojsonpath={.status.phase}") == "Running"
        kubectl("delete", "configmap", "owner")
        kubectl.wait("delete", "pod/child")


def test_second_cluster_is_isolated_and_keeps_its_data_when_restarted(control_plane):
    with LocalCluster(Options(node=False, controller_manager=False)) as cluster:
        kubectl = Kubectl(cluster)
        kubectl.create(build_pod("survivor"))
        previous_process = run_in_cluster(cluster, "sh", "-c", "grep -lx kube-apiserver /proc/*/comm").stdout
        cluster.restart_api_server()
        assert run_in_cluster(cluster, "sh", "-c", "grep -lx kube-apiserver /proc/*/comm").stdout not in {
            previous_process,
            "",
        }
        assert kubectl("get", "pods", "-oname") == "pod/survivor"
        assert "survivor" not in Kubectl(control_plane)("get", "pods", "-oname")
        argv_after_stop = cluster.command(["true"])
    assert not cluster.directory.exists()
    assert "has stopped" in subprocess.run(argv_after_stop, capture_output=True, text=True).stderr


def test_start_error_includes_the_log_when_a_component_exits():
    cluster = LocalCluster(Options(node=False, api_server_flags=("--no-such-flag",)))
    with pytest.raises(LocalClusterError, match=r"(?s)kube-apiserver exited.*unknown flag: --no-such-flag"):
        cluster.start()
    assert not cluster.directory.exists()


def test_start_fails_without_affecting_the_running_cluster_when_the_name_is_in_use(control_plane):
    with pytest.raises(LocalClusterError, match="already up"):
        LocalCluster(Options(name=control_plane.directory.name, node=False)).start()
    assert Kubectl(control_plane)("get", "--raw=/readyz") == "ok"


def test_kill_does_nothing_when_the_pid_was_reused():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as unrelated_process:
        ProcessHandle(unrelated_process.pid, ProcessHandle.from_pid(unrelated_process.pid).started - 1).kill()
    assert unrelated_process.returncode == 0
