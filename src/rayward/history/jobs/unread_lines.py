"""The lines that a worker has published through the GCS and that have not been read from its files.

A drained node stops its agent as soon as its last task ends, so its files cannot be read again. Its log monitor
continues to publish until the pod stops. A published line has no offset, so the two sources are matched by text.
"""

import time
from collections import Counter, deque
from collections.abc import Collection, Iterator
from itertools import groupby
from typing import NamedTuple

lazy from rayward.rayclient.worker_output import OutputBatch

MAX_UNREAD_BYTES = 64 << 10
_LINE_OVERHEAD_BYTES = 32
_MAX_PUBLISH_DELAY_SECONDS = 5


class _Line(NamedTuple):
    received_at: float
    job_id: str
    pid: str
    is_error: bool
    text: str

    @property
    def size(self) -> int:
        return len(self.text) + _LINE_OVERHEAD_BYTES


class UnreadLines:
    """Holds the last `MAX_UNREAD_BYTES` of them."""

    def __init__(self) -> None:
        self._lines: deque[_Line] = deque()
        self._size = 0
        self._unpublished: Counter[str] = Counter()
        """The lines that were read before their publication."""
        self._unpublished_bytes = 0
        self._read_at = 0.0

    @property
    def pids(self) -> set[str]:
        return {line.pid for line in self._lines}

    def add_batch(self, batch: OutputBatch) -> None:
        now = time.monotonic()
        self._expire_unpublished(now)
        for text in batch.lines:
            if not self._match_unpublished(text):
                line = _Line(now, batch.job_id, batch.pid, batch.is_error, text[-MAX_UNREAD_BYTES // 2 :])
                self._lines.append(line)
                self._size += line.size
        while self._size > MAX_UNREAD_BYTES:
            self._size -= self._lines.popleft().size

    def mark_read(self, chunk: bytes) -> None:
        """Match the lines of `chunk`, which was read from a file."""
        self._expire_unpublished(time.monotonic())
        self._read_at, tail = time.monotonic(), chunk[-MAX_UNREAD_BYTES:]
        self._unpublished.update(line.decode(errors="replace") for line in tail.splitlines())
        self._unpublished_bytes += len(tail)
        self._lines = deque(line for line in self._lines if not self._match_unpublished(line.text))
        self._size = sum(line.size for line in self._lines)

    def discard_before(self, started_at: float) -> None:
        """Discard the lines that were received before `started_at`, when a complete read of the files started."""
        self._expire_unpublished(time.monotonic())
        while self._lines and self._lines[0].received_at < started_at:
            self._size -= self._lines.popleft().size

    def take_chunks(self, ray_job_ids: Collection[str] | None) -> Iterator[tuple[str, bytes]]:
        """Remove the lines, and yield the source and the text of those of `ray_job_ids`, or of all if that is None."""
        lines = [line for line in self._lines if ray_job_ids is None or line.job_id in ray_job_ids]
        self._lines, self._size = deque(), 0
        for (pid, is_error), group in groupby(lines, lambda line: (line.pid, line.is_error)):
            source = f"standard {'error' if is_error else 'output'} of process {pid}, after the last read"
            yield source, "".join(f"{line.text}\n" for line in group).encode()

    def _match_unpublished(self, text: str) -> bool:
        if is_match := self._unpublished[text] > 0:
            self._unpublished[text] -= 1
        return is_match

    def _expire_unpublished(self, now: float) -> None:
        if now - self._read_at > _MAX_PUBLISH_DELAY_SECONDS or self._unpublished_bytes > 2 * MAX_UNREAD_BYTES:
            self._unpublished, self._unpublished_bytes = Counter(), 0
