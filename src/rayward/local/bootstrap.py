"""Runs inside the namespaces: starts Kubernetes, then executes the commands that the owner process sends."""

import os
import queue
import signal
import socket
import sys
import threading
from pathlib import Path

from rayward.local import debian, ipc, tcp_proxy
from rayward.local.binaries import Binaries
from rayward.local.control_plane import ControlPlane
from rayward.local.errors import EXTERNAL_CLUSTER_HINT, LocalClusterError
from rayward.local.ipc import SupervisorCommand
from rayward.local.node import LocalNode
from rayward.local.processes import ProcessManager
from rayward.local.state import LaunchConfig


def run_cluster(launch_config: LaunchConfig, listener: socket.socket) -> None:
    commands: queue.SimpleQueue[SupervisorCommand] = queue.SimpleQueue()
    threading.Thread(target=_read_commands, args=(commands,), daemon=True).start()
    threading.Thread(target=tcp_proxy.serve_forever, args=(listener,), daemon=True).start()
    os.environ.clear()
    os.environ.update(PATH=_build_search_path(launch_config.binaries), HOME=f"{launch_config.directory}/home")
    os.umask(0o022)

    processes = ProcessManager(Path(launch_config.directory, "logs"))
    control_plane = ControlPlane(launch_config, listener.getsockname()[1], processes)
    node = (
        LocalNode(launch_config.options, launch_config.binaries.node, control_plane, processes)
        if launch_config.binaries.node
        else None
    )
    try:
        _start_components(control_plane, node)
    except LocalClusterError as error:
        raise LocalClusterError(f"The local cluster did not start: {error}\n\n{EXTERNAL_CLUSTER_HINT}") from error
    ipc.send_reply()

    while (command := commands.get()) != SupervisorCommand.DETACH:
        if command == SupervisorCommand.RESTART_API_SERVER:
            control_plane.restart_api_server()
        else:
            control_plane.restart_controller_manager()
        ipc.send_reply()
    ipc.send_reply()
    while True:
        signal.pause()


def _start_components(control_plane: ControlPlane, node: LocalNode | None) -> None:
    if node:
        node.prepare_runtime()
    control_plane.start()
    if node:
        node.start()
        node.wait_until_ready()
    control_plane.wait_until_ready()


def _build_search_path(binaries: Binaries) -> str:
    path_binaries = [binaries.node.containerd, binaries.node.nft] if binaries.node else []
    return ":".join(
        [binaries.kubernetes_bin, *(str(Path(binary).parent) for binary in path_binaries), debian.SYSTEM_PATH]
    )


def _read_commands(commands: queue.SimpleQueue[SupervisorCommand]) -> None:
    for line in sys.stdin:
        commands.put(command := SupervisorCommand(line.strip()))
        if command == SupervisorCommand.DETACH:
            return
    os._exit(0)  # The owner closed the pipe without detaching.
