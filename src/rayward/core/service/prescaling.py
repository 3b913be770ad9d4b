"""Scales a cluster up to the replica counts that it will need before it receives traffic.

Serve does not scale up without traffic, so a deployment's `min_replicas` is raised temporarily.
Three behaviours of Serve constrain the implementation:

- A config's `autoscaling_config` replaces the one in the code entirely, and before Ray 2.61 persists when omitted.
- Adding or removing an `autoscaling_config` restarts the application's replicas. Changing its values does not.
- Any change to an `autoscaling_config` with `initial_replicas` resets the deployment to that count.

A prescaled deployment therefore gets a permanent override: its full `autoscaling_config` without `initial_replicas`.
A deployment that is configured in code gets an override only while its cluster has no traffic.
"""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from msgspec.structs import replace

from rayward.api.meta import Manifest
from rayward.core.ray.serve import ServeApplication, ServeDeployment, ServeState, scale_replicas
from rayward.core.service.applied_config import (
    AppliedServeConfig,
    AutoscalingOverrides,
    ReplicaCounts,
    get_applications,
    get_deployments,
    get_user_capacity,
)

_CODE_FIELDS = ("import_path", "runtime_env", "args")
_AUTO_MAX_REPLICAS = 100


class ReplicaDeficit(NamedTuple):
    application: str
    name: str
    deployment: ServeDeployment
    needed: int


def count_running_replicas(applications: Mapping[str, ServeApplication], config: Manifest) -> ReplicaCounts:
    """Count the replicas of `applications`, divided by the `target_capacity` of `config`, which Serve reapplies."""
    capacity_percent = get_user_capacity(config) or 100
    return {
        name: {
            deployment_name: math.ceil(deployment.running * 100 / capacity_percent)
            for deployment_name, deployment in application.deployments.items()
        }
        for name, application in applications.items()
    }


def iter_replica_deficits(serve_state: ServeState) -> Iterator[ReplicaDeficit]:
    for application_name, application in serve_state.applications.items():
        for name, deployment in application.deployments.items():
            if deployment.running < (needed := scale_replicas(deployment.min_replicas, serve_state.target_capacity)):
                yield ReplicaDeficit(application_name, name, deployment, needed)


def apply_min_replicas(
    config: Manifest,
    capacity: float,
    demand: ReplicaCounts,
    recorded: AppliedServeConfig | None,
    applications: Mapping[str, ServeApplication],
    *,
    prescaling: bool,
) -> AppliedServeConfig:
    overrides = _get_retained_overrides(recorded, config) if recorded else {}
    min_replicas: ReplicaCounts = {}
    built = (
        _list_built_applications(recorded, applications)
        if prescaling and recorded and recorded.config == config
        else {}
    )
    for name, application in get_applications(config).items():
        entries = get_deployments(application)
        reported = applications.get(name, ServeApplication()).deployments
        for deployment, count in demand.get(name, {}).items():
            entry, observed = entries.get(deployment, {}), reported.get(deployment, ServeDeployment())
            autoscaling = overrides.get(name, {}).get(deployment) or _get_autoscaling_config(entry)
            if not autoscaling and name in built and not isinstance(entry.get("num_replicas"), int):
                autoscaling = observed.autoscaling
            if autoscaling and (minimum := _compute_min_replicas(count, autoscaling, entry, observed.gang_size)):
                override = _remove_initial_replicas(autoscaling)
                overrides = {**overrides, name: {**overrides.get(name, {}), deployment: override}}
                min_replicas.setdefault(name, {})[deployment] = minimum
    desired = AppliedServeConfig(
        config=config, target_capacity=capacity, autoscaling_overrides=overrides, min_replicas=min_replicas
    )
    # `resets_replicas` lets a lowered minimum take effect at once, so that it does not delay the promotion.
    # The flag is kept while nothing else changes, to avoid a redeployment when traffic switches.
    unchanged = recorded and min_replicas and recorded.is_equivalent_to(replace(desired, resets_replicas=True))
    return replace(desired, resets_replicas=bool(unchanged or (overrides and prescaling and capacity == 100)))


def pin_replicas(
    desired: AppliedServeConfig,
    counts: ReplicaCounts,
    recorded: AppliedServeConfig | None,
    applications: Mapping[str, ServeApplication],
) -> AppliedServeConfig:
    """Fix the autoscaled deployments of `desired` at `counts`. `applications` shows those that autoscale in code."""
    pinned: ReplicaCounts = {}
    suspended: AutoscalingOverrides = {}
    for name, application in get_applications(desired.config).items():
        entries, reported = get_deployments(application), applications.get(name, ServeApplication()).deployments
        previously_suspended = recorded.suspended_autoscaling.get(name, {}) if recorded else {}
        for deployment, count in counts.get(name, {}).items():
            entry = entries.get(deployment, {})
            autoscaling = desired.autoscaling_overrides.get(name, {}).get(deployment) or _get_autoscaling_config(entry)
            if autoscaling:
                count = desired.min_replicas.get(name, {}).get(deployment) or autoscaling.get("min_replicas", 1)
            else:
                autoscaling = (
                    previously_suspended.get(deployment) or reported.get(deployment, ServeDeployment()).autoscaling
                )
                if autoscaling and count:
                    suspended.setdefault(name, {})[deployment] = autoscaling
            if autoscaling and count and isinstance(count, int):
                pinned.setdefault(name, {})[deployment] = count
    return replace(desired, pinned_replicas=pinned, suspended_autoscaling=suspended)


def restore_suspended_autoscaling(recorded: AppliedServeConfig) -> AppliedServeConfig:
    """Turn the `autoscaling_config` that `pin_replicas` removed into an override, for a Serve that keeps the null."""
    overrides = dict(recorded.autoscaling_overrides)
    for name, configs in recorded.suspended_autoscaling.items():
        restored = {deployment: _remove_initial_replicas(config) for deployment, config in configs.items()}
        overrides[name] = overrides.get(name, {}) | restored
    return replace(recorded, autoscaling_overrides=overrides)


def _remove_initial_replicas(autoscaling: Manifest) -> Manifest:
    return {key: value for key, value in autoscaling.items() if key != "initial_replicas"}


def _get_autoscaling_config(entry: Manifest) -> Manifest | None:
    autoscaling = entry.get("autoscaling_config")
    return autoscaling if isinstance(autoscaling, dict) else None


def _compute_min_replicas(count: int, autoscaling: Manifest, entry: Manifest, gang_size: int) -> int:
    """Return the `min_replicas` that holds `count` replicas, or 0 if the configured minimum suffices."""
    minimum = autoscaling.get("min_replicas", 1)
    maximum = autoscaling.get("max_replicas", _AUTO_MAX_REPLICAS if entry.get("num_replicas") == "auto" else 1)
    if not isinstance(minimum, int) or not isinstance(maximum, int):
        return 0
    required = min(count + -count % gang_size, maximum)
    return required if required > minimum else 0


def _list_built_applications(recorded: AppliedServeConfig, applications: Mapping[str, ServeApplication]) -> set[str]:
    """List the `applications` whose reported deployments come from `recorded`, and not from an earlier config."""
    if not recorded.is_applied_to(applications):
        return set()
    return {
        name
        for name, application in applications.items()
        if application.status == "RUNNING" or not recorded.previous_deploy_time
    }


def _get_retained_overrides(recorded: AppliedServeConfig, config: Manifest) -> AutoscalingOverrides:
    """Return the overrides of `recorded` whose code is unchanged in `config`. Dropping one restarts replicas."""
    if recorded.config == config:
        return recorded.autoscaling_overrides
    before, retained = get_applications(recorded.config), {}
    for name, application in get_applications(config).items():
        if name in recorded.autoscaling_overrides and all(
            application.get(key) == before[name].get(key) for key in _CODE_FIELDS
        ):
            old, new = get_deployments(before[name]), get_deployments(application)
            retained[name] = {
                deployment: override
                for deployment, override in recorded.autoscaling_overrides[name].items()
                if _is_defined_in_code(old.get(deployment, {}), new.get(deployment, {}))
            }
    return {name: overrides for name, overrides in retained.items() if overrides}


def _is_defined_in_code(old: Manifest, new: Manifest) -> bool:
    return (
        not _get_autoscaling_config(old)
        and not _get_autoscaling_config(new)
        and old.get("num_replicas") == new.get("num_replicas")
    )
