"""Starts and monitors the cluster's long-running processes."""

import http.client
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path

from rayward.local.errors import LocalClusterError

TIMEOUT_SECONDS = 180


class ProcessManager:
    def __init__(self, logs: Path) -> None:
        self._logs = logs
        self._running: dict[str, subprocess.Popen[bytes]] = {}
        self._argv: dict[str, list[str]] = {}

    def start(self, name: str, argv: list[str]) -> None:
        with self._get_log_path(name).open("ab") as log:
            self._running[name] = subprocess.Popen(argv, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        self._argv[name] = argv
        print(f"Started {name} as process {self._running[name].pid}", file=sys.stderr, flush=True)

    def restart_on_exit(self, name: str) -> None:
        """Restart the process `name` whenever it exits, as an init system would."""

        def restart_forever() -> None:
            while True:
                print(f"{name} exited with code {self._running[name].wait()}", file=sys.stderr, flush=True)
                time.sleep(1)
                self.start(name, self._argv[name])

        threading.Thread(target=restart_forever, daemon=True).start()

    def stop(self, name: str) -> None:
        process = self._running.pop(name)
        process.kill()
        process.wait()

    def wait_until(self, description: str, predicate: Callable[[], object], *, log_source: str) -> None:
        """Poll `predicate` until it is true, ignoring connection errors.

        Raises LocalClusterError if any process exits, or with the log of the process `log_source` on timeout.
        """
        started_at = time.monotonic()
        while True:
            try:
                if predicate():
                    print(
                        f"Waited {time.monotonic() - started_at:.1f} s for {description}", file=sys.stderr, flush=True
                    )
                    return
            except OSError, http.client.HTTPException:
                pass
            for name, process in self._running.items():
                if process.poll() is not None:
                    raise build_failure_error(f"{name} exited with code {process.returncode}", self._get_log_path(name))
            if time.monotonic() > started_at + TIMEOUT_SECONDS:
                raise build_failure_error(
                    f"Timed out after {TIMEOUT_SECONDS} s waiting for {description}", self._get_log_path(log_source)
                )
            time.sleep(0.05)

    def _get_log_path(self, name: str) -> Path:
        return self._logs / f"{name}.log"


def build_failure_error(description: str, log: Path) -> LocalClusterError:
    """Build an error from `description` and the last lines of `log`, which is deleted with the cluster."""
    lines = log.read_text(errors="replace").splitlines()[-10:]
    return LocalClusterError("\n".join([f"{description}. {log.name} ends:", *(f"  {line:.400}" for line in lines)]))
