"""Replays a workload against an autoscaler in virtual time, and measures its cost and its wait."""
