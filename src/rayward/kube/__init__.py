"""Clients, caches and work queues for the Kubernetes API. Independent of Ray."""
