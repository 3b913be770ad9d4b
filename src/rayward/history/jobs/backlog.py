"""Bounds the memory of the ended logs that wait for the store."""

import asyncio
from collections.abc import Awaitable, Callable

from rayward.history.jobs.segmented_log import SegmentedLog

MAX_BACKLOG_BYTES = 32 << 20
DROPPED_NOTE = "The end of the log was dropped: the history service's store was unavailable, and its buffer was full"
_COLLECTOR_BYTES = 64 << 10
"""An estimate of a collector's memory without its log's buffer."""
_RETRY_SECONDS = 5


class LogBacklog:
    def __init__(self, max_bytes: int = MAX_BACKLOG_BYTES) -> None:
        self._free_bytes = max_bytes

    async def retry_until_stored(self, log: SegmentedLog, try_store: Callable[[], Awaitable[bool]]) -> bool:
        """Call `try_store` until it returns True. Return False instead of waiting if `log` exceeds the free space."""
        reserved_bytes = 0
        try:
            while not await try_store():
                extra_bytes = log.buffer_size + _COLLECTOR_BYTES - reserved_bytes
                if extra_bytes > self._free_bytes:
                    return False
                self._free_bytes -= extra_bytes
                reserved_bytes += extra_bytes
                await asyncio.sleep(_RETRY_SECONDS)
        finally:
            self._free_bytes += reserved_bytes
        return True
