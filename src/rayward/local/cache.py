"""The cache directory for downloads and installed programs."""

import fcntl
import hashlib
import os
import shlex
import shutil
import subprocess
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from rayward.local import syscalls
from rayward.local.errors import LocalClusterError


def get_cache_directory() -> Path:
    if configured := os.environ.get("RAYWARD_CACHE_DIR"):
        return Path(configured).resolve()
    return (Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "rayward").resolve()


def get_downloads_directory() -> Path:
    """Return the directory of archives and indexes. Only installers read it, so it is safe to delete."""
    return get_cache_directory() / "downloads"


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    directory.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def install_once(name: str, cache_key: Sequence[str], install: Callable[[Path], None]) -> Path:
    """Return the directory for `name` and `cache_key`, calling `install` to populate it on first use.

    A different `cache_key` selects a new directory. An interrupted installation restarts from an empty one.
    """
    digest = hashlib.sha256("\n".join(cache_key).encode()).hexdigest()[:8]
    directory = get_cache_directory() / "programs" / f"{name}-{digest}"
    completion_marker = directory / ".complete"
    if completion_marker.exists():
        return directory
    with lock_directory(get_cache_directory() / "locks" / name), _set_public_umask():
        if not completion_marker.exists():
            shutil.rmtree(directory, ignore_errors=True)
            directory.mkdir(parents=True)
            install(directory)
            completion_marker.touch()
    return directory


def run_installer(*argv: str | Path, env: dict[str, str] | None = None) -> None:
    """Run `argv` with its output on stderr. It is killed if this process, which holds the install lock, exits."""
    if subprocess.run(
        argv, env=env, stdin=subprocess.DEVNULL, stdout=2, preexec_fn=syscalls.set_parent_death_signal
    ).returncode:
        raise LocalClusterError(f"A download failed; see the output above. Command: {shlex.join(map(str, argv))}")


@contextmanager
def _set_public_umask() -> Iterator[None]:
    """Make new files world-readable, because containers run the installed programs under any UID."""
    previous = os.umask(0o022)
    try:
        yield
    finally:
        os.umask(previous)
