from contextlib import suppress
from datetime import datetime

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rayward.api.schedule import parse_schedule

seeded_settings = settings(derandomize=True, deadline=None, max_examples=100)


def parse_timestamp(text):
    return datetime.fromisoformat(text).timestamp()


def list_schedule_times(schedule, start, count):
    times = [start]
    for _ in range(count):
        times.append(schedule.find_next_tick(times[-1]))
    return times[1:]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("@hourly", ["2030-01-01T01:00Z", "2030-01-01T02:00Z"]),
        ("@weekly", ["2030-01-06T00:00Z", "2030-01-13T00:00Z"]),
        ("@every 1h30m", ["2030-01-01T01:30Z", "2030-01-01T03:00Z"]),
        ("0 0 ? * mon", ["2030-01-07T00:00Z", "2030-01-14T00:00Z"]),
        ("0 0 */10 * 3", ["2030-01-02T00:00Z", "2030-01-09T00:00Z", "2030-01-11T00:00Z"]),
        ("0 0 * * 5/2", ["2030-01-04T00:00Z", "2030-01-11T00:00Z"]),
        ("0 0 29 2 *", ["2032-02-29T00:00Z"]),
    ],
)
def test_schedule_yields_expected_ticks(text, expected):
    assert list_schedule_times(parse_schedule(text), parse_timestamp("2030-01-01T00:00Z"), len(expected)) == [
        parse_timestamp(tick) for tick in expected
    ]


def test_daily_schedule_ticks_once_when_daylight_saving_changes():
    schedule = parse_schedule("30 2 * * *", "Europe/Paris")
    assert list_schedule_times(schedule, parse_timestamp("2030-03-30T12:00Z"), 2) == [
        parse_timestamp("2030-03-31T03:00+02:00"),
        parse_timestamp("2030-04-01T02:30+02:00"),
    ]
    assert list_schedule_times(schedule, parse_timestamp("2030-10-26T12:00Z"), 2) == [
        parse_timestamp("2030-10-27T02:30+02:00"),
        parse_timestamp("2030-10-28T02:30+01:00"),
    ]
    assert schedule.find_next_tick(parse_timestamp("2030-10-27T02:10+01:00")) == parse_timestamp(
        "2030-10-28T02:30+01:00"
    )


def test_latest_tick_is_found_when_years_of_ticks_were_missed():
    now = parse_timestamp("2030-06-01T10:20:30Z")
    assert parse_schedule("* * * * *").find_latest_tick(0, now) == parse_timestamp("2030-06-01T10:20Z")
    assert parse_schedule("@every 1h").find_latest_tick(0, now) == parse_timestamp("2030-06-01T10:00Z")


@seeded_settings
@given(
    st.sampled_from(["*/20 * * * *", "30 2 * * *", "0 */2 * * *", "@every 47m"]),
    st.sampled_from([parse_timestamp("2030-03-30T20:00Z"), parse_timestamp("2030-10-26T20:00Z")]),
    st.integers(0, 30_000),
    st.floats(0, 100_000) | st.sampled_from([0, 1200, 3600]),
)
def test_latest_tick_matches_linear_search(text, start, offset, elapsed):
    schedule, since = parse_schedule(text, "Europe/Paris"), start + offset // 600 * 600
    due = [tick for tick in list_schedule_times(schedule, since, 90) if tick <= since + elapsed]
    assert schedule.find_latest_tick(since, since + elapsed) == (due[-1] if due else None)


@pytest.mark.parametrize(
    ("text", "zone", "cause"),
    [
        ("* * * * * *", "", "6 fields"),
        ("61 * * * *", "", "bad minute"),
        ("0 0 30 2 *", "", "bad day-of-month"),
        ("CRON_TZ=UTC 0 0 * * *", "", "timeZone"),
        ("@fortnightly", "", "@hourly"),
        ("@every day", "", "duration"),
        ("1," * 600 + "1 * * * *", "", "limit"),
        *[("@daily", zone, "time zone") for zone in ("Mars/Olympus", "Europe", "../x", "a\0", "x" * 999, "zone.tab")],
    ],
    ids=lambda value: repr(value)[:20],
)
def test_schedule_error_names_the_cause(text, zone, cause):
    with pytest.raises(ValueError, match=cause):
        parse_schedule(text, zone)


@seeded_settings
@given(
    st.lists(
        st.sampled_from(["*", "1", "*/2"]) | st.text("*?/,-L#W0137", min_size=1, max_size=5), min_size=5, max_size=5
    )
)
def test_schedule_returns_later_tick_or_raises_value_error(fields):
    with suppress(ValueError):
        tick = parse_schedule(" ".join(fields)).find_next_tick(1e9)
        assert tick is None or tick > 1e9
