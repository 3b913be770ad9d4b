"""The tables of job attempts and of their workers, and where their logs are stored."""

from typing import NamedTuple

import msgspec

from rayward.history.storage.maintenance import LOGS_PREFIX
from rayward.history.storage.table import Table, Timestamp


class AttemptKey(NamedTuple):
    namespace: str
    uid: str
    attempt: int

    def build_log_prefix(self, worker: str = "") -> str:
        """Build the directory of the log of the pod named `worker`, or of the driver."""
        directory = f"workers/{worker}" if worker else "driver"
        return f"{LOGS_PREFIX}/{self.namespace}/{self.uid}/{self.attempt}/{directory}/"


class JobRow(msgspec.Struct, frozen=True, kw_only=True, rename="camel"):
    """One attempt of a RayJob. It has none of the program's output, which needs a stronger right to read."""

    namespace: str
    name: str
    uid: str
    attempt: int
    created_at: Timestamp
    """When the RayJob was created."""
    started_at: Timestamp | None = None
    ended_at: Timestamp | None = None
    deleted_at: Timestamp | None = None
    state: str = "Pending"
    reason: str = ""
    message: str = ""
    exit_code: int | None = None
    cluster: str = ""
    submission_id: str = ""
    entrypoint: str = ""
    labels: dict[str, str] = {}
    generation: int = 0
    spec: str = ""
    log_bytes: int = 0
    """The size of the driver's log, including any omitted part."""
    log_complete: bool = False
    """Whether collection has ended."""
    log_note: str = ""

    @property
    def key(self) -> AttemptKey:
        return AttemptKey(self.namespace, self.uid, self.attempt)


class WorkerRow(msgspec.Struct, frozen=True, kw_only=True, rename="camel"):
    namespace: str
    uid: str
    """The RayJob's UID."""
    attempt: int
    job_created_at: Timestamp
    pod: str
    pod_uid: str = ""
    """Successive pods of one name have a row each, and share a log."""
    group: str = ""
    node: str = ""
    ip: str = ""
    started_at: Timestamp | None = None
    ended_at: Timestamp | None = None
    state: str = "Running"
    reason: str = ""
    exit_code: int | None = None
    log_bytes: int = 0
    log_note: str = ""


JOBS = Table("jobs", JobRow, key=("uid", "attempt"), time_column="created_at")
WORKERS = Table("job_workers", WorkerRow, key=("uid", "attempt", "pod", "pod_uid"), time_column="job_created_at")
