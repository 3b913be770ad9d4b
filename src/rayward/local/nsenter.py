"""`nsenter PID START_TIME [NAME=VALUE ...] -- COMMAND ...` runs a command in the namespaces of a cluster's PID 1.

Only a child process can join a PID namespace, so this process remains as the command's parent. It forwards signals
and the exit code, and the command is killed if it exits.
"""

import os
import signal
import sys
from pathlib import Path
from typing import NoReturn

from rayward.local import syscalls

FORWARDED_SIGNALS = {signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2}
AWAITED_SIGNALS = {*FORWARDED_SIGNALS, signal.SIGCHLD}
SI_KERNEL = 0x80  # The si_code of a signal that the kernel sent; see sigaction(2).


def main(pid: str, started: str, *arguments: str) -> int:
    separator = arguments.index("--")
    os.environ.update(dict(setting.split("=", 1) for setting in arguments[:separator]))
    directory, parent_pidfd = Path.cwd(), syscalls.open_pidfd(os.getpid())
    init = syscalls.open_process(int(pid), int(started))
    if init is None:
        sys.exit("The local cluster has stopped.")
    os.setns(init, syscalls.ALL_NAMESPACES)
    signal.pthread_sigmask(signal.SIG_BLOCK, AWAITED_SIGNALS)
    if (child := os.fork()) == 0:
        _exec_command(arguments[separator + 1 :], directory, parent_pidfd)
    return _forward_signals(child)


def _exec_command(argv: tuple[str, ...], directory: Path, parent_pidfd: int) -> NoReturn:
    syscalls.set_parent_death_signal()
    if syscalls.wait_for_exit(parent_pidfd, timeout=0):  # the parent exited before the death signal was set
        os._exit(1)
    for ignored_by_python in signal.SIGPIPE, signal.SIGXFSZ:
        signal.signal(ignored_by_python, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, AWAITED_SIGNALS)
    try:
        os.chdir(directory)
        os.execvp(argv[0], argv)
    except OSError as error:
        print(f"Cannot run {argv[0]} in {directory} inside the local cluster: {error.strerror}", file=sys.stderr)
        os._exit(127)


def _forward_signals(child: int) -> int:
    while True:
        received = signal.sigwaitinfo(AWAITED_SIGNALS)
        if received.si_signo == signal.SIGCHLD:
            exited_pid, status = os.waitpid(child, os.WNOHANG)
            if exited_pid:
                return syscalls.decode_exit_status(status)
        elif received.si_code != SI_KERNEL:  # terminal signals reach the command directly
            os.kill(child, received.si_signo)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
