"""Computes how often each head is polled, so that all polling stays within a CPU limit."""

from collections import Counter
from typing import NamedTuple


class PollRate(NamedTuple):
    name: str
    period: float
    """The minimum number of seconds between polls."""
    cpu_limit: float
    """The CPU limit that all heads at this rate share."""


BUSY = PollRate("busy", 0.05, 0.22)
IDLE = PollRate("idle", 0.25, 0.16)
READ_ONLY = PollRate("read-only", 1.0, 0.04)
CONNECTING = PollRate("connecting", 0.05, 0.04)
BACKGROUND = PollRate("background", 15.0, 0.02)

# Benchmarked costs. A poll's cost is estimated from these rather than timed, because gRPC uses its own threads.
CALL_CPU_SECONDS = 350e-6
BYTE_CPU_SECONDS = 12e-9
CONNECTION_CPU_SECONDS = 1e-3


class PollRateLimiter:
    """Divides each rate's CPU limit equally among its heads, so that an expensive head slows only its own polls."""

    def __init__(self) -> None:
        self._head_counts: Counter[PollRate | None] = Counter()

    def switch_rate(self, old: PollRate | None, new: PollRate | None) -> None:
        self._head_counts[old] -= 1
        self._head_counts[new] += 1

    def compute_period(self, poll_rate: PollRate, cpu_seconds: float) -> float:
        # A head gets at most half of the limit, so that polling a single large head does not overload its GCS.
        return max(poll_rate.period, cpu_seconds * max(self._head_counts[poll_rate], 2) / poll_rate.cpu_limit)
