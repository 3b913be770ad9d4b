"""One run of one scenario, in a dedicated namespace, with at most one fault."""

import asyncio
import time
from collections import Counter, defaultdict
from http.client import HTTPException
from typing import NamedTuple

from rayward.api import kinds
from rayward.sdk.kube.errors import KubeError
from tests.fault_injection import invariants
from tests.fault_injection.fake_node import FakeNode, get_controller_reference
from tests.fault_injection.observer import WATCHED_KINDS
from tests.fault_injection.state import capture_state, format_diff
from tests.harness.client import KINDS, get_name

STEP_TIMEOUT_SECONDS = 90
"""The timeout of each wait. Time during which the operator or the API server is down does not count."""
STABLE_STEP = "stable"
"""The step name of the writes that follow a scenario's last step."""
_POLL_INTERVAL_SECONDS = 0.1


class InjectionPoint(NamedTuple):
    """One write of a scenario, such as the second "POST pods" of the step "scale_down"."""

    step: str
    write: str
    number: int

    def __str__(self):
        return f"{self.step}, {self.write} #{self.number}"


class StepTimeoutError(Exception):
    pass


class Trial:
    def __init__(self, environment, namespace, scenario, fault=None, injection_point=None):
        self.environment, self.scenario = environment, scenario
        self.fault, self.injection_point = fault, injection_point
        self.kube = environment.kube.with_namespace(namespace)
        self.node = FakeNode(self)
        self.fired = False
        self.armed = fault is not None
        """Whether the fault is pending or in progress."""
        self.violations = {}
        """The violation messages, as an ordered set."""
        self.has_baseline_end_state = True
        """False if the scenario took another valid path. The guarantees are still checked."""
        self.injection_points = []
        self.log = []
        self.busy_workers = set()
        """The workers that have a task or a driver."""
        self.deleted, self.objects_by_uid = [], {}
        self.remaining_repeats = 0
        """The number of further writes of the same type that get the fault."""
        self.late_write = self.late_write_proxy = None
        """The task that applies a replaced operator's write, just before its successor's first one, and its proxy."""
        self.successor_has_planned = asyncio.Event()
        self._objects = defaultdict(dict)
        self._change = asyncio.Event()
        self._step, self._counts, self._write_count = "", Counter(), 0
        self._uid, self._steps_task, self._recreation = "", None, None

    def __str__(self):
        return f"{self.scenario.name}: " + (
            f"{self.fault.name} at {self.injection_point}" if self.fault else "no fault"
        )

    def observe_object(self, kind, obj, *, deleted):
        if deleted:
            self._objects[kind].pop(get_name(obj), None)
        else:
            self._objects[kind][get_name(obj)] = self.objects_by_uid[obj["metadata"]["uid"]] = obj
            self.report_violations(invariants.check_after_change(self, kind, obj))
            if kind == kinds.POD:
                self.node.observe_object(obj)
        self._change.set()
        self._change.clear()

    async def wait_for_change(self):
        await self._change.wait()

    def list_objects(self, kind):
        return list(self._objects[kind].values())

    def get(self, kind, name):
        return self._objects[kind].get(name)

    def list_owned(self, kind, owner):
        return [
            obj
            for obj in self.list_objects(kind)
            if get_controller_reference(obj).get("uid") == owner["metadata"]["uid"]
        ]

    @property
    def root(self):
        """The scenario's top-level object, never a deleted predecessor. Raises KeyError until it is observed."""
        return self.objects_by_uid[self._uid]

    def report_violations(self, violations):
        self.violations |= dict.fromkeys(violations)

    async def on_write(self, write):
        if self.late_write and write.proxy is not self.late_write_proxy:
            self.successor_has_planned.set()
            await asyncio.shield(self.late_write)
        self._write_count += 1
        self._counts[self._step, str(write)] += 1
        injection_point = InjectionPoint(self._step, str(write), self._counts[self._step, str(write)])
        self.injection_points.append(injection_point)
        self.report_violations(invariants.check_before_write(self, write))
        is_first_injection = injection_point == self.injection_point and not self.fired
        is_repeat = self.remaining_repeats > 0 and injection_point.write == self.injection_point.write
        self.log.append(
            f"{time.strftime('%T')} {injection_point} {write.name}{' <- fault' * (is_first_injection or is_repeat)}"
        )
        if not (is_first_injection or is_repeat):
            return await write.apply()
        self.fired, self.remaining_repeats = (
            True,
            (self.remaining_repeats if is_repeat else self.fault.repeat_count) - 1,
        )
        try:
            return await self.fault.inject(self, write)
        finally:
            self.armed = False

    async def call_api(self, call, *arguments, ignored_status=None, **options):
        """Run the blocking `call`, retrying across an API server restart. Return None on `ignored_status`."""
        for attempt in range(STEP_TIMEOUT_SECONDS * 2):
            try:
                return await asyncio.to_thread(call, *arguments, **options)
            except KubeError as error:
                # A conflict on a retry means that an earlier attempt succeeded.
                if error.code == ignored_status or (attempt and error.code == 409):
                    return None
                if not error.ambiguous and error.code != 429:
                    raise
            except OSError, HTTPException:
                pass
            await asyncio.sleep(0.5)
        raise StepTimeoutError(f"the API server was unavailable for {STEP_TIMEOUT_SECONDS} s")

    async def wait_until(self, description, check):
        """Return the first truthy result of `check`, retrying on LookupError. The timeout pauses during disruptions."""
        elapsed_seconds = 0
        while elapsed_seconds < self.environment.timeout_seconds and not self.violations:
            try:
                if result := check():
                    return result
            except LookupError:
                pass
            elapsed_seconds += await self._sleep_interval()
        raise StepTimeoutError(f"rule 7: step {self._step!r} timed out waiting until {description}")

    async def patch_root(self, body, subresource=""):
        await self.call_api(self.kube.patch, *self._root_key, body, subresource)

    async def delete_root(self):
        await self.call_api(self.kube.delete, *self._root_key, ignored_status=404)

    async def recreate_root(self):
        """Delete and recreate the root object, and restart the steps. Do not wait for a finalizer on the old one."""
        self._steps_task.cancel()
        attempted = asyncio.Event()
        self._recreation = asyncio.create_task(self._replace_root(attempted))
        await attempted.wait()

    async def run_scenario(self):
        await self.call_api(self.kube.create, {"metadata": {"name": self.kube.namespace}}, kinds.NAMESPACE)
        await self.call_api(
            self.kube.create, {"metadata": {"name": "default"}}, kinds.SERVICE_ACCOUNT, ignored_status=409
        )
        for manifest in self.scenario.list_extra_manifests(self.kube.namespace):
            await self.call_api(self.kube.create, manifest)
        self._step = self.scenario.steps[0].__name__
        self._steps_task = asyncio.create_task(self._run_steps(create=True))
        try:
            await asyncio.wait([self._steps_task])
        finally:
            self._steps_task.cancel()
        if self._recreation:
            await self._recreation
            self._steps_task = asyncio.create_task(self._run_steps(create=False))
        await self._steps_task
        self._step = STABLE_STEP

    async def run_until_stable(self, quiet_seconds, expected=None):
        """Return the state once it equals `expected` and there has been no write for `quiet_seconds`."""
        if self.late_write:
            await self.late_write
        expected = expected if self.has_baseline_end_state else None
        stable_seconds = elapsed_seconds = 0
        while elapsed_seconds < self.environment.timeout_seconds + quiet_seconds and not self.violations:
            writes, seconds = self._write_count, await self._sleep_interval(0.5)
            elapsed_seconds += seconds
            stable_seconds = stable_seconds + seconds if writes == self._write_count else 0
            if stable_seconds >= quiet_seconds and expected in (None, state := capture_state(self)):
                self.report_violations(invariants.check_after_step(self))
                return state
        if stable_seconds < quiet_seconds or expected is None:
            raise StepTimeoutError("rule 7: writes do not stop")
        raise StepTimeoutError(f"the end state differs\n{format_diff(expected, capture_state(self))}")

    async def delete_objects(self):
        self._step = "cleanup"
        await self.delete_root()
        for manifest in self.scenario.list_extra_manifests(self.kube.namespace):
            if manifest["kind"] in invariants.RAY_KIND_NAMES:  # It owns objects too.
                await self.call_api(self.kube.delete, *_get_object_key(manifest), ignored_status=404)
        if not self.violations:
            try:
                await self.wait_until("all owned objects are deleted", lambda: not self._list_owned_names())
            except StepTimeoutError as error:
                raise StepTimeoutError(f"{error}: {self._list_owned_names()}") from None
        for manifest in self.scenario.list_extra_manifests(self.kube.namespace):
            await self.call_api(self.kube.delete, *_get_object_key(manifest), ignored_status=404)

    def _list_owned_names(self):
        return [
            f"{kind.name} {get_name(obj)}"
            for kind in WATCHED_KINDS
            for obj in self.list_objects(kind)
            if get_controller_reference(obj)
        ]

    @property
    def _root_key(self):
        return _get_object_key(self.scenario.manifest)

    async def _run_steps(self, *, create):
        self.node.can_pull = not self.scenario.initial_pull_fails
        if create:
            await self._create_root()
        for step in self.scenario.steps:
            self._step = step.__name__
            await step(self)
            self.report_violations(invariants.check_after_step(self))

    async def _create_root(self):
        created = await self.call_api(self.kube.create, self.scenario.manifest, ignored_status=409)
        root_object = created or await self.call_api(self.kube.get, *self._root_key)
        if not root_object or "deletionTimestamp" in root_object["metadata"]:
            return False
        self._uid = root_object["metadata"]["uid"]
        return True

    async def _replace_root(self, attempted):
        try:
            self.busy_workers.clear()
            await self.delete_root()
            elapsed_seconds = 0
            while not await self._create_root():
                attempted.set()
                if (
                    elapsed_seconds := elapsed_seconds + await self._sleep_interval(0.5)
                ) > self.environment.timeout_seconds:
                    raise StepTimeoutError("rule 7: the deleted object still exists")
        finally:
            attempted.set()

    async def _sleep_interval(self, seconds=_POLL_INTERVAL_SECONDS):
        """Sleep for `seconds` and return the time that counts towards a timeout, which is 0 during a disruption."""
        await asyncio.sleep(seconds)
        return 0 if self.environment.disrupted else seconds


def _get_object_key(manifest):
    return KINDS[manifest["apiVersion"], manifest["kind"]], get_name(manifest)
