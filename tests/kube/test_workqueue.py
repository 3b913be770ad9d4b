import asyncio
import time
from contextlib import asynccontextmanager

from rayward.kube.workqueue import WorkQueue


@asynccontextmanager
async def run_queue(process_key, concurrency, **options):
    queue = WorkQueue(process_key, concurrency, **options)
    task = asyncio.create_task(queue.run())
    try:
        async with asyncio.timeout(30):
            yield queue
    finally:
        task.cancel()
        await asyncio.wait([task])


async def test_key_is_requeued_once_when_added_during_its_reconcile():
    started, release = asyncio.Queue(), asyncio.Event()

    async def process_key(key):
        started.put_nowait(key)
        await release.wait()

    async with run_queue(process_key, 4) as queue:
        queue.add("a")
        await started.get()
        for _ in range(5):
            queue.add("a")
        await asyncio.sleep(0.01)
        assert started.empty()
        release.set()
        await started.get()
        await asyncio.sleep(0.01)
        assert (started.empty(), queue.active) == (True, 0)


async def test_blocked_keys_do_not_starve_other_keys():
    done = asyncio.Event()

    async def process_key(key):
        await asyncio.Future() if key != "quick" else done.set()

    async with run_queue(process_key, 2) as queue:
        for key in ("hangs", "hangs too", "quick"):
            queue.add(key)
        await done.wait()
        assert queue.active == 2
    assert queue.active == 0


async def test_new_keys_start_after_others_and_in_order_when_client_is_saturated():
    started = asyncio.Queue()

    async def process_key(key):
        started.put_nowait(key)

    async with run_queue(process_key, 4, is_saturated=lambda: True) as queue:
        for key in ("first", "second", "edited"):
            queue.add_new(key)
        queue.add_debounced("second")
        queue.add("existing")
        queue.add("edited")
        assert [await started.get() for _ in range(4)] == ["existing", "edited", "first", "second"]
        assert queue.depth == 0


async def test_new_keys_start_a_few_at_a_time_while_existing_keys_start_at_once(monkeypatch):
    monkeypatch.setattr("rayward.kube.workqueue._SLOW_RECONCILE_SECONDS", 60)
    monkeypatch.setattr("rayward.kube.workqueue._NEW_KEY_SECONDS", 60)
    monkeypatch.setattr("rayward.kube.workqueue._MAX_CONCURRENT_NEW_KEYS", 2)
    started, completions = asyncio.Queue(), asyncio.Semaphore(0)

    async def process_key(key):
        started.put_nowait(key)
        await completions.acquire()

    async with run_queue(process_key, 32) as queue:
        for index in range(100):
            queue.add_new(f"new-{index}")
        assert [await started.get() for _ in range(2)] == ["new-0", "new-1"]
        assert (queue.active, queue.is_overloaded) == (2, True)
        queue.add("existing")
        assert await started.get() == "existing"
        completions.release()
        assert await started.get() == "new-2"


async def test_key_is_requeued_no_earlier_than_the_returned_time():
    reconciles = asyncio.Queue()

    async def process_key(key):
        reconciles.put_nowait(time.time())
        return time.time() + 0.05

    async with run_queue(process_key, 1) as queue:
        queue.add("a")
        first, second = await reconciles.get(), await reconciles.get()
        assert second - first >= 0.045


async def test_keys_are_debounced_only_when_the_queue_is_busy(monkeypatch):
    monkeypatch.setattr("rayward.kube.workqueue._SLOW_RECONCILE_SECONDS", 60)
    monkeypatch.setattr("rayward.kube.workqueue._MAX_DEBOUNCE_SECONDS", 60)
    reconciles, release = [], asyncio.Event()

    async def process_key(key):
        reconciles.append(key)
        if key.startswith("busy"):
            await release.wait()

    async with run_queue(process_key, 8) as queue:
        await asyncio.sleep(0)
        queue.add_debounced("idle")
        for number in range(3):
            queue.add(f"busy {number}")
        await asyncio.sleep(0.01)
        assert "idle" in reconciles
        for key in ("lazy", "lazy", "urgent"):
            queue.add_debounced(key)
            await asyncio.sleep(0)
        queue.add("urgent")
        await asyncio.sleep(0.01)
        assert reconciles[4:] == ["urgent"]
        release.set()
        await asyncio.sleep(0.01)
        assert (reconciles[4:], queue.depth) == (["urgent", "lazy"], 0)


async def test_debounced_key_is_processed_when_the_queue_stays_busy():
    done = asyncio.Event()

    async def process_key(key):
        if key == "lazy":
            done.set()
        else:
            queue.add(key)
            await asyncio.sleep(0.01)

    async with run_queue(process_key, 8) as queue:
        for number in range(6):
            queue.add(f"busy {number}")
        await asyncio.sleep(0.005)
        queue.add_debounced("lazy")
        assert (queue.active, queue.depth) == (6, 1)
        await done.wait()
