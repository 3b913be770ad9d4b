"""The RayCluster state machine. Its entry point is `decide.decide_cluster`."""
