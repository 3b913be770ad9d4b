"""Runs each victim-policy plug-in in its own process, so that one that hangs can be killed and delays no other."""

import asyncio
import os
import signal
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from importlib.metadata import entry_points

import msgspec

from rayward.controllers import plugin_worker
from rayward.controllers.plugin_worker import PluginResponse
from rayward.core.formatting import format_list, truncate_text
from rayward.core.scaling.ranking import Candidate

ENTRY_POINT_GROUP = "rayward.victim_policies"

_MAX_RESPONSE_BYTES = 32 << 20


class PluginError(Exception):
    """The message is a sentence that names the plug-in and has no final full stop."""


class PluginRegistry:
    def __init__(self, *, rank_timeout: float = 2, load_timeout: float = 20, cooldown_seconds: float = 60) -> None:
        """After a plug-in times out or exits, calls fail immediately for `cooldown_seconds` instead of waiting."""
        self._timeouts = (rank_timeout, load_timeout, cooldown_seconds)
        self._processes_by_name: dict[str, _PluginProcess] | None = None

    async def rank_candidates(self, name: str, candidates: Sequence[Candidate]) -> Sequence[str]:
        """Return names of `candidates` in removal order, as ranked by the plug-in `name`, which may omit some."""
        if self._processes_by_name is None:
            discovered = await asyncio.to_thread(entry_points, group=ENTRY_POINT_GROUP)
            self._processes_by_name = self._processes_by_name or {
                entry_point.name: _PluginProcess(entry_point.value, *self._timeouts) for entry_point in discovered
            }
        try:
            if name not in self._processes_by_name:
                installed_names = format_list(sorted(self._processes_by_name), 5) or "none"
                raise PluginError(f"is not installed in the operator's image (installed: {installed_names})")
            return _validate_order(await self._processes_by_name[name].rank_candidates(candidates), candidates)
        except PluginError as error:
            raise PluginError(f"Plug-in {truncate_text(name, 80)} {truncate_text(str(error), 400)}") from None

    async def close(self) -> None:
        await asyncio.gather(*(plugin.stop() for plugin in (self._processes_by_name or {}).values()))


def _validate_order(order: Sequence[str], candidates: Sequence[Candidate]) -> Sequence[str]:
    names = {candidate.name for candidate in candidates}
    if unknown_names := [name for name in order if name not in names]:
        raise PluginError(f"returned {unknown_names[0]!r}, which is not among the candidates")
    if len(set(order)) < len(order):
        raise PluginError("returned a candidate twice")
    return order


class _PluginProcess:
    def __init__(self, target: str, rank_timeout: float, load_timeout: float, cooldown_seconds: float) -> None:
        self._target = target
        self._rank_timeout, self._load_timeout, self._cooldown_seconds = rank_timeout, load_timeout, cooldown_seconds
        self._lock = asyncio.Lock()
        self._process: asyncio.subprocess.Process | None = None
        self._last_error, self._cooldown_until = "", 0.0

    async def rank_candidates(self, candidates: Sequence[Candidate]) -> Sequence[str]:
        async with self._lock:
            if time.monotonic() < self._cooldown_until:
                raise PluginError(self._last_error)
            try:
                process = (
                    self._process if self._process and self._process.returncode is None else await self._start_process()
                )
                response = await _send_request(
                    process, msgspec.json.encode(candidates) + b"\n", self._rank_timeout, "respond"
                )
            except PluginError as error:
                self._last_error, self._cooldown_until = str(error), time.monotonic() + self._cooldown_seconds
                await self.stop()
                raise
            except asyncio.CancelledError:
                # Otherwise the late response would be read as the response to the next request.
                await self.stop()
                raise
        if response.error:
            raise PluginError(response.error)
        return response.order

    async def _start_process(self) -> asyncio.subprocess.Process:
        try:
            self._process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", plugin_worker.__name__, self._target),
                *(str(self._load_timeout), str(self._rank_timeout)),
                env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.PIPE,
                limit=_MAX_RESPONSE_BYTES,
                start_new_session=True,
            )
        except OSError as error:
            raise PluginError(f"could not be started: {error}") from None
        if error_message := (await _send_request(self._process, b"", self._load_timeout, "load")).error:
            raise PluginError(f"could not be loaded: it {error_message}")
        return self._process

    async def stop(self) -> None:
        process, self._process = self._process, None
        if process:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            await process.wait()


async def _send_request(
    process: asyncio.subprocess.Process, request: bytes, timeout: float, operation: str
) -> PluginResponse:
    assert process.stdin and process.stdout
    try:
        async with asyncio.timeout(timeout):
            process.stdin.write(request)
            await process.stdin.drain()
            return msgspec.json.decode(await process.stdout.readline(), type=PluginResponse)
    except TimeoutError:
        raise PluginError(f"did not {operation} within {timeout:g} s and was stopped") from None
    except OSError, ValueError, RuntimeError:
        raise PluginError(f"exited before it could {operation}") from None
