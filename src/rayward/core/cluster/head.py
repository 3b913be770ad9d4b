"""Maintaining exactly one head pod."""

from collections.abc import Sequence

from msgspec import Struct

from rayward.api import kinds, well_known
from rayward.api.job_states import SubmissionMode
from rayward.api.meta import ObjectMeta
from rayward.api.pod import Pod
from rayward.core.builders.context import BuildContext
from rayward.core.builders.hashes import OPERATOR_VERSION, compute_spec_hash
from rayward.core.builders.pods import build_head_pod
from rayward.core.cluster.snapshot import ClusterSnapshot
from rayward.core.conditions import is_condition_true
from rayward.core.formatting import format_list
from rayward.core.plan import Action, Cause, Create
from rayward.core.pods.actions import (
    add_creation_annotations,
    build_annotation_patch,
    build_pod_deletion,
    check_crash_backoff,
    get_crash_count,
)
from rayward.core.pods.creation_events import PodCreationCause
from rayward.core.pods.diagnosis import diagnose_pod
from rayward.core.pods.records import encode_requests

HEAD_CREATION_KEY = "create/head"


class HeadPlan(Struct, frozen=True, kw_only=True):
    actions: tuple[Action, ...] = ()
    blocker: Cause | None = None
    """Why there is not exactly one head and none is being created. Workers would have no head to join."""
    crash_count: int = 0
    requeue_at: float | None = None

    @property
    def creates_head(self) -> bool:
        return any(isinstance(action, Create) for action in self.actions)


def plan_head(snapshot: ClusterSnapshot, context: BuildContext) -> HeadPlan:
    cluster, head = snapshot.cluster, context.head
    heads = [pod for pod in (*snapshot.pods, *snapshot.unowned_pods) if pod.head]
    live_heads = [pod for pod in heads if not pod.terminating]
    if len(live_heads) > 1:
        return _plan_duplicate_removal(snapshot, head, live_heads)
    if head and head.ended:
        backoff, crash_count = check_crash_backoff(head, snapshot.now)
        if not backoff.expired:
            return HeadPlan(
                actions=_plan_hash_update(head, context), crash_count=crash_count, requeue_at=backoff.requeue_at
            )
        cause = Cause("DeletedHeadPod", f"Deleted head pod {head.name}, which {diagnose_pod(head).clause}")
        blocker = Cause("HeadPodNotFound", "The head has terminated and is being replaced")
        return HeadPlan(actions=(build_pod_deletion(head, cause),), blocker=blocker, crash_count=crash_count)
    if head:
        return HeadPlan(actions=_plan_hash_update(head, context))
    if heads:
        return HeadPlan(blocker=Cause("HeadPodNotFound", _describe_conflict(heads[0])))
    if _may_resubmit_job(cluster.metadata):
        return HeadPlan(blocker=Cause("HeadPodNotFound", "A new head would submit its RayJob's job again"))
    restart_disabled = cluster.metadata.annotations.get(well_known.NO_HEAD_RESTART, "").lower() == "true"
    if restart_disabled and is_condition_true(cluster.status.conditions, "RayClusterProvisioned"):
        return HeadPlan(
            blocker=Cause("HeadPodNotFound", f"The head pod no longer exists, and {well_known.NO_HEAD_RESTART} is set")
        )
    crash_count = get_crash_count(snapshot.reconcile_state.crashes, well_known.HEAD_GROUP, snapshot.now)
    body = add_creation_annotations(
        build_head_pod(context, snapshot.failures.get(HEAD_CREATION_KEY)),
        crash_count,
        encode_requests(snapshot.spec_analysis.head.requests),
    )
    cause = PodCreationCause("CreatedHeadPod", f"Created head pod {body['metadata']['name']}")
    creation = Create(
        kind=kinds.POD, body=body, cause=cause, backoff_key=HEAD_CREATION_KEY, on_failure="FailedToCreateHeadPod"
    )
    return HeadPlan(actions=(creation,))


def should_recreate_pods(context: BuildContext) -> bool:
    head = context.head
    if head is None or not _has_recreate_strategy(context) or not _has_comparable_hash(head):
        return False
    return head.metadata.annotations[well_known.RECREATE_HASH] != compute_spec_hash(context.cluster.spec)


def _plan_duplicate_removal(snapshot: ClusterSnapshot, head: Pod | None, live_heads: Sequence[Pod]) -> HeadPlan:
    """Delete the owned heads other than `head`. A creation that is applied after a change of leader can add one."""
    prefix = f"Pods {format_list(sorted(pod.name for pod in live_heads))} are all heads"
    duplicates = [pod for pod in snapshot.pods if pod.head and not pod.terminating and pod is not head]
    if head is None or not duplicates:
        return HeadPlan(blocker=Cause("MultipleHeadPods", f"{prefix}; delete those that the cluster does not own"))
    names = format_list(sorted(pod.name for pod in duplicates))
    cause = Cause("DeletedHeadPod", f"Deleted duplicate head pod {names}; {head.name} remains the head", warning=True)
    return HeadPlan(
        # The precondition fails if the pod has started since it was observed, which could change the choice.
        actions=tuple(build_pod_deletion(pod, cause, only_if_unchanged=True) for pod in duplicates),
        blocker=Cause("MultipleHeadPods", f"{prefix}; all but {head.name} are being deleted"),
    )


def _may_resubmit_job(cluster: ObjectMeta) -> bool:
    """Return whether the head has a submitter sidecar, and `cluster` was restored or has lost its RayJob."""
    is_sidecar = cluster.labels.get(well_known.SUBMISSION_MODE) == SubmissionMode.SIDECAR
    return is_sidecar and (cluster.controller is None or well_known.NO_NEW_HEAD in cluster.annotations)


def _has_recreate_strategy(context: BuildContext) -> bool:
    strategy = context.cluster.spec.upgrade_strategy
    return strategy is not None and strategy.type == "Recreate"


def _has_comparable_hash(head: Pod) -> bool:
    annotations = head.metadata.annotations
    return annotations.get(well_known.OPERATOR_VERSION) == OPERATOR_VERSION and well_known.RECREATE_HASH in annotations


def _plan_hash_update(head: Pod, context: BuildContext) -> tuple[Action, ...]:
    """Record the current spec on an adopted head: another operator's hash is not comparable with Rayward's."""
    if not _has_recreate_strategy(context) or _has_comparable_hash(head):
        return ()
    annotations = {
        well_known.OPERATOR_VERSION: OPERATOR_VERSION,
        well_known.RECREATE_HASH: compute_spec_hash(context.cluster.spec),
    }
    return (build_annotation_patch(head, annotations, Cause("UpdatedHeadPod", "Recorded the spec that the head runs")),)


def _describe_conflict(head: Pod) -> str:
    if head.terminating:
        return f"The new head waits for pod {head.name} to finish terminating, as a cluster has only one head"
    return f"Head pod {head.name} has this cluster's label but does not belong to it; delete that pod"
