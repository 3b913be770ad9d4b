"""Errors of the local cluster. Their messages are shown to the user."""

EXTERNAL_CLUSTER_HINT = (
    "Rayward also runs on any other cluster (kind, minikube, Docker Desktop, EKS, GKE). With its kubeconfig:\n"
    "  rayward crds | kubectl apply --server-side -f -\n"
    "  rayward operator"
)


class LocalClusterError(Exception):
    """An operation on the local cluster failed."""


def build_unsupported_host_error(reason: str) -> LocalClusterError:
    return LocalClusterError(f"This machine cannot run the local cluster: {reason}\n\n{EXTERNAL_CLUSTER_HINT}")
