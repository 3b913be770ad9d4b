"""Manifest builders for a RayCluster's pods and other owned objects."""
