"""The values that the scaling stages return and pass to each other."""

from collections.abc import Iterable, Sequence

from msgspec import Struct
from msgspec.structs import replace

from rayward.core.plan import Action, Cause
from rayward.core.scaling.idle_history import IdleHistory
from rayward.core.scaling.inputs import WorkerGroup
from rayward.core.scaling.ranking import RankingQuery
from rayward.core.scaling.replica import Replica
from rayward.core.timers import TimerCheck


class Effects(Struct, frozen=True, kw_only=True):
    """Everything that a stage requests in addition to its own result."""

    actions: tuple[Action, ...] = ()
    requeue_at: float | None = None
    timers: frozendict[str, float] = frozendict()
    """Start times of the timers that were checked."""
    queries: tuple[RankingQuery, ...] = ()
    needs_ray_state: bool = False
    """Whether the head must be polled at the active rate."""
    needs_actors: bool = False


type Effect = Effects | TimerCheck | Action | RankingQuery

NO_EFFECTS = Effects()
POLL_RAY = Effects(needs_ray_state=True)


def merge_effects(effects: Iterable[Effect]) -> Effects:
    """Merge `effects`, preserving the order of actions. Call it once per stage: merging pairwise is quadratic."""
    actions: list[Action] = []
    requeue_times: list[float] = []
    timers: dict[str, float] = {}
    queries: list[RankingQuery] = []
    needs_ray_state = needs_actors = False
    for effect in effects:
        if effect is NO_EFFECTS:
            continue
        if isinstance(effect, TimerCheck):
            if effect.requeue_at is not None:
                requeue_times.append(effect.requeue_at)
            if effect.key:
                timers[effect.key] = effect.started_at
        elif isinstance(effect, Effects):
            actions += effect.actions
            queries += effect.queries
            if effect.requeue_at is not None:
                requeue_times.append(effect.requeue_at)
            if effect.timers:
                timers |= effect.timers
            needs_ray_state |= effect.needs_ray_state
            needs_actors |= effect.needs_actors
        elif isinstance(effect, RankingQuery):
            queries.append(effect)
        else:
            actions.append(effect)
    if not (actions or requeue_times or timers or queries or needs_ray_state or needs_actors):
        return NO_EFFECTS
    return Effects(
        actions=tuple(actions),
        requeue_at=min(requeue_times) if requeue_times else None,
        timers=frozendict(timers),
        queries=tuple(queries),
        needs_ray_state=needs_ray_state,
        needs_actors=needs_actors,
    )


class Removal(Struct, frozen=True, kw_only=True):
    """Replicas that stop counting towards their group's size, and the effects that remove them."""

    replicas: tuple[Replica, ...] = ()
    effects: Effects = NO_EFFECTS


NO_REMOVAL = Removal()


class Selection(Struct, frozen=True, kw_only=True):
    """A partition of a group's replicas."""

    active: tuple[Replica, ...]
    """The replicas that count towards the group's size."""
    removed: tuple[Replica, ...] = ()
    """The replicas that are draining, terminating, or waiting for replacement."""
    removal_actions: tuple[Action, ...] = ()
    """This reconcile's actions on `removed`. The launch stage reuses the replica indexes that they free."""
    blocker: Cause | None = None
    """The reason that the group's missing pods cannot be created."""
    crash_counts: frozendict[str, int] = frozendict()
    """The consecutive early crashes of each ended replica, by `WorkerGroup.format_crash_key`."""
    backed_off_count: int = 0
    """How many of `removed` have crashed and are not replaced until their backoff expires."""
    crash_cause: Cause | None = None
    """Describes one of the backed-off replicas."""


def apply_removals(selection: Selection, removals: Sequence[Removal]) -> Selection:
    """Return `selection` with the replicas of `removals` moved from `active` to `removed`."""
    removed = [replica for removal in removals for replica in removal.replicas]
    if not removed:
        return selection
    removed_names = {replica.name for replica in removed}
    actions = [action for removal in removals for action in removal.effects.actions]
    return replace(
        selection,
        active=tuple(replica for replica in selection.active if replica.name not in removed_names),
        removed=(*selection.removed, *removed),
        removal_actions=(*selection.removal_actions, *actions),
    )


class Target(Struct, frozen=True, kw_only=True):
    """The desired size of a group."""

    group: WorkerGroup
    """The group. Under the built-in autoscaler, its template is corrected by what its workers registered."""
    selection: Selection
    replicas: int
    cancellable_count: int = 0
    """How many of the replicas still to be created may be cancelled when the demand disappears."""
    launch_reason: str = ""
    retained: frozendict[str, Cause] = frozendict()
    """By replica name, why a replica is exempt from the idle timeout."""
    idle_history: IdleHistory | None = None
    """The group's history with this reconcile's demand, if its idle timeout is tuned."""
    can_roll_out: bool = True
    pending_spare_count: int = 0
    """How many of the replicas still to be created are spares."""
    missing_spare_count: int = 0
    """The spares that the limits reject."""
    reclaimable_count: int = 0
    """The idle replicas that a quota may reclaim."""
    preemptible_count: int = 0
    pending_replacement_count: int = 0
    """How many of the replicas still to be created will take the work of a fallback group."""
    return_status: str = ""
    launch_annotations: frozendict[str, str] = frozendict()
    annotated_count: int = 0
    """How many of the cancellable replicas get `launch_annotations`, or the size of `enlarged_group`."""
    enlarged_group: WorkerGroup | None = None
    """Set if this reconcile launches only enlarged pods in the group."""
    blocked_enlarged_count: int = 0
    """The enlarged pods that a quota prevents."""

    @property
    def launch_group(self) -> WorkerGroup:
        """The group with the size of the pods that this reconcile creates."""
        return self.enlarged_group or self.group

    @property
    def pending_count(self) -> int:
        """The number of desired replicas that do not exist yet."""
        return max(self.replicas - len(self.selection.active), 0)

    def compute_headroom(self, created_pod_count: int = 0) -> int:
        """Count the replicas that could be created in addition to `pending_count`."""
        pod_headroom = max(self.group.pod_headroom - created_pod_count, 0)
        # The replacement of a backed-off replica takes that replica's share of the maximum.
        creatable_count = max(self.pending_count - self.selection.backed_off_count, 0)
        return max(pod_headroom // self.group.host_count - creatable_count, 0)


class GroupDecision(Struct, frozen=True, kw_only=True):
    """The final result for one group."""

    target: Target
    """The final target, whose selection includes the removals and the blocker of every stage."""
    rollout_status: str
    created_pod_count: int
