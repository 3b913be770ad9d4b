"""containerd, runc and the pod network."""

import json
import shlex
import sys
import threading
from pathlib import Path

from rayward.local import images, namespaces, network
from rayward.local.binaries import NodeBinaries
from rayward.local.namespaces import RUNTIME_DIRECTORY
from rayward.local.processes import ProcessManager
from rayward.local.registry import Registry


def start_containerd(binaries: NodeBinaries, host_mounts: tuple[str, ...], processes: ProcessManager) -> None:
    registry = Registry(binaries, host_mounts)
    threading.Thread(target=registry.serve_forever, daemon=True).start()
    # Configured as `server` rather than as a mirror, so containerd cannot fall back to a real registry.
    address = f"http://127.0.0.1:{registry.server_port}"
    namespaces.write_runtime_file("registries/_default/hosts.toml", f'server = "{address}"\n[host."{address}"]\n')
    namespaces.write_runtime_file("cni/pods.conflist", json.dumps(_POD_NETWORK))
    config = namespaces.write_runtime_file(
        "containerd.toml", _build_containerd_config(binaries, _write_runc_wrapper(binaries, host_mounts))
    )
    processes.start("containerd", [binaries.containerd, f"--config={config}"])


_POD_NETWORK = {
    "cniVersion": "1.0.0",
    "name": "pods",
    "plugins": [
        {
            "type": "bridge",
            "bridge": network.BRIDGE,
            "isGateway": True,
            "hairpinMode": True,
            "ipam": {"type": "host-local", "subnet": str(network.POD_CIDR), "routes": [{"dst": "0.0.0.0/0"}]},
        }
    ],
}


def _write_runc_wrapper(binaries: NodeBinaries, host_mounts: tuple[str, ...]) -> Path:
    edits = {
        "system": images.list_system_mounts(),
        "host_mounts": [binaries.image_prefix, *binaries.ray_environments.values(), *sorted(host_mounts)],
        "single_uid": namespaces.is_single_uid_mapped(),
    }
    edits_path = namespaces.write_runtime_file("oci-edits.json", json.dumps(edits))
    hook_command = shlex.join([sys.executable, "-IS", str(Path(__file__).with_name("oci_hook.py")), str(edits_path)])
    runc = shlex.quote(f"{binaries.prefix}/bin/runc")
    script = (
        f'#!/bin/sh\ncase " $* " in *" create "*) {hook_command} "$@" || exit ;; esac\n'
        f'exec {runc} --rootless=true "$@"\n'
    )
    wrapper = namespaces.write_runtime_file("runc", script)
    wrapper.chmod(0o755)
    return wrapper


def _build_containerd_config(binaries: NodeBinaries, runc: Path) -> str:
    disabled_plugins = [
        "internal.v1.opt",
        *(f"snapshotter.v1.{name}" for name in ("aufs", "btrfs", "devmapper", "zfs")),
    ]
    return f"""version = 2
disabled_plugins = {json.dumps([f"io.containerd.{name}" for name in disabled_plugins])}

[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "local.test/pause:1"
disable_cgroup = true
disable_apparmor = true
disable_hugetlb_controller = true
restrict_oom_score_adj = true
registry.config_path = "{RUNTIME_DIRECTORY}/registries"
cni = {{ bin_dir = {json.dumps(f"{binaries.prefix}/lib/cni")}, conf_dir = "{RUNTIME_DIRECTORY}/cni" }}

[plugins."io.containerd.grpc.v1.cri".containerd]
# The root filesystem is small enough to copy, and unlike overlayfs this works on every kernel.
snapshotter = "native"

[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"
options = {{ BinaryName = "{runc}", NoNewKeyring = true }}

# Read by containerd 2 only, whose transfer service unpacks for overlayfs alone.
[plugins."io.containerd.cri.v1.images"]
use_local_image_pull = true
"""
