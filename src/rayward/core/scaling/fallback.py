"""Identifying the launches that take the place of a failing group, so that their work can return to it."""

from collections.abc import Callable, Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from rayward.api import well_known
from rayward.api.policy import Fallback
from rayward.core.scaling.inputs import ScalingInput, WorkerGroup
from rayward.core.scaling.replica import Replica
from rayward.core.scaling.results import Target

# Each costs one more packing of the demand.
_MAX_PREFERRED_GROUPS = 8


class FallbackLaunch(Struct, frozen=True, kw_only=True):
    replica_count: int
    """How many of a group's new replicas would have been launched in one of `preferred_names`."""
    preferred_names: tuple[str, ...]


def is_return_enabled(inputs: ScalingInput) -> bool:
    return (inputs.policy.spec.fallback or Fallback()).return_to_preferred and not inputs.policy.read_error


def list_returnable_replicas(inputs: ScalingInput) -> list[tuple[WorkerGroup, Replica]]:
    """List the joined replicas that a fallback launched, including those that are already draining."""
    sources = [
        (group, replica)
        for group in (inputs.groups if len(inputs.groups) > 1 else ())
        if group.upgrade_size is None
        for replica in group.replicas
        if well_known.FALLBACK_FROM in replica.pods[0].metadata.annotations and replica.joined
    ]
    return sources if sources and is_return_enabled(inputs) else []


def is_pending_replacement(target: Target, replica: Replica) -> bool:
    """Return whether `replica` is a replacement or a probe that has not joined Ray, and that no work waits for."""
    if replica.joined or well_known.REPLACES_GROUP not in replica.pods[0].metadata.annotations:
        return False
    cause = target.retained.get(replica.name)
    return cause is None or cause.reason != "Needed"


def find_fallback_launches(
    launch: Mapping[str, int], failing_names: Sequence[str], pack_with: Callable[[str], Mapping[str, int]]
) -> frozendict[str, FallbackLaunch]:
    """Compare `launch` with `pack_with(name)`, the launch that would result if that failing group were healthy."""
    fallbacks: dict[str, FallbackLaunch] = {}
    for failing_name in failing_names[:_MAX_PREFERRED_GROUPS]:
        preferred_launch = pack_with(failing_name)
        for name, count in launch.items() if preferred_launch.get(failing_name) else ():
            if (replaced_count := count - preferred_launch.get(name, 0)) > 0:
                previous = fallbacks.get(name, FallbackLaunch(replica_count=0, preferred_names=()))
                fallbacks[name] = FallbackLaunch(
                    replica_count=max(previous.replica_count, replaced_count),
                    preferred_names=(*previous.preferred_names, failing_name),
                )
    return frozendict(fallbacks)


def annotate_fallback_launch(target: Target, fallback: FallbackLaunch) -> Target:
    annotations = frozendict(encode_preferred_names(fallback.preferred_names))
    return replace(target, launch_annotations=annotations, annotated_count=fallback.replica_count)


def encode_preferred_names(names: Sequence[str]) -> dict[str, str]:
    return {well_known.FALLBACK_FROM: ",".join(names)} if names else {}


def list_preferred_names(replica: Replica) -> list[str]:
    """List the groups in whose place `replica` was launched."""
    return replica.pods[0].metadata.annotations.get(well_known.FALLBACK_FROM, "").split(",")
