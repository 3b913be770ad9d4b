"""Random histories of edits, faults and operator crashes between any two writes."""

from itertools import pairwise

from hypothesis import given, settings
from hypothesis import strategies as st

from tests.core.job.simulator import JobSimulator, create_shared_job

ATTEMPT = {"Initializing", "Running", "Complete", "Failed", "Retrying", "Suspending"}
NEXT = {
    "Initializing": ATTEMPT,
    "Running": ATTEMPT - {"Initializing"},
    "Retrying": {"Retrying", "Initializing", "Suspended"},
    "Suspending": {"Suspending", "Suspended"},
    "Suspended": {"Suspended", "Initializing"},
    "Complete": {"Complete"},
    "Failed": {"Failed"},
}


def run_submitter(simulator):
    """Simulate one start of the submitter program."""
    if (
        simulator.submitter
        and simulator.head
        and (order := simulator.get_submission())["head_node"] == simulator.head_node
    ):
        simulator.submit_job(order["request"]["submission_id"], **order["request"])


def end_in_ray(simulator, status):
    if all(run.end_time is None for run in simulator.ray_jobs.values()):
        simulator.set_ray_job_status(status)


TRANSITIONS = {
    "a pass": JobSimulator.run_step,
    "passes": JobSimulator.run_until_stable,
    "a pass cut after one write": lambda simulator: simulator.run_step(writes=1),
    "a pass cut after two": lambda simulator: simulator.run_step(writes=2),
    "ready": lambda simulator: simulator.cluster and simulator.set_cluster_ready(),
    "submitter starts": run_submitter,
    "submitter fails": lambda simulator: simulator.submitter and simulator.finish_submitter("Failed"),
    "submitter is deleted": lambda simulator: simulator.delete_owned_objects(),
    "Ray restarts": JobSimulator.restart_ray,
    "head is replaced": lambda simulator: simulator.cluster and simulator.replace_head(),
    "Ray falls silent or recovers": lambda simulator: setattr(
        simulator, "ray_error", "" if simulator.ray_error else "silence"
    ),
    "job fails": lambda simulator: end_in_ray(simulator, "FAILED"),
    "job succeeds": lambda simulator: end_in_ray(simulator, "SUCCEEDED"),
    "suspend or resume": lambda simulator: simulator.edit_spec(suspend=not simulator.job.spec.suspend),
    "time passes": lambda simulator: setattr(simulator, "now", simulator.now + 200),
}


@settings(derandomize=True, deadline=None, max_examples=400)
@given(
    st.sampled_from(["HTTPMode", "K8sJobMode"]),
    st.integers(0, 2),
    st.booleans(),
    st.lists(st.sampled_from(sorted(TRANSITIONS)), min_size=5, max_size=30),
)
def test_attempt_runs_at_most_once_and_cluster_is_deleted(mode, retries, ready, history):
    simulator = JobSimulator(mode, backoffLimit=retries, shutdownAfterJobFinishes=True).run_until_stable()
    for transition in ["ready"] * ready + history:
        TRANSITIONS[transition](simulator)

    simulator.edit_spec(suspend=False).ray_error = ""
    for _ in range(retries + 3):
        simulator.run_until_stable(after=301)
        for transition in ("ready", "passes", "submitter starts", "job succeeds", "passes"):
            TRANSITIONS[transition](simulator)

    assert len(simulator.runs) == len(set(simulator.runs))
    assert (simulator.phase in ("Complete", "Failed"), simulator.cluster) == (True, None)
    assert simulator.status.failed <= retries + 1
    assert simulator.status.succeeded == (simulator.phase == "Complete")
    assert simulator.phase == "Complete" or simulator.status.message
    for before, after in pairwise(status.job_deployment_status for status, _ in simulator.status_writes):
        assert after in NEXT[before]


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.sampled_from(["HTTPMode", "K8sJobMode"]), st.lists(st.sampled_from(sorted(TRANSITIONS)), max_size=12))
def test_successful_job_is_not_run_again_by_suspension(mode, history):
    simulator = JobSimulator(mode, shutdownAfterJobFinishes=True).run_until_running().set_ray_job_status("SUCCEEDED")
    simulator.edit_spec(suspend=True).run_step()
    for transition in [*history, "passes"]:
        TRANSITIONS[transition](simulator)
    simulator.edit_spec(suspend=False).run_until_stable(after=301)
    assert (simulator.phase, simulator.status.job_status, len(simulator.runs)) == ("Complete", "SUCCEEDED", 1)


FOREIGN_METADATA = {"rayward.io/attempt": "other/shared"}


def start_submitter_pod(simulator):
    if not simulator.is_deleted and simulator.submitter:
        simulator.add_submitter_pod(phase="Running").pod_submission = simulator.get_submission()


def submit_from_pod(simulator):
    """Submit from a pod, which can outlive its Job and its RayJob."""
    if simulator.submitter_pods and simulator.pod_submission["head_node"] == simulator.head_node:
        simulator.submit_job("mine", **simulator.pod_submission["request"])


def submit_foreign_job(simulator, status):
    if "mine" not in simulator.ray_jobs:
        simulator.add_foreign_job("mine", status, metadata=FOREIGN_METADATA)


def fail_own_job(simulator):
    if "mine" in simulator.ray_jobs and simulator.ray_jobs["mine"].metadata != FOREIGN_METADATA:
        end_in_ray(simulator, "FAILED")


def switch_stop_rejection(simulator):
    if not simulator.rejections.pop("stop", None):
        simulator.reject_action("stop", "unavailable", 503)


SHARED_TRANSITIONS = {
    **{name: TRANSITIONS[name] for name in TRANSITIONS if "pass" in name or name.startswith("Ray")},
    "submitter pod starts": start_submitter_pod,
    "submitter pod submits": submit_from_pod,
    "submitter pod is killed": lambda simulator: simulator.submitter_pods.clear(),
    "another job succeeds with the ID": lambda simulator: submit_foreign_job(simulator, "SUCCEEDED"),
    "another job runs with the ID": lambda simulator: submit_foreign_job(simulator, "RUNNING"),
    "job fails": fail_own_job,
    "stop requests fail or recover": switch_stop_rejection,
    "operator restarts": JobSimulator.restart_operator,
    "RayJob is deleted": lambda simulator: simulator.is_deleted or simulator.delete(),
}


@settings(derandomize=True, deadline=None, max_examples=400)
@given(
    st.sampled_from(["HTTPMode", "K8sJobMode"]),
    st.booleans(),
    st.lists(st.sampled_from(sorted(SHARED_TRANSITIONS)), min_size=5, max_size=25),
)
def test_job_on_shared_cluster_reports_and_stops_only_its_own_program(mode, started, history):
    simulator = create_shared_job(mode, jobId="mine", activeDeadlineSeconds=300)
    for transition in ["passes", "submitter pod starts"] * started + history:
        SHARED_TRANSITIONS[transition](simulator)

    simulator.rejections, simulator.ray_error = {}, ""
    submit_from_pod(simulator.run_until_stable().run_until_stable(after=400))
    simulator.submitter_pods.clear()
    simulator.wait(60)

    assert simulator.is_deleted or simulator.phase == "Failed"
    assert simulator.is_deleted or simulator.plan.requeue_at is None
    assert "SUCCEEDED" not in [status.job_status for status, _ in simulator.status_writes]
    for run in simulator.ray_jobs.values():
        assert run.status in (("RUNNING", "SUCCEEDED") if run.metadata == FOREIGN_METADATA else ("STOPPED", "FAILED"))
