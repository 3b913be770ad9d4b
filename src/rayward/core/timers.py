"""Deadlines and timers as values. A check has no side effect: it returns the requeue time and the timer state."""

from collections.abc import Mapping

from msgspec import Struct


class TimerCheck(Struct, frozen=True, kw_only=True):
    """The result of checking a deadline or a timer."""

    expired: bool
    requeue_at: float | None = None
    key: str = ""
    """The timer to carry to the next reconcile. A timer that a reconcile does not check is reset."""
    started_at: float = 0.0


_EXPIRED = TimerCheck(expired=True)


def check_deadline(now: float, deadline: float) -> TimerCheck:
    """Check whether `deadline` has passed, and request a requeue at `deadline` if it has not."""
    return _EXPIRED if deadline <= now else TimerCheck(expired=False, requeue_at=deadline)


def check_timer(now: float, timers: Mapping[str, float], key: str, seconds: float) -> TimerCheck:
    """Check whether consecutive reconciles have checked `key` for `seconds`. `timers` holds the start times."""
    started_at = timers.get(key, now)
    deadline = started_at + seconds
    expired = deadline <= now
    return TimerCheck(expired=expired, requeue_at=None if expired else deadline, key=key, started_at=started_at)
