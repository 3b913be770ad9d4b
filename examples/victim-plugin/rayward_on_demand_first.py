"""Remove on-demand workers before the cheaper spot workers, unless they hold state that would be lost."""

from collections.abc import Sequence

from rayward.core.scaling.ranking import Candidate

SPOT_LABELS = {
    "karpenter.sh/capacity-type": "spot",
    "eks.amazonaws.com/capacityType": "SPOT",
    "cloud.google.com/gke-spot": "true",
    "kubernetes.azure.com/scalesetpriority": "spot",
}


def rank_candidates(candidates: Sequence[Candidate]) -> list[Candidate]:
    """Return the stateless on-demand `candidates`, longest idle first. The rest follow in the default order."""
    expendable = [candidate for candidate in candidates if not is_on_spot(candidate) and not has_state(candidate)]
    return sorted(expendable, key=lambda candidate: (candidate.has_tasks, -(candidate.idle_seconds or 0)))


def is_on_spot(candidate: Candidate) -> bool:
    return any(candidate.node_labels.get(key) == value for key, value in SPOT_LABELS.items())


def has_state(candidate: Candidate) -> bool:
    actors = candidate.restartable_actors + candidate.unrestartable_actors
    return bool(actors or candidate.placement_groups or candidate.object_bytes or candidate.has_driver)
