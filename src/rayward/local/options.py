"""The options of a local cluster."""

import re

import msgspec

DEFAULT_RAY_VERSION = "2.61.0"


class Options(msgspec.Struct, frozen=True, kw_only=True):
    name: str | None = None
    """The name by which other processes find the cluster. Random by default."""

    node: bool = True
    """If False, only the control plane runs: no pod starts, and the caller writes pod status and Nodes."""

    controller_manager: bool = True
    """If False, only etcd and the API server run. Requires `node=False`."""

    ray_versions: tuple[str, ...] = (DEFAULT_RAY_VERSION,)
    """An image whose tag starts with one of these versions runs that Ray. Any other image runs the first."""

    host_mounts: tuple[str, ...] = msgspec.field(name="lent_folders", default=())
    """Host directories that are mounted read-only in every container, at the same paths."""

    cpus: int = 256
    memory_gib: int = 1024
    gpus: int = 16
    """`cpus`, `memory_gib` and `gpus` are the node's reported capacity, regardless of the host's hardware."""

    api_server_flags: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if self.name is not None and not re.fullmatch(r"[a-z0-9][a-z0-9-]{0,62}", self.name):
            raise ValueError(f"name: {self.name!r} must be up to 63 lower-case letters, digits and hyphens")
        if self.node and not self.controller_manager:
            raise ValueError("controller_manager: must be True when node is True")
        if not self.ray_versions or not all(re.fullmatch(r"\d+\.\d+\.\d+", version) for version in self.ray_versions):
            raise ValueError(
                f"ray_versions: {self.ray_versions} must list full versions, such as {DEFAULT_RAY_VERSION}"
            )
        for field, minimum, maximum in ("cpus", 1, 4096), ("memory_gib", 1, 2**20), ("gpus", 0, 4096):
            if not minimum <= (value := getattr(self, field)) <= maximum:
                raise ValueError(f"{field}: must be from {minimum} to {maximum}, not {value}")
