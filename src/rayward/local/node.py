"""The components that a control plane needs to run pods: one node, the scheduler, DNS and kube-proxy."""

import json
import socket
from pathlib import Path

from rayward.local import container_runtime, kubelet, namespaces, network, pki, volumes
from rayward.local.binaries import NodeBinaries
from rayward.local.control_plane import ControlPlane
from rayward.local.options import Options
from rayward.local.processes import ProcessManager

_NODE_PATH = "/api/v1/nodes/node"


class LocalNode:
    def __init__(
        self, options: Options, binaries: NodeBinaries, control_plane: ControlPlane, processes: ProcessManager
    ) -> None:
        self._options, self._binaries, self._control_plane, self._processes = (
            options,
            binaries,
            control_plane,
            processes,
        )

    def prepare_runtime(self) -> None:
        """Start containerd and write the fake hardware files. Neither needs the API server."""
        container_runtime.start_containerd(self._binaries, self._options.host_mounts, self._processes)
        kubelet.write_fake_hardware(self._options.cpus, self._options.memory_gib)

    def start(self) -> None:
        control_plane, start, prefix = self._control_plane, self._processes.start, self._binaries.prefix
        start("kubelet", kubelet.build_argv(prefix, control_plane.kubeconfig, pki.CA, pki.SERVER_CERT, pki.SERVER_KEY))
        start("kube-scheduler", _build_scheduler_argv(control_plane.kubeconfig))
        start("coredns", [f"{prefix}/bin/coredns", f"-conf={_write_corefile(control_plane.kubeconfig)}"])
        volumes.start_provisioner(control_plane)
        control_plane.wait_for_path(_NODE_PATH, log_source="kubelet")
        start("kube-proxy", ["kube-proxy", f"--config={_write_proxy_config(control_plane.kubeconfig)}"])
        if self._options.gpus:
            gpus = {"nvidia.com/gpu": str(self._options.gpus)}
            control_plane.request("PATCH", f"{_NODE_PATH}/status", {"status": {"capacity": gpus, "allocatable": gpus}})

    def wait_until_ready(self) -> None:
        """Wait for everything that the first pod needs: a schedulable node, the root CA, DNS and Service routing."""
        wait_until = self._processes.wait_until
        wait_until("a schedulable node", self._is_schedulable, log_source="kubelet")
        self._control_plane.wait_for_path(
            "/api/v1/namespaces/default/configmaps/kube-root-ca.crt", log_source="kube-controller-manager"
        )
        name = "kubernetes.default.svc.cluster.local."
        wait_until(f"DNS resolution of {name}", lambda: socket.gethostbyname(name), log_source="coredns")
        wait_until(
            "the kubernetes Service",
            lambda: network.is_port_open(str(network.API_SERVICE_ADDRESS), 443),
            log_source="kube-proxy",
        )
        self._processes.restart_on_exit("kubelet")

    def _is_schedulable(self) -> bool:
        node = json.loads(self._control_plane.request("GET", _NODE_PATH))
        ready = any(
            condition["type"] == "Ready" and condition["status"] == "True" for condition in node["status"]["conditions"]
        )
        return ready and not node["spec"].get("taints")


def _build_scheduler_argv(kubeconfig: Path) -> list[str]:
    return [
        "kube-scheduler",
        f"--kubeconfig={kubeconfig}",
        "--leader-elect=false",
        "--secure-port=0",
        "--kube-api-qps=500",
        "--kube-api-burst=1000",
    ]


def _write_proxy_config(kubeconfig: Path) -> Path:
    config = {
        "apiVersion": "kubeproxy.config.k8s.io/v1alpha1",
        "kind": "KubeProxyConfiguration",
        "clientConnection": {"kubeconfig": str(kubeconfig)},
        "mode": "nftables",
        "clusterCIDR": str(network.POD_CIDR),
        # Zero values leave the host's settings unchanged.
        "oomScoreAdj": 0,
        "conntrack": {"maxPerCore": 0, "tcpEstablishedTimeout": "0s", "tcpCloseWaitTimeout": "0s"},
    }
    return namespaces.write_runtime_file("kube-proxy.json", json.dumps(config))


def _write_corefile(kubeconfig: Path) -> Path:
    """Write CoreDNS's config: no cache, so that a new Service resolves at once, and NXDOMAIN for external names."""
    return namespaces.write_runtime_file(
        "Corefile",
        f"""cluster.local in-addr.arpa ip6.arpa {{
  bind {network.NODE_ADDRESS}
  errors
  kubernetes {{
    kubeconfig "{kubeconfig}" {pki.CONTEXT}
    pods insecure
    ttl 1
  }}
}}
. {{
  bind {network.NODE_ADDRESS}
  template ANY ANY {{
    rcode NXDOMAIN
  }}
}}
""",
    )
