"""etcd, the API server and the controller manager."""

import json
import ssl
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rayward.local import network, pki
from rayward.local.namespaces import RUNTIME_DIRECTORY
from rayward.local.processes import ProcessManager
from rayward.local.state import LaunchConfig

ETCD_URL = "http://127.0.0.1:2379"
# Without a node, callers write Nodes and pod status themselves, so controllers that overwrite those are disabled.
CONTROLLERS_WITHOUT_NODE = (
    "clusterrole-aggregation-controller",
    "disruption-controller",
    "endpointslice-controller",
    "garbage-collector-controller",
    "job-controller",
    "namespace-controller",
    "resourcequota-controller",
    "serviceaccount-controller",
)


class ControlPlane:
    def __init__(self, launch_config: LaunchConfig, port: int, processes: ProcessManager) -> None:
        self.kubeconfig = Path(launch_config.directory, "kubeconfig")
        self._options, self._port, self._processes = launch_config.options, port, processes
        self._server = f"https://127.0.0.1:{port}"
        pki.create_certificates()
        self.kubeconfig.touch(mode=0o600)
        self.kubeconfig.write_text(json.dumps(pki.build_kubeconfig(self._server), indent=2))
        self._tls = ssl.create_default_context(cafile=pki.CA)
        self._tls.load_cert_chain(pki.ADMIN_CERT, pki.ADMIN_KEY)

    def start(self) -> None:
        self._processes.start("etcd", _build_etcd_argv())
        # The API server backs off for a second if its first call to etcd fails.
        self._processes.wait_until("etcd's port", lambda: network.is_port_open("127.0.0.1", 2379), log_source="etcd")
        self._start_api_server()
        if self._options.controller_manager:
            self._processes.start("kube-controller-manager", self._build_controller_manager_argv())

    def wait_until_ready(self) -> None:
        if self._options.controller_manager:
            self.wait_for_path(
                "/api/v1/namespaces/default/serviceaccounts/default", log_source="kube-controller-manager"
            )
        else:
            self.wait_for_path("/api/v1/namespaces/default", log_source="kube-apiserver")

    def restart_api_server(self) -> None:
        self._processes.stop("kube-apiserver")
        self._start_api_server()
        # The garbage collector can be slow to notice deletions from during the outage. A restart makes it relist.
        self.restart_controller_manager()

    def restart_controller_manager(self) -> None:
        if not self._options.controller_manager:
            return
        account = "/api/v1/namespaces/kube-public/serviceaccounts/default"
        self.wait_for_path(account, log_source="kube-controller-manager")
        self._processes.stop("kube-controller-manager")
        self.request("DELETE", account)  # The new process recreates it, which signals that it is ready.
        self._processes.start("kube-controller-manager", self._build_controller_manager_argv())
        self.wait_for_path(account, log_source="kube-controller-manager")

    def wait_for_path(self, path: str, *, log_source: str) -> None:
        self._processes.wait_until(f"GET {path}", lambda: self.request("GET", path), log_source=log_source)

    def request(self, method: str, path: str, body: Any = None) -> bytes:
        content_type = "application/merge-patch+json" if method == "PATCH" else "application/json"
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self._server + path, data, {"Content-Type": content_type}, method=method)
        with urllib.request.urlopen(request, context=self._tls, timeout=60) as response:
            content: bytes = response.read()
        return content

    def watch(self, path: str) -> Iterator[Any]:
        """Yield a watch event for every existing object at `path`, then one for each change."""
        with urllib.request.urlopen(f"{self._server}{path}?watch=true", context=self._tls) as response:
            yield from map(json.loads, response)

    def _start_api_server(self) -> None:
        self._processes.start("kube-apiserver", self._build_api_server_argv())
        self.wait_for_path("/readyz", log_source="kube-apiserver")

    def _build_api_server_argv(self) -> list[str]:
        argv = [
            "kube-apiserver",
            f"--etcd-servers={ETCD_URL}",
            f"--secure-port={self._port}",
            f"--advertise-address={network.NODE_ADDRESS}",
            f"--service-cluster-ip-range={network.SERVICE_CIDR}",
            f"--tls-cert-file={pki.SERVER_CERT}",
            f"--tls-private-key-file={pki.SERVER_KEY}",
            f"--client-ca-file={pki.CA}",
            "--authorization-mode=RBAC",
            "--service-account-issuer=https://kubernetes.default.svc.cluster.local",
            # The API server cannot read a public key from a PKCS #8 EC key, but can from a certificate.
            f"--service-account-key-file={pki.TOKEN_CERT}",
            f"--service-account-signing-key-file={pki.TOKEN_KEY}",
            f"--kubelet-client-certificate={pki.ADMIN_CERT}",
            f"--kubelet-client-key={pki.ADMIN_KEY}",
            "--kubelet-preferred-address-types=InternalIP",
            "--allow-privileged",
            # etcd 3.4.16 is too old for streaming lists; with them on, a watch of an unchanged resource fails.
            "--feature-gates=WatchList=false",
            "--enable-admission-plugins=OwnerReferencesPermissionEnforcement",
        ]
        if not self._options.node:  # nothing would remove the not-ready taint
            argv.append("--disable-admission-plugins=TaintNodesByCondition")
        if not self._options.controller_manager:  # nothing would create the default service account
            argv.append("--disable-admission-plugins=ServiceAccount")
        return [*argv, *self._options.api_server_flags]

    def _build_controller_manager_argv(self) -> list[str]:
        return [
            "kube-controller-manager",
            f"--kubeconfig={self.kubeconfig}",
            f"--controllers={'*' if self._options.node else ','.join(CONTROLLERS_WITHOUT_NODE)}",
            "--feature-gates=WatchListClient=false",
            "--leader-elect=false",
            "--secure-port=0",
            f"--root-ca-file={pki.CA}",
            f"--service-account-private-key-file={pki.TOKEN_KEY}",
            f"--flex-volume-plugin-dir={RUNTIME_DIRECTORY}/volume-plugins",
            "--kube-api-qps=500",
            "--kube-api-burst=1000",
        ]


def _build_etcd_argv() -> list[str]:
    return [
        "etcd",
        f"--data-dir={RUNTIME_DIRECTORY}/etcd",
        f"--listen-client-urls={ETCD_URL}",
        f"--advertise-client-urls={ETCD_URL}",
        f"--quota-backend-bytes={8 << 30}",
        "--logger=zap",
        "--experimental-watch-progress-notify-interval=5s",
        # A single member still waits for the election timeout before it serves.
        "--heartbeat-interval=20",
        "--election-timeout=100",
    ]
