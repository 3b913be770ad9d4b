"""A log in a store that cannot append: one object per segment, named by the offset of its first byte."""

import re
import time
from bisect import bisect_right
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import NamedTuple

from rayward.history.storage.errors import ObjectNotFoundError, StoreError
from rayward.history.storage.objects import ObjectStorage

MAX_SEGMENT_BYTES = 4 << 20
_MIN_SEGMENT_BYTES = 256 << 10
"""A smaller segment is rewritten with the bytes that follow it, so that a slow log does not become many objects."""
_FLUSH_INTERVAL_SECONDS = 5
_SEGMENT_NAME = re.compile(r"(\d{16})\.log")


class Segment(NamedTuple):
    start: int
    end: int


class SegmentedLog:
    """The log below `prefix`. Past `max_size` it keeps its first and its last half of that size.

    The objects alone say where the log ends, so a writer resumes exactly after a crash. Call `load` first. One task
    writes at a time, and any number may read meanwhile.
    """

    def __init__(self, objects: ObjectStorage, prefix: str, max_size: int) -> None:
        self.prefix = prefix
        self.segment_size = max(min(max_size // 16, MAX_SEGMENT_BYTES), 1)
        self.max_size = max_size
        self.end = 0
        self._objects = objects
        self._half_size = max_size // 2
        self._segments: list[Segment] = []
        self._buffer = b""
        """The bytes before `end` that are not stored yet."""
        self._is_loaded = False
        self._flushed_at = 0.0
        self._has_write_failed = False

    @property
    def buffer_size(self) -> int:
        return len(self._buffer)

    @property
    def is_buffer_full(self) -> bool:
        return len(self._buffer) >= min(self.segment_size, _MIN_SEGMENT_BYTES)

    @property
    def is_blocked(self) -> bool:
        """Whether the log cannot grow until the store accepts writes again."""
        return self._has_write_failed and self.is_buffer_full

    @property
    def is_flushed(self) -> bool:
        return not self._buffer

    @property
    def is_flush_due(self) -> bool:
        return bool(self._buffer) and time.monotonic() - self._flushed_at >= _FLUSH_INTERVAL_SECONDS

    async def load(self) -> None:
        if self._is_loaded:
            return
        items = await self._objects.list_objects(self.prefix)
        if not self._is_loaded:  # Another task may have loaded the log, and appended to it, during the listing.
            names = ((_SEGMENT_NAME.fullmatch(item.path.removeprefix(self.prefix)), item.size) for item in items)
            self._segments = [Segment(int(name[1]), int(name[1]) + size) for name, size in names if name]
            self.end, self._is_loaded = self._segments[-1].end if self._segments else 0, True

    def get_next_offset(self, source_size: int) -> int:
        """Return where to continue in a source of `source_size` bytes, which skips what would not be kept."""
        return max(self.end, source_size - self._half_size) if self.end >= self._half_size else self.end

    def append(self, data: bytes, offset: int | None = None) -> None:
        """Add `data` at `offset`, by default at the end. The log must be flushed before a gap."""
        if offset is not None and offset != self.end:
            assert offset > self.end
            assert self.is_flushed
            self.end = offset
        self._buffer += data
        self.end += len(data)

    def discard_buffer(self) -> None:
        self.end -= len(self._buffer)
        self._buffer = b""

    async def flush(self) -> None:
        """Store the buffer in one atomic write, and delete the segments that the size limit excludes."""
        self._flushed_at = time.monotonic()
        if not self._buffer:
            return
        try:
            await self._write_buffer()
        except StoreError:
            self._has_write_failed = True
            raise
        self._has_write_failed = False
        await self._delete_middle()

    async def _write_buffer(self) -> None:
        data, start = self._buffer, self.end - len(self._buffer)
        last = self._segments[-1] if self._segments else None
        if last and last.end == start and last.end - last.start < min(self.segment_size, _MIN_SEGMENT_BYTES):
            with suppress(ObjectNotFoundError):
                # A write that was reported as failed may have extended the object.
                stored = await self._objects.read(self._build_path(last.start))
                data, start = stored[: last.end - last.start] + data, last.start
        await self._objects.put(self._build_path(start), data)
        if last and last.start == start:
            self._segments.pop()
        self._segments.append(Segment(start, self.end))
        self._buffer = b""

    async def read(self, offset: int) -> AsyncIterator[tuple[int, bytes]]:
        """Yield the chunks from `offset` to the current end, each with its offset. Offsets jump over omitted parts."""
        end = self.end
        while offset < end:
            index = bisect_right(self._segments, offset, key=lambda segment: segment.end)
            if index == len(self._segments):
                buffer_start = self.end - len(self._buffer)
                offset = max(offset, buffer_start)
                yield offset, self._buffer[offset - buffer_start :]
                return
            segment = self._segments[index]
            offset = max(offset, segment.start)
            path = self._build_path(segment.start)
            with suppress(ObjectNotFoundError):  # It was deleted since the look-up.
                async for chunk in self._objects.stream(path, offset - segment.start, segment.end - segment.start):
                    yield offset, chunk
                    offset += len(chunk)
            offset = segment.end

    async def _delete_middle(self) -> None:
        tail_start = self.end - self._half_size
        excess = {item for item in self._segments if item.start >= self._half_size and item.end <= tail_start}
        if excess:
            await self._objects.delete(self._build_path(segment.start) for segment in excess)
            self._segments = [segment for segment in self._segments if segment not in excess]

    def _build_path(self, start: int) -> str:
        return f"{self.prefix}{start:016}.log"
