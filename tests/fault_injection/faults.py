"""The faults that can be injected at a write. Each injector returns the response that the operator receives."""

import asyncio
from contextlib import suppress
from typing import NamedTuple

from tests.harness.fault_proxy import NO_REPLY, build_error_response

_HOLD_SECONDS = 3
_SUCCESSOR_TIMEOUT_SECONDS = 2


class Fault(NamedTuple):
    name: str
    inject: object
    repeat_count: int = 1
    """The number of consecutive writes of the same type that get the fault."""
    max_trials: int | None = None
    """The maximum number of injection points, for a fault that is too slow to inject at every write."""
    disrupts: bool = False
    """Whether the fault also affects every other running trial."""


def _build_error_injector(code):
    async def inject_error(trial, write):
        return build_error_response(code)

    return inject_error


async def _apply_and_return_500(trial, write):
    await write.apply()
    return build_error_response(500)


async def _drop_reply(trial, write):
    await write.apply()
    return NO_REPLY


async def _delay_write(trial, write):
    await asyncio.sleep(_HOLD_SECONDS)
    return await write.apply()


async def _delay_watch(trial, write):
    write.proxy.delay_watch(write.plural)
    return await write.apply()


async def _drop_reply_and_delay_watch(trial, write):
    await _delay_watch(trial, write)
    return NO_REPLY


async def _expire_watch(trial, write):
    write.proxy.expire_watch(write.plural)
    return await write.apply()


async def _recreate_root(trial, write):
    await trial.recreate_root()
    return await write.apply()


async def _kill_before(trial, write):
    await trial.environment.block_until(trial.environment.kill_operator, write.proxy)
    return NO_REPLY


async def _kill_after(trial, write):
    await write.apply()
    return await _kill_before(trial, write)


async def _restart_api_server(trial, write):
    await write.apply()
    await trial.environment.block_until(trial.environment.restart_api_server, write.proxy)
    return NO_REPLY


async def _partition_leader(trial, write):
    await write.apply()
    await trial.environment.block_until(trial.environment.partition_leader, write.proxy)
    return NO_REPLY


async def _apply_after_takeover(trial, write):
    """Hold the write while the operator is replaced, and apply it after the successor has listed."""

    async def apply_late():
        await trial.environment.block_until(trial.environment.kill_operator, write.proxy)
        with suppress(TimeoutError):
            await asyncio.wait_for(trial.successor_has_planned.wait(), _SUCCESSOR_TIMEOUT_SECONDS)
        await write.apply()

    trial.late_write_proxy, trial.late_write = write.proxy, asyncio.create_task(apply_late())
    await asyncio.shield(trial.late_write)
    return NO_REPLY


LATE_WRITE = Fault("apply after a takeover", _apply_after_takeover, disrupts=True)
UNOBSERVED_WRITE = Fault("drop the response and delay the watch", _drop_reply_and_delay_watch)
KILL = Fault("kill before", _kill_before, disrupts=True)
FAULTS = (
    Fault("respond with 409", _build_error_injector(409)),
    Fault("respond with 429", _build_error_injector(429)),
    Fault("respond with 500", _build_error_injector(500)),
    Fault("apply and respond with 500, four times", _apply_and_return_500, repeat_count=4),
    Fault("drop the response", _drop_reply),
    Fault("hold while the next reconcile runs", _delay_write),
    Fault("delete and recreate", _recreate_root),
    Fault("expire the watch", _expire_watch),
    Fault("delay the watch", _delay_watch),
    UNOBSERVED_WRITE,
    KILL,
    Fault("kill after", _kill_after, disrupts=True),
    LATE_WRITE,
    Fault("partition the leader", _partition_leader, max_trials=20, disrupts=True),
    Fault("restart the API server", _restart_api_server, max_trials=20, disrupts=True),
)
