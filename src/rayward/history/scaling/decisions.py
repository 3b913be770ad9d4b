"""Copies the Events of RayClusters, which the operator records for each decision, before Kubernetes expires them.

The API server keeps an Event for an hour, so a restart lists and stores again what a crash has lost.
"""

from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from functools import partial

import msgspec

from rayward.api import kinds
from rayward.api.decoding import decode_resource
from rayward.api.meta import KubeObject, ObjectReference
from rayward.core.formatting import truncate_text
from rayward.history.context import HistoryContext
from rayward.history.scaling.tables import DECISIONS, DecisionRow
from rayward.kube.events import EARLIER_EVENTS, Occurrence
from rayward.kube.informer import Informer
from rayward.sdk.redaction import redact_text

_MAX_MESSAGE_LENGTH = 1024
_MAX_DELAY_SECONDS = 3600


class _ClusterEvent(KubeObject, frozen=True, kw_only=True):
    involved_object: ObjectReference = ObjectReference()
    reason: str = ""
    message: str = ""
    type: str = ""
    event_time: datetime | None = None


class DecisionCollector:
    def __init__(self, context: HistoryContext) -> None:
        self._store = context.store
        self._events = Informer[_ClusterEvent](
            context.client,
            kinds.CORE_EVENT,
            partial(decode_resource, _ClusterEvent),
            namespaces=context.cache.namespaces,
            selectors={"fieldSelector": f"involvedObject.kind={kinds.RAY_CLUSTER.name}"},
            index=lambda _: None,
            optional=True,
        )
        self._events.on_change(self._on_event_change)

    async def run(self) -> None:
        await self._events.run()

    def _on_event_change(self, old: _ClusterEvent | None, new: _ClusterEvent | None) -> None:
        if new and (old is None or old.metadata.uid != new.metadata.uid):
            self._store.enqueue(DECISIONS, _iter_rows(new))


def _iter_rows(event: _ClusterEvent) -> Iterator[DecisionRow]:
    metadata, earlier = event.metadata, []
    with suppress(msgspec.DecodeError):
        earlier = msgspec.json.decode(metadata.annotations.get(EARLIER_EVENTS, "[]"), type=list[Occurrence])
    for index, occurrence in enumerate(earlier):
        yield _build_row(event, f"{metadata.uid}/{index}", occurrence)
    reported_at = event.event_time.timestamp() if event.event_time else metadata.created_at
    yield _build_row(event, metadata.uid, Occurrence(reported_at, event.message, event.type == "Warning"))


def _build_row(event: _ClusterEvent, uid: str, occurrence: Occurrence) -> DecisionRow:
    created_at = event.metadata.created_at
    return DecisionRow(
        namespace=event.metadata.namespace,
        cluster=event.involved_object.name[:253],
        cluster_uid=event.involved_object.uid[:253],
        uid=uid,
        # An Event's author chooses its time. One far from its creation would make a partition of its own.
        time=occurrence.time if abs(occurrence.time - created_at) < _MAX_DELAY_SECONDS else created_at,
        reason=event.reason[:128],
        message=truncate_text(redact_text(occurrence.message[: 4 * _MAX_MESSAGE_LENGTH]), _MAX_MESSAGE_LENGTH),
        warning=occurrence.warning,
    )
