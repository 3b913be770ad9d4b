"""A job's handle, with a mock of the session."""

import asyncio
from types import SimpleNamespace
from unittest.mock import AsyncMock

from rayward import AsyncJob, HistoryUnavailableError
from rayward.sdk import job_code, job_history, logs
from rayward.sdk.progress import ignore_progress
from rayward.sdk.submission import prepare_request, rerun_job


def build_job_manifest(**metadata):
    return {"metadata": {"name": "etl", "namespace": "ml", "uid": "1", **metadata}, "spec": {"entrypoint": "true"}}


async def test_rerun_copies_configuration_and_omits_state():
    labels = {"team": "ml", "ray.io/gang-scheduling-enabled": "true"}
    annotations = {"rayward.io/priority": "10", "ray.io/ft-enabled": "true"}
    original = build_job_manifest(
        labels=labels | {"ray.io/cronjob-name": "nightly"},
        annotations=annotations | {"rayward.io/cancel": "true", "rayward.io/submitted-to": "head"},
    )
    session = AsyncMock(namespace="ml")
    session.find.side_effect = lambda kind, name: original if name == "etl" else None
    session.create.return_value = build_job_manifest(name="second")
    await AsyncJob(session, original).rerun("second")
    metadata = session.create.call_args.args[1]["metadata"]
    del metadata["annotations"]["rayward.io/request-hash"]
    assert (metadata["labels"], metadata["annotations"]) == (labels, annotations)


async def test_rerun_packages_directory_with_original_excludes_when_code_is_not_stored(tmp_path, monkeypatch):
    (tmp_path / "train.log").touch()
    options = {"working_dir": tmp_path, "runtime_env": {"excludes": ["*.log"]}}
    request = await prepare_request("true", options, ignore_progress)
    original = build_job_manifest(annotations={"rayward.io/code-digest": request.package.digest})
    for name in ("is_code_stored", "store_package"):
        monkeypatch.setattr(job_code, name, AsyncMock(return_value=False))
    session = AsyncMock(find=AsyncMock(return_value=None))
    submission = await rerun_job(session, original | {"spec": request.spec}, None, tmp_path, ignore_progress)
    assert submission.unstored_package.digest == request.package.digest


async def test_wait_queries_the_cost_when_the_status_lacks_it(monkeypatch):
    manifest = build_job_manifest() | {"status": {"jobDeploymentStatus": "Complete", "rayClusterName": "etl-1"}}

    async def watch_job(kind, name):
        yield manifest

    job = AsyncJob(AsyncMock(watch_object=watch_job), manifest)
    history = SimpleNamespace(attempts=[SimpleNamespace(cost=1.5, ended_at=None)])
    monkeypatch.setattr(job_history, "fetch_job_history", AsyncMock(side_effect=[history, HistoryUnavailableError()]))
    assert [(await job.wait()).cost for _ in range(2)] == [1.5, None]


async def test_following_log_uploads_code_to_each_attempt_once_when_code_is_not_stored(monkeypatch):
    manifest, uploads = build_job_manifest(annotations={"rayward.io/code-digest": "digest"}), asyncio.Queue()

    async def watch_job(kind, name):
        for cluster_name in ("first", "first", "second"):
            yield manifest | {"status": {"jobDeploymentStatus": "Running", "rayClusterName": cluster_name}}
        await asyncio.Event().wait()

    async def upload_to_head(session, cluster_name, package, on_progress):
        await uploads.put(cluster_name)
        return True

    async def stream_log(session, name, **options):
        for _ in range(2):
            yield f"{await asyncio.wait_for(uploads.get(), 30)}\n".encode()

    monkeypatch.setattr(job_code, "upload_to_head", upload_to_head)
    monkeypatch.setattr(logs, "stream_log", stream_log)
    job = AsyncJob(AsyncMock(watch_object=watch_job), manifest, unstored_package=object())
    assert [line async for line in job.logs(follow=True)] == ["first", "second"]
    assert asyncio.all_tasks() == {asyncio.current_task()}
