import os
import time

import pytest

from rayward.history.storage.errors import StoreFullError
from rayward.history.storage.maintenance import GroupsInUse, Maintenance, RetentionPolicy
from tests.history.tables import DAY, EVENTS, build_event, read_events

NOW = time.time()


def build_maintenance(store, max_bytes=1 << 30, **in_use):
    policy = RetentionPolicy(record_seconds=100 * DAY, log_seconds=10 * DAY, max_bytes=max_bytes)
    return Maintenance(store, policy, lambda: GroupsInUse(**in_use))


async def put_objects(store, ages_in_days, size=10_000):
    for path, age in ages_in_days.items():
        await store.objects.put(path, b"x" * size)
        os.utime(store.objects.directory / path, (NOW - age * DAY,) * 2)


async def append_events(store, *ages_in_days):
    await store.append(EVENTS, [build_event(f"{age:03}", NOW - age * DAY) for age in ages_in_days])


async def list_paths(store):
    return [item.path for prefix in ("code", "logs", "state") for item in await store.objects.list_objects(prefix)]


async def test_retention_deletes_by_age_unless_in_use(history_store):
    await append_events(history_store, 0, 99, 102)
    retained_sizes = {"code/a/named/package.zip": 50, "logs/a/long/0": 50, "logs/a/long/1": 9, "state/usage.json": 500}
    await put_objects(
        history_store, retained_sizes | {"logs/a/old/0": 12, "logs/a/old/x/1": 11, "code/b/named/package.zip": 11}
    )
    await build_maintenance(history_store, referenced={"code/a/named"}).apply_retention(NOW)
    assert await list_paths(history_store) == list(retained_sizes)
    assert [row.name for row in await read_events(history_store)] == ["000", "099"]


async def test_retention_deletes_the_oldest_logs_before_any_record_when_past_the_size_limit(history_store):
    await append_events(history_store, 0, 90)
    await put_objects(history_store, {f"logs/a/uid-{age}/0": age for age in range(6)})
    maintenance = build_maintenance(history_store, max_bytes=40_000)
    await maintenance.apply_retention(NOW)
    assert await list_paths(history_store) == [f"logs/a/uid-{age}/0" for age in range(3)]
    assert len(await read_events(history_store)) == 2
    files = history_store.objects.directory.rglob("*")
    assert maintenance.used_bytes == sum(file.stat().st_size for file in files if file.is_file())


async def test_retention_deletes_the_packages_of_the_largest_namespace_first_when_past_the_size_limit(history_store):
    retained_sizes = {
        "code/a/new/package.zip": 0,
        "code/a/running/package.zip": 9,
        "code/b/x/package.zip": 9,
        "logs/a/x/0": 8,
    }
    await put_objects(history_store, retained_sizes | {"code/a/ended/package.zip": 1, "code/a/unused/package.zip": 2})
    maintenance = build_maintenance(history_store, 50_000, required={"code/a/running"}, referenced={"code/a/ended"})
    await maintenance.apply_retention(NOW)
    assert await list_paths(history_store) == list(retained_sizes)


async def test_retention_counts_the_logs_of_running_jobs_towards_their_namespace(history_store):
    retained_sizes = {
        "logs/a/running/0": 0,
        "logs/a/running/1": 0,
        "logs/a/running/2": 0,
        "logs/b/new/0": 1,
        "logs/b/old/0": 2,
    }
    await put_objects(history_store, retained_sizes | {"logs/a/ended/0": 1})
    await build_maintenance(history_store, 59_000, required={"logs/a/running"}).apply_retention(NOW)
    assert await list_paths(history_store) == list(retained_sizes)


async def test_retention_deletes_the_oldest_days_but_never_today_when_records_exceed_the_size_limit(history_store):
    await append_events(history_store, 0, 2, 3)
    await build_maintenance(history_store, max_bytes=1).apply_retention(NOW)
    assert [row.name for row in await read_events(history_store)] == ["000"]


@pytest.mark.parametrize("size", [25_000, 50_000])
async def test_reservation_deletes_nothing_when_it_cannot_succeed(history_store, size):
    await put_objects(history_store, {"code/a/x/package.zip": 1, "code/a/y/package.zip": 1, "logs/b/uid/0": 1})
    maintenance = build_maintenance(history_store, max_bytes=40_000, required={"code/a/x", "code/a/y"})
    with pytest.raises(StoreFullError, match="raise --max-size"):
        await maintenance.reserve_space(size)
    assert len(await list_paths(history_store)) == 3
