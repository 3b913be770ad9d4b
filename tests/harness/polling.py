"""Polling for a condition, with a timeout."""

import asyncio
import time

DEFAULT_TIMEOUT_SECONDS = 60


def wait_until(check, timeout=DEFAULT_TIMEOUT_SECONDS, interval=0.05):
    """Return the first truthy result of `check`. An AssertionError or a LookupError is retried until `timeout`."""
    deadline = time.monotonic() + timeout
    while True:
        timed_out = time.monotonic() > deadline
        try:
            if result := check():
                return result
        except AssertionError, LookupError:
            if timed_out:
                raise
        assert not timed_out, f"Timed out after {timeout} s; the last result was {result!r}"
        time.sleep(interval)


async def wait_until_async(check, timeout=DEFAULT_TIMEOUT_SECONDS, interval=0.01):
    """Return the first truthy result of `check` without blocking the event loop, or raise TimeoutError."""
    async with asyncio.timeout(timeout):
        while not (result := check()):  # noqa: ASYNC110
            await asyncio.sleep(interval)
    return result


def assert_remains_true(check, seconds=1.0, interval=0.05):
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        assert check()
        time.sleep(interval)
