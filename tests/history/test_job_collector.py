"""The history service, the operator and the commands on a real API server, with stubs of Ray's servers."""

import json
import subprocess
from base64 import b64decode
from contextlib import ExitStack

import pytest

from rayward.api.kinds import POD, RAY_CLUSTER, RAY_JOB, SECRET
from rayward.core.job.log_collection import COLLECTING_LOGS
from tests.cli.commands import build_argv, run_in_background, run_rayward
from tests.controllers.test_job import JobEnvironment
from tests.harness.client import get_name
from tests.harness.history import HistoryProcess
from tests.harness.manifests import build_cluster_spec, build_group
from tests.harness.polling import wait_until
from tests.harness.stub_agent import StubAgent
from tests.harness.stub_gcs import StubGcs


class LoggingJobs(JobEnvironment):
    def __init__(self, kube, kubelet, stack, directory):
        super().__init__(kube, kubelet, stack)
        self.directory = directory

    def start_agent(self, host):
        return self.stack.enter_context(StubAgent(self.directory / host, host))

    def start_attempt(self, name="train", attempt=1):
        """Run the attempt's head, and return its stub, its submission ID and a function that writes to its log."""
        ray = self.start_head(wait_until(lambda: self.wait_for_status(name, attempt=attempt)["rayClusterName"]))
        agent, job_id = self.start_agent(ray.host), self.wait_for_status(name, jobStatus="RUNNING")["jobId"]
        ray.jobs[job_id] |= {"driver_agent_http_address": agent.origin}
        wait_until(lambda: self.kube.get(RAY_JOB, name)["metadata"]["annotations"][COLLECTING_LOGS])
        return ray, job_id, lambda data: agent.append_to_file(f"job-driver-{job_id}.log", data)

    def delete_job(self, name="train"):
        self.kube.delete(RAY_JOB, name)
        wait_until(lambda: self.kube.get(RAY_JOB, name) is None)


@pytest.fixture
def jobs(kube, kubelet, tmp_path):
    with ExitStack() as stack:
        yield LoggingJobs(kube, kubelet, stack, tmp_path)


@pytest.fixture
def history(kube, tmp_path):
    with HistoryProcess(kube.cluster, tmp_path / "history", "--watch-namespace", kube.namespace) as history:
        yield history


def fail_driver(ray, job_id, exit_code):
    ray.jobs[job_id] |= {"driver_exit_code": exit_code}
    ray.set_status(job_id, "FAILED", f"Job entrypoint command failed with exit code {exit_code}", log="private\n")


def test_follow_spans_retries_and_a_service_restart_and_logs_outlast_the_job(kube, jobs, history):
    jobs.create_job(backoffLimit=1, shutdownAfterJobFinishes=True)
    with run_in_background(build_argv(kube, "logs", "train", "-f"), stderr=subprocess.PIPE) as logs_process:
        ray, job_id, write_log = jobs.start_attempt()
        write_log(b"same\n")
        assert logs_process.stdout.readline() == "same\n"
        history.kill()
        write_log(b"same\n")
        history.start()
        write_log(b"last of 1\n")
        fail_driver(ray, job_id, 3)
        ray, job_id, write_log = jobs.start_attempt(attempt=2)
        write_log(b"ValueError: last of 2\n")
        fail_driver(ray, job_id, 42)
        assert logs_process.stdout.read() == "same\nlast of 1\nValueError: last of 2\n"
        assert (logs_process.wait(30), logs_process.stderr.read()) == (0, "Attempt 2 of job train has started\n")
    cluster_name = jobs.wait_for_status(jobDeploymentStatus="Failed", exitCode=42)["rayClusterName"]
    assert kube.get(RAY_CLUSTER, cluster_name) is None
    jobs.delete_job()

    assert run_rayward(kube, "logs", "train", "--attempt", "1").stdout == "same\nsame\nlast of 1\n"
    assert "has no attempt 3; its latest is 2" in run_rayward(kube, "logs", "train", "--attempt", "3", code=1).stderr
    assert run_rayward(kube, "jobs").stdout.splitlines()[1].split()[:4] == ["train", "Failed", "42", "2"]
    explanation = run_rayward(kube, "explain", "train").stdout
    print(explanation)
    assert "RayJob train failed with exit code 42, and has been deleted." in explanation
    assert all(text in explanation for text in ("| ValueError: last of 2", "failed with exit code 3"))
    assert b"private" not in history.get(kube.namespace, "jobs/train").body


def test_log_is_kept_when_job_is_suspended_cancelled_or_deleted(kube, jobs, history):
    jobs.create_job(shutdownAfterJobFinishes=True)
    jobs.start_attempt()[2](b"suspended\n")
    jobs.edit_spec(suspend=True)
    jobs.wait_for_status(jobDeploymentStatus="Suspended")
    jobs.edit_spec(suspend=False)
    jobs.start_attempt(attempt=2)[2](b"deleted\n")
    uid = kube.get(RAY_JOB, "train")["metadata"]["uid"]
    jobs.delete_job()
    jobs.create_job(shutdownAfterJobFinishes=True)
    jobs.start_attempt()[2](b"cancelled\n")
    kube.patch(RAY_JOB, "train", {"metadata": {"annotations": {"rayward.io/cancel": "true"}}})
    cluster_name = jobs.wait_for_status(jobDeploymentStatus="Complete")["rayClusterName"]
    wait_until(lambda: kube.get(RAY_CLUSTER, cluster_name) is None)

    attempts = history.get(kube.namespace, "jobs/train", uid=uid).json()["attempts"]
    assert [(item["state"], item["logNote"]) for item in attempts] == [("Suspended", ""), ("Deleted", "")]
    selectors = [{"uid": uid, "attempt": 1}, {"uid": uid}, {}]
    logs = [history.get(kube.namespace, "jobs/train/logs", **selector).body for selector in selectors]
    assert logs == [b"suspended\n", b"deleted\n", b"cancelled\n"]
    assert [job["state"] for job in history.get(kube.namespace, "jobs").json()["jobs"]] == ["Stopped", "Deleted"]
    assert "HistoryTimeout" not in kube.run_kubectl("get", "events").stdout


def test_failed_worker_is_recorded_with_its_log_across_a_service_restart(kube, kubelet, jobs, history):
    jobs.create_job(rayClusterSpec=build_cluster_spec(build_group(replicas=1)))
    [pod] = kube.wait_for_workers(jobs.wait_for_cluster(), 1)
    agent = jobs.start_agent(kubelet.start(pod, node="node-7"))
    jobs.start_attempt()

    def read_worker_log():
        return history.get(kube.namespace, "jobs/train/logs", worker=get_name(pod)).body

    agent.append_to_file("worker-ab-01000000-7.err", b"before\n")
    wait_until(lambda: list(history.store_directory.rglob("workers/*/*.log")), timeout=30)
    history.restart_process()
    agent.append_to_file("worker-ab-01000000-7.err", b"after\n")
    wait_until(lambda: b"after" in read_worker_log())
    kubelet.fail_pod(pod, 137, "OOMKilled")
    wait_until(lambda: history.get(kube.namespace, "jobs/train").json()["workers"][0]["endedAt"])
    jobs.delete_job()

    output = run_rayward(kube, "logs", "train", "--worker", get_name(pod)).stdout
    assert [output.count(text) for text in ("before\n", "after\n", "exited with code 137 (OOMKilled)")] == [1, 1, 1]
    expected = f"node node-7, IP {agent.host}) failed with exit code 137: OOMKilled"
    assert expected in run_rayward(kube, "explain", "train").stdout


def test_removed_worker_keeps_the_lines_after_its_last_read(kube, kubelet, jobs, history):
    jobs.create_job(rayClusterSpec=build_cluster_spec(build_group(replicas=1)))
    [pod] = kube.wait_for_workers(cluster_name := jobs.wait_for_cluster(), 1)
    ip, ray = kubelet.start(pod, node="node-7"), jobs.start_attempt()[0]
    secret = kube.get(SECRET, cluster_name)
    gcs = jobs.stack.enter_context(
        StubGcs(ray.host, token=b64decode(secret["data"]["auth_token"]).decode() if secret else "")
    )
    wait_until(lambda: gcs.subscriber_ids, timeout=60)
    with StubAgent(jobs.directory / ip, ip) as agent:
        agent.append_to_file("worker-ab-01000000-7.out", b"same\n")
        gcs.publish_output(ip, 7, "same")
        wait_until(lambda: b"same" in history.get(kube.namespace, "jobs/train/logs", worker=get_name(pod)).body)
    gcs.publish_output(ip, 7, "same", "last")
    gcs.publish_output(ray.host, 8, "of the head")
    kube.edit_group(cluster_name, replicas=0, scaleStrategy={"workersToDelete": [get_name(pod)]})
    wait_until(lambda: not kube.list_workers(cluster_name))
    kube.request(
        "DELETE", POD.build_path(kube.namespace), labelSelector="ray.io/node-type=worker", gracePeriodSeconds=0
    )
    wait_until(lambda: history.get(kube.namespace, "jobs/train").json()["workers"][0]["endedAt"])

    output = run_rayward(kube, "logs", "train", "--worker", get_name(pod)).stdout
    assert [line for line in output.splitlines() if line and not line.startswith("==>")] == ["same", "same", "last"]
    wait_until(lambda: not gcs.subscriber_ids)
    assert not gcs.crashed


def test_run_id_finds_its_job_in_every_command(kube, jobs, history):
    run_id = "scheduled__2027-01-07T00:00:00+00:00"
    history.read_key(kube.namespace)
    command = [*build_argv(kube, "run", "--detach", "--no-working-dir", "--name", run_id), "true"]
    [name] = {subprocess.check_output(command, text=True).strip() for _ in range(2)}
    assert kube.get(RAY_JOB, name)["metadata"]["annotations"]["rayward.io/requested-name"] == run_id
    expected_error = f"RayCluster {jobs.wait_for_cluster(name)} has no running head"
    assert expected_error in run_rayward(kube, "dashboard", run_id, code=1).stderr
    jobs.start_attempt(name)[2](b"running\n")
    assert run_rayward(kube, "cancel", run_id).stdout == f"RayJob {name} was cancelled.\n"
    assert "was cancelled. Its cost is" in run_rayward(kube, "wait", run_id, code=1).stderr
    jobs.delete_job(name)
    assert run_rayward(kube, "logs", run_id).stdout == "running\n"
    for command_name in ("jobs", "explain"):
        assert name in run_rayward(kube, command_name, run_id).stdout


def test_commands_say_what_is_missing_when_service_is_absent(kube, jobs):
    jobs.create_job(shutdownAfterJobFinishes=True)
    assert "its driver has not started" in run_rayward(kube, "logs", "train").stderr
    ray = jobs.start_head(jobs.wait_for_cluster())
    fail_driver(ray, jobs.wait_for_status(jobStatus="RUNNING")["jobId"], 1)
    jobs.wait_for_status(jobDeploymentStatus="Failed")
    logs = run_rayward(kube, "logs", "train")
    assert (logs.stdout, "Only the end of the log remains" in logs.stderr) == ("private\n", True)
    listing = run_rayward(kube, "jobs", "-o", "json")
    assert [(job["name"], job["exitCode"]) for job in json.loads(listing.stdout)["items"]] == [("train", 1)]
    assert "Deleted jobs are missing from this list: no history service" in listing.stderr
    for command in ("logs", "explain"):
        assert "no history service is installed" in run_rayward(kube, command, "gone", code=1).stderr
