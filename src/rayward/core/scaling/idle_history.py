"""A histogram of the gaps in a group's demand, and the idle timeout that would have been cheapest for them.

The demand is the number of replicas that the group's work requires. Each joined replica above that number is in a gap,
which ends when the demand rises to it again. So gaps are measured even if the replica is removed in the meantime.
"""

import math
from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence
from statistics import median_low

from msgspec import Struct
from msgspec.structs import replace

from rayward.api.scaling_status import TunedIdleTimeout
from rayward.core.formatting import format_count

DEFAULT_IDLE_TIMEOUT_SECONDS = 60
GAP_BOUNDS_SECONDS = (5, 10, 20, 30, 45, 60, 90, 120, 180, 300, 450, 600, 900)
"""The upper bounds of the histogram's buckets, and the candidate timeouts. One more bucket holds the longer gaps."""

_MIN_GAP_COUNT = 10
# Above this, every count is halved, so that older gaps weigh less.
_MAX_GAP_COUNT = 1000
_MAX_STARTUP_SAMPLES = 5
# A cold start costs the start-up time twice: the pod is paid for, and the work waits.
_COLD_START_FACTOR = 2
_NO_GAPS = (0,) * (len(GAP_BOUNDS_SECONDS) + 1)


class IdleHistory(Struct, frozen=True, kw_only=True):
    record: TunedIdleTimeout | None = None
    """The timeout in force, as stored in the status. The other fields are newer."""
    gap_counts: tuple[int, ...] = _NO_GAPS
    startup_seconds: tuple[int, ...] = ()
    last_joined_at: float = 0.0
    """When the replica of the latest start-up sample joined."""
    gap_starts: frozendict[int, float] = frozendict()
    """By replica count, since when the demand is below it. Minus infinity once that gap has been counted as long."""
    required_until: frozendict[str, float] = frozendict()
    """By replica name, until when its work could not have run on another replica. Infinity while that holds."""
    size: tuple[int, int] | None = None
    """The group's desired replicas and ready pods at the previous reconcile."""


def load_history(record: TunedIdleTimeout) -> IdleHistory:
    """Restore the history from `record`. It is discarded if an edit of the status has made it invalid."""
    is_valid = len(record.gap_counts) == len(_NO_GAPS) and min(*record.gap_counts, *record.startup_seconds) >= 0
    if not (is_valid and record.seconds in GAP_BOUNDS_SECONDS):
        return IdleHistory()
    return IdleHistory(record=record, gap_counts=record.gap_counts, startup_seconds=record.startup_seconds)


def list_tuned_timeouts(histories: Mapping[str, IdleHistory]) -> tuple[TunedIdleTimeout, ...]:
    return tuple([history.record for history in histories.values() if history.record])


def record_demand(history: IdleHistory, now: float, required_count: int, joined_count: int) -> IdleHistory:
    """End the gaps up to `required_count` replicas, and start one for each further replica up to `joined_count`."""
    counts, gap_starts = list(history.gap_counts), {}
    for replica_count, started_at in history.gap_starts.items():
        is_open = replica_count > required_count
        is_long = now - started_at > GAP_BOUNDS_SECONDS[-1]
        if started_at > -math.inf and (is_long or not is_open):
            counts[bisect_left(GAP_BOUNDS_SECONDS, now - started_at)] += 1
        if is_open and (replica_count <= joined_count or not is_long):
            gap_starts[replica_count] = -math.inf if is_long else started_at
    for replica_count in range(required_count + 1, joined_count + 1):
        gap_starts.setdefault(replica_count, now)
    while sum(counts) > _MAX_GAP_COUNT:
        counts = [count // 2 for count in counts]
    return replace(history, gap_counts=tuple(counts), gap_starts=frozendict(gap_starts))


def record_startups(history: IdleHistory, startups: Iterable[tuple[float, float]]) -> IdleHistory:
    """Add one sample for the new ones among `startups`, which are pairs of a creation time and a join time."""
    new_startups = [startup for startup in startups if startup[1] > history.last_joined_at]
    if not new_startups:
        return history
    seconds = median_low(max(round(joined_at - created_at), 0) for created_at, joined_at in new_startups)
    return replace(
        history,
        startup_seconds=(*history.startup_seconds, seconds)[-_MAX_STARTUP_SAMPLES:],
        last_joined_at=max(joined_at for _, joined_at in new_startups),
    )


def select_timeout(history: IdleHistory, group_name: str) -> TunedIdleTimeout:
    """Choose the timeout for `history`. A gap that has not ended counts as long."""
    if sum(history.gap_counts) < _MIN_GAP_COUNT or not history.startup_seconds:
        seconds = DEFAULT_IDLE_TIMEOUT_SECONDS
        message = f"the default, until a start-up and {_MIN_GAP_COUNT} gaps in its demand have been measured"
    else:
        startup_seconds = median_low(history.startup_seconds)
        open_count = sum(started_at > -math.inf for started_at in history.gap_starts.values())
        counts = (*history.gap_counts[:-1], history.gap_counts[-1] + open_count)
        index = _find_cheapest_index(counts, _COLD_START_FACTOR * startup_seconds)
        seconds = GAP_BOUNDS_SECONDS[index]
        message = (
            f"its workers start in {startup_seconds} s, and {sum(counts[: index + 1]):,} of "
            f"{format_count(sum(counts), 'recent gap')} in its demand ended within {seconds} s, "
            "so that timeout has the lowest cost of idle time and cold starts"
        )
    return TunedIdleTimeout(
        group=group_name,
        seconds=seconds,
        message=message,
        startup_seconds=history.startup_seconds,
        gap_counts=history.gap_counts,
    )


def _find_cheapest_index(gap_counts: Sequence[int], cold_start_seconds: float) -> int:
    """A gap within the timeout costs its length. A longer one costs the timeout and `cold_start_seconds`."""
    costs, idle_seconds, longer_count, lower_bound = [], 0.0, sum(gap_counts), 0
    for bound, count in zip(GAP_BOUNDS_SECONDS, gap_counts, strict=False):
        idle_seconds += count * (lower_bound + bound) / 2
        longer_count, lower_bound = longer_count - count, bound
        costs.append(idle_seconds + longer_count * (bound + cold_start_seconds))
    return costs.index(min(costs))
