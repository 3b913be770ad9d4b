"""Bin packing of Ray's demand onto existing nodes and new replicas. The entry point is `planner.pack_demand`."""
