"""Matching the lines that Ray publishes with those that were read from a worker's files."""

import random
import time

import pytest

from rayward.history.jobs.unread_lines import MAX_UNREAD_BYTES, UnreadLines
from rayward.rayclient.worker_output import OutputBatch


def publish_lines(unread, lines, job_id="01"):
    unread.add_batch(OutputBatch("10.0.0.1", "7", job_id, False, lines))


def take_lines(unread, job_ids=None):
    return [line for _, data in unread.take_chunks(job_ids) for line in data.decode().splitlines()]


@pytest.mark.parametrize("seed", range(20))
def test_each_line_is_kept_once_when_reads_and_publications_interleave(seed):
    generator, unread = random.Random(seed), UnreadLines()
    written, read_count, published_count = [], 0, 0
    for action in [*generator.choices(["write", "read", "publish"], k=60), "write", "publish"]:
        if action == "write":
            written += generator.choices(["same", "other", "é", ""], k=2)
        elif action == "read":
            started_at = time.monotonic()
            unread.mark_read("".join(f"{line}\n" for line in written[read_count:]).encode())
            unread.discard_before(started_at)
            read_count = len(written)
        else:
            publish_lines(unread, written[published_count:])
            published_count = len(written)
    assert take_lines(unread) == written[read_count:]


def test_only_the_last_lines_of_the_job_are_kept():
    unread = UnreadLines()
    publish_lines(unread, [f"line {number}" for number in range(20_000)])
    publish_lines(unread, ["of another job"], job_id="02")
    lines = take_lines(unread, {"01"})
    assert (lines[-1], sum(map(len, lines)) < MAX_UNREAD_BYTES, take_lines(unread)) == ("line 19999", True, [])
