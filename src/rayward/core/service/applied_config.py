"""Applies a Serve config to a cluster exactly once, across restarts of the operator and of the head.

The desired config is recorded first, with the deploy time that Serve reported at that point. It counts as applied
once Serve reports a different time. The record is a Secret because configs contain credentials in `env_vars`.
"""

from base64 import b64decode, b64encode
from collections.abc import Mapping
from http import HTTPStatus

import msgspec
from msgspec.structs import replace

from rayward.api import kinds
from rayward.api.meta import Manifest
from rayward.api.yaml_codec import YamlError
from rayward.core.owned_objects import build_backoff_key
from rayward.core.patches import patch_object
from rayward.core.plan import Action, Cause, Create
from rayward.core.ray.serve import DeployApplications, ServeApplication
from rayward.core.records import decode_json_record
from rayward.core.service.secrets import build_service_owned_manifest, format_config_secret_name
from rayward.core.service.snapshot import SERVE_CONFIG_PATH, ManagedCluster, ServiceSnapshot

type ReplicaCounts = dict[str, dict[str, int]]
"""Replicas by application and deployment."""
type AutoscalingOverrides = dict[str, dict[str, Manifest]]

_KEY = "delivery.json"


class AppliedServeConfig(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    config: Manifest
    """The user's `serveConfigV2`, without overrides."""
    target_capacity: int | float = msgspec.field(name="capacity", default=100)
    autoscaling_overrides: AutoscalingOverrides = msgspec.field(name="pins", default_factory=dict)
    """The `autoscaling_config` to send for each deployment that was prescaled; see the `prescaling` module."""
    min_replicas: ReplicaCounts = msgspec.field(name="floors", default_factory=dict)
    """Temporary `min_replicas` values that take precedence over `autoscaling_overrides`."""
    resets_replicas: bool = msgspec.field(name="exact", default=False)
    """Whether to reset overridden deployments to their minimum, instead of waiting for Serve to scale down."""
    previous_deploy_time: float = msgspec.field(name="replaces", default=0.0)
    last_applied_config: Manifest | None = msgspec.field(name="last_taken", default=None)
    """The config that Serve ran when this record was written. A new head falls back to it if it rejects `config`."""
    pinned_replicas: ReplicaCounts = {}
    """The replicas of autoscaled deployments during a rolling upgrade, whose `target_capacity` only scales bounds."""
    suspended_autoscaling: AutoscalingOverrides = {}
    """For each pinned deployment that autoscales in its code, that `autoscaling_config`."""

    def build_request_body(self) -> Manifest:
        body = {
            **self.config,
            "applications": [self._apply_overrides(entry) for entry in self.config.get("applications", ())],
        }
        if self.target_capacity < 100:
            body["target_capacity"] = self.target_capacity * (get_user_capacity(self.config) / 100)
        return body

    def is_applied_to(self, applications: Mapping[str, ServeApplication]) -> bool:
        names = get_applications(self.config).keys()
        if not names:
            return all(application.status == "DELETING" for application in applications.values())
        return names <= applications.keys() and _get_deployed_at(self.config, applications) != self.previous_deploy_time

    def is_equivalent_to(self, other: AppliedServeConfig) -> bool:
        return self == replace(
            other, previous_deploy_time=self.previous_deploy_time, last_applied_config=self.last_applied_config
        )

    def _apply_overrides(self, application: Manifest) -> Manifest:
        name = _get_application_name(application)
        if name not in self.autoscaling_overrides and name not in self.pinned_replicas:
            return application
        deployments, min_replicas = get_deployments(application), self.min_replicas.get(name, {})
        for deployment, override in sorted(self.autoscaling_overrides.get(name, {}).items()):
            autoscaling = (
                {**override, "min_replicas": min_replicas[deployment]} if deployment in min_replicas else override
            )
            if self.resets_replicas:
                autoscaling = {**autoscaling, "initial_replicas": autoscaling.get("min_replicas", 1)}
            entry = deployments.get(deployment, {"name": deployment})
            deployments[deployment] = {**entry, "autoscaling_config": autoscaling}
        for deployment, count in sorted(self.pinned_replicas.get(name, {}).items()):
            entry = deployments.get(deployment, {"name": deployment})
            if isinstance(unpinned := entry.get("autoscaling_config"), dict):
                bounds = {"min_replicas": count, "max_replicas": count, "initial_replicas": None}
                deployments[deployment] = {**entry, "autoscaling_config": unpinned | bounds}
            else:  # Unlike a new mapping, a null does not restart the replicas.
                deployments[deployment] = {**entry, "num_replicas": count, "autoscaling_config": None}
        return {**application, "deployments": list(deployments.values())}


def get_user_capacity(config: Manifest) -> float:
    capacity = config.get("target_capacity")
    return capacity if isinstance(capacity, int | float) else 100


def get_applications(config: Manifest) -> dict[str, Manifest]:
    return {_get_application_name(application): application for application in config.get("applications", ())}


def get_deployments(application: Manifest) -> dict[str, Manifest]:
    """Index the deployments of `application` by name. Skip malformed entries, which only Serve validates."""
    entries = application.get("deployments")
    return {
        str(entry.get("name")): entry for entry in (entries if isinstance(entries, list) else ()) if type(entry) is dict
    }


def build_serve_backoff_key(cluster: str) -> str:
    return f"serve/{cluster}"


def decode_applied_config(snapshot: ServiceSnapshot, managed_cluster: ManagedCluster) -> AppliedServeConfig | None:
    secret = snapshot.owned_objects.get((kinds.SECRET, format_config_secret_name(managed_cluster.name)))
    if secret is None:
        return None
    location = f"key {_KEY} of Secret {secret.metadata.name}"
    hint = "Restore its value, or delete the Secret so that serveConfigV2 is sent again."
    return decode_json_record(b64decode(secret.data.get(_KEY, "")), AppliedServeConfig, location, hint)


def is_config_applied(snapshot: ServiceSnapshot, managed_cluster: ManagedCluster, desired: AppliedServeConfig) -> bool:
    recorded, applications = decode_applied_config(snapshot, managed_cluster), managed_cluster.applications
    if recorded is None or applications is None:
        return False
    return recorded.is_equivalent_to(desired) and recorded.is_applied_to(applications)


def is_invalid_config_in_use(snapshot: ServiceSnapshot) -> bool:
    """Return whether a cluster already runs the invalid `serveConfigV2`, because an earlier operator accepted it.

    Sending it again changes nothing, whereas rejecting it would stop all upgrades and repairs of the service.
    """
    if snapshot.record_errors or all(error.path != SERVE_CONFIG_PATH for error in snapshot.validation_errors):
        return False
    try:
        config = snapshot.serve_config
    except YamlError:
        return False
    records = [decode_applied_config(snapshot, cluster) for cluster in (snapshot.active, snapshot.pending) if cluster]
    if any(records):
        return any(record and record.config == config for record in records)
    # KubeRay writes no record, so compare the application names in its status.
    names = get_applications(config).keys()
    return bool(names) and names == snapshot.status.active_service_status.application_statuses.keys()


def was_rejected(snapshot: ServiceSnapshot, managed_cluster: ManagedCluster) -> bool:
    failure = snapshot.failures.get(build_serve_backoff_key(managed_cluster.name))
    return failure is not None and failure.code == HTTPStatus.BAD_REQUEST


def plan_config_update(
    snapshot: ServiceSnapshot, managed_cluster: ManagedCluster, desired: AppliedServeConfig
) -> list[Action]:
    if managed_cluster.applications is None or is_config_applied(snapshot, managed_cluster, desired):
        return []
    recorded = decode_applied_config(snapshot, managed_cluster)
    deploy_action = DeployApplications(
        cluster=managed_cluster.name,
        config=desired.build_request_body(),
        cause=_describe_update(managed_cluster.name, recorded, desired),
        backoff_key=build_serve_backoff_key(managed_cluster.name),
        on_failure="FailedToUpdateServeApplications",
    )
    if recorded and recorded.is_equivalent_to(desired):
        return [deploy_action]
    new_record = replace(desired, previous_deploy_time=_get_deployed_at(desired.config, managed_cluster.applications))
    if recorded:
        is_applied = recorded.is_applied_to(managed_cluster.applications)
        new_record = replace(
            new_record, last_applied_config=recorded.config if is_applied else recorded.last_applied_config
        )
    return [replace(_plan_record_write(snapshot, managed_cluster, new_record), follow_up_actions=(deploy_action,))]


def _get_application_name(application: Manifest) -> str:
    return str(application.get("name", "default"))


def _get_deployed_at(config: Manifest, applications: Mapping[str, ServeApplication]) -> float:
    return max((applications[name].deployed_at for name in get_applications(config) if name in applications), default=0)


def _describe_update(cluster: str, recorded: AppliedServeConfig | None, desired: AppliedServeConfig) -> Cause:
    if recorded and recorded.config == desired.config:
        if recorded.target_capacity != desired.target_capacity:
            message = f"Set the capacity of {cluster} to {int(desired.target_capacity)}%"
            return Cause("UpdatedServeTargetCapacity", message)
        if desired.pinned_replicas and not recorded.pinned_replicas:
            return Cause("UpdatedServeApplications", f"Paused Serve's autoscaler on {cluster} for the rolling upgrade")
        if recorded.pinned_replicas and not desired.pinned_replicas:
            return Cause("UpdatedServeApplications", f"Resumed Serve's autoscaler on {cluster}")
        if recorded.min_replicas and not desired.min_replicas:
            return Cause("UpdatedServeApplications", f"Restored min_replicas on {cluster}")
    if total := sum(count for min_replicas in desired.min_replicas.values() for count in min_replicas.values()):
        return Cause(
            "UpdatedServeApplications", f"Holding {total} autoscaled replicas on {cluster} for the traffic switch"
        )
    return Cause("UpdatedServeApplications", f"Sent the Serve config to {cluster}")


def _plan_record_write(
    snapshot: ServiceSnapshot, managed_cluster: ManagedCluster, applied_config: AppliedServeConfig
) -> Action:
    name = format_config_secret_name(managed_cluster.name)
    data = {_KEY: b64encode(msgspec.json.encode(applied_config)).decode()}
    cause, backoff_key = (
        Cause("RecordedServeConfig", f"Recorded the Serve config in {name}"),
        build_backoff_key(kinds.SECRET, name),
    )
    failure_reason = "FailedToUpdateServeApplications"
    if secret := snapshot.owned_objects.get((kinds.SECRET, name)):
        return patch_object(
            kinds.SECRET,
            secret.metadata,
            {"data": data},
            cause=cause,
            records_event=False,
            backoff_key=backoff_key,
            on_failure=failure_reason,
        )
    manifest = build_service_owned_manifest(snapshot.service, kinds.SECRET, name, data=data)
    return Create(
        kind=kinds.SECRET,
        body=manifest,
        cause=cause,
        records_event=False,
        backoff_key=backoff_key,
        on_failure=failure_reason,
    )
