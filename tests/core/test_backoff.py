import pytest

from rayward.core.backoff import compute_backoff_seconds


@pytest.mark.parametrize(("failure_count", "expected"), [(0, 0), (1, 0.5), (2, 1), (10, 256), (11, 300), (10**14, 300)])
def test_backoff_doubles_up_to_maximum(failure_count, expected):
    assert compute_backoff_seconds(failure_count, 0.5, 300) == expected
