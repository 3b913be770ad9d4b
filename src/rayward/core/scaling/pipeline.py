"""The scaling stages in order. Each takes immutable values and returns new ones."""

from msgspec import Struct
from msgspec.structs import replace

from rayward.api.scaling_status import GroupBackoff, RegisteredShape
from rayward.core.builders.context import BuildContext
from rayward.core.packing.types import PackingResult
from rayward.core.plan import Cause
from rayward.core.quota.types import QuotaClaim
from rayward.core.scaling.disruption import plan_disruption
from rayward.core.scaling.idle_history import IdleHistory
from rayward.core.scaling.idle_timeout import update_idle_histories
from rayward.core.scaling.inputs import ScalingInput
from rayward.core.scaling.launch import (
    HostSlot,
    build_admission_query,
    build_creations,
    collect_name_suffixes,
    plan_launch,
    track_host_creations,
)
from rayward.core.scaling.lifecycle import plan_lifecycle, plan_pod_annotations
from rayward.core.scaling.limits import compute_remaining_limits
from rayward.core.scaling.quota_claim import build_claim, pack_blocked_demand
from rayward.core.scaling.quota_release import plan_preemption
from rayward.core.scaling.results import Effect, Effects, GroupDecision, Target, merge_effects
from rayward.core.scaling.targets import compute_targets
from rayward.core.scaling.usage import AdmissionQuery

# Bounds the memory of a plan and the time until the next snapshot. The next reconcile follows immediately.
_MAX_CREATIONS_PER_RECONCILE = 512


class ScalingResult(Struct, frozen=True, kw_only=True):
    decisions: tuple[GroupDecision, ...]
    packing: PackingResult | None
    """The packing of Ray's demand, or None if the demand is unknown."""
    backoffs: frozendict[str, GroupBackoff]
    """Backoffs by group name, including those that this reconcile set."""
    idle_histories: frozendict[str, IdleHistory]
    admission_queries: tuple[AdmissionQuery, ...]
    quota_claim: QuotaClaim | None = None
    effects: Effects

    @property
    def targets(self) -> list[Target]:
        return [decision.target for decision in self.decisions]

    @property
    def shapes(self) -> frozendict[str, RegisteredShape]:
        return frozendict({shape.group: shape for target in self.targets if (shape := target.group.registered_shape)})


def decide_scaling(inputs: ScalingInput, context: BuildContext, *, can_create: bool) -> ScalingResult:
    """Run the lifecycle, target, disruption and launch stages. Without `can_create`, the last is skipped."""
    lifecycles = [plan_lifecycle(inputs, group) for group in inputs.groups]
    sizing = compute_targets(inputs, [selection for selection, _ in lifecycles])
    effects: list[Effect] = [*(lifecycle_effects for _, lifecycle_effects in lifecycles), sizing.effects]
    # The limits and the batch size are shared: each group's launch passes the remainder to the next.
    limits = compute_remaining_limits(inputs, sizing.targets, only_granted=True)
    max_pods = _MAX_CREATIONS_PER_RECONCILE
    decisions, launches, admission_queries, name_source = [], [], [], context.get_name_source("worker")
    disruptions = []
    for sized_target in sizing.targets:
        target, preemption_effects = plan_preemption(inputs, sized_target)
        disruptions.append(disruption := plan_disruption(inputs, target))
        effects += (preemption_effects, disruption.effects)
        target, rollout_status = disruption.target, disruption.rollout_status
        slots: tuple[HostSlot, ...] = ()
        if can_create:
            launch = plan_launch(inputs, disruption, limits, max_pods, name_source)
            effects.append(launch.effects)
            if launch.needs_admission_sample:
                admission_queries.append(build_admission_query(context, target.launch_group))
            if launch.awaits_quota and disruption.surge > 0:
                rollout_status += "; its surge waits for unused capacity in a RayQuota"
            slots, limits, max_pods = launch.slots, launch.remaining_limits, max_pods - len(launch.slots)
            target = replace(target, selection=replace(target.selection, blocker=launch.blocker))
        elif inputs.quota and (cause := inputs.quota.blocker):
            blocker = Cause(cause.reason, "it waits until a RayQuota admits the head")
            target = replace(target, selection=replace(target.selection, blocker=blocker))
        effects.append(plan_pod_annotations(inputs, target))
        decision = GroupDecision(target=target, rollout_status=rollout_status, created_pod_count=len(slots))
        decisions.append(decision)
        if slots:
            launches.append((decision, slots))
            effects += track_host_creations(inputs, slots)
    if launches:
        pod_suffixes = collect_name_suffixes([pod.name for pod in context.pods])
        for decision, slots in launches:
            effects += build_creations(inputs, context, decision, slots, pod_suffixes)
    quota_claim = None
    if inputs.quota:
        blocked = pack_blocked_demand(inputs, sizing.targets, sizing.packing)
        quota_claim = build_claim(inputs, disruptions, blocked, can_create=can_create)
    return ScalingResult(
        decisions=tuple(decisions),
        packing=sizing.packing,
        backoffs=sizing.backoffs,
        idle_histories=update_idle_histories(inputs, (decision.target for decision in decisions)),
        admission_queries=tuple(admission_queries),
        quota_claim=quota_claim,
        effects=merge_effects(effects),
    )
