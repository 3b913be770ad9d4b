"""Exponential backoff."""

# Bounds the exponent for an arbitrarily large stored count. Every backoff reaches its maximum at a lower one.
_MAX_EXPONENT = 32


def compute_backoff_seconds(failure_count: int, initial_seconds: float, max_seconds: float) -> float:
    """Return `initial_seconds`, doubled for each failure after the first, up to `max_seconds`; 0 for no failure."""
    if failure_count <= 0:
        return 0
    return min(initial_seconds * (1 << min(failure_count - 1, _MAX_EXPONENT)), max_seconds)
