"""Standby clusters: the pool of a RayClusterTemplate, and which jobs may claim from it."""
