"""Validate a RayJob's deletion strategy and `shutdownAfterJobFinishes`."""

from itertools import pairwise

from rayward.api.autoscaler_mode import get_sidecar_reason
from rayward.api.feature_gates import FeatureGate
from rayward.api.job import DeletionPolicy, DeletionRule, RayJobSpec
from rayward.api.validation.errors import FieldError, FieldErrors, FieldPath, ValidationContext
from rayward.api.validation.field_rules import validate_feature_gate, validate_minimum

_POLICIES_BY_SCOPE = ("DeleteWorkers", "DeleteCluster", "DeleteSelf")


def validate_deletion(spec: RayJobSpec, path: FieldPath, context: ValidationContext) -> FieldErrors:
    yield from validate_minimum(0, spec.ttl_seconds_after_finished, (*path, "ttlSecondsAfterFinished"))
    if spec.ttl_seconds_after_finished > 0 and not spec.shutdown_after_job_finishes:
        yield FieldError((*path, "ttlSecondsAfterFinished"), "needs shutdownAfterJobFinishes", "set that to true")
    if not (strategy := spec.deletion_strategy):
        return
    field_path = (*path, "deletionStrategy")
    yield from validate_feature_gate(FeatureGate.JOB_DELETION_POLICY, context, field_path)
    has_legacy_form = strategy.on_success or strategy.on_failure
    if strategy.deletion_rules and has_legacy_form:
        yield FieldError(field_path, "mixes deletionRules with onSuccess or onFailure", "keep only deletionRules")
    elif strategy.deletion_rules:
        yield from _validate_rules(spec, strategy.deletion_rules, (*field_path, "deletionRules"), context)
    elif has_legacy_form:
        yield from _validate_legacy_policy(spec, strategy.on_success, (*field_path, "onSuccess", "policy"), context)
        yield from _validate_legacy_policy(spec, strategy.on_failure, (*field_path, "onFailure", "policy"), context)
    else:
        yield FieldError(field_path, "is empty", "add deletionRules, or remove it")


def _validate_legacy_policy(
    spec: RayJobSpec, outcome: DeletionPolicy | None, path: FieldPath, context: ValidationContext
) -> FieldErrors:
    if not outcome or not outcome.policy:
        yield FieldError(path, "is missing", "give both onSuccess and onFailure a policy")
    elif outcome.policy == "DeleteNone" and spec.shutdown_after_job_finishes:
        yield FieldError(path, "is DeleteNone, which conflicts with shutdownAfterJobFinishes", "remove one")
    else:
        yield from _validate_policy(spec, outcome.policy, path, context)


def _validate_rules(
    spec: RayJobSpec, rules: tuple[DeletionRule, ...], path: FieldPath, context: ValidationContext
) -> FieldErrors:
    if spec.shutdown_after_job_finishes:
        yield FieldError(
            path, "is set together with shutdownAfterJobFinishes", "remove that, and add a DeleteCluster rule"
        )
    by_outcome: dict[str, dict[str, int]] = {}
    for index, rule in enumerate(rules):
        condition, field_path = rule.condition, (*path, index, "condition")
        yield from _validate_policy(spec, rule.policy, (*path, index, "policy"), context)
        yield from validate_minimum(0, condition.ttl_seconds, (*field_path, "ttlSeconds"))
        if bool(condition.job_status) == bool(condition.job_deployment_status):
            yield FieldError(
                field_path, "needs exactly one of jobStatus and jobDeploymentStatus", "write one rule for each"
            )
            continue
        index_by_policy = by_outcome.setdefault(condition.job_status or condition.job_deployment_status, {})
        if index_by_policy.setdefault(rule.policy, index) != index:
            yield FieldError(
                (*path, index), f"repeats the policy and outcome of rule {index_by_policy[rule.policy]}", "remove one"
            )
    for indexes in by_outcome.values():
        for narrower_index, wider_index in pairwise(
            indexes[policy] for policy in _POLICIES_BY_SCOPE if policy in indexes
        ):
            min_ttl_seconds = rules[narrower_index].condition.ttl_seconds
            if rules[wider_index].condition.ttl_seconds < min_ttl_seconds:
                message = f"makes {rules[wider_index].policy} come before {rules[narrower_index].policy}"
                yield FieldError(
                    (*path, wider_index, "condition", "ttlSeconds"), message, f"set it to {min_ttl_seconds} or more"
                )


def _validate_policy(spec: RayJobSpec, policy: str, path: FieldPath, context: ValidationContext) -> FieldErrors:
    if spec.cluster_selector and policy in ("DeleteCluster", "DeleteWorkers"):
        yield FieldError(
            path, f"is {policy}, but clusterSelector names a shared cluster", "use DeleteSelf or DeleteNone"
        )
    elif policy == "DeleteWorkers" and spec.ray_cluster_spec:
        reason = get_sidecar_reason(spec.ray_cluster_spec, context.sidecar_requested)
        if reason:
            message = f"is DeleteWorkers, which cannot work under Ray's autoscaler sidecar; that runs because {reason}"
            yield FieldError(path, message, "use DeleteCluster, or rely on the idle timeout")
