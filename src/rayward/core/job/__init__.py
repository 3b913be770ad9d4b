"""The RayJob state machine. Its entry point is `decide.decide_job`."""
