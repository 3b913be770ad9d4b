"""Faults at each write of each scenario, between the real operator and a real API server. `-s` shows the counts."""

import os

import pytest

from rayward.local.cluster import LocalCluster
from tests.fault_injection import mutants
from tests.fault_injection.faults import FAULTS, KILL, LATE_WRITE, UNOBSERVED_WRITE
from tests.fault_injection.runner import run_fault_injection
from tests.fault_injection.scenarios import AUTOSCALE, CREATE, DELETED_JOB, LOST_JOB, SCALE
from tests.harness.clusters import CONTROL_PLANE
from tests.harness.fixtures import install_crds

SEED = os.environ.get("FAULT_INJECTION_SEED", "0")
STATUS_FLUSH_SECONDS = 13


@pytest.fixture(scope="module")
def dedicated_control_plane():
    """A separate control plane, because the operator watches every namespace and the API server is restarted."""
    with LocalCluster(CONTROL_PLANE) as cluster:
        yield install_crds(cluster)


def assert_no_violations(result):
    print(result, *result.failures, sep="\n\n")
    assert not result.failures, f"{len(result.failures)} trials failed; the first is {result.failures[0]}"
    assert {trial.fault for trial in result.fired} == set(FAULTS)


def build_mutant_entry(disable_guard):
    return "-P", mutants.__file__, disable_guard.__name__


def list_violated_rules(trials):
    return {text.partition(":")[0] for trial in trials for text in trial.violations}


@pytest.mark.cluster
@pytest.mark.timeout(900)
def test_invariants_hold_for_seeded_sample_of_each_fault(dedicated_control_plane, tmp_path):
    assert_no_violations(
        run_fault_injection(dedicated_control_plane, tmp_path, quiet_seconds=4, max_trials=3, seed=SEED)
    )


@pytest.mark.slow
@pytest.mark.timeout(7200)
def test_invariants_hold_for_each_fault_at_every_write(dedicated_control_plane, tmp_path):
    result = run_fault_injection(dedicated_control_plane, tmp_path, quiet_seconds=STATUS_FLUSH_SECONDS, seed=SEED)
    assert_no_violations(result)
    assert len(result.fired) >= 1000


@pytest.mark.cluster
def test_excess_pods_are_reported_when_lost_reply_is_treated_as_failure(dedicated_control_plane, tmp_path):
    entry = build_mutant_entry(mutants.disable_ambiguous_write_check)
    result = run_fault_injection(
        dedicated_control_plane, tmp_path, quiet_seconds=0, scenarios=[CREATE], faults=[UNOBSERVED_WRITE], entry=entry
    )
    print(*result.failures, sep="\n\n")
    baseline_trials = [trial for trial in result.trials if not trial.fault]
    assert list_violated_rules(baseline_trials) == set(), "the mutant must pass without a fault"
    assert set() < list_violated_rules(result.fired) <= {"rule 1", "rule 2"}


@pytest.mark.slow
def test_excess_pods_are_reported_when_a_late_creation_has_a_random_name(dedicated_control_plane, tmp_path):
    entry = build_mutant_entry(mutants.disable_name_collisions)
    result = run_fault_injection(
        dedicated_control_plane, tmp_path, quiet_seconds=2, scenarios=[CREATE], faults=[LATE_WRITE], entry=entry
    )
    print(*result.failures, sep="\n\n")
    assert set() < list_violated_rules(result.trials) <= {"rule 1", "rule 2"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("disable_guard", "scenario", "faults", "rule"),
    [
        (mutants.disable_uid_precondition, SCALE, [], "rule 3"),
        (mutants.disable_driver_check, AUTOSCALE, [], "rule 4"),
        (mutants.disable_submission_record, LOST_JOB, [], "rule 5"),
        (mutants.disable_concurrent_reconciles, SCALE, [KILL], "rule 6"),
        (mutants.disable_status_comparison, SCALE, [], "rule 7"),
        (mutants.disable_condition_messages, CREATE, [], "rule 8"),
        (mutants.disable_program_stop, DELETED_JOB, [], "rule 10"),
    ],
)
def test_violation_is_reported_when_guard_is_disabled(
    dedicated_control_plane, tmp_path, disable_guard, scenario, faults, rule
):
    result = run_fault_injection(
        dedicated_control_plane,
        tmp_path,
        quiet_seconds=4,
        scenarios=[scenario],
        faults=faults,
        max_trials=1,
        entry=build_mutant_entry(disable_guard),
    )
    print(*result.failures, sep="\n\n")
    assert list_violated_rules(result.trials) == {rule}
