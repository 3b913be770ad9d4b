"""Runs kubelet with fake CPU and memory capacity. Also runs as a program: `LIBSECCOMP COMMAND...`."""

import ctypes
import json
import os
import re
import sys
from pathlib import Path

from rayward.local import namespaces, network, syscalls
from rayward.local.namespaces import RUNTIME_DIRECTORY

_FAKE_MOUNTS = frozendict(meminfo="/proc/meminfo", cpu="/sys/devices/system/cpu", node="/sys/devices/system/node")
_FAKE_HARDWARE_DIRECTORY = "fake-hardware"


def write_fake_hardware(cpus: int, memory_gib: int) -> None:
    for cpu in range(cpus):
        namespaces.write_runtime_file(f"{_FAKE_HARDWARE_DIRECTORY}/cpu/cpu{cpu}/topology/core_id", f"{cpu}\n")
        namespaces.write_runtime_file(f"{_FAKE_HARDWARE_DIRECTORY}/cpu/cpu{cpu}/topology/physical_package_id", "0\n")
    namespaces.write_runtime_file(f"{_FAKE_HARDWARE_DIRECTORY}/cpu/online", f"0-{cpus - 1}\n")
    meminfo = re.sub(r"MemTotal:.*", f"MemTotal: {memory_gib << 20} kB", Path("/proc/meminfo").read_text())
    namespaces.write_runtime_file(f"{_FAKE_HARDWARE_DIRECTORY}/meminfo", meminfo)
    (RUNTIME_DIRECTORY / _FAKE_HARDWARE_DIRECTORY / "node").mkdir()


def build_argv(prefix: str, kubeconfig: Path, ca: Path, cert: Path, key: Path) -> list[str]:
    config = {
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        # Without cgroups, the code for resizing a pod crashes the kubelet when a running pod is deleted by force.
        "featureGates": {"KubeletInUserNamespace": True, "InPlacePodVerticalScaling": False},
        "authentication": {"x509": {"clientCAFile": str(ca)}},
        "tlsCertFile": str(cert),
        "tlsPrivateKeyFile": str(key),
        "clusterDNS": [str(network.NODE_ADDRESS)],
        "clusterDomain": "cluster.local",
        "resolvConf": "",
        "volumePluginDir": f"{RUNTIME_DIRECTORY}/volume-plugins",
        # kubelet must not manage the host's cgroups, swap, firewall or disk.
        "cgroupsPerQOS": False,
        "enforceNodeAllocatable": [],
        "failCgroupV1": False,
        "failSwapOn": False,
        "oomScoreAdj": 0,
        "makeIPTablesUtilChains": False,
        "hairpinMode": "none",
        "evictionHard": {"memory.available": "0%"},
        "imageGCHighThresholdPercent": 100,
        # Remove the rate limits that would delay pod startup.
        "serializeImagePulls": False,
        "registryPullQPS": 0,
        "kubeAPIQPS": 500,
        "kubeAPIBurst": 1000,
        "maxPods": 250,
        "syncFrequency": "10s",
    }
    return [
        *(sys.executable, "-P", "-m", __name__, f"{prefix}/lib/libseccomp.so.2"),
        "kubelet",
        f"--config={namespaces.write_runtime_file('kubelet.json', json.dumps(config))}",
        f"--kubeconfig={kubeconfig}",
        f"--node-ip={network.NODE_ADDRESS}",
    ]


def main(libseccomp: str, *argv: str) -> None:
    os.unshare(os.CLONE_NEWNS)
    for directory in "/proc", "/sys":
        syscalls.mount_filesystem("", directory, syscalls.MS_REC | syscalls.MS_PRIVATE)
    for name, target in _FAKE_MOUNTS.items():
        if Path(target).exists():
            syscalls.bind_mount(RUNTIME_DIRECTORY / _FAKE_HARDWARE_DIRECTORY / name, target)
    if namespaces.is_single_uid_mapped():
        _ignore_chown(libseccomp)
    os.execvp(argv[0], argv)


def _ignore_chown(libseccomp: str) -> None:
    """Make chown a no-op. With only UID 0 mapped it fails, and no pod with runAsUser or fsGroup would start."""
    allow, return_success = 0x7FFF0000, 0x00050000
    library = ctypes.CDLL(libseccomp)
    library.seccomp_init.restype = ctypes.c_void_p
    rules = ctypes.c_void_p(library.seccomp_init(allow))
    for call in b"chown", b"lchown", b"fchown", b"fchownat":
        library.seccomp_rule_add(rules, return_success, library.seccomp_syscall_resolve_name(call), 0)
    if failure := library.seccomp_load(rules):
        raise OSError(-failure, "seccomp_load")


if __name__ == "__main__":
    main(*sys.argv[1:])
