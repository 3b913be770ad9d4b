"""Linux system calls that `os` lacks.

CPython omits `os.pidfd_open`, `signal.pidfd_send_signal` and `os.CLONE_NEWCGROUP` when it is built against old kernel
headers, as conda-forge's is, so they are declared here.
"""

import ctypes
import os
import select
import signal
from pathlib import Path

_CLONE_NEWCGROUP = 0x02000000
ALL_NAMESPACES = (
    os.CLONE_NEWNS
    | _CLONE_NEWCGROUP
    | os.CLONE_NEWUTS
    | os.CLONE_NEWIPC
    | os.CLONE_NEWUSER
    | os.CLONE_NEWPID
    | os.CLONE_NEWNET
)

MS_RDONLY = 0x1
MS_NOSUID = 0x2
MS_NODEV = 0x4
MS_NOEXEC = 0x8
MS_REMOUNT = 0x20
MS_BIND = 0x1000
MS_REC = 0x4000
MS_PRIVATE = 0x40000
MS_SHARED = 0x100000

_PR_SET_PDEATHSIG = 1
# These numbers are the same on x86-64 and arm64. glibc has wrappers only from 2.36.
_SYS_PIDFD_SEND_SIGNAL = 424
_SYS_PIDFD_OPEN = 434
_libc = ctypes.CDLL(None, use_errno=True)


def _check_result(result: int, call: str) -> int:
    if result < 0:
        errno = ctypes.get_errno()
        raise OSError(errno, f"{call}: {os.strerror(errno)}")
    return result


def open_pidfd(pid: int) -> int:
    return _check_result(_libc.syscall(_SYS_PIDFD_OPEN, pid, 0), "pidfd_open")


def send_pidfd_signal(pidfd: int, signal_number: int) -> None:
    _check_result(_libc.syscall(_SYS_PIDFD_SEND_SIGNAL, pidfd, signal_number, None, 0), "pidfd_send_signal")


def mount_filesystem(source: str | Path, target: str | Path, flags: int = 0, kind: str = "", data: str = "") -> None:
    arguments = os.fsencode(source), os.fsencode(target), kind.encode(), ctypes.c_ulong(flags), data.encode()
    _check_result(_libc.mount(*arguments), f"mount {target}")


def bind_mount(source: str | Path, target: str | Path) -> None:
    mount_filesystem(source, target, MS_BIND | MS_REC)


def make_read_only(mount_point: str) -> None:
    # In a user namespace, a remount may not clear these flags of the original mount.
    locked = os.statvfs(mount_point).f_flag & (MS_NOSUID | MS_NODEV | MS_NOEXEC)
    mount_filesystem("", mount_point, MS_REMOUNT | MS_BIND | MS_RDONLY | locked)


def set_parent_death_signal() -> None:
    _check_result(_libc.prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL)), "prctl")


def read_start_time(pid: int) -> int:
    """Return the start time of process `pid` in clock ticks. PIDs are reused, but the pair is unique."""
    return int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[19])


def open_process(pid: int, started: int) -> int | None:
    """Return a pidfd for the process with this `pid` and start time `started`, or None if it no longer exists."""
    try:
        pidfd = open_pidfd(pid)
    except ProcessLookupError:
        return None
    try:
        if read_start_time(pid) == started:
            return pidfd
    except FileNotFoundError, ProcessLookupError:
        pass
    os.close(pidfd)
    return None


def wait_for_exit(pidfd: int, timeout: float | None = None) -> bool:
    poll = select.poll()
    poll.register(pidfd, select.POLLIN)
    return bool(poll.poll(None if timeout is None else timeout * 1000))


def decode_exit_status(status: int) -> int:
    """Convert the wait `status` to a shell's exit code: 128 plus the signal number for a killed process."""
    code = os.waitstatus_to_exitcode(status)
    return code if code >= 0 else 128 - code
