"""The client with only `rayward-editor`, on a real API server and operator, with stubs of Ray's heads."""

import asyncio
import io
import signal
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

import rayward
from rayward import AsyncClient, Client
from rayward.api.kinds import RAY_CLUSTER, RAY_CLUSTER_TEMPLATE, RAY_JOB, RAY_SERVICE
from tests.harness.history import HistoryProcess
from tests.harness.kubelet import allocate_address
from tests.harness.manifests import build_cluster_spec, build_group
from tests.harness.polling import wait_until
from tests.harness.stub_jobs import StubJobs
from tests.harness.user_roles import create_user_kubeconfig

SERVE_CONFIG = {"applications": [{"name": "app", "import_path": "main:app"}]}


@pytest.fixture
def kubeconfig(kube):
    return create_user_kubeconfig(kube, "rayward-editor")


@pytest.fixture
def client(kube, kubeconfig):
    with Client(kube.namespace, kubeconfig=kubeconfig) as client:
        yield client


@pytest.fixture
def start_head(kube, kubelet):
    """A function that starts the head of a job's cluster, and returns the stub of its dashboard."""
    with ExitStack() as stack:

        def start_stub(job):
            ray = stack.enter_context(StubJobs(allocate_address()))
            kubelet.start(kube.wait_for_head(wait_until(lambda: job.get_status().cluster_name)), ip=ray.host)
            return ray

        yield start_stub


@pytest.fixture
def history(kube, tmp_path):
    with HistoryProcess(kube.cluster, tmp_path / "history", f"--watch-namespace={kube.namespace}") as history:
        history.read_key(kube.namespace)
        yield history


@pytest.fixture
def project(tmp_path):
    (directory := tmp_path / "project").mkdir()
    (directory / "main.py").write_text("print(1)")
    return directory


def list_stages(reports):
    return {report.stage for report in reports}


def test_job_runs_stored_code_and_rerun_uploads_nothing(kube, client, history, start_head, project):
    reports = []
    job = client.submit("python main.py", name="train", working_dir=project, on_progress=reports.append)
    assert (job.created, list_stages(reports)) == (True, {"packaging", "uploading", "submitted"})
    ray = start_head(job)
    job_id = job.wait_until_started(60).manifest["status"]["jobId"]
    ((name, archive),) = ray.packages.items()
    assert ray.runs[0]["runtime_env"] == {"working_dir": f"gcs://{name}"}
    assert zipfile.ZipFile(io.BytesIO(archive)).read("main.py") == b"print(1)"
    ray.set_status(job_id, "FAILED", "The driver failed")
    ray.jobs[job_id]["driver_exit_code"] = 42
    result = job.wait(60)
    assert (result.exit_code, result.reason, result.succeeded, result.cost is None) == (42, "AppFailed", False, False)
    with pytest.raises(rayward.JobFailedError, match="exit code 42"):
        result.raise_for_status()

    reports.clear()
    assert not client.submit("python main.py", name="train", working_dir=project).created
    client.submit("python main.py", working_dir=project, on_progress=reports.append).delete()
    assert list_stages(reports) == {"packaging", "submitted"}
    (project / "main.py").write_text("print(2)")
    with pytest.raises(rayward.SpecConflictError, match="train already exists with a different spec"):
        client.submit("python main.py", name="train", working_dir=project)

    rerun = client.get_job("train").rerun()
    second_ray = start_head(rerun)
    rerun.wait_until_started(60)
    assert second_ray.packages == ray.packages
    assert (rerun.cancel(60).cancelled, len(second_ray.stops)) == (True, 1)
    assert job.cancel().exit_code == 42
    wait_until(lambda: client.list_clusters() == [])


def test_concurrent_submissions_under_one_name_create_one_job(kube, client):
    with ThreadPoolExecutor(4) as pool:
        jobs = list(pool.map(lambda _: client.submit("true", name="nightly"), range(4)))
    assert (sum(job.created for job in jobs), len({job.uid for job in jobs})) == (1, 1)
    assert [status.name for status in client.list_jobs()] == ["nightly"]
    with pytest.raises(rayward.SpecConflictError):
        client.submit("true", name="nightly", gpus=1)


def test_name_finds_the_derived_job_or_an_existing_one_that_the_operator_rejects(kube, client):
    job = client.submit("true", name="2027-01-07")
    assert (job.name.startswith("job-"), client.get_job("2027-01-07").uid) == (True, job.uid)
    assert job.rerun("manual__1").uid == client.get_job("manual__1").uid
    kube.create(client.build_job("true") | {"metadata": {"name": "1st"}})
    assert client.get_job("1st").name == "1st"


def test_wait_reports_cause_and_cancel_ends_job_that_has_not_started(kube, kubelet, client):
    job, reports = client.submit("true", retries=2), []
    kubelet.set_waiting(kube.wait_for_head(wait_until(lambda: job.get_status().cluster_name)))
    wait_until(lambda: "Back-off pulling image" in job.get_status().message)
    with pytest.raises(rayward.WaitTimeoutError, match="Back-off pulling image"):
        job.wait(2, on_progress=reports.append)
    assert list_stages(reports) == {"waiting"}
    assert job.cancel(30).cancelled
    assert job.wait(0).exit_code is None
    wait_until(lambda: kube.list(RAY_CLUSTER) == [])
    job.delete()
    wait_until(lambda: kube.get(RAY_JOB, job.name) is None)
    client.submit("true", name=job.name)
    with pytest.raises(rayward.NotFoundError, match="was deleted"):
        job.cancel()


def test_default_template_applies_and_its_edit_does_not_break_resubmission(kube, client):
    metadata = {"name": "small", "annotations": {"rayward.io/is-default-template": "true"}}
    spec = {"rayClusterSpec": build_cluster_spec(build_group("cpu", replicas=1))}
    kube.create(
        {"apiVersion": "rayward.io/v1alpha1", "kind": "RayClusterTemplate", "metadata": metadata, "spec": spec},
        RAY_CLUSTER_TEMPLATE,
    )
    manifest = client.build_job("true", name="etl", workers=(0, 3), queue="team")
    assert (client.list_templates(), client.list_jobs()) == (["small"], [])
    (group,) = manifest["spec"]["rayClusterSpec"]["workerGroupSpecs"]
    assert (group["groupName"], group["maxReplicas"]) == ("cpu", 3)
    assert manifest["metadata"]["annotations"]["kueue.x-k8s.io/elastic-job"] == "true"
    kube.create(manifest)
    kube.delete(RAY_CLUSTER_TEMPLATE, "small")
    assert not client.submit("true", name="etl", workers=(0, 3), queue="team").created


def test_errors_name_missing_right_or_field(kube, client):
    with Client(kube.namespace, kubeconfig=create_user_kubeconfig(kube, "rayward-viewer")) as viewer:
        with pytest.raises(rayward.PermissionDeniedError, match="rayward-editor") as denied:
            viewer.submit("true")
        assert (denied.value.verb, denied.value.resource, viewer.list_jobs()) == ("create", "rayjobs", [])
    with pytest.raises(rayward.InvalidSpecError) as invalid:
        client.submit("true", labels={"team": "not a label"})
    assert invalid.value.field == "metadata.labels"
    with pytest.raises(rayward.NotFoundError, match="no RayCluster absent"):
        client.submit("true", cluster="absent")
    for name in ("", "..", "a/status"):
        with pytest.raises(rayward.InvalidSpecError):
            client.get_job(name)
    with pytest.raises(rayward.InvalidSpecError, match="serveConfigV2"):
        client.deploy_service("broken", "applications: [").wait_until_ready(30)


def test_cluster_is_scaled_suspended_and_deleted_when_block_fails(kube, kubelet, client):
    kubelet.start_all()
    with pytest.raises(ZeroDivisionError), client.cluster(workers=(1, 4), idle_timeout=600, timeout=60) as cluster:
        status = cluster.get_status()
        assert status.manifest["spec"]["idleTerminationOptions"] == {"timeoutSeconds": 600, "policy": "Delete"}
        cluster.scale(2)
        assert (status.ready_workers, cluster.wait_until_ready(60).ready_workers) == (1, 2)
        with pytest.raises(rayward.InvalidSpecError, match="use one of workers"):
            cluster.scale(1, group="gpu")
        cluster.suspend()
        wait_until(lambda: cluster.get_status().is_suspended and not kube.list_pods())
        cluster.resume()
        assert cluster.wait_until_ready(60).ready_workers == 2
        raise ZeroDivisionError
    wait_until(lambda: kube.list(RAY_CLUSTER) == [])


def test_cluster_is_deleted_when_waiting_is_interrupted(kube, client):
    def send_interrupt(progress):
        if not interrupted.is_set():
            interrupted.set()
            signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)

    interrupted, previous_handler = threading.Event(), signal.signal(signal.SIGUSR1, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt), client.cluster(on_progress=send_interrupt):
            pass
    finally:
        signal.signal(signal.SIGUSR1, previous_handler)
    assert [cluster for cluster in kube.list(RAY_CLUSTER) if "deletionTimestamp" not in cluster["metadata"]] == []


def test_redeployment_changes_cluster_config_only_when_options_change(kube, client):
    def get_image():
        config = kube.get(RAY_SERVICE, "api")["spec"]["rayClusterConfig"]
        return config["headGroupSpec"]["template"]["spec"]["containers"][0]["image"]

    service = client.deploy_service("api", SERVE_CONFIG, image="app:1")
    with pytest.raises(rayward.WaitTimeoutError, match="RayService api"):
        service.wait_until_ready(1)
    assert not client.deploy_service("api", SERVE_CONFIG | {"proxy_location": "HeadOnly"}).created
    assert (get_image(), "HeadOnly" in kube.get(RAY_SERVICE, "api")["spec"]["serveConfigV2"]) == ("app:1", True)
    client.deploy_service("api", SERVE_CONFIG, image="app:2")
    assert (get_image(), [status.name for status in client.list_services()]) == ("app:2", ["api"])


async def test_async_client_waits_concurrently_and_blocking_client_works_in_event_loop(kube, kubeconfig, client):
    async with AsyncClient(kube.namespace, kubeconfig=kubeconfig) as async_client:
        job = await async_client.submit(["python", "-m", "etl.daily"])
        assert client.get_job(job.name).uid == job.uid
        results = await asyncio.gather(job.wait(60), job.cancel(60))
    assert [result.cancelled for result in results] == [True, True]
    client.close()
    with pytest.raises(rayward.RaywardError, match="after close"):
        client.list_jobs()
