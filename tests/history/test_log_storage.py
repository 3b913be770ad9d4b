"""Copying logs from a node's agent into the store, and serving them, without Kubernetes."""

import asyncio
import json
import random
from contextlib import suppress
from types import SimpleNamespace

import aiohttp
import pytest

from rayward.api.job import RayJobSpec
from rayward.history.jobs.attempt import PollTrigger
from rayward.history.jobs.collector import JobCollector
from rayward.history.jobs.driver import copy_file
from rayward.history.jobs.segmented_log import SegmentedLog
from rayward.history.jobs.spec_redaction import redact_spec
from rayward.history.jobs.tables import JOBS, JobRow
from rayward.history.keys import Access
from rayward.history.storage.errors import StoreError
from rayward.sdk.live_logs import extract_driver_log
from rayward.sdk.log_frames import LogFrame, decode_frames, encode_frame
from rayward.sdk.logs import split_lines
from rayward.sdk.node_logs import AgentEndpoint, NodeLogClient, WorkerLogReader
from tests.harness.history import serve_history
from tests.harness.stub_agent import StubAgent

CREATED_AT = 1_800_000_000


@pytest.fixture
def agent(tmp_path):
    with StubAgent(tmp_path / "agent", port=0) as agent:
        yield agent


@pytest.fixture
async def client(agent):
    async with aiohttp.ClientSession() as session:

        async def get_endpoint():
            return AgentEndpoint(session, agent.origin, "")

        yield NodeLogClient(get_endpoint)


class FaultyObjects:
    """Fails a write before or after it takes effect."""

    def __init__(self, objects, generator):
        self.objects, self.generator, self.failure_rate = objects, generator, 0.2

    def __getattr__(self, name):
        return getattr(self.objects, name)

    async def put(self, path, data):
        draw = self.generator.random()
        if draw >= self.failure_rate / 2:
            await self.objects.put(path, data)
        if draw < self.failure_rate:
            raise StoreError("injected")


async def iterate_chunks(*chunks):
    for chunk in chunks:
        yield chunk


def build_row(name, uid, attempt=1, age=0, **fields):
    fields = {"namespace": "ml", "log_complete": True, "state": "Failed", "cluster": "c", **fields}
    return JobRow(name=name, uid=uid, attempt=attempt, created_at=CREATED_AT - age, **fields)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("max_size", [1600, 1 << 20])
async def test_copy_neither_loses_nor_repeats_bytes_across_restarts_and_faults(
    history_store, agent, client, seed, max_size
):
    generator, source = random.Random(seed), b""
    objects = FaultyObjects(history_store.objects, generator)
    log = SegmentedLog(objects, "logs/ml/job/", max_size)
    for _ in range(16):
        source += (data := generator.randbytes(generator.choice([0, 1, 50, 300, 1000])))
        agent.append_to_file("driver.log", data)
        with suppress(StoreError):
            await copy_file(client, "driver.log", log, asyncio.Semaphore())
            if generator.random() < 0.5:
                await log.flush()
        if generator.random() < 0.3:
            log = SegmentedLog(objects, "logs/ml/job/", max_size)
    objects.failure_rate = 0
    await copy_file(client, "driver.log", log, asyncio.Semaphore())
    await log.flush()

    await (stored := SegmentedLog(objects, "logs/ml/job/", max_size)).load()
    offsets = []
    async for offset, data in stored.read(0):
        assert data == source[offset : offset + len(data)]
        offsets += range(offset, offset + len(data))
    half = min(max_size // 2, len(source))
    assert offsets == sorted(set(offsets))
    assert {*range(half), *range(len(source) - half, len(source))} <= set(offsets)
    assert len(offsets) <= max_size * 1.3


async def test_log_past_its_limit_reports_what_is_omitted(history_store, agent, client):
    agent.append_to_file("driver.log", b"".join(b"line %05d\n" % number for number in range(10_000)))
    row = build_row("train", "uid", log_bytes=110_000)
    log = SegmentedLog(history_store.objects, row.key.build_log_prefix(), 1600)
    await copy_file(client, "driver.log", log, asyncio.Semaphore())
    await history_store.append(JOBS, [row])
    async with serve_history(history_store) as history:
        lines = (await history.get("jobs/train/logs", "ml")).body.decode().splitlines()
        assert (await history.get("jobs/train/logs", "ml", tail=11)).body == b"line 09999\n"
    assert (lines[0], lines[-1]) == ("line 00000", "line 09999")
    assert [line[:35] for line in lines if "omitted" in line] == ["[rayward] 108,400 bytes are omitted"]


async def test_copy_skips_to_the_end_when_deadline_is_near(history_store, agent, client):
    agent.append_to_file("driver.log", source := random.Random(0).randbytes(1000))
    log = SegmentedLog(history_store.objects, "logs/ml/job/", 1600)
    await copy_file(client, "driver.log", log, asyncio.Semaphore(), lambda: True)
    assert [chunk async for chunk in log.read(0)] == [(0, source[:100]), (900, source[900:])]


async def test_routes_select_the_newest_job_and_report_what_is_missing(history_store):
    rows = [
        build_row("train", "old", age=90_000, state="Succeeded", log_bytes=5),
        build_row("train", "new", 1),
        build_row("train", "new", 2, exit_code=42),
        build_row("train", "other", namespace="web", age=5),
    ]
    await history_store.append(JOBS, rows)
    async with serve_history(history_store) as history:

        async def list_keys(namespace="ml", **params):
            return [
                (job["uid"], job["attempt"]) for job in (await history.get("jobs", namespace, **params)).json()["jobs"]
            ]

        assert await list_keys() == [("new", 2), ("old", 1)]
        assert await list_keys("") == [("new", 2), ("other", 1), ("old", 1)]
        assert await list_keys(state="succeeded") == await list_keys(until=CREATED_AT) == [("old", 1)]
        assert await list_keys(search="' OR 1=1 --") == []
        assert [item["exitCode"] for item in (await history.get("jobs/train", "ml")).json()["attempts"]] == [None, 42]
        assert b"has expired" in (await history.get("jobs/train/logs", "ml", uid="old")).body
        for params, message in [
            ({"attempt": 3}, "has no attempt 3; the history has 1, 2"),
            ({"worker": "../../x"}, "has no worker ../../x"),
            ({"uid": "other"}, "has no job train in namespace ml"),
        ]:
            response = await history.get("jobs/train/logs", "ml", **params)
            assert (response.status, message in response.json()["message"]) == (404, True), response
        assert (await history.get("jobs/train/logs", "ml", offset=-1)).status == 400
        assert (await history.get("jobs/train/logs", "ml", history.create_key("ml", Access.SUMMARIES))).status == 403


@pytest.mark.parametrize("limit", [1, 3, 7])
async def test_job_pages_have_each_job_once_when_jobs_share_a_creation_time(history_store, limit):
    rows = [build_row("sweep", f"uid-{index}", age=age) for index, age in enumerate([0, 1, 1, 1, 1, 2, 90_000])]
    await history_store.append(JOBS, rows)
    async with serve_history(history_store) as history:
        pages = [(await history.get("jobs", "ml", limit=limit)).json()]
        while (cursor := pages[-1]["nextCursor"]) and len(pages) <= len(rows):
            pages.append((await history.get("jobs", "ml", limit=limit, cursor=cursor)).json())
        assert [job["uid"] for page in pages for job in page["jobs"]] == [row.uid for row in rows]
        assert all(page["jobs"] for page in pages)
        response = await history.get("jobs", "ml", cursor="nan_' OR 1=1")
        assert (response.status, "cursor" in response.json()["message"]) == (400, True)


async def test_ended_attempt_keeps_its_log_readable_when_the_store_rejects_writes(history_store, monkeypatch):
    rows = [build_row(state.lower(), state, state=state, log_complete=False) for state in ("Failed", "Running")]
    await history_store.append(JOBS, rows)
    objects = FaultyObjects(history_store.objects, random.Random(0))
    log, trigger = SegmentedLog(objects, rows[0].key.build_log_prefix(), 16), PollTrigger()
    objects.failure_rate = 0
    await log.load()
    log.append(b"stored\n")
    await log.flush()
    objects.failure_rate = 2
    log.append(b"buffered\n")
    with pytest.raises(StoreError):
        await log.flush()
    trigger.close()
    collector = SimpleNamespace(driver=SimpleNamespace(log=log), trigger=trigger)
    monkeypatch.setattr(JobCollector, "is_running", True)
    async with serve_history(history_store) as history:
        history.context.get_collector(JobCollector).attempts |= {row.key: collector for row in rows}
        body = (await history.get("jobs/failed/logs", "ml")).body
        assert body.startswith(b"stored\nbuffered\n[rayward] The end of the log may be missing")
        assert (await history.get("jobs/running/logs", "ml")).status == 503


async def test_worker_reader_selects_the_files_of_one_job_and_resumes(agent, client):
    agent.append_to_file("worker-aa-01000000-1.out", b"first job\n")
    agent.append_to_file("worker-bb-02000000-2.out", b"second job\n")
    agent.append_to_file("worker-cc-ffffffff-3.err", b":job_id:02000000\nprestarted\n")
    agent.append_to_file("raylet.out", b"state dump\n")
    reader = WorkerLogReader(client, chunk_size=8)
    assert b"".join([chunk async for chunk in reader.read_changes({"02000000"})]) == (
        b"\n==> worker-bb-02000000-2.out <==\nsecond job\n"
        b"\n==> worker-cc-ffffffff-3.err <==\n:job_id:02000000\nprestarted\n"
    )
    agent.append_to_file("worker-bb-02000000-2.out", b"more\n")
    resumed = WorkerLogReader(client, reader.offsets).read_changes({"02000000"})
    assert [chunk async for chunk in resumed] == [b"\n==> worker-bb-02000000-2.out <==\nmore\n"]


async def test_frames_are_decoded_at_any_chunk_boundary_and_a_cut_frame_is_dropped():
    frames = [(LogFrame(offset=5, size=3), b"a\n{"), (LogFrame(notice="gap"), b"")]
    stream = b"".join(encode_frame(*frame) for frame in frames) + encode_frame(LogFrame(size=9), b"cut")
    for index in range(len(stream)):
        assert [frame async for frame in decode_frames(iterate_chunks(stream[:index], stream[index:]))] == frames


async def test_lines_are_joined_across_chunks():
    chunks = iterate_chunks(b"caf\xc3", b"\xa9\r\n\nbad \xff\nno end")
    assert [line async for line in split_lines(chunks)] == ["café", "", "bad \ufffd", "no end"]


def test_driver_log_is_extracted_from_the_submitter_output():
    output = b"Waiting for Ray\nJob 'a.b' submitted successfully\none\ntwoJob 'a.b' failed\nStatus message: one\n"
    assert extract_driver_log(output, "a.b", 4) == (b"two", True)
    assert extract_driver_log(output[:53], "a.b", 0) == (b"one\n", False)


def test_stored_spec_has_no_credential_and_no_variable_value():
    template = {"spec": {"containers": [{"name": "ray", "env": [{"name": "HARMLESS", "value": "hidden-1"}]}]}}
    spec = RayJobSpec(
        entrypoint="python train.py --api-key hidden-2",
        runtime_env_yaml="env_vars: {DB: hidden-3}\npip: ['https://user:hidden-4@example.com/a.whl', torch]",
        submitter_pod_template=template,
    )
    stored = json.dumps(redact_spec(spec))
    assert "hidden" not in stored
    assert all(text in stored for text in ("train.py", "torch", "HARMLESS", "DB"))
