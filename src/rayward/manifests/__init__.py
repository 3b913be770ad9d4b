"""Reads, validates and renders manifests without a cluster."""
