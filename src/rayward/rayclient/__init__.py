"""Clients for a Ray head: its GCS over gRPC and its dashboard over HTTP."""
