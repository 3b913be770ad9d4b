"""Replays each variant, and lists what its result depends on."""

from collections.abc import Sequence
from typing import Any

from msgspec.structs import asdict

from rayward.core.formatting import format_count, format_list
from rayward.core.policy import get_effective_policy
from rayward.simulator.replay.autoscaler import replay_workload
from rayward.simulator.replay.result import ReplayResult
from rayward.simulator.replay.variants import Variant

_MODEL_NOTE = (
    "The costs are the workers', from scheduling to deletion, without the head. Nodes are always available, and no "
    "quota applies."
)


class VariantResult(ReplayResult, frozen=True, kw_only=True):
    name: str
    settings: dict[str, Any]
    startup_seconds: dict[str, float]
    """By group name, the start-up time of the pod model."""
    notes: list[str]


def replay_variant(variant: Variant, source_notes: Sequence[str]) -> VariantResult:
    """Replay `variant`. `source_notes` state what its trace and its cluster cannot tell."""
    workload, spec = variant.workload, variant.manifest["spec"]
    result = replay_workload(workload, variant.manifest, [variant.policy])
    group_names = [group["groupName"] for group in spec.get("workerGroupSpecs", ())]
    policy = get_effective_policy({}, [variant.policy])
    notes = [*source_notes, _MODEL_NOTE]
    if assumed := [name for name in group_names if name not in workload.group_startup_seconds]:
        notes.append(
            f"Pods are assumed to start in {workload.startup_seconds:g} s ({format_list(assumed)}). "
            "Change that with --set startupSeconds=N."
        )
    if unpriced := [name for name in group_names if policy.get_group_policy(name).price_per_hour is None]:
        notes.append(
            f"Prices are estimated from pods' requests ({format_list(unpriced)}). "
            "Set groups[].pricePerHour in a RayPolicy."
        )
    if policy.spec.node_prices:
        notes.append("nodePrices are not applied, because the replay has no Kubernetes nodes.")
    if policy.spec.scale_down and any(rule.policy == "Plugin" for rule in policy.spec.scale_down.order):
        notes.append("Victim plug-ins are not run.")
    if not spec.get("enableInTreeAutoscaling"):
        notes.append("The cluster has a fixed size. Try --set enableInTreeAutoscaling=false,true.")
    if result.unfinished_tasks:
        notes.append(
            f"{format_count(result.unfinished_tasks, 'task')} never ran ({variant.name}), and the waits omit them: "
            "no group has their resources, or its maximum or a limit allows no worker."
        )
    startup_seconds = {name: workload.group_startup_seconds.get(name, workload.startup_seconds) for name in group_names}
    return VariantResult(
        **asdict(result), name=variant.name, settings=variant.settings, startup_seconds=startup_seconds, notes=notes
    )
