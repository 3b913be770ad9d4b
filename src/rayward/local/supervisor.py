"""The three processes that supervise a cluster.

    supervisor      runs on the host, and opens the API server's port there
      init          PID 1 of the namespaces; when it exits, the kernel removes every process, mount and interface
        bootstrap   starts Kubernetes and executes the owner's commands (bootstrap.py)

If any of them exits, so do the others, and the last one removes the cluster's directory.
"""

import contextlib
import os
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Callable
from pathlib import Path

import msgspec

from rayward.local import bootstrap, ipc, namespaces, state
from rayward.local.errors import LocalClusterError

REAP_TIMEOUT_SECONDS = 10


def main() -> None:
    launch_config = msgspec.json.decode(sys.stdin.buffer.readline(), type=state.LaunchConfig)
    directory = Path(launch_config.directory)
    lock = state.claim_directory(directory)
    try:
        with (directory / "logs/supervisor.log").open("w") as log:
            os.dup2(log.fileno(), sys.stderr.fileno())
        _supervise_cluster(launch_config, lambda: state.release_directory(directory, lock))
    finally:
        state.release_directory(directory, lock)


def _supervise_cluster(launch_config: state.LaunchConfig, clean_up: Callable[[], None]) -> None:
    listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
    namespaces.enter_user_namespace()
    supervisor_socket, init_socket = socket.socketpair()  # each side reads EOF when the other exits

    def run_init_child() -> None:
        supervisor_socket.close()
        try:
            _run_init(launch_config, listener, init_socket)
        finally:
            _kill_all()
            with contextlib.suppress(ChildProcessError):
                while True:
                    os.wait()
            clean_up()

    init = state.ProcessHandle.from_pid(_fork_child(run_init_child))
    listener.close()
    init_socket.close()
    state.write_record(state.ClusterRecord(launch_config, init, state.ProcessHandle.from_pid(os.getpid())))
    supervisor_socket.send(b".")
    supervisor_socket.recv(1)
    # init cannot finish exiting until the host reaps every nsenter command, which a container's PID 1 may never do.
    if init.wait(timeout=REAP_TIMEOUT_SECONDS):
        os.waitpid(init.pid, 0)


def _run_init(launch_config: state.LaunchConfig, listener: socket.socket, supervisor: socket.socket) -> None:
    def run_bootstrap_child() -> None:
        supervisor.close()
        bootstrap.run_cluster(launch_config, listener)

    if not supervisor.recv(1):
        return
    namespaces.isolate_namespaces(with_node=launch_config.options.node, api_port=listener.getsockname()[1])
    child = _fork_child(run_bootstrap_child)
    listener.close()
    threading.Thread(target=_kill_on_supervisor_exit, args=(supervisor,), daemon=True).start()
    while os.wait()[0] != child:  # PID 1 must reap orphans
        pass


def _kill_on_supervisor_exit(supervisor: socket.socket) -> None:
    supervisor.recv(1)
    _kill_all()


def _kill_all() -> None:
    if os.getpid() == 1:  # only in the cluster's PID namespace is kill(-1) limited to the cluster's processes
        with contextlib.suppress(ProcessLookupError):
            os.kill(-1, signal.SIGKILL)


def _fork_child(target: Callable[[], None]) -> int:
    if pid := os.fork():
        return pid
    try:
        _run_reporting_errors(target)
    finally:
        os._exit(0)


def _run_reporting_errors(target: Callable[[], None]) -> None:
    try:
        target()
    except LocalClusterError as error:
        ipc.send_reply(str(error))
    except Exception:
        ipc.send_reply(traceback.format_exc())


if __name__ == "__main__":
    _run_reporting_errors(main)
