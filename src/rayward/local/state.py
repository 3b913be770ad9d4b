"""A running cluster's directory on the host, with its kubeconfig, its logs and the record of its processes."""

import contextlib
import fcntl
import os
import shutil
import signal
from collections.abc import Iterator
from pathlib import Path
from typing import Self

import msgspec

from rayward.local import cache, syscalls
from rayward.local.binaries import Binaries
from rayward.local.errors import LocalClusterError
from rayward.local.options import Options


class LaunchConfig(msgspec.Struct, frozen=True):
    """The configuration that the supervisor receives. The encoded names are those of `record.json`."""

    directory: str = msgspec.field(name="folder")
    options: Options
    binaries: Binaries = msgspec.field(name="programs")


class ProcessHandle(msgspec.Struct, frozen=True):
    pid: int
    started: int

    @classmethod
    def from_pid(cls, pid: int) -> Self:
        return cls(pid, syscalls.read_start_time(pid))

    def kill(self) -> None:
        with self._open_pidfd() as pidfd, contextlib.suppress(ProcessLookupError):
            if pidfd is not None:
                syscalls.send_pidfd_signal(pidfd, signal.SIGKILL)

    def wait(self, timeout: float) -> bool:
        """Wait up to `timeout` seconds for the process to exit, and return whether it has."""
        with self._open_pidfd() as pidfd:
            return pidfd is None or syscalls.wait_for_exit(pidfd, timeout)

    @contextlib.contextmanager
    def _open_pidfd(self) -> Iterator[int | None]:
        pidfd = syscalls.open_process(self.pid, self.started)
        try:
            yield pidfd
        finally:
            if pidfd is not None:
                os.close(pidfd)


class ClusterRecord(msgspec.Struct, frozen=True):
    """The content of `record.json`, from which other processes attach to a running cluster."""

    launch_config: LaunchConfig = msgspec.field(name="plan")
    init: ProcessHandle
    supervisor: ProcessHandle


def get_cluster_directory(name: str) -> Path:
    return cache.get_cache_directory() / "clusters" / name


def claim_directory(directory: Path) -> int:
    """Create `directory` and return a descriptor that locks it until this process and its forks have exited."""
    with cache.lock_directory(directory.parent):
        _remove_unlocked_directories(directory.parent)
        if directory.exists():
            raise LocalClusterError(f"The local cluster {directory.name} is already up. `rayward local down` stops it.")
        directory.mkdir(mode=0o700)
        lock = os.open(directory, os.O_RDONLY)
        fcntl.flock(lock, fcntl.LOCK_EX)
    (directory / "logs").mkdir()
    (directory / "home").mkdir()
    (directory / "home/ray_bootstrap_config.yaml").write_text("{}\n")
    return lock


def release_directory(directory: Path, lock: int) -> None:
    if os.fstat(lock).st_nlink:  # once the directory is removed, another cluster may reuse its path
        shutil.rmtree(directory, ignore_errors=True)


def remove_stale_directories(clusters: Path) -> None:
    """Remove the unlocked directories in `clusters`, which remain after a reboot."""
    with cache.lock_directory(clusters):
        _remove_unlocked_directories(clusters)


def _remove_unlocked_directories(clusters: Path) -> None:
    for directory in clusters.iterdir():
        try:
            descriptor = os.open(directory, os.O_RDONLY)
        except FileNotFoundError:
            continue
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            release_directory(directory, descriptor)
        except BlockingIOError:
            pass
        finally:
            os.close(descriptor)


def write_record(record: ClusterRecord) -> None:
    temporary_path = Path(record.launch_config.directory, "record.tmp")
    temporary_path.write_bytes(msgspec.json.encode(record))
    temporary_path.rename(temporary_path.with_suffix(".json"))


def read_record(directory: Path) -> ClusterRecord | None:
    try:
        return msgspec.json.decode((directory / "record.json").read_bytes(), type=ClusterRecord)
    except FileNotFoundError:
        return None
    except (msgspec.DecodeError, UnicodeError) as error:
        raise LocalClusterError(
            f"Cannot decode {directory / 'record.json'}: {error}. Restore the file, or kill the cluster's processes."
        ) from error
