"""Synthetic container images. None is downloaded: each is a minimal root filesystem plus bind mounts from the host."""

import io
import re
import shlex
import sys
import tarfile
from pathlib import Path
from typing import Any

from rayward.local.binaries import NodeBinaries

TOOLS_DIRECTORY = "/opt/tools/bin"
_SYSTEM_DIRECTORIES = ("bin", "sbin", "lib", "lib64")
# /usr/local is not mounted from the host, because manifests mount files there.
_HOST_SYSTEM_PATHS = (
    *(f"/usr/{name}" for name in (*_SYSTEM_DIRECTORIES, "libexec", "share")),
    *("/etc/alternatives", "/etc/ld.so.cache", "/etc/ssl/certs"),
)

# The official image is built with protected mode off, which a configuration file can turn back on.
_REDIS_SERVER = """#!/bin/sh
case $1 in
  -v | --version | -h | --help | -) exec {server} "$@" ;;
  "" | -*) exec {server} --protected-mode no "$@" ;;
  *) exec {server} --protected-mode no --include "$@" ;;
esac
"""
_REDIS_ENTRYPOINT = """#!/bin/sh
case $1 in -* | *.conf) set -- redis-server "$@" ;; esac
exec "$@"
"""


def list_rayward_directories() -> tuple[str, ...]:
    """List the host directories to mount so that an image named `rayward` runs this installation."""
    directories = (sys.base_prefix, sys.prefix, str(Path(__file__).parents[2]))
    return tuple(directory for directory in dict.fromkeys(directories) if directory != "/usr")


def list_system_mounts() -> list[str]:
    """List the host paths that give every container its shell, core utilities and C library."""
    unmerged = [f"/{name}" for name in _SYSTEM_DIRECTORIES if not Path("/", name).is_symlink()]
    return [path for path in (*_HOST_SYSTEM_PATHS, *unmerged) if Path(path).exists()]


def select_ray_version(tag: str, installed: tuple[str, ...]) -> str:
    return next((version for version in installed if re.match(rf"{re.escape(version)}(?!\d)", tag)), installed[0])


def build_image_config(
    repository: str, tag: str, binaries: NodeBinaries, host_mounts: tuple[str, ...]
) -> dict[str, Any]:
    ray = binaries.ray_environments[select_ray_version(tag, tuple(binaries.ray_environments))]
    mounted_venvs = [f"{directory}/bin" for directory in host_mounts if Path(directory, "pyvenv.cfg").exists()]
    path = [f"{ray}/bin", TOOLS_DIRECTORY, "/usr/local/bin", "/usr/sbin", "/usr/bin", "/sbin", "/bin", *mounted_venvs]
    base = {
        "Env": [
            f"PATH={':'.join(path)}",
            "HOME=/home/ray",
            "LANG=C.UTF-8",
            "RAY_USAGE_STATS_ENABLED=0",
            # Without cgroups, every pod would size its object store from the whole machine's memory.
            "RAY_DEFAULT_OBJECT_STORE_MAX_MEMORY_BYTES=500000000",
        ],
        "Cmd": ["sleep", "infinity"],
        "WorkingDir": "/home/ray",
        # Each image name needs a distinct image ID, or a pod's status shows another pod's image.
        "Labels": {"name": f"{repository}:{tag}"},
    }
    name = repository.rpartition("/")[2]
    if name == "redis":
        return base | {"Entrypoint": ["docker-entrypoint.sh"], "Cmd": ["redis-server"], "WorkingDir": "/data"}
    if name == "rayward":
        return base | {"Entrypoint": ["rayward"], "Cmd": ["operator"], "User": "1000"}
    return base | {"User": "1000"} if name.startswith("ray") else base


def build_layer(binaries: NodeBinaries) -> bytes:
    """Build the single layer that all images share, as a tar archive."""
    tools = f"{binaries.image_prefix}/bin"
    directories = {
        **dict.fromkeys(("etc", "home", "root", "usr", "usr/local", "opt", "opt/tools", TOOLS_DIRECTORY[1:]), 0o755),
        "home/ray": 0o777,
        "data": 0o777,
        "tmp": 0o1777,
    }
    links = {
        **{name: str(Path("/", name).readlink()) for name in _SYSTEM_DIRECTORIES if Path("/", name).is_symlink()},
        **{f"{TOOLS_DIRECTORY[1:]}/{name}": f"{tools}/{name}" for name in ("openssl", "redis-cli", "wget")},
    }
    files = {
        "etc/passwd": "root:x:0:0::/root:/bin/bash\nray:x:1000:100::/home/ray:/bin/bash\n",
        "etc/group": "root:x:0:\nusers:x:100:\n",
        "etc/nsswitch.conf": "hosts: files dns\n",
        # Without this file, Ray's dashboard queries cloud metadata endpoints to detect its provider.
        "home/ray/ray_bootstrap_config.yaml": "{}\n",
        "root/ray_bootstrap_config.yaml": "{}\n",
        f"{TOOLS_DIRECTORY[1:]}/redis-server": _REDIS_SERVER.format(server=shlex.quote(f"{tools}/redis-server")),
        f"{TOOLS_DIRECTORY[1:]}/docker-entrypoint.sh": _REDIS_ENTRYPOINT,
    }
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        for name, mode in directories.items():
            _add_tar_entry(tar, name, tarfile.DIRTYPE, mode)
        for name, target in links.items():
            _add_tar_entry(tar, name, tarfile.SYMTYPE, 0o777, link=target)
        for name, text in files.items():
            _add_tar_entry(tar, name, tarfile.REGTYPE, 0o755 if text.startswith("#!") else 0o644, content=text.encode())
    return archive.getvalue()


def _add_tar_entry(
    tar: tarfile.TarFile, name: str, kind: bytes, mode: int, *, link: str = "", content: bytes = b""
) -> None:
    entry = tarfile.TarInfo(name)
    entry.type, entry.mode, entry.linkname, entry.size = kind, mode, link, len(content)
    tar.addfile(entry, io.BytesIO(content))
