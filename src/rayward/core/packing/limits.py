"""Arithmetic on the unused part of a cluster's resource and price limits."""

import math
from collections.abc import Mapping

ROUNDING_TOLERANCE = 1e-9

type RemainingLimits = frozendict[str, float]
"""The unused amount by limit name. A limit that the policy does not set is absent."""


def subtract_usage(limits: RemainingLimits, usage: Mapping[str, float], count: int) -> RemainingLimits:
    """Subtract `count` times `usage` from `limits`. The result is not clamped, so a negative `count` reverts it."""
    if not (limits and count):
        return limits
    return frozendict({name: remaining - usage.get(name, 0) * count for name, remaining in limits.items()})


def count_within_limits(limits: RemainingLimits, usage: Mapping[str, float], max_count: int) -> tuple[int, str]:
    """Return how many times, up to `max_count`, `usage` fits in `limits`, and the limit that lowered the count."""
    exhausted_limit = ""
    for name, remaining in limits.items():
        if (amount := usage.get(name, 0)) > 0 and remaining < amount * max_count:
            allowed_count = math.floor(max(remaining, 0) / amount + ROUNDING_TOLERANCE)
            if allowed_count < max_count:
                max_count, exhausted_limit = allowed_count, name
    return max_count, exhausted_limit
