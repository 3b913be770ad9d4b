"""Inferring tasks from recorded demand."""

import random
from itertools import pairwise

import msgspec
import pytest

from rayward.simulator.replay.errors import ReplayInputError
from rayward.simulator.replay.recording import RecordedSample, infer_workload
from rayward.simulator.replay.workload import Task

TWO_CPUS = (("CPU", 2),)


def build_sample(time, pending=0, used=0, starting=0, workers=0, **fields):
    """Build a sample of one group with 4-CPU workers. `pending` counts 2-CPU tasks, and `used` CPUs."""
    usage = {"CPU": used} if used else {}
    group = {"name": "workers", "minReplicas": 0, "maxReplicas": 9, "hosts": 1, "idleTimeoutSeconds": 60}
    group |= {"resources": {"CPU": 4}, "starting": starting, "busy": workers, "idle": 0, "used": usage}
    requests = [{"resources": {"CPU": 2}, "count": pending}] * bool(pending)
    sample = {"time": time, "known": True, "pending": requests, "used": usage, "groups": [group]}
    return msgspec.convert(sample | fields, RecordedSample)


def test_queued_tasks_keep_their_arrival_shape_and_startup_time():
    samples = [
        build_sample(100, pending=3, starting=1),
        build_sample(130, pending=1, used=4, workers=1),
        build_sample(150, used=4, workers=1),
        build_sample(190, workers=1),
    ]
    workload, _ = infer_workload(samples, 0, 200)
    assert workload.tasks == [Task(100, 20, TWO_CPUS), Task(100, 40, TWO_CPUS), Task(100, 60, TWO_CPUS)]
    assert (workload.start_seconds, workload.end_seconds, workload.group_startup_seconds) == (100, 200, {"workers": 30})


def test_usage_that_was_never_queued_is_split_and_clipped_to_period():
    workload, _ = infer_workload([build_sample(0, used=3, workers=1)], 50, 80)
    assert workload.tasks == [Task(50, 30, (("CPU", 1),))] * 3


def test_request_that_never_started_is_omitted():
    workload, notes = infer_workload([build_sample(0, pending=2), build_sample(50)], 0, 80)
    assert (workload.tasks, notes[-1]) == ([], "Omitted: 2 requests that never started.")


@pytest.mark.parametrize(("resumed_at", "expected_durations"), [(15, [1000]), (500, [10, 500])])
def test_task_ends_only_when_demand_is_unknown_for_long(resumed_at, expected_durations):
    samples = [build_sample(0, used=1), build_sample(10, known=False), build_sample(resumed_at, used=1)]
    workload, notes = infer_workload([*samples, build_sample(600, used=1)], 0, 1000)
    assert [task.duration_seconds for task in workload.tasks] == expected_durations
    assert any("Nothing is recorded for 490 s" in note_text for note_text in notes) == (resumed_at == 500)


def test_task_ends_when_heartbeat_stops():
    assert infer_workload([build_sample(0, used=1)], 0, 9000).workload.tasks == [Task(0, 600, (("CPU", 1),))]


def test_period_is_rejected_past_task_limit():
    with pytest.raises(ReplayInputError, match="limit of 1,000,000 tasks"):
        infer_workload([build_sample(0, pending=10**9)], 0, 10)


@pytest.mark.parametrize("seed", range(5))
def test_inferred_tasks_conserve_recorded_usage(seed):
    generator = random.Random(seed)
    samples = [
        build_sample(index * 7, pending=generator.randrange(4), used=generator.randrange(20) / 2)
        for index in range(100)
    ]
    expected = sum(
        sample.used.get("CPU", 0) * (following.time - sample.time) for sample, following in pairwise(samples)
    )
    tasks = infer_workload(samples, 0, samples[-1].time).workload.tasks
    assert sum(task.duration_seconds * task.resources[0][1] for task in tasks) == pytest.approx(expected, rel=1e-3)
