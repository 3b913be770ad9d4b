"""The RayCronJob controller."""

from typing import override

from rayward.api.cron import RayCronJob, RayCronJobStatus
from rayward.api.feature_gates import FeatureGate
from rayward.api.job import RayJob
from rayward.api.validation import validate_object
from rayward.controllers.context import ReconcilerContext
from rayward.controllers.reconciler import Reconciler
from rayward.core.cron.decide import CronSnapshot, decide_cron_job
from rayward.core.plan import ActionFailures, Plan


class CronReconciler(Reconciler[RayCronJob]):
    def __init__(self, context: ReconcilerContext) -> None:
        super().__init__(context, context.cache.cron_jobs)
        self.cache.jobs.on_change(self._on_job_change)

    @override
    def is_managed(self, obj: RayCronJob) -> bool:
        return FeatureGate.CRON_JOB in self.context.settings.gates and super().is_managed(obj)

    @override
    async def decide_plan(self, obj: RayCronJob, failures: ActionFailures, now: float) -> Plan[RayCronJobStatus]:
        errors = validate_object(obj, self.context.build_validation_context(obj.metadata))
        jobs = tuple(self.cache.jobs.list_owned(obj.metadata))
        return decide_cron_job(
            CronSnapshot(cron_job=obj, jobs=jobs, validation_errors=errors, failures=failures, now=now)
        )

    def _on_job_change(self, old: RayJob | None, new: RayJob | None) -> None:
        if not (old and new and old.status.job_deployment_status == new.status.job_deployment_status):
            self.enqueue_owner(old, new)
