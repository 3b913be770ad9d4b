"""Logs and exit codes of jobs on real Ray, with and without the history service."""

import json
import shlex
import subprocess
from itertools import takewhile

import pytest

from rayward.api.kinds import RAY_CLUSTER, RAY_JOB
from tests.cli.commands import build_argv, run_in_background
from tests.e2e.test_jobs import SHARED, create_job, exec_on_head, wait_for_job, wait_for_job_end
from tests.harness.client import get_name
from tests.harness.clusters import RAY_VERSIONS
from tests.harness.history import HistoryProcess
from tests.harness.manifests import build_cluster_spec, build_group, build_ray_cluster, build_template
from tests.harness.polling import wait_until

pytestmark = [pytest.mark.ray, pytest.mark.timeout(420)]
PRINT_ON_WORKER = """
import ray
ray.init(log_to_driver=False)
ray.get(ray.remote(lambda: print("task of {name}", flush=True)).remote())
"""
PRINT_BEFORE_EXIT = """
import os, time, ray, psutil

def is_dashboard_agent(process):
    return any(text in " ".join(process.cmdline()) for text in ("dashboard/agent.py", "DashboardAgent"))

def wait_for_release():
    while not os.path.exists("/tmp/release"):
        time.sleep(0.1)

@ray.remote(resources={"victim": 1})
def run_task():
    print("first line", flush=True)
    open("/tmp/started", "w").close()
    wait_for_release()
    # The agent exits with its node, which races with the next read. Suspending it makes that read always fail.
    for agent in filter(is_dashboard_agent, psutil.Process().parent().children()):
        agent.suspend()
    print("last line", flush=True)

ray.init(log_to_driver=False)
ray.get(run_task.remote())
wait_for_release()
"""
VERSIONS = [RAY_VERSIONS[0], *(pytest.param(version, marks=pytest.mark.slow) for version in RAY_VERSIONS[1:])]
UNTIL_RELEASED = "until test -e /tmp/release; do sleep 0.1; done"


@pytest.fixture
def kube(ray_kube, start_operator):
    start_operator(ray_kube)
    return ray_kube


@pytest.fixture
def history(kube, tmp_path):
    flags = ("--watch-namespace", kube.namespace)
    with HistoryProcess(kube.cluster, tmp_path / "history", *flags, inside=True) as history:
        yield history


def build_command(kube, *arguments):
    """The service listens in the cluster's network namespace."""
    return kube.cluster.command(build_argv(kube, *arguments))


def run_command(kube, *arguments):
    result = subprocess.run(build_command(kube, *arguments), capture_output=True, text=True, timeout=120)
    print(arguments, result.stdout[-3000:], result.stderr)
    assert result.returncode == 0
    return result


def list_program_lines(log):
    """Ray's own lines race with the program's first."""
    return [line for line in log.splitlines() if not ("Running entrypoint" in line or "job_manager.py" in line)]


def build_task_entrypoint(name):
    return f"python -c {shlex.quote(PRINT_ON_WORKER.format(name=name))}"


@pytest.mark.parametrize("version", VERSIONS)
def test_logs_of_driver_and_worker_outlast_the_job_and_a_service_restart(kube, history, version):
    image = f"rayproject/ray:{version}"
    spec = build_cluster_spec(build_group(replicas=1, template=build_template(image=image)), image=image)
    entrypoint = (
        rf"{build_task_entrypoint('train')}; echo started; {UNTIL_RELEASED}; seq 50000; printf 'caf\303\251'; exit 42"
    )
    create_job(kube, "train", entrypoint, "HTTPMode", rayClusterSpec=spec, shutdownAfterJobFinishes=True)
    with run_in_background(build_command(kube, "logs", "train", "-f")) as logs_process:
        followed = "".join(takewhile("started\n".__ne__, logs_process.stdout)) + "started\n"
        cluster = wait_for_job(kube, "train", jobStatus="RUNNING")["rayClusterName"]
        [worker] = kube.wait_for_workers(cluster, 1)
        history.restart_process()
        exec_on_head(kube, cluster, "touch /tmp/release")
        followed += logs_process.stdout.read()
    assert followed.endswith("started\n" + "".join(f"{number}\n" for number in range(1, 50_001)) + "café")
    wait_for_job(kube, "train", jobDeploymentStatus="Failed", exitCode=42)
    assert kube.get(RAY_CLUSTER, cluster) is None
    kube.delete(RAY_JOB, "train")
    wait_until(lambda: kube.get(RAY_JOB, "train") is None)

    stored = run_command(kube, "logs", "train")
    assert (stored.stdout == followed, stored.stderr) == (True, "")
    assert run_command(kube, "logs", "train", "--worker", get_name(worker)).stdout.count("task of train") == 1
    assert get_name(worker) in run_command(kube, "explain", "train").stdout


@pytest.mark.parametrize("version", VERSIONS)
def test_last_line_of_a_drained_worker_is_kept(kube, history, version):
    image = f"rayproject/ray:{version}"
    group = build_group(replicas=1, template=build_template(image=image), resources={"victim": "1"})
    entrypoint = f"python -c {shlex.quote(PRINT_BEFORE_EXIT)}"
    spec = build_cluster_spec(group, image=image)
    create_job(kube, "train", entrypoint, "HTTPMode", rayClusterSpec=spec, shutdownAfterJobFinishes=True)
    cluster = wait_for_job(kube, "train", jobStatus="RUNNING")["rayClusterName"]
    worker = get_name(kube.wait_for_workers(cluster, 1)[0])
    kube.run_kubectl("exec", worker, "--", "sh", "-c", "until test -e /tmp/started; do sleep 0.1; done")
    with run_in_background(build_command(kube, "wait", "train", "--logs")) as waiter:
        kube.edit_group(cluster, replicas=0)
        wait_until(lambda: kube.list_events("DrainingWorkerPod"))
        kube.run_kubectl("exec", worker, "--", "touch", "/tmp/release", check=False)
        wait_until(lambda: not kube.list_workers(cluster, terminating=True), timeout=60)
        exec_on_head(kube, cluster, "touch /tmp/release")
        assert waiter.wait(60) == 0
    output = run_command(kube, "logs", "train", "--worker", worker).stdout
    assert (output.count("first line\n"), output.count("last line\n")) == (1, 1)
    assert output.endswith("after the last read <==\nlast line\n")


def test_jobs_on_a_shared_cluster_keep_their_own_logs_with_and_without_the_service(kube, history):
    kube.create(build_ray_cluster("shared", build_group(replicas=1)))
    trap = "trap 'echo terminated; exit 1' TERM; echo started; while true; do sleep 0.1; done"
    create_job(kube, "first", build_task_entrypoint("first") + "; kill -9 $$", "HTTPMode", **SHARED)
    assert wait_for_job_end(kube, "first")[0] == "Failed"
    create_job(kube, "second", build_task_entrypoint("second"), "HTTPMode", **SHARED)
    assert wait_for_job_end(kube, "second")[0] == "Complete"
    create_job(kube, "deleted", trap, "HTTPMode", entrypointNumCpus=1, **SHARED)
    worker = get_name(kube.wait_for_workers("shared", 1)[0])
    with run_in_background(build_command(kube, "logs", "deleted", "-f")) as logs_process:
        assert "started\n" in logs_process.stdout
        kube.delete(RAY_JOB, "deleted")
        assert "terminated" in list_program_lines(logs_process.stdout.read())
    jobs = json.loads(run_command(kube, "jobs", "-o", "json").stdout)["items"]
    assert {job["name"]: (job["state"], job["exitCode"]) for job in jobs} == {
        "first": ("Failed", 137),
        "second": ("Succeeded", 0),
        "deleted": ("Deleted", None),
    }
    output = run_command(kube, "logs", "second", "--worker", worker).stdout
    assert ("task of second" in output, "task of first" in output) == (True, False)

    history.kill()
    create_job(kube, "live", "echo one; sleep 2; echo two", "HTTPMode", entrypointNumCpus=1, **SHARED)
    live = run_command(kube, "logs", "live", "-f")
    assert (list_program_lines(live.stdout), "the history service is down" in live.stderr) == (["one", "two"], True)
    assert "task of second" in run_command(kube, "logs", "second", "--worker", worker).stdout


def test_log_comes_from_the_submitter_when_service_and_cluster_are_absent(kube):
    create_job(kube, "train", "seq 3; exit 7", rayClusterSpec=build_cluster_spec(), shutdownAfterJobFinishes=True)
    followed = run_command(kube, "logs", "train", "-f").stdout
    wait_for_job(kube, "train", jobDeploymentStatus="Failed", exitCode=7)
    wait_until(lambda: not kube.list_pods("ray.io/is-ray-node=yes"), timeout=60)
    result = run_command(kube, "logs", "train")
    assert (result.stdout, list_program_lines(followed)) == (followed, ["1", "2", "3"])
    assert "no history service is installed" in result.stderr
