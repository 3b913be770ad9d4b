"""No process or file of a cluster remains, whichever process is killed and whenever."""

import os
import secrets
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from rayward.local import state
from rayward.local.cluster import LocalCluster
from tests.harness.polling import wait_until
from tests.local.fixtures import list_processes

pytestmark = pytest.mark.cluster

OWNER_PROGRAM = """
import sys
from rayward.local.cluster import LocalCluster, Options
cluster = LocalCluster(Options(name=sys.argv[1], node=False, controller_manager=False))
cluster.start()
print("up", flush=True)
input()
"""


@pytest.mark.parametrize(
    ("victim", "stage"), [("owner", "starting"), ("owner", "up"), ("supervisor", "starting"), ("init", "starting")]
)
def test_cluster_is_cleaned_up_when_a_process_is_killed(victim, stage):
    name = f"test-{secrets.token_hex(4)}"
    directory = state.get_cluster_directory(name)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([sys.executable, "-c", OWNER_PROGRAM, name], **pipes) as owner:
        wait_until((directory / "logs/kube-apiserver.log").exists)
        if stage == "up":
            assert owner.stdout.readline() == b"up\n"
        record = state.read_record(directory)
        processes = list_processes(record)
        assert len(processes) >= 4

        os.kill({"owner": owner, "supervisor": record.supervisor, "init": record.init}[victim].pid, signal.SIGKILL)

        assert all(process.wait(timeout=60) for process in processes)
        assert not directory.exists()


def test_stale_directory_is_removed_when_no_process_locks_it(tmp_path, monkeypatch):
    monkeypatch.setenv("RAYWARD_CACHE_DIR", str(tmp_path))
    stale = state.get_cluster_directory("default")
    Path(stale, "logs").mkdir(parents=True)
    assert LocalCluster.find_running("default") is None
    assert not stale.exists()
