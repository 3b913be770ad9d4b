"""Scenarios of actions by a user and by Ray. Each step returns once the operator has reconciled its change."""

import asyncio
from dataclasses import dataclass
from functools import partial

from aiohttp import web

from rayward.api import kinds, well_known
from tests.core.service.manifests import build_serve_config
from tests.fault_injection.fake_node import (
    NODE_NAME,
    RestartingJobsStub,
    WorkerServeStub,
    get_controller_reference,
    get_node_type,
)
from tests.harness.client import get_condition, get_name
from tests.harness.manifests import (
    IMAGE,
    build_cluster_spec,
    build_group,
    build_ray_policy,
    build_resource,
    build_template,
)
from tests.harness.quotas import build_ray_quota
from tests.harness.standby import build_standby_template
from tests.harness.stub_gcs import build_shape
from tests.harness.stub_jobs import StubJobs
from tests.harness.stub_serve import StubServe

MAX_WORKERS = 3
"""The maxReplicas of every group. Scenarios scale up to it, so that one excess pod is a violation."""
_STANDBY_COUNT = 3
"""One more than the jobs, because a claim that is applied late gives its job a second cluster."""
NEW_IMAGE = f"{IMAGE}-new"


@dataclass(frozen=True, eq=False)
class Scenario:
    name: str
    manifest: dict
    steps: tuple
    dashboard: type | None = None
    extra_manifests: tuple = ()
    initial_pull_fails: bool = False
    quota_cpus: int = 0
    """If set, a RayQuota limits the namespace to this many CPUs. Each pod requests one."""

    def list_extra_manifests(self, namespace):
        quotas = [build_ray_quota(namespace, namespace, limits={"cpu": self.quota_cpus})] * bool(self.quota_cpus)
        return [*quotas, *self.extra_manifests]


def _build_cluster_spec(replicas=None, image=IMAGE, **fields):
    """Build a spec whose pods are bound to a node, so a deleted pod stays Terminating until the kubelet removes it."""
    pod = build_template(image=image, nodeName=NODE_NAME)
    groups = [] if replicas is None else [build_group(replicas=replicas, maxReplicas=MAX_WORKERS, template=pod)]
    spec = build_cluster_spec(*groups, **fields)
    spec["headGroupSpec"]["template"] = pod
    return spec


def _build_cluster(replicas, **fields):
    return build_resource("RayCluster", "c", _build_cluster_spec(replicas, **fields))


def _has_condition(obj, condition_type, status="True"):
    actual = get_condition(obj, condition_type)
    return actual["status"] == status and actual["observedGeneration"] == obj["metadata"]["generation"]


def _list_workers(trial):
    return [pod for pod in trial.list_owned(kinds.POD, trial.root) if get_node_type(pod) == "worker"]


def _get_head(trial, cluster=None):
    return trial.node.heads[(cluster or trial.root)["metadata"]["uid"]]


def _get_cluster(trial, name):
    return {get_name(obj): obj for obj in trial.list_owned(kinds.RAY_CLUSTER, trial.root)}[name]


async def _edit_group(trial, field, value):
    await trial.patch_root([{"op": "add", "path": f"/spec/workerGroupSpecs/0/{field}", "value": value}])


async def _wait_until_ready(trial, count, image=IMAGE):
    def check_state():
        images = [pod["spec"]["containers"][0]["image"] for pod in _list_workers(trial)]
        ready = trial.root["status"].get("readyWorkerReplicas", 0)
        return images == [image] * count and ready == count and _has_condition(trial.root, "Ready")

    await trial.wait_until(f"the cluster is ready with {count} workers", check_state)
    return sorted(map(get_name, _list_workers(trial)))


async def fail_to_pull(trial):
    await trial.wait_until(
        "the Ready condition names the cause (rule 8)",
        lambda: "Back-off pulling" in get_condition(trial.root, "Ready")["message"],
    )


async def pull_image(trial):
    trial.node.can_pull = True
    await _wait_until_ready(trial, MAX_WORKERS)


async def start_cluster(trial):
    await _wait_until_ready(trial, trial.scenario.manifest["spec"]["workerGroupSpecs"][0]["replicas"])


async def scale_above_maximum(trial):
    await _edit_group(trial, "replicas", MAX_WORKERS + 2)
    await _wait_until_ready(trial, MAX_WORKERS)


async def scale_down(trial):
    await _edit_group(trial, "replicas", 1)
    await _wait_until_ready(trial, 1)


async def request_excess_demand(trial):
    _get_head(trial).gcs.set_demand({build_shape(CPU=1): MAX_WORKERS + 2})
    await _wait_until_ready(trial, MAX_WORKERS)
    await trial.wait_until(
        "ScalingLimited names the cause (rule 8)",
        lambda: "maxReplicas" in get_condition(trial.root, "ScalingLimited")["message"],
    )


async def set_workers_idle(trial):
    """Leave one worker busy, one idle, and one with only a driver, which Ray reports as idle and would drain."""
    gcs, (busy, driver_pod, idle) = _get_head(trial).gcs, await _wait_until_ready(trial, MAX_WORKERS)
    trial.busy_workers |= {busy, driver_pod}
    gcs.set_busy(busy)
    gcs.set_drivers(driver_pod)
    gcs.set_demand()
    for pod in (driver_pod, idle):
        gcs.set_idle(pod, 1000)
    await _wait_until_ready(trial, 2)


async def start_under_quota(trial):
    await trial.call_api(trial.kube.edit_group, "other", replicas=0)  # The steps restart if the cluster is recreated.
    await start_cluster(trial)


async def wait_for_quota(trial):
    """Let another cluster request one more worker while the scenario's cluster holds the rest of the quota."""
    gcs, workers = _get_head(trial).gcs, await _wait_until_ready(trial, 2)
    await trial.wait_until(
        "both heads are ready", lambda: _has_condition(trial.get(kinds.RAY_CLUSTER, "other") or {}, "Ready")
    )
    # Until then, a new leader reads `replicas` as a request, and would wait for quota for the reclaimed worker.
    await trial.wait_until(
        "replicas is recorded", lambda: trial.root["metadata"]["annotations"][well_known.AUTOSCALED_REPLICAS]
    )
    trial.busy_workers.add(workers[0])
    for name in workers:
        gcs.set_busy(name)
    await trial.call_api(trial.kube.edit_group, "other", replicas=MAX_WORKERS)
    await trial.wait_until(
        "the other cluster waits (rule 8)",
        lambda: "position 1" in get_condition(trial.get(kinds.RAY_CLUSTER, "other"), "QuotaGranted")["message"],
    )


async def reclaim_idle_worker(trial):
    (idle,) = set(map(get_name, _list_workers(trial))) - trial.busy_workers
    _get_head(trial).gcs.set_idle(idle)
    await _wait_until_ready(trial, 1)
    await trial.wait_until(
        "the other cluster has the worker",
        lambda: trial.get(kinds.RAY_CLUSTER, "other")["status"]["readyWorkerReplicas"] == 2,
    )


async def suspend_cluster(trial):
    await trial.patch_root({"spec": {"suspend": True}})
    await trial.wait_until(
        "the cluster is suspended",
        lambda: _has_condition(trial.root, "RayClusterSuspended") and not trial.list_owned(kinds.POD, trial.root),
    )


async def resume_cluster(trial):
    await trial.patch_root({"spec": {"suspend": False}})
    await start_cluster(trial)


async def roll_out_until_busy_worker(trial):
    gcs, busy = _get_head(trial).gcs, get_name(_list_workers(trial)[0])
    trial.busy_workers.add(busy)
    gcs.set_busy(busy)
    await _edit_group(trial, "template", build_template(image=NEW_IMAGE, nodeName=NODE_NAME))
    await trial.wait_until("the busy worker drains", lambda: gcs.nodes[busy].state == "DRAINING")


async def finish_rollout(trial):
    _get_head(trial).gcs.set_idle(trial.busy_workers.pop())
    await _wait_until_ready(trial, 2, NEW_IMAGE)


async def delete_cluster(trial):
    await trial.delete_root()
    await trial.wait_until(
        "the cluster and its pods are deleted",
        lambda: not trial.list_objects(kinds.RAY_CLUSTER) and len(trial.list_objects(kinds.POD)) == 1,
    )
    await trial.wait_until(
        "a Redis cleanup pod has run",
        lambda: any(get_node_type(obj) == "redis-cleanup" for obj in trial.objects_by_uid.values()),
    )


async def _end_attempt(trial, failed_before, outcome):
    def get_running_status():
        status = trial.root["status"]
        return status["jobStatus"] == "RUNNING" and status.get("failed", 0) == failed_before and status

    status = await trial.wait_until("the job runs", get_running_status)
    _get_head(trial, _get_cluster(trial, status["rayClusterName"])).dashboard.set_status(
        status["jobId"], outcome, "ended"
    )


async def fail_first_attempt(trial):
    await _end_attempt(trial, 0, "FAILED")


async def retry_job(trial):
    await _end_attempt(trial, 1, "SUCCEEDED")


async def complete_job(trial):
    await trial.wait_until("the job is complete", lambda: trial.root["status"]["jobDeploymentStatus"] == "Complete")
    await trial.wait_until("the job's pods are deleted", lambda: not trial.list_objects(kinds.POD))


async def fill_standby_pool(trial):
    def is_pool_full():
        clusters = trial.list_objects(kinds.RAY_CLUSTER)
        standbys = [
            cluster for cluster in clusters if get_controller_reference(cluster)["kind"] == "RayClusterTemplate"
        ]
        return len(standbys) == _STANDBY_COUNT and all(_has_condition(cluster, "Ready") for cluster in standbys)

    await trial.wait_until("the standby clusters are ready", is_pool_full)


async def claim_standbys(trial):
    """Resume two jobs at once, which compete for the oldest standby."""
    resumption = {"spec": {"suspend": False}}
    await asyncio.gather(
        trial.patch_root(resumption), trial.call_api(trial.kube.patch, kinds.RAY_JOB, "other", resumption)
    )
    await trial.wait_until(
        "both jobs run",
        lambda: all(job["status"]["jobStatus"] == "RUNNING" for job in (trial.root, trial.get(kinds.RAY_JOB, "other"))),
    )
    await fill_standby_pool(trial)
    # A job does not wait for the caches of an operator that has just started. It starts its own cluster.
    cluster_names = [job["status"]["rayClusterName"] for job in (trial.root, trial.get(kinds.RAY_JOB, "other"))]
    has_restarted = len(trial.environment.operators) > 1
    if has_restarted and not all(name.startswith("standby-") for name in cluster_names):
        trial.has_baseline_end_state = False


async def wait_for_job_failure(trial):
    await trial.wait_until("the job has failed", lambda: trial.root["status"]["jobDeploymentStatus"] == "Failed")


async def run_on_shared_cluster(trial):
    """Wait until the job runs, and make Ray reject the next stop request."""
    await trial.wait_until("the job runs", lambda: trial.root["status"]["jobStatus"] == "RUNNING")
    _get_head(trial, trial.get(kinds.RAY_CLUSTER, "c")).dashboard.stop_responses.append(web.Response(status=503))


async def exceed_deadline(trial):
    await trial.patch_root({"spec": {"activeDeadlineSeconds": 1}})
    await trial.wait_until(
        "ProgramStopped is true", lambda: get_condition(trial.root, "ProgramStopped")["status"] == "True"
    )


async def delete_job(trial):
    await trial.delete_root()
    await trial.wait_until("the job is deleted", lambda: not trial.list_objects(kinds.RAY_JOB))


async def wait_for_suspension(trial):
    await trial.wait_until("the Scheduled condition is False", lambda: _has_condition(trial.root, "Scheduled", "False"))


async def trigger_schedule(trial):
    """Simulate a missed run, because a frequent schedule would never reach a stable state."""
    past_time = "2020-01-01T00:00:00Z"
    await trial.patch_root({"status": {"lastScheduleTime": past_time}}, "status")
    await trial.patch_root({"spec": {"suspend": False}})
    await trial.wait_until(
        "lastScheduleTime is updated",
        lambda: _has_condition(trial.root, "Scheduled") and trial.root["status"]["lastScheduleTime"] > past_time,
    )
    await trial.wait_until(
        "the job's status names the cause (rule 8)",
        lambda: "does not exist" in trial.list_owned(kinds.RAY_JOB, trial.root)[0]["status"]["message"],
    )


async def _wait_until_serving(trial, image):
    def check_state():
        active = _get_cluster(trial, trial.root["status"]["activeServiceStatus"]["rayClusterName"])
        [service] = [
            obj for obj in trial.list_owned(kinds.SERVICE, trial.root) if get_name(obj) == "shop-serve-svc"
        ] or [{}]
        return (
            active["spec"]["headGroupSpec"]["template"]["spec"]["containers"][0]["image"] == image
            and service["spec"]["selector"][well_known.CLUSTER] == get_name(active)
            and _get_head(trial, active).dashboard.get_deployment()["running"]
        )

    await trial.wait_until(f"a cluster of {image} serves", check_state)


async def start_service(trial):
    await _wait_until_serving(trial, IMAGE)


async def upgrade_service(trial):
    await trial.patch_root({"spec": {"rayClusterConfig": _build_cluster_spec(image=NEW_IMAGE)}})
    await _wait_until_serving(trial, NEW_IMAGE)
    await trial.wait_until(
        "the old cluster is deleted",
        lambda: len(trial.list_objects(kinds.RAY_CLUSTER)) == len(trial.list_objects(kinds.POD)) == 1,
    )


def _count_serve_replicas(trial):
    return sum(len(head.dashboard.list_used_nodes()) for head in trial.node.all_heads if head.alive)


async def start_service_on_workers(trial):
    await _wait_until_serving(trial, IMAGE)
    await trial.wait_until("the service runs its replicas", lambda: _has_condition(trial.root, "ApplicationsReady"))


async def roll_service(trial):
    def has_pods(old_count, new_count):
        if not _count_serve_replicas(trial):
            trial.report_violations(["rolling upgrade: more than maxUnavailable of the replicas are unavailable"])
        images = [pod["spec"]["containers"][0]["image"] for pod in trial.list_objects(kinds.POD)]
        return images.count(IMAGE) <= old_count and images.count(NEW_IMAGE) >= new_count

    await trial.patch_root({"spec": {"rayClusterConfig": _build_cluster_spec(2, NEW_IMAGE)}})
    for counts in ((2, 1), (1, 2), (0, 3)):  # Each step has its own timeout.
        await trial.wait_until(f"the old and the new cluster have {counts} pods", partial(has_pods, *counts))
    await _wait_until_serving(trial, NEW_IMAGE)


def _build_job(**fields):
    spec = {"entrypoint": "true", "submissionMode": "HTTPMode"}
    return build_resource("RayJob", "train", {**spec, "rayClusterSpec": _build_cluster_spec(), **fields})


_UNOWNED_POD = build_resource(
    "Pod", "lookalike", build_template()["spec"], "v1", labels={well_known.CLUSTER: "c", well_known.NODE_TYPE: "worker"}
)
"""A pod that has the cluster's labels but is not owned by it."""
_AUTOSCALED = {"enableInTreeAutoscaling": True, "autoscalerOptions": {"idleTimeoutSeconds": 600}}
_CRON = {
    "schedule": "@yearly",
    "suspend": True,
    "jobTemplate": {"entrypoint": "true", "clusterSelector": {well_known.CLUSTER: "absent"}},
}
_SERVICE = {
    "serveConfigV2": build_serve_config(),
    "rayClusterConfig": _build_cluster_spec(),
    "rayClusterDeletionDelaySeconds": 0,
}

CREATE = Scenario("create", _build_cluster(MAX_WORKERS), (fail_to_pull, pull_image), initial_pull_fails=True)
SCALE = Scenario("scale", _build_cluster(1), (start_cluster, scale_above_maximum, scale_down))
AUTOSCALE = Scenario(
    "autoscale", _build_cluster(0, **_AUTOSCALED), (start_cluster, request_excess_demand, set_workers_idle)
)
LOST_JOB = Scenario("lost job", _build_job(), (wait_for_job_failure,), RestartingJobsStub)
_SHARED_JOB = build_resource(
    "RayJob",
    "train",
    {"entrypoint": "true", "submissionMode": "HTTPMode", "clusterSelector": {well_known.CLUSTER: "c"}},
)
DELETED_JOB = Scenario(
    "deleted job", _SHARED_JOB, (run_on_shared_cluster, delete_job), StubJobs, (_build_cluster(None),)
)
UNRELATED_CLUSTER = Scenario("unrelated cluster", _build_cluster(0), (start_cluster,))
QUOTA = Scenario(
    "quota",
    _build_cluster(2, enableInTreeAutoscaling=True, autoscalerOptions={"idleTimeoutSeconds": 9999}),
    (start_under_quota, wait_for_quota, reclaim_idle_worker),
    extra_manifests=(build_resource("RayCluster", "other", _build_cluster_spec(0)),),
    quota_cpus=5,
)
ROLLING_UPGRADE = Scenario(
    "rolling service upgrade",
    build_resource(
        "RayService",
        "shop",
        _SERVICE | {"serveConfigV2": build_serve_config(num_replicas=2), "rayClusterConfig": _build_cluster_spec(2)},
    ),
    (start_service_on_workers, roll_service),
    WorkerServeStub,
    (build_ray_policy(serviceUpgrade={"maxSurge": 0, "maxUnavailable": 1}),),
    quota_cpus=4,
)
_SUSPENDED_JOB = _build_job(suspend=True, shutdownAfterJobFinishes=True)
STANDBY = Scenario(
    "standby",
    _SUSPENDED_JOB,
    (fill_standby_pool, claim_standbys),
    StubJobs,
    (build_standby_template(_build_cluster_spec(), _STANDBY_COUNT), _SUSPENDED_JOB | {"metadata": {"name": "other"}}),
)
SCENARIOS = (
    QUOTA,
    STANDBY,
    ROLLING_UPGRADE,
    Scenario(
        "service upgrade", build_resource("RayService", "shop", _SERVICE), (start_service, upgrade_service), StubServe
    ),
    Scenario(
        "job with retry",
        _build_job(backoffLimit=1, shutdownAfterJobFinishes=True),
        (fail_first_attempt, retry_job, complete_job),
        StubJobs,
    ),
    Scenario(
        "roll",
        _build_cluster(2),
        (start_cluster, roll_out_until_busy_worker, finish_rollout),
        extra_manifests=(build_ray_policy(rollout={}),),
    ),
    AUTOSCALE,
    SCALE,
    Scenario(
        "suspend", _build_cluster(1), (start_cluster, suspend_cluster, resume_cluster), extra_manifests=(_UNOWNED_POD,)
    ),
    Scenario(
        "delete",
        _build_cluster(1, gcsFaultToleranceOptions={"redisAddress": "redis:6379"}),
        (start_cluster, delete_cluster),
        extra_manifests=(_UNOWNED_POD,),
    ),
    CREATE,
    LOST_JOB,
    DELETED_JOB,
    Scenario("overdue job", _SHARED_JOB, (run_on_shared_cluster, exceed_deadline), StubJobs, (_build_cluster(None),)),
    Scenario("cron tick", build_resource("RayCronJob", "tick", _CRON), (wait_for_suspension, trigger_schedule)),
)
