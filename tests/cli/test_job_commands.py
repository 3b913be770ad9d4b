"""The job commands on a real API server, with simulated pods and a stub of the head."""

import os
import random
import re
import signal
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest
import yaml

from rayward.api import kinds
from rayward.api.well_known import DEFAULT_TEMPLATE
from tests.cli.commands import RAYWARD, build_argv, run_in_terminal
from tests.harness.history import HistoryProcess
from tests.harness.kubelet import allocate_address
from tests.harness.manifests import build_cluster_spec, build_group, build_ray_cluster, build_resource
from tests.harness.polling import wait_until
from tests.harness.quotas import build_gpu_group, build_ray_quota
from tests.harness.stub_jobs import StubJobs


@pytest.fixture
def start_command(kube, tmp_path):
    (tmp_path / "main.py").write_text("print('hello')\n")

    @contextmanager
    def start_process(*arguments, **env):
        with subprocess.Popen(
            [*RAYWARD, "-n", kube.namespace, *arguments],
            cwd=tmp_path,
            env=os.environ | {"KUBECONFIG": str(kube.cluster.kubeconfig), **env},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        ) as process:
            try:
                yield process
            finally:
                process.kill()

    return start_process


@pytest.fixture
def run_command(start_command):
    def run_process(*arguments, code=0, **env):
        with start_command(*arguments, **env) as process:
            stdout, stderr = process.communicate(timeout=120)
        assert (process.returncode, "Traceback" in stderr) == (code, False), stderr
        return subprocess.CompletedProcess(arguments, code, stdout, stderr)

    return run_process


def read_until(stream, expected_text):
    lines = []
    for line in stream:
        lines.append(line)
        if expected_text in line:
            return line
    pytest.fail(f"{expected_text!r} is not in: {''.join(lines)}")


def create_default_template(kube):
    spec = {"rayClusterSpec": build_cluster_spec(build_group("gpu"), image="team/ray:2.61.0")}
    annotations = {DEFAULT_TEMPLATE: "true"}
    kube.create(
        build_resource("RayClusterTemplate", "gpu-small", spec, "rayward.io/v1alpha1", annotations=annotations),
        kinds.RAY_CLUSTER_TEMPLATE,
    )


def wait_for_job_head(kube, name):
    return kube.wait_for_head(wait_until(lambda: kube.get_status(kinds.RAY_JOB, name)["rayClusterName"]))


def test_dry_run_prints_a_valid_job_and_creates_nothing(kube, run_command, tmp_path):
    create_default_template(kube)
    (tmp_path / "requirements.txt").write_text("numpy\n")
    flags = "--gpus 1 --workers 0:8 --pip requirements.txt --pip rich -e MODE=a=b -e EPOCHS -l team=ml --timeout 2h"
    result = run_command("run", "--dry-run", "-o", "yaml", *flags.split(), "python", "main.py", "-n", "a b", EPOCHS="3")
    manifest = yaml.safe_load(result.stdout)
    spec = manifest["spec"]
    runtime_env, [group] = yaml.safe_load(spec["runtimeEnvYAML"]), spec["rayClusterSpec"]["workerGroupSpecs"]
    assert (spec["entrypoint"], spec["activeDeadlineSeconds"]) == ("python main.py -n 'a b'", 7200)
    assert (runtime_env["pip"], runtime_env["env_vars"]) == (["numpy", "rich"], {"MODE": "a=b", "EPOCHS": "3"})
    assert (group["groupName"], group["minReplicas"], group["maxReplicas"]) == ("gpu", 0, 8)
    assert manifest["metadata"]["labels"] == {"team": "ml"}
    kube.run_kubectl("create", "--dry-run=server", "-f-", stdin=result.stdout)
    assert kube.list(kinds.RAY_JOB) == []
    assert "history" in run_command("run", "--dry-run", "--upload", "true", code=1).stderr


def test_run_reports_the_blocker_and_detaches_when_interrupted(kube, kubelet, start_command, run_command):
    arguments = "run", "--name", "train", "--no-working-dir", "--", "python a.py && python b.py"
    with start_command(*arguments) as process:
        kubelet.set_unschedulable(wait_for_job_head(kube, "train"), "0/3 nodes are available")
        read_until(process.stderr, "0/3 nodes are available")
        process.send_signal(signal.SIGINT)
        hints = process.stderr.read()
        assert process.wait() == 130
    assert f"rayward wait train --logs --namespace {kube.namespace}" in hints
    assert f"rayward cancel train --namespace {kube.namespace}" in hints
    assert kube.get(kinds.RAY_JOB, "train")["spec"]["entrypoint"] == "python a.py && python b.py"

    assert run_command("run", "--detach", *arguments[1:]).stdout == "train\n"
    assert "different spec" in run_command(*arguments[:-1], "true", code=1).stderr
    assert "0/3 nodes" in run_command("wait", "rayjob/train", "--timeout", "3s", "-q", code=124).stderr
    assert run_command("cancel", "train").stdout == "RayJob train was cancelled.\n"
    assert "was cancelled" in run_command("wait", "train", code=1).stderr

    name = run_command("rerun", "train", "--detach").stdout.strip()
    assert name.startswith("train-")
    assert kube.get(kinds.RAY_JOB, name)["spec"]["entrypoint"] == "python a.py && python b.py"


def test_run_reports_the_quota_that_the_job_waits_for(kube, start_command):
    kube.create(build_ray_quota(kube.namespace, kube.namespace, limits={"gpu": 4}))
    try:
        kube.create(build_ray_cluster("other", build_gpu_group(replicas=4)))
        kube.wait_for_workers("other", 4)
        with start_command("run", "--no-working-dir", "--gpus=1", "--workers=2", "true") as process:
            assert "is 4, with 4 in use" in read_until(process.stderr, f"limits.gpu of RayQuota {kube.namespace}")
    finally:
        kube.delete(kinds.RAY_QUOTA, kube.namespace)


def test_wait_reports_what_the_workers_of_a_running_driver_wait_for(kube, kubelet, start_command):
    cluster_spec = build_cluster_spec(build_gpu_group())
    spec = {"entrypoint": "true", "submissionMode": "HTTPMode", "rayClusterSpec": cluster_spec}
    kube.create(build_ray_quota(kube.namespace, kube.namespace, limits={"gpu": 1}))
    kube.create(build_resource("RayJob", "train", spec))
    try:
        with StubJobs(allocate_address()) as ray, start_command("wait", "train") as process:
            kubelet.start(wait_for_job_head(kube, "train"), ip=ray.host)
            read_until(process.stderr, "The job is running")
            kube.edit_group(cluster_name := kube.get_status(kinds.RAY_JOB, "train")["rayClusterName"], replicas=1)
            read_until(process.stderr, "waits for workers")
            kubelet.set_waiting(kube.wait_for_workers(cluster_name, 1)[0])
            read_until(process.stderr, "Back-off pulling image")
            kube.edit_group(cluster_name, replicas=2)
            read_until(process.stderr, f"limits.gpu of RayQuota {kube.namespace}")
    finally:
        kube.delete(kinds.RAY_QUOTA, kube.namespace)


def test_run_reports_the_queue_that_the_job_waits_in(kube, start_command):
    with start_command("run", "--name=train", "--no-working-dir", "--queue=team", "true") as process:
        wait_until(lambda: kube.get(kinds.RAY_JOB, "train"))
        kube.patch(kinds.RAY_JOB, "train", {"spec": {"suspend": True}})  # As Kueue does until it admits the job.
        assert read_until(process.stderr, "quota").endswith("Waiting for quota in Kueue's queue team.\n")


def test_run_redraws_a_progress_bar_in_a_terminal(kube, tmp_path):
    (project := tmp_path / "project").mkdir()
    (project / "data.bin").write_bytes(random.Random(0).randbytes(8 << 20))
    with HistoryProcess(kube.cluster, tmp_path / "history", "--watch-namespace", kube.namespace) as history:
        history.read_key(kube.namespace)
        command = [*build_argv(kube, "run", "--detach"), "true"]
        first, second = (run_in_terminal(command, cwd=project).stderr for _ in range(2))
    [line] = (line for line in first.split("\r\n") if "Uploading" in line)
    bars = re.findall(r"Uploading \[(#*) *\] [\d.]+ of 8.0 MiB", line)
    assert (len(set(bars)) > 2, sorted(bars), len(bars[-1]), line.count("\r\x1b[K")) == (True, bars, 24, len(bars) - 1)
    assert ("Uploading" in second, "Created RayJob" in second) == (False, True)


def test_interruption_names_the_job_when_its_code_is_not_uploaded(start_command):
    with start_command("run", "python", "main.py") as process:
        name = read_until(process.stderr, "Created RayJob").split()[-1].removesuffix(".")
        process.send_signal(signal.SIGINT)
        assert f"repeat this command with --name {name}" in process.stderr.read()


@pytest.mark.parametrize(("ray_status", "code"), [("SUCCEEDED", 0), ("FAILED", 42)])
def test_wait_exits_with_the_exit_code_of_the_driver(kube, kubelet, start_command, ray_status, code):
    spec = {"entrypoint": "true", "submissionMode": "HTTPMode", "rayClusterSpec": build_cluster_spec()}
    kube.create(build_resource("RayJob", "train", spec))
    with StubJobs(allocate_address()) as ray, start_command("wait", "train") as process:
        kubelet.start(wait_for_job_head(kube, "train"), ip=ray.host)
        [job_id] = wait_until(lambda: list(ray.jobs))
        ray.jobs[job_id] |= {"driver_exit_code": code}
        ray.set_status(job_id, ray_status, log="ValueError: no data\n")
        stdout, stderr = process.communicate(timeout=120)
    assert (process.returncode, stdout) == (code, ""), stderr
    assert ("ValueError: no data" in stderr) == bool(code)


@pytest.mark.parametrize("command", ["wait", "cancel", "rerun", "dashboard", "connect"])
def test_command_names_the_object_when_it_is_absent(kube, run_command, command):
    assert f"absent in namespace {kube.namespace}" in run_command(command, "absent", code=1).stderr


def test_completion_lists_jobs_and_templates(kube):
    create_default_template(kube)
    spec = {"entrypoint": "true", "clusterSelector": {"ray.io/cluster": "absent"}}
    kube.create(build_resource("RayJob", "train", spec))
    for words, expected in (("cancel", "train"), ("run --template", "gpu-small")):
        line = f"rayward {words.split()[0]} -n {kube.namespace} {' '.join(words.split()[1:])}"
        env = {"_RAYWARD_COMPLETE": "bash_complete", "COMP_WORDS": line, "COMP_CWORD": str(len(line.split()))}
        env |= os.environ | {"KUBECONFIG": str(kube.cluster.kubeconfig)}
        assert (
            subprocess.check_output([Path(RAYWARD[0]).with_name("rayward")], env=env, text=True)
            == f"plain,{expected}\n"
        )
