"""Binaries that conda-forge lacks, such as containerd and nft: the host's, or else unpacked from its apt sources."""

import getpass
import os
import shlex
import shutil
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from rayward.local import cache
from rayward.local.errors import build_unsupported_host_error

PACKAGES = frozendict(containerd="containerd", nft="nftables", chromium="chromium")
SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


def ensure_binary(name: str) -> Path:
    """Return the path of the binary `name`. Its helpers, such as containerd's shim, are in the same directory."""
    if binary_path := shutil.which(name, path=f"{os.environ.get('PATH', '')}:{SYSTEM_PATH}"):
        return Path(binary_path)
    if not shutil.which("apt-get"):
        raise build_unsupported_host_error(f"it has no `{name}`. Install your distribution's package {PACKAGES[name]}.")
    cache_key = (PACKAGES[name], Path("/etc/os-release").read_text())
    return cache.install_once(name, cache_key, lambda directory: _unpack_package(name, directory)) / "bin" / name


def _unpack_package(name: str, directory: Path) -> None:
    """Download the package for `name` and extract it into `directory`, without root and without installing it."""
    package = PACKAGES[name]
    print(f"Downloading with apt, once: {package}", file=sys.stderr, flush=True)
    lists = cache.get_downloads_directory() / "apt"
    with cache.lock_directory(lists), TemporaryDirectory(dir=directory) as temporary_directory:
        for partial in lists / "partial", Path(temporary_directory, "archives/partial"):
            partial.mkdir(parents=True, exist_ok=True)
        settings = {
            "Dir::State::Lists": lists,
            "Dir::Cache": temporary_directory,
            "Debug::NoLocking": "true",
            "APT::Sandbox::User": getpass.getuser(),
        }
        apt = ["apt-get", "-qq", *(f"--option={key}={value}" for key, value in settings.items())]
        cache.run_installer(*apt, "update")
        cache.run_installer(
            *apt, "install", "--download-only", "--reinstall", "--no-install-recommends", "--yes", package
        )
        for archive in Path(temporary_directory).glob("archives/*.deb"):
            cache.run_installer("dpkg", "--extract", archive, directory)
    _write_launchers(name, directory)


def _write_launchers(name: str, directory: Path) -> None:
    """Write launchers for `name` and its helpers to `directory`/bin, so that they load the unpacked libraries."""
    libraries = ":".join(
        str(path) for pattern in ("lib/*-linux-*", "usr/lib/*-linux-*") for path in directory.glob(pattern)
    )
    (directory / "bin").mkdir(exist_ok=True)
    for path in directory.glob(f"usr/*bin/{name}*"):
        launcher = directory / "bin" / path.name
        if libraries:
            launcher.write_text(
                f'#!/bin/sh\nLD_LIBRARY_PATH={shlex.quote(libraries)} exec {shlex.quote(str(path))} "$@"\n'
            )
            launcher.chmod(0o755)
        else:
            launcher.symlink_to(path)
