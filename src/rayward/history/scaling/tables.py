"""The tables of scaling decisions and of demand."""

import msgspec

from rayward.history.storage.table import Table, Timestamp


class DecisionRow(msgspec.Struct, frozen=True, kw_only=True):
    namespace: str
    cluster: str
    cluster_uid: str
    uid: str
    """The Event's. An occurrence that the Event lists has its index as a suffix."""
    time: Timestamp
    reason: str
    message: str
    warning: bool


class DemandRow(msgspec.Struct, frozen=True, kw_only=True):
    """A `DemandSample`, with its lists as JSON. It applies until the cluster's next row."""

    namespace: str
    cluster: str
    cluster_uid: str
    time: Timestamp
    known: bool
    pending_count: int
    pending: str
    gangs: str
    requested: str
    used: dict[str, float]
    total: dict[str, float]
    groups: str


JSON_COLUMNS = ("pending", "gangs", "requested", "groups")
DECISIONS = Table("decisions", DecisionRow, key=("uid",), time_column="time")
DEMAND = Table("demand", DemandRow, key=("cluster_uid", "time"), time_column="time")
