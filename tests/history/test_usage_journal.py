"""Properties of stored usage under crashes and store failures at random points."""

import asyncio
from collections import defaultdict
from contextlib import suppress
from itertools import groupby

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rayward.core.accounting.prices import Rate
from rayward.history.storage.errors import ObjectNotFoundError, StoreError
from rayward.history.usage.journal import UsageJournal
from tests.core.accounting.factories import START, build_cluster, build_job, build_pod, build_ray_state


class FaultyStore:
    """An in-memory store. Each write takes the next of `faults`: it fails before or after it is applied, or not."""

    def __init__(self):
        self.objects, self.faults, self.rows, self.data = self, [], {}, None

    async def read(self, path):
        if self.data is None:
            raise ObjectNotFoundError(path)
        return self.data

    async def query(self, *_):
        assert not self.rows, "rows were stored before any checkpoint"
        return []

    async def put(self, _, data):
        self.apply_write(lambda: setattr(self, "data", data))

    async def append(self, table, rows):
        for row in rows:  # Rows of different days are in different files.
            self.apply_write(lambda row=row: self.rows.update({table.get_key(row): row}))

    def apply_write(self, write):
        fault = self.faults.pop(0) if self.faults else None
        if fault != "before":
            write()
        if fault:
            raise StoreError(fault)


class JournalSimulator:
    """The pods and jobs that really exist, and a journal that observes them."""

    def __init__(self):
        self.store, self.now = FaultyStore(), START + 3000
        self.pods, self.ends, self.jobs = {}, {}, []

    async def restart(self):
        self.journal = UsageJournal(self.store)
        self.checkpoint = await self.journal.load_checkpoint()
        self.observe_objects()

    def observe_objects(self):
        """Observe what exists. After a restart, also replay the deletions since the checkpoint."""
        tracker = self.checkpoint.tracker
        tracker.observe_cluster(build_cluster())
        for job in self.jobs:
            tracker.observe_job(job, self.now)
        for uid, pod in self.pods.items():
            if self.ends.get(uid, self.now) >= self.checkpoint.observed_at or uid in tracker.pods:
                tracker.observe_pod(pod, Rate(price_per_hour=3600, estimated=False), self.now)
            if uid in self.ends:
                tracker.delete_pod(uid, self.ends[uid], self.now)
        self.checkpoint.observed_at = self.now

    async def apply_step(self, action, number, faults):
        self.now += 1
        live = [pod for uid, pod in self.pods.items() if uid not in self.ends]
        match action:
            case "wait":
                self.now += number**2
            case "create":
                pod = build_pod(f"pod-{len(self.pods)}", self.now, head=not number % 5, ready_at=self.now)
                self.pods[pod.metadata.uid] = pod
            case "delete" if live:
                self.ends[live[number % len(live)].metadata.uid] = self.now
            case "sample":
                idle_since = {
                    pod.name: self.now - number / 3 if number >> i & 1 else None for i, pod in enumerate(live)
                }
                for pod in live:
                    self.checkpoint.tracker.observe_ray_node(pod, build_ray_state(self.now, **idle_since))
            case "job":
                self.jobs.append(build_job(f"job-{len(self.jobs)}", self.now - number, self.now + number**2))
            case "commit" | "crash":
                self.store.faults = list(faults)
                with suppress(StoreError):
                    await self.journal.commit_intervals()
                self.checkpoint.tracker.forget_committed(self.now, frozenset())
        if action in ("crash", "restart"):
            await self.restart()
        self.observe_objects()

    async def assert_intervals_cover_lifetimes(self):
        batch, unstored = await self.journal.list_unstored("", 0, self.now)
        intervals_by_pod = defaultdict(list)
        for interval in [*(row for row in self.store.rows.values() if row.batch < batch), *unstored]:
            intervals_by_pod[interval.pod_uid].append(interval)
        for uid, pod in self.pods.items():
            intervals, position = sorted(intervals_by_pod[uid], key=lambda row: row.started_at), pod.bound_at
            for (start, end), parts in groupby(intervals, lambda row: (row.started_at, row.ended_at)):
                assert start == position < end <= (start // 3600 + 1) * 3600
                assert sum(part.share for part in parts) == pytest.approx(1)
                position = end
            assert position == self.ends.get(uid, self.now)
            assert sum(row.cost for row in intervals) == pytest.approx(position - pod.bound_at)


STEPS = st.tuples(
    st.sampled_from(["create", "wait", "sample", "job", "commit", "crash", "delete", "restart", "wait"]),
    st.integers(0, 63),
    st.lists(st.sampled_from([None, "before", "after"]), max_size=3),
)


@settings(max_examples=60)
@given(st.lists(STEPS, min_size=20, max_size=40))
def test_intervals_cover_each_lifetime_exactly_once(steps):
    async def run_steps():
        simulator = JournalSimulator()
        await simulator.restart()
        for step in steps:
            await simulator.apply_step(*step)
            await simulator.assert_intervals_cover_lifetimes()
        simulator.ends = dict.fromkeys(simulator.pods, simulator.now) | simulator.ends
        for step in (("wait", 30, []), ("commit", 0, []), ("commit", 0, []), ("commit", 0, [])):
            await simulator.apply_step(*step)
        await simulator.assert_intervals_cover_lifetimes()
        assert (await simulator.journal.list_unstored("", 0, simulator.now))[1] == []

    asyncio.run(run_steps())
