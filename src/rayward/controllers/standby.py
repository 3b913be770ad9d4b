"""The RayClusterTemplate controller, which keeps standby clusters, and the RayJob controller's view of them."""

import time
from functools import partial
from itertools import chain
from typing import override

from rayward.api import kinds
from rayward.api.cluster import RayCluster
from rayward.api.decoding import decode_resource
from rayward.api.job import RayJob
from rayward.api.job_states import JobDeploymentStatus
from rayward.api.meta import NamespacedName, ObjectMeta
from rayward.api.template import RayClusterTemplate, RayClusterTemplateStatus
from rayward.api.validation import validate_object
from rayward.controllers.context import ReconcilerContext
from rayward.controllers.quota.enforcer import QuotaEnforcer
from rayward.controllers.reconciler import Reconciler, create_random_source
from rayward.controllers.validation_cache import ValidationCache
from rayward.core.job.owned_objects import build_cluster_labels
from rayward.core.job.snapshot import JobPlan, StandbyCandidate, StandbyPool
from rayward.core.job.standby import CLAIM_BACKOFF_KEY
from rayward.core.plan import ActionFailures, Patch, Plan
from rayward.core.standby.pool import REFILL_DELAY_SECONDS, PoolSnapshot, decide_pool
from rayward.core.standby_marks import STANDBY_LABEL, get_claim_time, is_standby
from rayward.kube.informer import Informer

_PHASES_WITHOUT_NEW_ATTEMPT = (JobDeploymentStatus.RUNNING, JobDeploymentStatus.COMPLETE, JobDeploymentStatus.FAILED)


class StandbyReconciler(Reconciler[RayClusterTemplate]):
    def __init__(self, context: ReconcilerContext, quotas: QuotaEnforcer) -> None:
        templates = Informer[RayClusterTemplate](
            context.client,
            kinds.RAY_CLUSTER_TEMPLATE,
            partial(decode_resource, RayClusterTemplate),
            namespaces=context.cache.namespaces,
            index=lambda template: template.spec.standby_clusters > 0 and template.metadata.namespace,
            optional=True,
        )
        context.cache.add_informer(templates)
        super().__init__(context, templates)
        self._quotas = quotas
        self._validation_cache = ValidationCache(validate_object)
        self._planned_claims: dict[NamespacedName, str] = {}
        """By job, the UID of the cluster that it is claiming. Other jobs avoid it, to prevent conflicts."""
        self._claim_times: dict[NamespacedName, list[float]] = {}
        """By template, the times of its recent claims."""
        self.cache.clusters.on_change(self._on_cluster_change)

    @override
    async def decide_plan(
        self, obj: RayClusterTemplate, failures: ActionFailures, now: float
    ) -> Plan[RayClusterTemplateStatus]:
        metadata, is_used = obj.metadata, obj.spec.standby_clusters or obj.malformed
        context = self.context.build_validation_context(metadata)
        snapshot = PoolSnapshot(
            template=obj,
            clusters=tuple(self.cache.clusters.list_owned(metadata)),
            orphans=tuple(self.cache.clusters.list_by_index((metadata.namespace, kinds.RAY_JOB.name, None))),
            claim_times=tuple(self._claim_times.get(metadata.key, ())),
            validation_errors=self._validation_cache.get_result(obj, context) if is_used else (),
            failures=failures,
            settings=self.context.settings,
            random_source=create_random_source(),
            now=now,
        )
        return decide_pool(snapshot)

    @override
    def forget_object(self, key: NamespacedName) -> None:
        super().forget_object(key)
        self._validation_cache.forget_object(key)
        self._claim_times.pop(key, None)

    def list_pools(self, job: RayJob) -> tuple[StandbyPool, ...]:
        """List the pools in the namespace of `job`, unless it cannot start an attempt."""
        templates = self.objects.list_by_index(job.metadata.namespace)
        if not templates or job.status.job_deployment_status in _PHASES_WITHOUT_NEW_ATTEMPT:
            return ()
        avoided_uids = {uid for key, uid in self._planned_claims.items() if key != job.metadata.key}
        metadata = ObjectMeta(namespace=job.metadata.namespace, labels=build_cluster_labels(job))
        return tuple(
            StandbyPool(
                template=template,
                candidates=tuple(
                    self._build_candidate(cluster, metadata)
                    for cluster in self.cache.clusters.list_owned(template.metadata)
                    if cluster.metadata.uid not in avoided_uids and self._has_ready_head(cluster)
                ),
            )
            for template in templates
            if not template.metadata.deletion_timestamp
        )

    def record_claim(self, job_key: NamespacedName, plan: JobPlan | None) -> None:
        """Record which standby the latest `plan` of a job claims, if any."""
        self._planned_claims.pop(job_key, None)
        for action in chain(*plan.stages) if plan else ():
            if action.backoff_key == CLAIM_BACKOFF_KEY and isinstance(action, Patch):
                self._planned_claims[job_key] = action.uid

    def _has_ready_head(self, cluster: RayCluster) -> bool:
        """The cluster's status can be a second behind its pods."""
        head = self.cache.find_head_pod(cluster)
        return head is not None and head.ready and not head.disruption

    def _build_candidate(self, cluster: RayCluster, claimed: ObjectMeta) -> StandbyCandidate:
        """`claimed` has the labels that `cluster` would get from the claim."""
        metadata = cluster.metadata
        is_under_quota, blocker = self._quotas.check_standby_claim(metadata.key, claimed.labels)
        if self.cache.get_effective_policy(claimed).names != self.cache.get_effective_policy(metadata).names:
            blocker = "its labels select other RayPolicies than the template's do"
        return StandbyCandidate(cluster=cluster, blocker=blocker, is_under_quota=is_under_quota)

    def _on_cluster_change(self, old: RayCluster | None, new: RayCluster | None) -> None:
        self.enqueue_owner(old, new)
        if (
            old
            and new
            and is_standby(old.metadata)
            and get_claim_time(new.metadata)
            and (owner := old.metadata.controller)
        ):
            key, now = (old.metadata.namespace, owner.name), time.time()
            recent_times = [
                claimed_at for claimed_at in self._claim_times.get(key, ()) if now - claimed_at < REFILL_DELAY_SECONDS
            ]
            self._claim_times[key] = [*recent_times, now]
        if new and STANDBY_LABEL in new.metadata.labels and not new.metadata.owner_references:
            self.queue.add_debounced((new.metadata.namespace, new.metadata.labels[STANDBY_LABEL]))
