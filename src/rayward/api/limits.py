"""The largest cluster that Rayward accepts. Each limit is several times what Ray or Kubernetes can run."""

MAX_WORKER_GROUPS = 1_000
MAX_HOSTS_PER_REPLICA = 10_000
MAX_PODS_PER_GROUP = 100_000
"""Limits the requested pod count. `maxReplicas` is not limited."""
