"""Simulates the reconciler of a RayCronJob."""

from typing import override

from rayward.api import kinds
from rayward.api.cron import RayCronJob, RayCronJobStatus
from rayward.api.job import RayJob
from rayward.api.validation import validate_object
from rayward.core.cron.decide import CronSnapshot, decide_cron_job
from rayward.core.plan import Plan
from rayward.simulator.reconciler import SimulatedReconciler


class CronSimulator(SimulatedReconciler[RayCronJob]):
    kind, model = kinds.RAY_CRON_JOB, RayCronJob

    def build_snapshot(self) -> CronSnapshot:
        cron_job = self.get_object()
        return CronSnapshot(
            cron_job=cron_job,
            jobs=self.store.list_owned(kinds.RAY_JOB, cron_job.metadata, RayJob),
            validation_errors=tuple(validate_object(cron_job, self.build_validation_context())),
            failures=frozendict(self.failures),
            now=self.store.now,
        )

    @override
    def decide_plan(self) -> Plan[RayCronJobStatus]:
        return decide_cron_job(self.build_snapshot())
