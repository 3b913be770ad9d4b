"""What the service drops during a long outage of its store, and how it reports that."""

import asyncio
from types import SimpleNamespace
from unittest.mock import AsyncMock

import pytest

from rayward.api.pod import decode_pod
from rayward.core.accounting.prices import Rate
from rayward.history.jobs import backlog
from rayward.history.jobs.attempt import AttemptCollector, SharedResources
from rayward.history.jobs.backlog import DROPPED_NOTE, LogBacklog
from rayward.history.jobs.records import AttemptRecords
from rayward.history.jobs.tables import JOBS, JobRow
from rayward.history.jobs.worker import WorkerCollector
from rayward.history.storage import store
from rayward.history.storage.errors import StoreError
from rayward.history.usage import journal
from rayward.history.usage.collector import UsageCollector
from tests.core.accounting.factories import START, build_cluster, build_job, build_pod
from tests.harness.history import serve_history


def build_job_row(name):
    return JobRow(namespace="ml", name=name, uid=name, attempt=1, created_at=START)


async def test_oldest_usage_is_dropped_and_the_cost_report_lists_the_loss(history_store, monkeypatch):
    monkeypatch.setattr(journal, "MAX_UNSTORED_CHANGES", 100)
    async with serve_history(history_store) as history:
        usage = await history.context.get_collector(UsageCollector).get_current_journal()
        checkpoint = await usage.load_checkpoint()
        tracker = checkpoint.tracker
        tracker.observe_cluster(build_cluster())
        for number in range(1000):
            now = checkpoint.observed_at = START + 100 * number
            pod = build_pod(f"pod-{number}", now - 50)
            tracker.observe_pod(pod, Rate(price_per_hour=3600, estimated=False), now)
            tracker.delete_pod(pod.metadata.uid, now - 49, now)
            await usage.drop_excess()
            tracker.forget_committed(now, frozenset())
            assert len(tracker.pods) < 110
        await usage.commit_intervals()
        report = (await history.get("cost", since=START - 100, until=now)).json()
        recent = (await history.get("cost", since=now - 1000, until=now)).json()
    dropped_count = history_store.dropped_row_count
    assert (900 <= dropped_count <= 910, report["total"]["spend"]) == (True, pytest.approx(1000 - dropped_count))
    assert [f"dropped {dropped_count} usage records" in warning for warning in report["warnings"]] == [True]
    assert recent["warnings"] == []


async def test_job_list_reports_dropped_rows_only_in_their_namespace(history_store, monkeypatch):
    monkeypatch.setattr(store, "MAX_PENDING_BYTES", 1)
    for name in ("kept", "second", "third"):
        history_store.enqueue(JOBS, [build_job_row(name)])
    async with serve_history(history_store) as history:
        listing = (await history.get("jobs", "ml")).json()
        assert (await history.get("jobs", "other")).json()["warnings"] == []
    assert [job["name"] for job in listing["jobs"]] == ["kept"]
    assert ["dropped 2 jobs records of namespace ml" in warning for warning in listing["warnings"]] == [True]


async def test_backlog_rejects_logs_past_its_limit_until_the_store_returns(monkeypatch):
    monkeypatch.setattr(backlog, "_RETRY_SECONDS", 0.01)
    logs, log, try_store = LogBacklog(3 << 20), SimpleNamespace(buffer_size=1 << 20), AsyncMock(return_value=False)
    for _ in range(2):
        try_store.return_value = False
        tasks = [asyncio.create_task(logs.retry_until_stored(log, try_store)) for _ in range(3)]
        assert await tasks[2] is False
        try_store.return_value = True
        assert await asyncio.gather(*tasks[:2]) == [True, True]


async def test_logs_say_that_their_end_was_dropped_when_the_backlog_is_full(history_store, monkeypatch):
    job, records = build_job("train", START, START + 10), AttemptRecords(history_store)
    row = records.record_job(job, is_deleted=False)
    async with serve_history(history_store) as history:
        shared = SharedResources(
            context=history.context, records=records, session=None, subscriber=None, backlog=LogBacklog(0)
        )
        attempt = AttemptCollector(shared, job, row)
        worker = WorkerCollector(
            history.context,
            row,
            decode_pod(b'{"metadata": {"name": "worker"}, "spec": {"containers": [{"name": "ray"}]}}'),
            None,
            None,
        )
        for log in (attempt.driver.log, worker.log):
            await log.load()
            log.append(b"stored\n")
            await log.flush()
            log.append(b"buffered\n")
        attempt.end_attempt()
        with monkeypatch.context() as outage:
            outage.setattr(history_store.objects, "put", AsyncMock(side_effect=StoreError("the store is down")))
            await attempt.run()
            worker.drop_log_end()
        for selector in ({}, {"worker": "worker"}):
            response = await history.get("jobs/train/logs", row.namespace, **selector)
            assert response.body.decode() == f"stored\n[rayward] {DROPPED_NOTE}\n"
    [warning] = await history_store.describe_losses("", ["logs"], None, None)
    assert "dropped 2 log ends" in warning
