"""One pod's states and rates, from the end of its last committed interval."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from enum import StrEnum
from itertools import pairwise
from operator import itemgetter

from msgspec import Struct

from rayward.core.accounting.prices import Rate

HOUR_SECONDS = 3600


class PodState(StrEnum):
    STARTING = "starting"
    BUSY = "busy"
    IDLE = "idle"
    HEAD = "head"


class PodTimeline(Struct, kw_only=True, omit_defaults=True):
    namespace: str
    name: str
    cluster_uid: str
    group: str
    node: str
    committed_until: float
    """The time before which intervals are committed, and can no longer change."""
    states: list[tuple[float, PodState]]
    """Pairs of start time and state, in order. The first starts at or before `committed_until`."""
    rates: list[tuple[float, Rate]]
    first_seen_at: float
    ended_at: float | None = None
    deleted_at: float | None = None
    has_been_ready: bool = False
    sampled_at: float = 0.0
    """When Ray's state was last sampled for this pod."""
    busy_at: float = 0.0
    """The last sample in which the pod was busy."""

    @property
    def state(self) -> PodState:
        return self.states[-1][1]

    def set_state(self, since: float, state: PodState) -> None:
        _set_value(self.states, max(since, self.committed_until), state)

    def set_rate(self, since: float, rate: Rate) -> None:
        _set_value(self.rates, max(since, self.committed_until), rate)

    def iterate_segments(self, since: float, until: float) -> Iterator[tuple[float, float, PodState, Rate]]:
        """Yield the uncommitted periods between `since` and `until`, split at each change and at each full hour."""
        since, until = max(since, self.committed_until), self.clamp_to_end(until)
        if since < until:
            for start, end in pairwise([since, *self._list_boundaries(since, until), until]):
                yield start, end, _get_value(self.states, start), _get_value(self.rates, start)

    def find_commit_time(self, until: float) -> float:
        """Return the end of the last segment that is complete at `until`."""
        if self.ended_at is not None and self.ended_at <= until:
            return max(self.ended_at, self.committed_until)
        return max(self._list_boundaries(self.committed_until, until), default=self.committed_until)

    def list_uncommitted_changes(self) -> list[float]:
        """List the times of the pod's end, and of the changes of its state and rate, after `committed_until`."""
        times = [time for time, _ in (*self.states, *self.rates) if time <= self.clamp_to_end(time)]
        return [time for time in (*times, self.ended_at or 0.0) if time > self.committed_until]

    def commit_until(self, until: float) -> None:
        self.committed_until = until
        del self.states[: bisect_right(self.states, until, key=itemgetter(0)) - 1]
        del self.rates[: bisect_right(self.rates, until, key=itemgetter(0)) - 1]

    def clamp_to_end(self, time: float) -> float:
        return time if self.ended_at is None else min(time, self.ended_at)

    def _list_boundaries(self, since: float, until: float) -> list[float]:
        hours = range(int(since // HOUR_SECONDS) + 1, int(until // HOUR_SECONDS) + 1)
        times = {float(hour * HOUR_SECONDS) for hour in hours} | {time for time, _ in (*self.states, *self.rates)}
        return sorted(time for time in times if since < time < until)


def _set_value[Value](changes: list[tuple[float, Value]], since: float, value: Value) -> None:
    """Make `value` apply from `since` on, in place of any later `changes`."""
    del changes[bisect_left(changes, since, key=itemgetter(0)) :]
    if not changes or changes[-1][1] != value:
        changes.append((since, value))


def _get_value[Value](changes: list[tuple[float, Value]], time: float) -> Value:
    return changes[bisect_right(changes, time, key=itemgetter(0)) - 1][1]
