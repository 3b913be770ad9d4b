"""Installs packages from conda-forge. Also runs as a program, with the arguments `DIRECTORY SPEC...`."""

import asyncio
import sys
from pathlib import Path

lazy import rattler  # Slow to import, and only the installer subprocess needs it.

from rayward.local import cache

PACKAGES = frozendict(
    kubernetes=("kubernetes-server==1.34.3", "kubernetes-client==1.34.3", "kubernetes-helm==4.2.0", "etcd==3.4.16"),
    node=("cni-plugins==1.3.0", "coredns==1.8.4", "runc==1.4.1"),
    image=("python=3.11", "openssl=3.6", "redis-server==7.4.7", "uv==0.12.21", "wget==1.25.0"),
)


def ensure_prefix(name: str) -> Path:
    """Return the prefix of the package group `name`, installing it on first use."""
    specs = PACKAGES[name]

    def install_prefix(directory: Path) -> None:
        print(f"Downloading from conda-forge, once: {', '.join(specs)}", file=sys.stderr, flush=True)
        cache.run_installer(sys.executable, "-P", "-m", __name__, directory, *specs)
        for library in directory.glob("lib/python3.??"):
            # The packaged bytecode is stale, and containers cannot save what they compile.
            cache.run_installer(directory / "bin/python", "-m", "compileall", "-q", "-j0", "-x/tests?/", library)

    return cache.install_once(name, specs, install_prefix)


async def _install_packages(directory: str, *specs: str) -> None:
    gateway = rattler.Gateway(cache_dir=cache.get_downloads_directory() / "repodata")
    virtual_packages = rattler.VirtualPackage.detect()
    records = await rattler.solve(["conda-forge"], specs, gateway=gateway, virtual_packages=virtual_packages)
    await rattler.install(
        records, directory, cache_dir=cache.get_downloads_directory() / "conda", show_progress=sys.stderr.isatty()
    )


if __name__ == "__main__":
    try:
        asyncio.run(_install_packages(*sys.argv[1:]))
    except Exception as error:  # rattler's errors share no base class
        sys.exit(f"conda-forge: {error}")
