import asyncio
import os
import signal
from pathlib import Path

import pytest

from rayward.controllers.plugin_host import PluginError, PluginRegistry
from rayward.core.scaling.ranking import Candidate
from tests.harness import plugins as harness


def build_candidate(name, **fields):
    defaults = {
        **dict.fromkeys(("neighbours", "restartable_actors", "unrestartable_actors", "placement_groups"), 0),
        **dict.fromkeys(("object_bytes", "deletion_cost", "created_at"), 0),
        **dict.fromkeys(("has_tasks", "has_driver", "do_not_disrupt"), False),
        "node_labels": {},
        "resources_in_use": {},
        "idle_seconds": None,
        "started": True,
        "ready": True,
    }
    return Candidate(name=name, group="cpu", host_name="node", host_ip="127.0.0.2", **defaults | fields)


TWO_CANDIDATES = [build_candidate("b"), build_candidate("a")]


@pytest.fixture(scope="module")
def site_directory(tmp_path_factory):
    return harness.install_plugins(tmp_path_factory.mktemp("plugins"))


@pytest.fixture
async def plugins(site_directory, monkeypatch):
    """Return a factory of registries. Their timeouts are long unless the test overrides them."""
    monkeypatch.syspath_prepend(site_directory)
    (site_directory / "spinning").write_text("")
    registries = []

    def create_registry(**overrides):
        registries.append(PluginRegistry(**{"rank_timeout": 60, "load_timeout": 60} | overrides))
        return registries[-1]

    yield create_registry
    for registry in registries:
        await registry.close()


async def list_spinning_pids(site_directory):
    """Return the PIDs of the busy-looping plug-in and of its child process."""
    async with asyncio.timeout(60):
        while not (record := (site_directory / "spinning").read_text()):  # noqa: ASYNC110
            await asyncio.sleep(0.02)
    return list(map(int, record.split()))


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


async def wait_for_exit(pids):
    async with asyncio.timeout(30):
        while any(map(is_running, pids)):  # noqa: ASYNC110
            await asyncio.sleep(0.02)


async def test_example_plugin_ranks_stateless_on_demand_workers_first(plugins):
    candidates = [
        build_candidate("spot", idle_seconds=900, node_labels={"karpenter.sh/capacity-type": "spot"}),
        build_candidate("tasks", has_tasks=True),
        build_candidate("actor", unrestartable_actors=1),
        build_candidate("just-idle", idle_seconds=1),
        build_candidate("long-idle", idle_seconds=50),
    ]
    assert await plugins().rank_candidates("on-demand-first", candidates) == ("long-idle", "just-idle", "tasks")


async def test_concurrent_callers_get_their_own_response_when_plugin_prints(plugins):
    registry = plugins()
    groups = [[build_candidate(f"{group}-{9999 - index}") for index in range(2000)] for group in range(5)]
    orders = await asyncio.gather(*(registry.rank_candidates("by_name", group) for group in groups))
    assert orders == [tuple(candidate.name for candidate in reversed(group)) for group in groups]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("missing", r"is not installed in the operator's image \(installed: broken, by_name"),
        ("broken", "could not be loaded: it raised ModuleNotFoundError .No module named 'no_such_module'"),
        ("exits", "exited before it could respond"),
        ("return_none", "returned NoneType, not a list of candidates"),
        ("return_string", "returned str, not a list"),
        ("return_integers", "returned a list with int in it"),
        ("return_unknown_name", "returned 'the-head', which is not among the candidates"),
        ("return_cycle", "returned a candidate twice"),
    ],
)
async def test_plugin_error_describes_the_failure(plugins, name, message):
    with pytest.raises(PluginError, match=f"^Plug-in {name} {message}"):
        await plugins().rank_candidates(name, TWO_CANDIDATES)


async def test_plugin_stays_available_when_one_call_raises(plugins):
    registry = plugins()
    with pytest.raises(PluginError, match=r"raised KeyError \('rack'\) at misfits.py:\d+$"):
        await registry.rank_candidates("raises", TWO_CANDIDATES)
    assert await registry.rank_candidates("raises", TWO_CANDIDATES[:1]) == ("b",)


async def test_plugin_is_killed_with_its_children_and_cooled_down_when_it_times_out(plugins, site_directory):
    registry = plugins(rank_timeout=1)
    results = await asyncio.gather(
        *(registry.rank_candidates("spins", TWO_CANDIDATES) for _ in range(20)), return_exceptions=True
    )
    assert set(map(str, results)) == {"Plug-in spins did not respond within 1 s and was stopped"}
    pids = await list_spinning_pids(site_directory)
    assert len(pids) == 2
    await wait_for_exit(pids)


async def test_plugin_fails_when_loading_times_out(plugins):
    with pytest.raises(PluginError, match=r"did not load within 0\.5 s"):
        await plugins(load_timeout=0.5).rank_candidates("slow_to_load", TWO_CANDIDATES)


async def test_hanging_plugin_delays_no_other_and_is_killed_on_cancellation(plugins, site_directory):
    registry = plugins()
    hanging_call = asyncio.create_task(registry.rank_candidates("spins", TWO_CANDIDATES))
    pids = await list_spinning_pids(site_directory)
    assert await registry.rank_candidates("by_name", TWO_CANDIDATES) == ("a", "b")
    assert not hanging_call.done()
    hanging_call.cancel()
    await wait_for_exit(pids)
    assert await registry.rank_candidates("spins", TWO_CANDIDATES[1:]) == ("a",)


async def test_killed_plugin_restarts_after_cooldown_and_exits_on_close(plugins, site_directory):
    registry = plugins(cooldown_seconds=0)
    killed_call = asyncio.create_task(registry.rank_candidates("spins", TWO_CANDIDATES))
    os.kill((await list_spinning_pids(site_directory))[0], signal.SIGKILL)
    with pytest.raises(PluginError):
        await killed_call
    assert await registry.rank_candidates("spins", TWO_CANDIDATES[:1]) == ("b",)
    await registry.close()
    await wait_for_exit(await list_spinning_pids(site_directory))
