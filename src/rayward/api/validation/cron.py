"""Validate a RayCronJob."""

from rayward.api.cron import RayCronJob
from rayward.api.feature_gates import FeatureGate
from rayward.api.schedule import IntervalSchedule, parse_schedule, parse_time_zone
from rayward.api.validation.errors import FieldError, FieldErrors, Severity, ValidationContext, format_value
from rayward.api.validation.field_rules import validate_feature_gate, validate_minimum
from rayward.api.validation.job import validate_job_spec
from rayward.api.validation.names import validate_name


def validate_cron_job(cron: RayCronJob, context: ValidationContext) -> FieldErrors:
    spec = cron.spec
    yield from validate_feature_gate(FeatureGate.CRON_JOB, context, ("kind",))
    yield from validate_name(cron.metadata, max_length=36, format_severity=Severity.ERROR_ON_CREATE)
    yield from _validate_schedule(spec.schedule)
    try:
        parse_time_zone(spec.time_zone)
    except ValueError:
        message = f"is {format_value(spec.time_zone)}, which is not a known time zone"
        yield FieldError(("spec", "timeZone"), message, "use an IANA name such as Europe/Paris")
    yield from validate_minimum(0, spec.starting_deadline_seconds, ("spec", "startingDeadlineSeconds"))
    yield from validate_minimum(0, spec.successful_jobs_history_limit, ("spec", "successfulJobsHistoryLimit"))
    yield from validate_minimum(0, spec.failed_jobs_history_limit, ("spec", "failedJobsHistoryLimit"))
    template = spec.job_template
    yield from validate_job_spec(template, {}, ("spec", "jobTemplate"), context)
    if not (template.cluster_selector or template.shutdown_after_job_finishes or template.deletion_strategy):
        message = "is not set, so every tick leaves a cluster running"
        yield FieldError(
            ("spec", "jobTemplate", "shutdownAfterJobFinishes"), message, "set it to true", Severity.WARNING
        )


def _validate_schedule(text: str) -> FieldErrors:
    path = ("spec", "schedule")
    try:
        schedule = parse_schedule(text)
    except ValueError as error:
        hint = "write minute, hour, day, month and weekday, such as '30 2 * * 1-5'"
        yield FieldError(path, f"is {format_value(text)}, but {error}", hint)
        return
    if isinstance(schedule, IntervalSchedule) and schedule.seconds < 60:
        message = f"is {format_value(text)}, which starts more than one job a minute"
        yield FieldError(path, message, "use @every 1m or longer", Severity.WARNING)
