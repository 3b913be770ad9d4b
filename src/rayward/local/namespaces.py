"""Isolates the cluster from the host, with private user, PID, network and mount namespaces."""

import os
import socket
from pathlib import Path

from rayward.local import network, syscalls
from rayward.local.errors import build_unsupported_host_error

PRIVATE_DIRECTORIES = ("/run", "/var/lib", "/var/log")
RUNTIME_DIRECTORY = Path("/run/rayward")
"""Holds certificates, configuration and etcd's data. It is on a tmpfs that is freed with the mount namespace."""

_NO_USER_NAMESPACES = (
    "it does not let this user set up namespaces ({error}).\n"
    "Run the command with sudo, or allow them: on Ubuntu `sysctl kernel.apparmor_restrict_unprivileged_userns=0`, "
    "elsewhere `sysctl user.max_user_namespaces=10000`. A container needs to be privileged."
)


def enter_user_namespace() -> None:
    """Become root of a new user namespace. This process's next child is pid 1 of a new pid namespace."""
    pid, (read_fd, write_fd) = os.getpid(), os.pipe()
    if (mapper := os.fork()) == 0:  # only a process in the parent namespace may map more than one ID
        status = 1
        try:
            os.close(write_fd)
            if os.read(read_fd, 1):
                _map_ids(pid)
            status = 0
        finally:
            os._exit(status)
    try:
        os.unshare(os.CLONE_NEWUSER | os.CLONE_NEWPID)
        os.write(write_fd, b".")
    except OSError as error:
        raise build_unsupported_host_error(_NO_USER_NAMESPACES.format(error=error.strerror)) from error
    finally:
        os.close(write_fd)
        os.close(read_fd)
    if os.waitpid(mapper, 0)[1]:
        raise build_unsupported_host_error(_NO_USER_NAMESPACES.format(error="user ids cannot be mapped"))


def _map_ids(pid: int) -> None:
    map_all_ids = os.geteuid() == 0 and not is_single_uid_mapped()
    if not map_all_ids:
        Path(f"/proc/{pid}/setgroups").write_text("deny")
    for kind, host_id in ("uid", os.geteuid()), ("gid", os.getegid()):
        Path(f"/proc/{pid}/{kind}_map").write_text("0 0 65536" if map_all_ids else f"0 {host_id} 1")


def is_single_uid_mapped() -> bool:
    """Return whether only UID 0 is mapped, as in a cluster that was started without root."""
    return Path("/proc/self/uid_map").read_text().split()[2] == "1"


def isolate_namespaces(*, with_node: bool, api_port: int) -> None:
    try:
        os.unshare(syscalls.ALL_NAMESPACES & ~os.CLONE_NEWUSER & ~os.CLONE_NEWPID)
        socket.sethostname("node")
        _mount_filesystems()
    except OSError as error:
        raise build_unsupported_host_error(_NO_USER_NAMESPACES.format(error=error.strerror)) from error
    network.set_up_loopback(api_port)
    if with_node:
        network.set_up_bridge()


def _mount_filesystems() -> None:
    syscalls.mount_filesystem("", "/", syscalls.MS_REC | syscalls.MS_PRIVATE)
    syscalls.mount_filesystem("proc", "/proc", syscalls.MS_NOSUID | syscalls.MS_NODEV | syscalls.MS_NOEXEC, "proc")
    _protect_kernel_settings()
    for directory in PRIVATE_DIRECTORIES:
        syscalls.mount_filesystem("tmpfs", directory, kind="tmpfs", data="mode=755")
    RUNTIME_DIRECTORY.mkdir()
    search = "default.svc.cluster.local svc.cluster.local cluster.local"
    _override_file("/etc/resolv.conf", f"nameserver {network.NODE_ADDRESS}\nsearch {search}\noptions ndots:5\n")
    _override_file("/etc/hosts", f"127.0.0.1 localhost\n{network.NODE_ADDRESS} node\n")
    if Path("/dev/kmsg").exists():  # kubelet would report the machine's kernel messages as the node's
        syscalls.bind_mount("/dev/null", "/dev/kmsg")
    # kubelet has a mount namespace of its own, and the volumes that it mounts must reach containerd.
    syscalls.mount_filesystem("", "/", syscalls.MS_REC | syscalls.MS_SHARED)


def _protect_kernel_settings() -> None:
    """Make /proc/sys and /sys read-only. As root, kubelet and kube-proxy could otherwise reconfigure the host."""
    syscalls.bind_mount("/proc/sys/net", "/proc/sys/net")
    syscalls.bind_mount("/proc/sys", "/proc/sys")
    syscalls.make_read_only("/proc/sys")
    for line in Path("/proc/self/mountinfo").read_text().splitlines():
        mount_point = line.split()[4]
        if Path(mount_point).is_relative_to("/sys") and os.access(mount_point, os.F_OK):
            syscalls.make_read_only(mount_point)


def _override_file(path: str, text: str) -> None:
    target = Path(path).resolve()
    if target.is_relative_to("/run"):  # systemd-resolved's symlink points into the new, empty /run
        target.parent.mkdir(parents=True, exist_ok=True)
        target.touch()
    syscalls.bind_mount(write_runtime_file(Path(path).name, text), target)


def write_runtime_file(name: str, text: str) -> Path:
    """Write `text` to the file `name` under RUNTIME_DIRECTORY, and return its path."""
    path = RUNTIME_DIRECTORY / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path
