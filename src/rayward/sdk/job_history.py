"""Past and present job attempts, from the history service."""

from __future__ import annotations

import time
from datetime import datetime, timedelta
from typing import TYPE_CHECKING

import msgspec

from .errors import InvalidSpecError
from .url_path import InvalidNameError, encode_path_segment

if TYPE_CHECKING:
    from .session import Session

JOB_STATES = ("Pending", "Running", "Succeeded", "Failed", "Stopped", "Suspended", "Deleted", "Invalid", "Unknown")


class JobAttempt(msgspec.Struct, frozen=True, kw_only=True, rename="camel"):
    """One attempt of a RayJob. Times are Unix seconds, and `state` is one of `JOB_STATES`."""

    namespace: str
    name: str
    uid: str
    attempt: int
    state: str
    reason: str = ""
    message: str = ""
    exit_code: int | None = None
    created_at: float
    started_at: float | None = None
    ended_at: float | None = None
    deleted_at: float | None = None
    cost: float | None = None
    """The cost of all attempts of the RayJob."""
    cost_estimated: bool = False
    cluster: str = ""
    submission_id: str = ""
    entrypoint: str = ""
    labels: dict[str, str] = {}
    spec: str = ""
    """The redacted spec as JSON. Empty in a list of jobs."""
    log_bytes: int = 0
    log_note: str = ""
    """Why the driver's log may be incomplete."""


class JobWorker(msgspec.Struct, frozen=True, kw_only=True, rename="camel"):
    """A worker pod of an attempt. `state` is Running, Failed, Removed, or Finished if the attempt ended first."""

    attempt: int
    pod: str
    state: str
    reason: str = ""
    exit_code: int | None = None
    group: str = ""
    node: str = ""
    ip: str = ""
    started_at: float | None = None
    ended_at: float | None = None
    log_bytes: int = 0


class JobHistory(msgspec.Struct, frozen=True, kw_only=True):
    attempts: list[JobAttempt]
    workers: list[JobWorker]


def build_job_path(name: str) -> str:
    try:
        return f"jobs/{encode_path_segment(name, 'job name', forbidden_characters='/%')}"
    except InvalidNameError as error:
        raise InvalidSpecError(str(error), "name") from None


async def fetch_job_history(session: Session, name: str, uid: str = "") -> JobHistory:
    from .history import HistoryClient

    return msgspec.convert(await HistoryClient(session).fetch_json(build_job_path(name), {"uid": uid}), JobHistory)


async def list_job_runs(
    session: Session,
    *,
    name: str | None,
    since: datetime | timedelta | float | None,
    state: str | None,
    limit: int,
    all_namespaces: bool,
) -> list[JobAttempt]:
    import logging

    from .history import HistoryClient

    if state and state.capitalize() not in JOB_STATES:
        raise InvalidSpecError(f"state is {state!r}; use one of {', '.join(JOB_STATES)}", "state")
    if isinstance(since, timedelta):
        since = time.time() - since.total_seconds()
    elif isinstance(since, datetime):
        since = since.timestamp()
    params = {"name": name, "since": since, "state": state, "limit": limit}
    response = await HistoryClient(session, "" if all_namespaces else None).fetch_json("jobs", params)
    for warning in response.get("warnings", ()):
        logging.getLogger("rayward").warning(warning)
    return msgspec.convert(response["jobs"], list[JobAttempt])
