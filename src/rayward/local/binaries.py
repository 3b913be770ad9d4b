"""The paths of the binaries that a local cluster runs."""

import platform
import sys

import msgspec

from rayward.local import conda, debian, ray_env
from rayward.local.errors import build_unsupported_host_error
from rayward.local.options import Options


class NodeBinaries(msgspec.Struct, frozen=True):
    prefix: str
    containerd: str
    nft: str
    image_prefix: str
    ray_environments: dict[str, str]


class Binaries(msgspec.Struct, frozen=True):
    kubernetes_bin: str
    node: NodeBinaries | None


def fetch_binaries(options: Options) -> Binaries:
    """Return the binaries that `options` requires, downloading those that are not cached."""
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        raise build_unsupported_host_error(
            f"it needs Linux on x86-64, and this is {platform.system()} on {platform.machine()}."
        )
    return Binaries(
        str(conda.ensure_prefix("kubernetes") / "bin"), _fetch_node_binaries(options) if options.node else None
    )


def _fetch_node_binaries(options: Options) -> NodeBinaries:
    return NodeBinaries(
        containerd=str(debian.ensure_binary("containerd")),
        nft=str(debian.ensure_binary("nft")),
        prefix=str(conda.ensure_prefix("node")),
        image_prefix=str(conda.ensure_prefix("image")),
        ray_environments={version: str(ray_env.ensure_environment(version)) for version in options.ray_versions},
    )
