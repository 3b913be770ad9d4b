import pytest

from rayward.core.ray.state import ClusterResourceState, PollRequest, ResourceDemand
from rayward.heads.state_cache import RayStateCache
from tests.harness.stub_gcs import build_shape

CPU, GPU = build_shape(CPU=1), build_shape(GPU=1)
BACKLOG = PollRequest(poll_rate="scaling", backlog=frozenset([CPU]))


def is_change_reported(state_cache, seconds, shapes, poll_request=BACKLOG):
    return state_cache.update_state(
        ClusterResourceState(demand=ResourceDemand(shapes=shapes)), 1000 + seconds, poll_request
    )


@pytest.fixture
def state_cache():
    state_cache = RayStateCache()
    assert is_change_reported(state_cache, 0, {CPU: 100})
    return state_cache


def test_backlog_count_change_is_debounced_and_reported_once(state_cache):
    reported = [is_change_reported(state_cache, seconds, {CPU: 90}) for seconds in (1, 2, 3, 4, 7)]
    assert reported == [False, False, True, False, False]


@pytest.mark.parametrize("shapes", [{}, {CPU: 100, GPU: 1}])
def test_added_or_removed_shape_is_reported_immediately(state_cache, shapes):
    assert is_change_reported(state_cache, 0.1, shapes)


def test_debounced_change_is_reported_when_the_backlog_ends(state_cache):
    assert not is_change_reported(state_cache, 0.1, {CPU: 200})
    assert is_change_reported(state_cache, 0.2, {CPU: 200}, PollRequest(poll_rate="scaling"))
