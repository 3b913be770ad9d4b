"""The table of what the service dropped because an outage of the store had filled a buffer."""

from datetime import UTC, datetime

import msgspec

from rayward.history.storage.table import Table, Timestamp

LOGS_KIND = "logs"


class LossRow(msgspec.Struct, frozen=True, kw_only=True):
    namespace: str
    kind: str
    """The name of a table, or `LOGS_KIND`."""
    since: Timestamp
    until: Timestamp
    count: int
    """The number of rows, or of logs."""

    def format_message(self) -> str:
        since, until = (f"{datetime.fromtimestamp(time, UTC):%Y-%m-%d %H:%M:%S}" for time in (self.since, self.until))
        subject = "log ends" if self.kind == LOGS_KIND else f"{self.kind} records"
        return (
            f"The history service dropped {self.count:,} {subject} of namespace {self.namespace} from {since} to "
            f"{until} UTC, because it could not write to its store."
        )


LOSSES = Table("losses", LossRow, key=("kind", "since"), time_column="since")
