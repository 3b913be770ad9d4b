"""Distinguishing a group that cannot provision replicas from a slow one, and backing off from the former."""

from collections.abc import Iterable

from rayward.api.meta import to_timestamp
from rayward.api.pod import Pod
from rayward.api.policy import Fallback
from rayward.api.scaling_status import GroupBackoff
from rayward.core.backoff import compute_backoff_seconds
from rayward.core.formatting import truncate_text
from rayward.core.plan import Cause
from rayward.core.pods.diagnosis import diagnose_pod
from rayward.core.scaling.inputs import ScalingInput, WorkerGroup
from rayward.core.scaling.results import NO_EFFECTS, Effects, Selection, Target, merge_effects
from rayward.core.timers import TimerCheck, check_deadline, check_timer

_INITIAL_BACKOFF_SECONDS, _MAX_BACKOFF_SECONDS = 60, 900
_POD_PHASES = ("gated", "unscheduled", "starting", "failing")

type StalledReplicas = frozendict[str, Cause]
"""By replica name, why a replica is no longer expected to join Ray."""


def find_creation_blocker(inputs: ScalingInput, group: WorkerGroup, selection: Selection) -> Cause | None:
    """Return why the group's new pods are rejected, or are not attempted."""
    failure = inputs.find_creation_failure(group)
    if failure is None or failure.code == 0:  # An unreachable API server affects all groups equally.
        return selection.blocker
    # The API server reports an exceeded quota as Forbidden, with no reason code of its own.
    reason = "QuotaExceeded" if "exceeded quota" in failure.message else "FailedCreateWorkerPod"
    return Cause(reason, f"its pods are rejected: {truncate_text(failure.message, 500)}")


def find_stalled_replicas(inputs: ScalingInput, targets: Iterable[Target]) -> tuple[StalledReplicas, Effects]:
    """Find the active replicas that cannot be completed, or that have a pod that did not join Ray in time."""
    timeouts = inputs.policy.spec.fallback or Fallback()
    stalled, checks = {}, []
    for target in targets:
        blocker = find_creation_blocker(inputs, target.group, target.selection)
        for replica in target.selection.active:
            if blocker and not target.group.is_complete(replica):
                stalled[replica.name] = blocker
                continue
            for pod in replica.unjoined_pods:
                cause, effects = _check_pod_stalled(inputs, pod, timeouts)
                checks.append(effects)
                if cause:
                    stalled[replica.name] = cause
                    break
    return frozendict(stalled), merge_effects(checks)


def check_backoff(now: float, backoff: GroupBackoff | None) -> tuple[bool, Effects]:
    """Check whether `backoff` is in force, and request a requeue at its end."""
    if backoff is None or backoff.until.timestamp() <= now:
        return False, NO_EFFECTS
    return True, Effects(requeue_at=backoff.until.timestamp())


def plan_backoff(now: float, previous: GroupBackoff | None, cause: Cause) -> tuple[GroupBackoff, Effects]:
    """Return `previous` if it is in force, and otherwise the next, exponentially longer backoff."""
    in_force, effects = check_backoff(now, previous)
    if previous and in_force:
        return previous, effects
    count = previous.count + 1 if previous else 1
    seconds = compute_backoff_seconds(count, _INITIAL_BACKOFF_SECONDS, _MAX_BACKOFF_SECONDS)
    backoff = GroupBackoff(reason=cause.reason, message=cause.message, until=to_timestamp(now + seconds), count=count)
    return backoff, NO_EFFECTS


def compute_backoff_start(backoff: GroupBackoff) -> float:
    """Compute the time of the failure that caused `backoff`."""
    seconds = compute_backoff_seconds(backoff.count, _INITIAL_BACKOFF_SECONDS, _MAX_BACKOFF_SECONDS)
    return backoff.until.timestamp() - seconds


def prune_backoffs(inputs: ScalingInput, targets: Iterable[Target]) -> tuple[frozendict[str, GroupBackoff], Effects]:
    """Clear a backoff when its group has recovered, or `_MAX_BACKOFF_SECONDS` after `until`."""
    if not inputs.backoffs:
        return inputs.backoffs, NO_EFFECTS
    targets_by_group = {target.group.name: target for target in targets}
    backoffs, checks = {}, []
    for name, backoff in inputs.backoffs.items():
        until, target = backoff.until.timestamp(), targets_by_group.get(name)
        if target is None or _has_recovered(target, until):
            continue
        checks.append(check := check_deadline(inputs.now, until + _MAX_BACKOFF_SECONDS))
        if not check.expired:
            backoffs[name] = backoff
    return frozendict(backoffs), merge_effects(checks)


def _has_recovered(target: Target, until: float) -> bool:
    """Return whether a replica created after `until` has joined Ray, or as many as the group may have."""
    joined = [replica for replica in target.selection.active if replica.joined]
    return 0 < target.group.max_replicas <= len(joined) or any(replica.created_at >= until for replica in joined)


def _check_pod_stalled(inputs: ScalingInput, pod: Pod, timeouts: Fallback) -> tuple[Cause | None, Effects]:
    """Check whether the unjoined `pod` has been in its current phase for longer than that phase's timeout."""
    diagnosis, hints = diagnose_pod(pod), inputs.node_hints
    # Creation times are truncated to seconds.
    started_at = max(pod.metadata.created_at + 1, pod.scheduled_at)
    timeout, checks = timeouts.unschedulable_seconds, []
    if pod.gated:
        phase = "gated"
    elif not diagnosis.stalled:
        phase, timeout = "starting", timeouts.starting_seconds
    elif pod.node or not pod.unscheduled:
        phase = "failing"
    else:
        phase = "unscheduled"
        if transition_time := pod.unscheduled.last_transition_time:
            started_at = max(started_at, transition_time.timestamp())
        if pod.nominated or pod.metadata.uid in hints.awaiting_uids:
            timeout = timeouts.starting_seconds
        elif (failed_at := hints.failed_at.get(pod.group)) is not None:
            # A node autoscaler that has failed may try another kind of node. The event's time advances as it repeats.
            checks.append(_check_timer_since(inputs, f"no-node/{pod.group}", min(failed_at, inputs.now), timeout))
    # A pod does not record when its gate was removed or a container first failed, so observed changes take precedence.
    if any(f"{other}/{pod.name}" in inputs.timers for other in _POD_PHASES if other != phase):
        started_at = inputs.now
    checks.append(_check_timer_since(inputs, f"{phase}/{pod.name}", started_at, timeout))
    if phase == "starting" and pod.ray_started_at:
        checks.append(check_deadline(inputs.now, pod.ray_started_at + timeout))
    effects = merge_effects(checks)
    if not all(check.expired for check in checks):
        return None, effects
    if diagnosis.stalled:
        return Cause(diagnosis.reason, f"pod {pod.name} {diagnosis.clause}"), effects
    return Cause("NotJoined", f"pod {pod.name} has not joined Ray after {timeout} s"), effects


def _check_timer_since(inputs: ScalingInput, key: str, started_at: float, seconds: float) -> TimerCheck:
    """Check the timer `key`, which starts at `started_at` unless it is already running."""
    return check_timer(inputs.now, {key: inputs.timers.get(key, started_at)}, key, seconds)
