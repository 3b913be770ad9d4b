"""Starting, using and stopping a local cluster from Python."""

import contextlib
import os
import secrets
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Self

import msgspec

from rayward.local import binaries, cache, state
from rayward.local.errors import LocalClusterError
from rayward.local.ipc import SupervisorCommand
from rayward.local.namespaces import PRIVATE_DIRECTORIES
from rayward.local.options import Options

STOP_TIMEOUT_SECONDS = 60


class LocalCluster:
    """A cluster that stops when the process that started it exits, unless `detach_supervisor` was called."""

    def __init__(self, options: Options | None = None) -> None:
        self.options = options or Options()
        self.directory = state.get_cluster_directory(self.options.name or f"unnamed-{secrets.token_hex(4)}")
        self.kubeconfig = self.directory / "kubeconfig"
        self.logs = self.directory / "logs"
        self._supervisor: subprocess.Popen[bytes] | None = None
        self._record: state.ClusterRecord | None = None

    @classmethod
    def find_running(cls, name: str) -> Self | None:
        """Return the running cluster called `name`, started by any process, or None."""
        directory = cls(Options(name=name)).directory
        state.remove_stale_directories(directory.parent)
        if (record := state.read_record(directory)) is None:
            return None
        if record.supervisor.wait(timeout=0):
            raise LocalClusterError(f"The local cluster {name} is stopping, or this command runs inside it.")
        cluster = cls(record.launch_config.options)
        cluster._record = record
        return cluster

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def start(self) -> None:
        """Download missing binaries, start the cluster and block until it is ready."""
        _validate_paths(self.options)
        launch_config = state.LaunchConfig(str(self.directory), self.options, binaries.fetch_binaries(self.options))
        self._supervisor = subprocess.Popen(
            [sys.executable, "-P", "-m", "rayward.local.supervisor"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            cwd="/",
            start_new_session=True,
        )
        try:
            self._send_command(msgspec.json.encode(launch_config))
        except BaseException:
            self.stop()
            raise
        self._record = state.read_record(self.directory)

    def stop(self) -> None:
        """Kill every process of the cluster and remove its directory."""
        record, self._record = self._record, None
        if record:
            record.init.kill()
            if not record.supervisor.wait(STOP_TIMEOUT_SECONDS):
                raise LocalClusterError(
                    f"Process {record.supervisor.pid} of the local cluster did not exit in {STOP_TIMEOUT_SECONDS} s."
                )
        supervisor, self._supervisor = self._supervisor, None
        if supervisor:
            # This closes the supervisor's stdin, which also stops a cluster that is still starting.
            supervisor.communicate(timeout=STOP_TIMEOUT_SECONDS)

    def detach_supervisor(self) -> None:
        """Let the cluster outlive this process. Stop it later with `find_running` and `stop`."""
        self._send_command(SupervisorCommand.DETACH.encode())

    def restart_api_server(self) -> None:
        """Kill the API server, and return once a new one is ready on the same port with the same data.

        The controller manager is restarted too.
        """
        self._send_command(SupervisorCommand.RESTART_API_SERVER.encode())

    def restart_controller_manager(self) -> None:
        """Restart the controller manager, so that its garbage collector discovers new CRDs before its 30 s resync."""
        self._send_command(SupervisorCommand.RESTART_CONTROLLER_MANAGER.encode())

    @property
    def kubectl(self) -> Path:
        return Path(self.record.launch_config.binaries.kubernetes_bin, "kubectl")

    @property
    def kubectl_argv(self) -> list[str]:
        """The argv prefix that runs kubectl on the host against this cluster, without writing to the user's home."""
        return [str(self.kubectl), f"--kubeconfig={self.kubeconfig}", f"--cache-dir={self.directory}/home/.kube/cache"]

    @property
    def helm(self) -> Path:
        return self.kubectl.with_name("helm")

    @property
    def record(self) -> state.ClusterRecord:
        if self._record is None:
            raise LocalClusterError("The local cluster is not running.")
        return self._record

    def command(self, argv: Sequence[str | Path]) -> list[str]:
        """Return an argv that runs `argv` inside the cluster, where pod IPs, Services and cluster DNS are reachable."""
        path = [str(self.kubectl.parent), os.environ.get("PATH", os.defpath)]
        if node := self.record.launch_config.binaries.node:
            path.append(f"{node.ray_environments[self.options.ray_versions[0]]}/bin")
        environment = {
            "KUBECONFIG": self.kubeconfig,
            "PATH": os.pathsep.join(path),
            "HOME": self.directory / "home",
            "RAY_USAGE_STATS_ENABLED": 0,
        }
        return [
            *(sys.executable, "-P", "-m", "rayward.local.nsenter"),
            *(str(self.record.init.pid), str(self.record.init.started)),
            *(f"{name}={value}" for name, value in environment.items()),
            "--",
            *map(str, argv),
        ]

    def _send_command(self, line: bytes) -> None:
        if not (self._supervisor and self._supervisor.stdin and self._supervisor.stdout):
            raise LocalClusterError("Only the process that started a local cluster can send it commands.")
        with contextlib.suppress(BrokenPipeError):
            os.write(self._supervisor.stdin.fileno(), line + b"\n")
        reply = self._supervisor.stdout.readline()
        error = msgspec.json.decode(reply, type=str | None) if reply else "The local cluster was stopped."
        if error:
            raise LocalClusterError(error)


def _validate_paths(options: Options) -> None:
    for directory in options.host_mounts:
        if not (Path(directory).is_absolute() and Path(directory).is_dir()):
            raise LocalClusterError(f"host_mounts: {directory} is not the absolute path of a directory.")
        if directory in {"/", "/dev", "/etc", "/opt", "/proc", "/sys"}:
            raise LocalClusterError(
                f"host_mounts: {directory} would replace the containers' system files. Mount a subdirectory."
            )
    for path in (
        cache.get_cache_directory(),
        Path(sys.prefix),
        Path(sys.base_prefix),
        Path(__file__),
        *map(Path, options.host_mounts),
    ):
        for private in PRIVATE_DIRECTORIES:
            if path.resolve().is_relative_to(private):
                raise LocalClusterError(
                    f"The local cluster mounts a private {private}, which would hide {path}. "
                    "Move that path elsewhere; RAYWARD_CACHE_DIR sets the cache directory."
                )
