"""A real single-node Kubernetes cluster in private Linux namespaces."""
