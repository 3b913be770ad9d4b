"""The two fields that Rayward adds to a RayCluster's status. Every list in them is bounded."""

from datetime import datetime
from typing import Annotated

from msgspec import Meta

from rayward.api.meta import ApiModel


class RetainedWorker(ApiModel, frozen=True, kw_only=True):
    pod: Annotated[str, Meta(description="The worker's pod; the first host of a multi-host replica.")]
    reason: Annotated[str, Meta(description="A machine-readable reason that the worker is retained.")]
    message: Annotated[str, Meta(description="Why the worker is retained.")]


class GroupBackoff(ApiModel, frozen=True, kw_only=True):
    reason: Annotated[str, Meta(description="A machine-readable reason that the group failed to provision workers.")]
    message: Annotated[str, Meta(description="The message from Kubernetes.")]
    until: Annotated[datetime, Meta(description="When the backoff expires.")]
    count: Annotated[int, Meta(description="The number of consecutive provisioning failures.")]


class WorkerGroupStatus(ApiModel, frozen=True, kw_only=True):
    name: Annotated[str, Meta(description="The group's groupName.")]
    desired: Annotated[int, Meta(description="The desired number of pods.")] = 0
    starting: Annotated[int, Meta(description="Pods that are not ready yet.")] = 0
    ready: Annotated[int, Meta(description="Pods that are ready.")] = 0
    draining: Annotated[int, Meta(description="Pods that are finishing their work before removal.")] = 0
    terminating: Annotated[int, Meta(description="Pods that were deleted and still exist.")] = 0
    outdated: Annotated[int, Meta(description="Pods created from an earlier template.")] = 0
    price_per_hour: Annotated[float, Meta(description="The total hourly price of the group's pods.")] = 0.0
    used: Annotated[dict[str, str], Meta(description="Ray resources in use, as used/total.")] = {}
    kept: Annotated[dict[str, int], Meta(description="The number of retained replicas by reason.")] = {}
    next_to_go: Annotated[
        tuple[RetainedWorker, ...], Meta(description="The first workers in the order that they would be removed.")
    ] = ()
    message: Annotated[str, Meta(description="Why the group is not at its desired size. Empty if it is.")] = ""
    return_message: Annotated[
        str, Meta(description="The state of the return of replicas that run in place of a preferred group.")
    ] = ""
    unavailable: Annotated[
        GroupBackoff | None, Meta(description="Set while the group is backed off and other groups are preferred.")
    ] = None


class RegisteredShape(ApiModel, frozen=True, kw_only=True):
    group: Annotated[str, Meta(description="The group's groupName.")]
    template_hash: Annotated[str, Meta(description="The template to which the record applies.")]
    pod: Annotated[str, Meta(description="The worker that registered these values.")]
    created_at: Annotated[datetime, Meta(description="When that worker was created.")]
    resources: Annotated[
        dict[str, float], Meta(description="The Ray resources that differ from the spec. 0 for an absent one.")
    ] = {}
    labels: Annotated[dict[str, str], Meta(description="The Ray labels that differ from the spec.")] = {}
    missing_labels: Annotated[tuple[str, ...], Meta(description="The expected labels that were absent.")] = ()
    varying_labels: Annotated[tuple[str, ...], Meta(description="The labels that differed between workers.")] = ()


class TunedIdleTimeout(ApiModel, frozen=True, kw_only=True):
    group: Annotated[str, Meta(description="The group's groupName.")]
    seconds: Annotated[int, Meta(description="The idle timeout in force.")]
    message: Annotated[str, Meta(description="Why it has that value.")]
    startup_seconds: Annotated[tuple[int, ...], Meta(description="The latest start-up times of its workers.")] = ()
    gap_counts: Annotated[
        tuple[int, ...], Meta(description="A histogram of the recent gaps in its demand, shortest first.")
    ] = ()


class UnmetDemand(ApiModel, frozen=True, kw_only=True):
    request: Annotated[str, Meta(description="The resource request of each pending task, actor or placement group.")]
    count: Annotated[int, Meta(description="The number of pending requests.")]
    reason: Annotated[str, Meta(description="A machine-readable reason that no worker is launched.")]
    message: Annotated[str, Meta(description="Why no worker is launched, and what to change.")]


class ScalingDecision(ApiModel, frozen=True, kw_only=True):
    time: Annotated[datetime, Meta(description="When the decision was made.")]
    reason: Annotated[str, Meta(description="The reason of its event.")]
    message: Annotated[str, Meta(description="What was done, and why.")]
    waiting: Annotated[int, Meta(description="Tasks, actors and placement groups that were pending at that time.")] = 0
    workers: Annotated[int, Meta(description="The desired number of worker pods after the decision.")] = 0


class PodNameGeneration(ApiModel, frozen=True, kw_only=True):
    generation: Annotated[int, Meta(description="Incremented when a pod fails or is deleted.")] = 0
    pod_count: Annotated[int, Meta(description="Pods that have neither failed nor been deleted.")] = 0


class AutoscalerStatus(ApiModel, frozen=True, kw_only=True):
    mode: Annotated[str, Meta(description="BuiltIn, Sidecar or Off.")]
    message: Annotated[str, Meta(description="Why Ray's sidecar runs, if it does.")] = ""
    policies: Annotated[tuple[str, ...], Meta(description="The RayPolicies that apply, highest precedence first.")] = ()
    waiting: Annotated[
        int, Meta(description="Tasks, actors, placement groups and request_resources bundles that wait.")
    ] = 0
    unmet: Annotated[
        tuple[UnmetDemand, ...], Meta(description="The largest demands that no worker will be launched for.")
    ] = ()
    shapes: Annotated[
        tuple[RegisteredShape, ...], Meta(description="What each group's workers registered with Ray, unlike its spec.")
    ] = ()
    idle_timeouts: Annotated[
        tuple[TunedIdleTimeout, ...], Meta(description="The groups' idle timeouts, if a RayPolicy makes them Adaptive.")
    ] = ()
    decisions: Annotated[tuple[ScalingDecision, ...], Meta(description="The latest decisions, oldest first.")] = ()
    pod_names: Annotated[
        dict[str, PodNameGeneration],
        Meta(description="By node type, what new pods' names derive from, so that two leaders cannot create both."),
    ] = {}
    no_driver_since: Annotated[
        datetime | None,
        Meta(description="Since when no driver, job or Serve application has run, under idleTerminationOptions."),
    ] = None
    responding_head: Annotated[
        str,
        Meta(description="The head's pod UID and restart count, once Ray has responded."),
    ] = ""
