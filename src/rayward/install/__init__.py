"""Installs Rayward on a cluster, and migrates objects back to KubeRay."""
