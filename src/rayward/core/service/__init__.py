"""The RayService state machine. Its entry point is `decide.decide_service`."""
