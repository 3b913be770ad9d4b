"""The invariants of docs/architecture.md that can be checked at a single instant. Each check yields violations.

`environment` checks rule 6 while writes are blocked. The scenario steps check rule 7, and rule 8 for specific causes.
"""

from collections import Counter

from rayward.api import kinds, well_known
from tests.fault_injection.fake_node import get_controller_reference, get_node_type
from tests.fault_injection.observer import RAY_KINDS
from tests.fault_injection.scenarios import MAX_WORKERS
from tests.harness.client import get_name

RAY_KIND_NAMES = {kind.name for kind in (*RAY_KINDS, kinds.RAY_CLUSTER_TEMPLATE)}


def check_after_change(trial, kind, obj):
    if kind == kinds.POD:
        yield from _check_pod_counts(trial)
    elif kind in RAY_KINDS:
        yield from _check_status_messages(kind, obj)
        yield from _check_submissions(trial)
        yield from _check_cluster_users(trial)


def check_before_write(trial, write):
    if write.proxy.lost_leadership:
        yield f"one leader: {write} was sent by an operator that has lost leadership"
    if write.method != "DELETE":
        return
    uid = write.body.get("preconditions", {}).get("uid")
    if not uid:
        yield f"rule 3: {write.plural}/{write.name} is deleted without a UID"
    if write.plural == "pods" and write.name in trial.busy_workers:
        yield f"rule 4: pod {write.name} is deleted while it has work"
    trial.deleted.append((write.plural, write.name, uid))


def check_after_step(trial):
    for plural, name, uid in trial.deleted:
        if (
            uid in trial.objects_by_uid
            and get_controller_reference(trial.objects_by_uid[uid]).get("kind") not in RAY_KIND_NAMES
        ):
            yield f"rule 3: {plural}/{name} is deleted, and no Ray object owns it"
    yield from _check_submissions(trial)
    yield from _check_job_programs(trial)


def _check_job_programs(trial):
    """Compare each RayJob, deleted ones included, with Ray's record on the live head of its shared cluster."""
    existing_uids = {job["metadata"]["uid"] for job in trial.list_objects(kinds.RAY_JOB)}
    for uid, job in trial.objects_by_uid.items():
        status = job.get("status", {})
        cluster = "clusterSelector" in job.get("spec", {}) and trial.get(
            kinds.RAY_CLUSTER, status.get("rayClusterName")
        )
        head = cluster and trial.node.heads.get(cluster["metadata"]["uid"])
        if not (head and head.alive):
            continue
        actual = head.dashboard.jobs.get(status["jobId"], {}).get("status")
        if status.get("jobStatus") in ("SUCCEEDED", "FAILED", "STOPPED") and status["jobStatus"] != actual:
            yield f"rule 10: RayJob {get_name(job)} reports {status['jobStatus']}, and its program is {actual}"
        is_stopped = any(
            (condition["type"], condition["status"]) == ("ProgramStopped", "True")
            for condition in status.get("conditions", ())
        )
        if actual == "RUNNING" and (is_stopped or uid not in existing_uids):
            yield f"rule 10: RayJob {get_name(job)} has ended, and job {status['jobId']} still runs"


def _check_submissions(trial):
    runs = Counter(run["submission_id"] for head in trial.node.all_heads for run in getattr(head.dashboard, "runs", ()))
    for job_id, count in runs.items():
        if count > 1:
            yield f"rule 5: job {job_id} is submitted more than once"


def _check_cluster_users(trial):
    """Deleted jobs count too, since a standby cluster is never returned."""
    jobs = [obj for obj in trial.objects_by_uid.values() if "entrypoint" in obj.get("spec", {})]
    names = Counter(job.get("status", {}).get("rayClusterName") for job in jobs if "clusterSelector" not in job["spec"])
    for name, count in names.items():
        if name and count > 1:
            yield f"rule 12: {count} RayJobs have cluster {name}"


def _check_pod_counts(trial):
    """Count pods by cluster name, not by owner, to include a deleted predecessor's. Pods in every phase count."""
    pods = [pod for pod in trial.list_objects(kinds.POD) if get_controller_reference(pod)]
    if 0 < trial.scenario.quota_cpus < len(pods):
        yield f"rule 11: the pods request {len(pods)} CPUs, and the quota is {trial.scenario.quota_cpus}"
    counts = Counter((pod["metadata"]["labels"].get(well_known.CLUSTER), get_node_type(pod)) for pod in pods)
    for (cluster, role), count in counts.items():
        if role == "worker" and count > MAX_WORKERS:
            yield f"rule 1: cluster {cluster} has {count} workers, and its maximum is {MAX_WORKERS}"
        if role == "head" and count > 1:
            yield f"rule 2: cluster {cluster} has {count} heads"


def _check_status_messages(kind, obj):
    status = obj.get("status", {})
    for condition in status.get("conditions") or ():
        if (
            condition["type"] in ("Ready", "Scheduled")
            and condition["status"] != "True"
            and not condition.get("message")
        ):
            yield f"rule 8: {kind.name} {get_name(obj)} is not {condition['type']}, and the condition has no message"
    if status.get("jobDeploymentStatus") in ("Retrying", "Failed") and not status.get("message"):
        yield f"rule 8: {kind.name} {get_name(obj)} has failed, and its status has no message"
