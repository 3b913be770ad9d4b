"""The limits that both the client and the operator check."""

MAX_NAME_LENGTH = 47
"""Of a RayJob or a RayService. The names of its cluster and Services are derived from it."""
NAME_PATTERN = r"[a-z]([-a-z0-9]*[a-z0-9])?"
"""What can begin a Service's name."""
MAX_ARGUMENT_BYTES = 128 << 10
"""Linux's exclusive limit on one argument or environment variable, as which Ray passes a job's entrypoint."""
