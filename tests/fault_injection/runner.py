"""Runs each scenario without faults, to record its writes and final state, then once per fault and write."""

import asyncio
import hashlib
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from tests.fault_injection.environment import FaultEnvironment, run_and_report_timeout
from tests.fault_injection.faults import FAULTS
from tests.fault_injection.scenarios import SCENARIOS, start_cluster, start_service_on_workers
from tests.fault_injection.trial import STABLE_STEP

_MAX_CONCURRENT_TRIALS = 40


@dataclass
class InjectionResult:
    trials: list
    disruptions: Counter
    tracebacks: list
    seconds: float

    @property
    def fired(self):
        """The trials whose fault was injected. A run may coalesce two writes, and so skip its injection point."""
        return [trial for trial in self.trials if trial.fired]

    @property
    def failures(self):
        failed_trials = [trial for trial in self.trials if trial.violations]
        reports = [
            "\n  ".join([f"{trial} ({trial.kube.namespace})", *trial.violations, *trial.log]) for trial in failed_trials
        ]
        return reports + [f"a traceback in {log}" for log in self.tracebacks]

    def __str__(self):
        missed = sum(bool(trial.fault) and not trial.fired for trial in self.trials)
        lines = [f"{len(self.fired)} faults in {self.seconds:.0f} s; {missed} more did not reach their injection point"]
        for counts in (
            Counter(trial.fault.name for trial in self.fired),
            Counter(trial.scenario.name for trial in self.fired),
            self.disruptions,
        ):
            lines += ["", *(f"{count:5} {name}" for name, count in counts.items())]
        return "\n".join(lines)


def run_fault_injection(
    cluster,
    directory,
    *,
    quiet_seconds,
    scenarios=SCENARIOS,
    faults=FAULTS,
    max_trials=None,
    seed=0,
    entry=("-m", "rayward"),
):
    """Inject each of `faults` at every write, or at `max_trials` writes that `seed` selects.

    A trial ends after `quiet_seconds` without a write.
    """

    async def run_trials():
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(8))
        async with (
            FaultEnvironment(cluster, directory, entry).run_operator() as environment,
            asyncio.TaskGroup() as tasks,
        ):
            baseline_trials = [environment.create_trial(scenario) for scenario in scenarios]
            await asyncio.gather(*(run_and_report_timeout(trial, trial.run_scenario()) for trial in baseline_trials))
            injection_points = [
                (trial.scenario, injection_point)
                for trial in baseline_trials
                if not trial.violations
                for injection_point in _list_injection_points(trial)
            ]
            final_states = {
                trial.scenario: tasks.create_task(_finish_trial(trial, quiet_seconds)) for trial in baseline_trials
            }
            slots, trials = asyncio.Semaphore(_MAX_CONCURRENT_TRIALS), []
            for fault in faults:
                for scenario, injection_point in _choose_injection_points(
                    injection_points, fault, max_trials or fault.max_trials, seed
                ):
                    await slots.acquire()
                    trials.append(trial := environment.create_trial(scenario, fault, injection_point))
                    tasks.create_task(_run_trial(trial, slots, quiet_seconds, final_states[scenario]))
                # Otherwise one fault's disruption would abort the writes that are blocked for the next fault.
                while fault.disrupts and any(trial.armed for trial in trials if trial.fault is fault):  # noqa: ASYNC110
                    await asyncio.sleep(0.1)
        return environment, [*baseline_trials, *trials, *environment.unrelated_trials]

    started = time.monotonic()
    environment, trials = asyncio.run(run_trials())
    tracebacks = [operator.log for operator in environment.operators if "Traceback" in operator.read_output()]
    return InjectionResult(trials, environment.disruptions, tracebacks, time.monotonic() - started)


def _list_injection_points(trial):
    """List the writes of `trial` after its setup. Other scenarios cover the creation of a cluster and of a service."""
    return [
        injection_point
        for injection_point in trial.injection_points
        if injection_point.step not in (start_cluster.__name__, start_service_on_workers.__name__, STABLE_STEP)
    ]


def _choose_injection_points(injection_points, fault, max_trials, seed):
    """Select by hash, so that adding or removing a write in the baseline run does not change the other choices."""
    shuffled = sorted(
        injection_points,
        key=lambda entry: hashlib.sha256(f"{seed} {fault.name} {entry[0].name} {entry[1]}".encode()).digest(),
    )
    # Sort by kind, so that concurrent trials mostly delay the same watch and the other kinds' watches run ahead of it.
    return sorted(shuffled[:max_trials], key=lambda entry: entry[1].write.split()[1].removesuffix("/status"))


async def _run_trial(trial, slots, quiet_seconds, baseline_state):
    try:
        await run_and_report_timeout(trial, trial.run_scenario())
    finally:
        trial.armed = False
        slots.release()
    await _finish_trial(trial, quiet_seconds, await baseline_state)


async def _finish_trial(trial, quiet_seconds, expected=None):
    state = await run_and_report_timeout(trial, trial.run_until_stable(quiet_seconds, expected))
    await trial.environment.remove_trial(trial)
    return state
