from contextlib import suppress
from fractions import Fraction

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rayward.api.duration import parse_duration, parse_timeout
from rayward.api.feature_gates import FeatureGate, FeatureGates
from rayward.api.quantity import format_quantity, parse_quantity

seeded_settings = settings(derandomize=True, deadline=None, max_examples=200)


@pytest.mark.parametrize(
    ("text_or_number", "value"),
    [
        ("500m", Fraction(1, 2)),
        (0.1, Fraction(1, 10)),
        (3, 3),
        ("1.5Gi", 3 * 2**29),
        ("2G", 2 * 10**9),
        ("1E", 10**18),
        ("1E3", 1000),
        ("+.5k", 500),
        ("1.", 1),
        ("1e-12", Fraction(1, 10**9)),
        ("-1e-12", Fraction(-1, 10**9)),
    ],
)
def test_quantity_is_parsed_exactly(text_or_number, value):
    assert parse_quantity(text_or_number) == value


@pytest.mark.parametrize(
    "text_or_number",
    ["", "Gi", "1GB", "1K", "1 Gi", "1\n", "1e1.5", "1e999999999", "9" * 5000, "\u0661", True, float("nan"), "1/2"],
    ids=lambda text_or_number: repr(text_or_number)[:12],
)
def test_quantity_is_rejected_when_invalid(text_or_number):
    with pytest.raises(ValueError, match="quantity"):
        parse_quantity(text_or_number)


@pytest.mark.parametrize(
    ("value", "binary", "text"),
    [
        (0, True, "0"),
        (Fraction(3, 2), False, "1500m"),
        (2000, False, "2k"),
        (2**30, False, "1073741824"),
        (3 * 2**29, True, "1536Mi"),
        (1000, True, "1k"),
        (2000, True, "2000"),
        (-2048, True, "-2Ki"),
        (Fraction(1, 3), False, "333333334n"),
    ],
)
def test_quantity_is_formatted_canonically(value, binary, text):
    assert format_quantity(value, binary=binary) == text


@seeded_settings
@given(st.integers(-(10**24), 10**24), st.sampled_from([1, 1000, 10**9]), st.booleans())
def test_quantity_round_trips_through_text(numerator, denominator, binary):
    value = Fraction(numerator, denominator)
    assert parse_quantity(format_quantity(value, binary=binary)) == value


@pytest.mark.parametrize(("text", "seconds"), [("0", 0), ("1h30m", 5400), ("-1.5s", -1.5), ("250ms", 0.25)])
def test_duration_is_parsed_as_seconds(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize("text", ["", "5", "1d", "1h 2m", "s", "9999999999h", "1s" * 100])
def test_duration_is_rejected_when_invalid(text):
    with pytest.raises(ValueError, match="duration"):
        parse_duration(text)


def test_timeout_accepts_integer_seconds_and_rejects_zero():
    assert parse_timeout("90") == parse_timeout("1m30s") == 90
    with pytest.raises(ValueError, match="above zero"):
        parse_timeout("0")


@seeded_settings
@given(st.text("0123456789.+-eEKMGimnhsu ", max_size=12))
def test_scalar_parsers_return_number_or_raise_value_error(text):
    for parse in (parse_quantity, parse_duration, parse_timeout):
        with suppress(ValueError):
            assert isinstance(parse(text), Fraction | float)


def test_feature_gates_override_defaults():
    gates = FeatureGates.from_string("RayClusterMTLS=true, RayJobDeletionPolicy=False,")
    assert set(gates) ^ set(FeatureGates()) == {FeatureGate.MTLS, FeatureGate.JOB_DELETION_POLICY}
    assert "RayClusterMTLS" in gates
    assert FeatureGate.CRON_JOB in FeatureGates()


@pytest.mark.parametrize(("text", "named"), [("Teleport=true", "'Teleport'"), ("RayCronJob", "RayCronJob=true")])
def test_feature_gate_error_names_the_gate(text, named):
    with pytest.raises(ValueError, match=named):
        FeatureGates.from_string(text)
