"""The process of one victim plug-in. It writes one response after loading, then one for each line of candidates."""

import os
import signal
import sys
import traceback
from collections.abc import Callable, Iterable
from importlib.metadata import EntryPoint
from itertools import islice
from pathlib import Path

import msgspec

from rayward.core.formatting import truncate_text
from rayward.core.scaling.ranking import Candidate

_GRACE_SECONDS = 5


class PluginResponse(msgspec.Struct, frozen=True, kw_only=True):
    order: tuple[str, ...] = ()
    error: str = ""
    """The remainder of a sentence that starts with the plug-in's name."""


def serve_plugin(target: str, load_timeout: float, rank_timeout: float) -> None:
    # Move the pipes to other descriptors, so that the plug-in prints to the operator's log and cannot read requests.
    requests, responses = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)

    def send_response(response: PluginResponse) -> None:
        signal.setitimer(signal.ITIMER_REAL, 0)
        sys.stdout.flush()
        responses.write(msgspec.json.encode(response) + b"\n")
        responses.flush()

    # The timers terminate a plug-in that hangs after the operator has exited.
    signal.setitimer(signal.ITIMER_REAL, load_timeout + _GRACE_SECONDS)
    try:
        rank = EntryPoint("", target, "").load()
    except Exception as error:
        send_response(_build_error_response(error))
        return
    send_response(PluginResponse())
    for line in requests:
        signal.setitimer(signal.ITIMER_REAL, rank_timeout + _GRACE_SECONDS)
        send_response(_run_ranking(rank, msgspec.json.decode(line, type=list[Candidate])))


def _run_ranking(rank: Callable[[list[Candidate]], object], candidates: list[Candidate]) -> PluginResponse:
    max_count = len(candidates) + 1
    try:
        result = rank(candidates)
        if isinstance(result, str) or not isinstance(result, Iterable):
            return PluginResponse(error=f"returned {type(result).__name__}, not a list of candidates")
        order = [entry.name if isinstance(entry, Candidate) else entry for entry in islice(result, max_count)]
    except Exception as error:
        return _build_error_response(error)
    if invalid_entries := [entry for entry in order if not isinstance(entry, str)]:
        return PluginResponse(
            error=f"returned a list with {type(invalid_entries[0]).__name__} in it, not a list of candidates"
        )
    return PluginResponse(order=tuple(order))


def _build_error_response(error: Exception) -> PluginResponse:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    text = truncate_text(str(error), 200)
    return PluginResponse(error=f"raised {type(error).__name__} ({text}) at {Path(frame.filename).name}:{frame.lineno}")


if __name__ == "__main__":
    serve_plugin(sys.argv[1], float(sys.argv[2]), float(sys.argv[3]))
