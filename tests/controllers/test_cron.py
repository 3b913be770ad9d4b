"""RayCronJobs on a real API server."""

from rayward.api.kinds import RAY_CRON_JOB, RAY_JOB
from tests.harness.client import get_name
from tests.harness.manifests import build_resource
from tests.harness.polling import wait_until

NEVER_STARTING_JOB = {"entrypoint": "true", "clusterSelector": {"ray.io/cluster": "absent"}}


def create_cron_job(kube, schedule, template=NEVER_STARTING_JOB, **spec):
    kube.create(build_resource("RayCronJob", "tick", {"schedule": schedule, "jobTemplate": template, **spec}))


def list_schedule_times(kube):
    return sorted(job["metadata"]["annotations"]["ray.io/cronjob-scheduled-timestamp"] for job in kube.list(RAY_JOB))


def test_missed_schedules_create_one_job_even_when_last_schedule_time_is_lost(kube):
    create_cron_job(kube, "0 0 1 * *", suspend=True, timeZone="Asia/Tokyo")
    kube.wait_for(RAY_CRON_JOB, "tick", "Scheduled", "False", "SuspendedRayCronJob")
    stale_status = {"status": {"lastScheduleTime": "2020-01-01T00:00:00Z"}}
    kube.patch(RAY_CRON_JOB, "tick", stale_status, "status")
    kube.patch(RAY_CRON_JOB, "tick", {"spec": {"suspend": False}})
    [tick] = wait_until(lambda: list_schedule_times(kube))
    assert tick.endswith("T15:00:00Z")
    for _ in range(2):  # Simulate an operator crash between creating the job and writing the status.
        kube.patch(RAY_CRON_JOB, "tick", stale_status, "status")
        wait_until(lambda: kube.get_status(RAY_CRON_JOB, "tick")["lastScheduleTime"] == tick)
    assert list_schedule_times(kube) == [tick]


def test_forbid_policy_runs_the_delayed_job_and_prunes_history_when_active_job_ends(kube):
    create_cron_job(kube, "@every 1s", concurrencyPolicy="Forbid", failedJobsHistoryLimit=0)
    kube.wait_for(RAY_CRON_JOB, "tick", "Scheduled", "False", "JobAlreadyActive")
    [first] = kube.list(RAY_JOB)
    before = list_schedule_times(kube)
    kube.patch(RAY_JOB, get_name(first), {"spec": {"activeDeadlineSeconds": 1}})
    wait_until(lambda: len(schedule_times := list_schedule_times(kube)) == 1 and schedule_times > before)


def test_replace_policy_deletes_the_active_job(kube):
    create_cron_job(kube, "@every 1s", concurrencyPolicy="Replace")
    first = wait_until(lambda: list_schedule_times(kube))[0]
    wait_until(lambda: (schedule_times := list_schedule_times(kube)) and first not in schedule_times)
