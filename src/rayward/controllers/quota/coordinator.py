"""Runs the quota decisions, and guards each pod creation with their grants."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress

from msgspec.structs import replace

from rayward.api import kinds, well_known
from rayward.api.meta import KubeObject, NamespacedName
from rayward.api.quota import RayQuota
from rayward.controllers.context import ReconcilerContext
from rayward.controllers.quota.catalog import QuotaCatalog
from rayward.controllers.quota.clusters import ClusterController
from rayward.controllers.quota.members import MemberTracker
from rayward.controllers.quota.status_writer import QuotaStatusWriter
from rayward.controllers.writer import StaleCacheError
from rayward.core.plan import Action, Cause, Create, find_earliest
from rayward.core.pods.sizes import format_size_key
from rayward.core.quota.budget import get_budget_status
from rayward.core.quota.creations import get_name_suffix
from rayward.core.quota.selection import list_gpu_types, select_teams
from rayward.core.quota.status import StatusInput
from rayward.core.quota.tracker import QuotaTracker
from rayward.core.quota.types import BUDGET_EXHAUSTED, NO_CLAIM, QUOTA_UNAVAILABLE, QuotaAllocation, QuotaClaim
from rayward.kube.informer import Informer
from rayward.sdk.kube.errors import KubeError

# After a start or an edit of a quota, it grants nothing until its clusters have claimed, or for this long.
_CLAIM_TIMEOUT_SECONDS = 5
_COOLDOWN_PER_CPU_SECOND, _MAX_COOLDOWN_SECONDS = 3, 0.2
_NAMESPACE_RETRY_SECONDS = 1
_NAMESPACES_PENDING = Cause(QUOTA_UNAVAILABLE, "the namespaces that RayQuotas select are still being listed")


class QuotaCoordinator:
    def __init__(
        self,
        context: ReconcilerContext,
        quotas: Informer[RayQuota],
        clusters: ClusterController,
        on_budget_change: Callable[[], None],
    ) -> None:
        self._context, self._cache = context, context.cache
        self._informer, self._clusters, self._on_budget_change = quotas, clusters, on_budget_change
        self._tracker = QuotaTracker()
        self._wakeup, self._decided = asyncio.Event(), asyncio.Event()
        self._catalog = QuotaCatalog(context, quotas, self._invalidate_quotas)
        self._members = MemberTracker(context, self._catalog, self._tracker, clusters, self._wakeup.set)
        self._writers: dict[str, QuotaStatusWriter] = {}
        """By the UID of each quota of the catalog."""
        self._revisions: set[tuple[str, int]] = set()
        self._are_quotas_stale = True
        self._claim_deadlines: dict[str, float] = {}
        """By name, until when each quota waits for the claims of its members."""
        self._tasks = asyncio.TaskGroup()
        self._catalog.namespaces.on_change(self._on_namespace_change)

    async def run(self) -> None:
        async with self._tasks:
            self._tasks.create_task(self._members.run())
            await self._members.pods.synced.wait()  # Nothing is granted until the catalog has listed the namespaces.
            self._tasks.create_task(self._catalog.run())
            await self._wait_for_namespaces()
            while True:
                self._wakeup.clear()
                started = time.process_time()
                requeue_at = self._run_decision()
                await asyncio.sleep(
                    min((time.process_time() - started) * _COOLDOWN_PER_CPU_SECOND, _MAX_COOLDOWN_SECONDS)
                )
                with suppress(TimeoutError):
                    async with asyncio.timeout(None if requeue_at is None else max(requeue_at - time.time(), 0)):
                        await self._wakeup.wait()

    def handle_quota_change(self, old: RayQuota | None, new: RayQuota | None) -> None:
        if old and new and _get_revision(old) == _get_revision(new):
            if writer := self._writers.get(new.metadata.uid):
                writer.request_write()
        else:
            self._invalidate_quotas()

    def start_claim(self, key: NamespacedName) -> QuotaAllocation | None:
        if closed := self._catalog.check_namespace(key[0]):
            return closed
        if self._are_quotas_stale:
            self._refresh_tracker()
        if self._catalog.quotas:
            self._members.refresh_member(key, time.time())
            self._tracker.start_claim(key)
            if self._tracker.is_outdated:
                self._wakeup.set()
        return self._get_allocation(key)

    async def submit_claim(
        self, key: NamespacedName, claim: QuotaClaim | None, allocation: QuotaAllocation
    ) -> QuotaAllocation | None:
        if not allocation.quota_names:
            return allocation
        if allocation.gpu_types == self._tracker.gpu_types:  # Otherwise its amounts lack a type.
            self._tracker.submit_claim(key, claim or NO_CLAIM)
            if not (claim and claim.awaits_ray_state):
                self._members.unclaimed_keys.discard(key)
        if self._tracker.is_outdated or self._members.stale_keys or self._are_quotas_stale or self._claim_deadlines:
            self._wakeup.set()
            is_affected = allocation.idle_removals or allocation.preempted_group or allocation.blocker
            if (claim and claim.requests) or is_affected or not allocation.is_decided:
                await self._decided.wait()
        return self._get_allocation(key)

    def plan_pods(self, key: NamespacedName, stages: Sequence[Sequence[Action]]) -> None:
        creations = (action for stage in stages for action in stage if isinstance(action, Create))
        pods = (action.body["metadata"] for action in creations if action.kind == kinds.POD)
        if key not in self._members.kueue_keys:
            self._tracker.plan_pods(key, {pod["name"]: pod["labels"][well_known.GROUP] for pod in pods})

    def forget_claim(self, key: NamespacedName) -> None:
        self._tracker.submit_claim(key, NO_CLAIM)
        self._members.unclaimed_keys.discard(key)
        self._wakeup.set()

    def find_budget_blocker(self, key: NamespacedName) -> Cause | None:
        if closed := self._catalog.check_namespace(key[0]):
            return (closed.blocker or _NAMESPACES_PENDING) if self._catalog.has_budget() else None
        self._refresh_tracker()
        member = self._tracker.members.get(key)
        blockers = (self._tracker.quotas[name].blocker for name in (member.teams if member else ()))
        return next((blocker for blocker in blockers if blocker and blocker.reason == BUDGET_EXHAUSTED), None)

    def check_standby_claim(self, key: NamespacedName, labels: Mapping[str, str]) -> tuple[bool, str]:
        if self._catalog.check_namespace(key[0]):
            return True, "the namespace's RayQuotas were not known yet"
        self._refresh_tracker()
        member, namespace = self._tracker.members.get(key), self._catalog.namespaces.get(("", key[0]))
        quota_names = member.teams.keys() if member else set()
        if namespace and select_teams(self._catalog.quotas, namespace.metadata.labels, labels).keys() != quota_names:
            return True, "its labels select other RayQuotas than the template's do"
        allocation = self._tracker.get_allocation(key)
        blocker = next(filter(None, (self._tracker.quotas[name].blocker for name in quota_names)), None)
        if blocker is None and allocation and allocation.idle_removals:
            return True, "other work waits for the RayQuota that the standby counts against"
        return member is not None, blocker.message if blocker else ""

    @asynccontextmanager
    async def guard_creation(self, key: NamespacedName, action: Create) -> AsyncIterator[None]:
        """Count the pod from before its creation until it is observed. Raises StaleCacheError if it is not granted."""
        metadata = action.body["metadata"]
        pod_name = metadata["name"]
        group_name = format_size_key(metadata["labels"][well_known.GROUP], metadata.get("annotations", {}))
        try:
            self._reserve_pod(key, pod_name, group_name)
            if await self._store_reservation(key, pod_name, group_name):
                self._reserve_pod(key, pod_name, group_name)  # A limit may have been lowered meanwhile.
            try:
                yield
            except KubeError as error:
                if error.ambiguous or (isinstance(error.__cause__, KubeError) and error.__cause__.ambiguous):
                    self._tracker.retain_pod(key, pod_name, time.time())
                raise
        finally:
            self._tracker.release_pod(key, pod_name)
            self._wakeup.set()

    def _reserve_pod(self, key: NamespacedName, pod_name: str, group_name: str) -> None:
        if self._catalog.check_namespace(key[0]):
            raise StaleCacheError
        if self._are_quotas_stale or (key in self._members.stale_keys and key not in self._tracker.members):
            self._refresh_tracker()
        is_enforced = key not in self._members.kueue_keys
        if key in self._tracker.members and not self._tracker.reserve_pod(
            key, pod_name, group_name, is_enforced=is_enforced
        ):
            raise StaleCacheError

    async def _store_reservation(self, key: NamespacedName, pod_name: str, group_name: str) -> bool:
        """Wait until each quota's status records the pod, so that a new leader counts it. Return whether it waited."""
        member = self._tracker.members.get(key)
        if member is None or key in self._members.kueue_keys:
            return False
        amounts, suffix = member.claim.pod_amounts[group_name], get_name_suffix(pod_name)
        is_repeated = self._tracker.creations[key].is_repeated(suffix)
        writes = []
        for quota in self._catalog.quotas:
            name, writer = quota.metadata.name, self._writers[quota.metadata.uid]
            is_limited = name in member.teams and any(map(amounts.get, self._tracker.quotas[name].limits))
            if is_limited and not writer.is_reserved(key, suffix, is_repeated=is_repeated):
                writes.append(writer.wait_for_write())
        await asyncio.gather(*writes)
        return bool(writes)

    def _get_allocation(self, key: NamespacedName) -> QuotaAllocation | None:
        allocation = self._tracker.get_allocation(key)
        return replace(allocation, is_enforced=False) if allocation and key in self._members.kueue_keys else allocation

    async def _wait_for_namespaces(self) -> None:
        has_reported_error = False
        while not self._catalog.namespaces.synced.is_set():
            with suppress(TimeoutError):
                await asyncio.wait_for(self._catalog.namespaces.synced.wait(), _NAMESPACE_RETRY_SECONDS)
            if self._catalog.namespaces.synced.is_set() or (self._catalog.namespaces.errors and not has_reported_error):
                has_reported_error = True
                for cluster in self._cache.clusters.list_all():
                    self._clusters.enqueue_key(cluster.metadata.key)
        self._on_budget_change()

    def _run_decision(self) -> float | None:
        """Decide if an input has changed, release the waiting reconciles, and return when to decide again."""
        tracker, now = self._tracker, time.time()
        deadlines = {
            key: release_at for key, member in tracker.members.items() if (release_at := member.usage.release_deadline)
        }
        self._members.stale_keys.update(key for key, deadline in deadlines.items() if deadline <= now)
        self._refresh_tracker()
        self._claim_deadlines = {
            name: deadline
            for name, deadline in self._claim_deadlines.items()
            if now < deadline and any(name in tracker.members[key].teams for key in self._members.unclaimed_keys)
        }
        requeue_at = tracker.requeue_at
        is_due = requeue_at is not None and requeue_at <= now
        if tracker.is_outdated or is_due or tracker.undecided_quotas != self._claim_deadlines.keys():
            for key in tracker.decide_grants(now, self._claim_deadlines.keys()):
                is_urgent = tracker.has_pending_action(key)
                (self._clusters.enqueue_key if is_urgent else self._clusters.enqueue_debounced)(key)
            for writer in self._writers.values():
                writer.request_write()
        self._decided.set()
        self._decided = asyncio.Event()
        release_deadlines = (member.usage.release_deadline for member in tracker.members.values())
        return find_earliest(tracker.requeue_at, *self._claim_deadlines.values(), *release_deadlines)

    def _refresh_tracker(self) -> None:
        if not self._catalog.namespaces.synced.is_set():
            return
        now = time.time()
        edited_names = self._refresh_quotas(now) if self._are_quotas_stale else set()
        while self._members.stale_keys:
            self._members.refresh_member(self._members.stale_keys.pop(), now)
        self._claim_deadlines |= dict.fromkeys(edited_names, now + _CLAIM_TIMEOUT_SECONDS)
        if edited_names:
            self._members.request_claims(edited_names)

    def _refresh_quotas(self, now: float) -> set[str]:
        """Pass the quotas to the tracker, and return the names of those that need new claims."""
        self._are_quotas_stale = False
        quotas = self._catalog.refresh_quotas(now)
        previous_blockers = {name: quota.blocker for name, quota in self._tracker.quotas.items() if quota.blocker}
        previous_types = self._tracker.gpu_types
        self._tracker.set_quotas(quotas, list_gpu_types(self._catalog.quotas))
        if previous_blockers != {quota.name: quota.blocker for quota in quotas if quota.blocker}:
            self._on_budget_change()
        for uid in self._writers.keys() - {quota.metadata.uid for quota in self._catalog.quotas}:
            self._writers.pop(uid).close()
        recorded = self._context.recorder.quotas
        for name in recorded.keys() - self._tracker.quotas.keys():
            del recorded[name]
        for quota in self._catalog.quotas:
            if quota.metadata.uid not in self._writers:
                self._tracker.inherit_reservations(quota.status.reservations, now)
                writer = QuotaStatusWriter(self._context, self._informer, quota.metadata, self._build_status_input)
                self._writers[quota.metadata.uid] = writer
                self._tasks.create_task(writer.run())
            self._writers[quota.metadata.uid].request_write()
        revisions, self._revisions = self._revisions, set(map(_get_revision, self._catalog.quotas))
        if revisions == self._revisions:
            return set()
        self._catalog.spend.request_poll()
        self._members.load_selections()
        self._members.invalidate_all()
        has_new_types = previous_types != self._tracker.gpu_types
        return {
            quota.metadata.name
            for quota in self._catalog.quotas
            if has_new_types or _get_revision(quota) not in revisions
        }

    def _build_status_input(self, stored: RayQuota) -> StatusInput | None:
        """Return None until a decision includes the current spec of `stored`."""
        self._refresh_tracker()
        tracker, name, now = self._tracker, stored.metadata.name, time.time()
        if tracker.decision is None or name in tracker.undecided_quotas or _get_revision(stored) not in self._revisions:
            return None
        report = self._catalog.spend.get_report(stored)
        return StatusInput(
            stored=stored,
            quota=tracker.quotas[name],
            members=[member for member in tracker.members.values() if name in member.teams],
            creations=tracker.creations,
            find_expiry=tracker.find_reservation_expiry,
            selection=self._members.build_selection(stored),
            decision=tracker.decision,
            find_identity=self._members.find_identity,
            budget=get_budget_status(stored, report, now),
            spend_report=report,
            now=now,
        )

    def _invalidate_quotas(self) -> None:
        self._are_quotas_stale = True
        self._wakeup.set()

    def _on_namespace_change(self, old: KubeObject | None, new: KubeObject | None) -> None:
        if (namespace := new or old) and not (old and new and old.metadata.labels == new.metadata.labels):
            self._invalidate_quotas()
            if self._catalog.namespaces.synced.is_set():
                self._members.invalidate_namespace(namespace.metadata.name)


def _get_revision(quota: RayQuota) -> tuple[str, int]:
    return quota.metadata.uid, quota.metadata.generation
