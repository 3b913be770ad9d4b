"""Reading a user's CSV trace."""

import io

import pytest

from rayward.simulator.replay import trace_csv
from rayward.simulator.replay.errors import ReplayInputError
from rayward.simulator.replay.trace_csv import read_trace
from rayward.simulator.replay.workload import Task

HEADER = "arrival_seconds,duration_seconds,cpu,gpu,memory\n"
TRACE = f"{HEADER}1200.5,30,0.5,,\n0,10,2,1,4Gi\n"
EXPECTED = [Task(0, 10, (("CPU", 2), ("GPU", 1), ("memory", 4 * 2**30))), Task(1200.5, 30, (("CPU", 0.5),))]


def read_text(text, encoding="utf-8"):
    return read_trace(io.BytesIO(text.encode(encoding)), "t.csv")


@pytest.mark.parametrize(
    "text",
    [
        TRACE,
        "\ufeff" + TRACE.replace("\n", "\r\n"),
        TRACE.replace("\n", "\r").rstrip(),
        TRACE.replace(",", "\t"),
        TRACE.replace(",", ", "),
        "sep=;\n" + TRACE.replace(",", ";").replace(".", ","),
        "Tasks of May,,,,\n,,,,\n" + TRACE + ",,,,\n\n",
        TRACE.replace("0.5,,", "500m").replace("1200500m", "1200.5").replace("4Gi", "4.294967296E+09"),
        'Memory,"GPU",CPU,Duration Seconds,Arrival (seconds),\n4Gi,"1",2,10,0,\n0,0,.5,30,1200.5,\n',
    ],
)
def test_export_is_read(text):
    assert read_text(text) == (EXPECTED, [])


def test_unused_column_and_small_memory_are_noted():
    tasks, notes = read_text("näme,arrival_seconds,duration_seconds,cpu,gpus,memory\né,0,1,1,1,4\n", "cp1252")
    assert tasks == [Task(0, 1, (("CPU", 1), ("memory", 4)))]
    assert ("'gpus'" in notes[0], "in bytes" in notes[1]) == (True, True)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", "the file is empty"),
        (HEADER, "no task after its header"),
        ("arrival,duration_seconds,cpu\n0,1,1", "row 1 has no column arrival_seconds"),
        ("0,1,1\n", "row 1 has no column arrival_seconds or duration_seconds or cpu"),
        ("arrival_seconds,duration_seconds,cpu,CPU\n0,1,1,1", "more than one column cpu"),
        (f"{TRACE}\n5,abc,1", "row 5, column duration_seconds: 'abc' is not a number"),
        (f"{HEADER}5,2m,1", "row 2, column duration_seconds: '2m' is not a number"),
        (f"{HEADER}nan,1,1", "row 2, column arrival_seconds: 'nan' is not a number"),
        (f"{HEADER}0,1,1,0,4 GB", "row 2, column memory: '4 GB' is not a number; write bytes, or a quantity"),
        (f"{HEADER}# A comment\n#N/A,1,1", "row 3, column arrival_seconds: '#N/A' is not a number"),
        (f"{HEADER}0,1", "row 2, column cpu is empty"),
        (f"{HEADER}0,-1,1", "row 2, column duration_seconds: '-1' is not between 0 and"),
        (f"{HEADER}1e999,1,1", "row 2, column arrival_seconds: '1e999' is not between 0 and"),
        (f'{HEADER}"1,200",1,1', "row 2, column arrival_seconds: '1,200' is not a number"),
        (f"{HEADER}0,5,1,5,1,0,0", "row 2 has 7 cells, but the header has 5"),
        (HEADER.replace(",", ";") + "1.200;1;1", "row 2, column arrival_seconds: '1.200' could have decimals or"),
        (HEADER.replace(",", ";") + "1.200;1;0,5", "has a point, and row 2, column cpu: '0,5' a comma"),
        (f'{HEADER}0,1,"{"1" * 200_000}"', "row 2 is not valid CSV"),
    ],
    ids=lambda value: value[-40:],
)
def test_error_names_row_and_column(text, expected):
    with pytest.raises(ReplayInputError, match=r"^t\.csv: ") as error:
        read_text(text)
    assert expected in str(error.value)


def test_utf16_is_rejected_with_fix():
    with pytest.raises(ReplayInputError, match="save it as CSV UTF-8"):
        read_text(TRACE, "utf-16")


@pytest.mark.parametrize("limit_name", ["MAX_TRACE_BYTES", "MAX_TASKS"])
def test_trace_is_rejected_past_limit(monkeypatch, limit_name):
    monkeypatch.setattr(trace_csv, limit_name, 1)
    with pytest.raises(ReplayInputError, match="the limit of"):
        read_text(TRACE)
