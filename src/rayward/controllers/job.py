"""The RayJob controller."""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import override

from msgspec.structs import replace

from rayward.api import kinds, well_known
from rayward.api.cluster import RayCluster
from rayward.api.job import RayJob
from rayward.api.job_states import JobDeploymentStatus
from rayward.api.meta import KubeObject, NamespacedName
from rayward.api.pod import Pod, decode_pod
from rayward.api.validation import validate_object
from rayward.controllers.cache import get_cluster_key
from rayward.controllers.context import ReconcilerContext
from rayward.controllers.quota.enforcer import QuotaEnforcer
from rayward.controllers.reconciler import Reconciler, create_random_source, decide_with_queries
from rayward.controllers.standby import StandbyReconciler
from rayward.controllers.validation_cache import ValidationCache
from rayward.core.builders.names import get_submitter_name
from rayward.core.job.decide import decide_job
from rayward.core.job.identity import is_attempt_cluster
from rayward.core.job.snapshot import JobPlan, JobQueryResult, JobSnapshot, Query
from rayward.core.plan import ActionFailures, RayAction
from rayward.core.pods.lookup import find_head_pod
from rayward.core.ray.jobs import StopJob, SubmitJob
from rayward.core.standby_marks import CLAIMED_AT
from rayward.heads.connections import HeadConnections
from rayward.kube.informer import Informer
from rayward.rayclient import jobs
from rayward.rayclient.dashboard import DashboardClient
from rayward.rayclient.errors import PortClosedError, RayError
from rayward.rayclient.programs import read_program

SUBMITTER_SOURCE = read_program("submit_job")


class JobReconciler(Reconciler[RayJob]):
    def __init__(
        self,
        context: ReconcilerContext,
        connections: HeadConnections,
        quotas: QuotaEnforcer,
        standbys: StandbyReconciler,
        on_submission: Callable[[NamespacedName], None],
    ) -> None:
        super().__init__(context, context.cache.jobs)
        self._quotas, self._standbys = quotas, standbys
        quotas.on_budget_change = self._enqueue_initializing_jobs
        self._connections, self._on_submission = connections, on_submission
        self._validation_cache = ValidationCache(validate_object)
        self._jobs_by_cluster: dict[NamespacedName, set[NamespacedName]] = defaultdict(set)
        """The keys of the RayJobs whose status names each RayCluster."""
        self._submitter_pods = Informer(
            context.client,
            kinds.POD,
            decode_pod,
            namespaces=self.cache.namespaces,
            selectors={"labelSelector": f"{well_known.ORIGIN_KIND}={kinds.RAY_JOB.name},job-name"},
            index=_get_submitter_job_key,
        )
        self.cache.add_informer(self._submitter_pods)
        self._submitter_pods.on_change(self._on_submitter_pod_change)
        self.cache.jobs.on_change(self._on_job_change)
        self.cache.clusters.on_change(self._on_cluster_change)
        self.cache.clusters.on_change(self.enqueue_owner)
        self.cache.pods.on_change(self._on_pod_change)

    @override
    async def decide_plan(self, obj: RayJob, failures: ActionFailures, now: float) -> JobPlan:
        cluster = self._find_cluster(obj)
        head = self._find_head_pod(cluster)
        snapshot = JobSnapshot(
            job=obj,
            validation_errors=self._validation_cache.get_result(
                obj, self.context.build_validation_context(obj.metadata, head)
            ),
            cluster=cluster,
            head=head,
            owned_objects=self.cache.get_owned_objects(obj.metadata),
            orphans=self.cache.get_orphans(self.kind, obj.metadata),
            submitter_pods=list(
                self._submitter_pods.list_by_index((obj.metadata.namespace, get_submitter_name(obj.metadata)))
            ),
            failures=failures,
            budget_blocker=self._quotas.find_budget_blocker(cluster.metadata.key)
            if cluster and obj.spec.cluster_selector
            else None,
            standby_pools=self._standbys.list_pools(obj),
            claimed_clusters=[
                owned
                for owned in self.cache.clusters.list_owned(obj.metadata)
                if CLAIMED_AT in owned.metadata.annotations
            ],
            settings=self.context.settings,
            program=SUBMITTER_SOURCE,
            random_source=create_random_source(),
            now=now,
        )
        _, plan = await decide_with_queries(snapshot, self._run_decision, self._resolve_queries)
        self._standbys.record_claim(obj.metadata.key, plan)
        status = plan.status or obj.status
        if status.job_deployment_status == JobDeploymentStatus.RUNNING and status.job_status in ("", "PENDING"):
            self._on_submission(_get_job_cluster_key(obj))
        return plan

    @override
    async def perform_ray_action(self, obj: RayJob, action: RayAction) -> None:
        cluster = self._find_cluster(obj)
        dashboard = await self._get_dashboard(cluster, self._find_head_pod(cluster))
        match action:
            case SubmitJob():
                await jobs.submit_job(dashboard, action.request)
            case StopJob():
                await jobs.stop_job(dashboard, action.job_id)

    @override
    def forget_object(self, key: NamespacedName) -> None:
        super().forget_object(key)
        self._validation_cache.forget_object(key)
        self._standbys.record_claim(key, None)

    def _enqueue_initializing_jobs(self) -> None:
        for job in self.objects.list_all():
            if job.status.job_deployment_status == JobDeploymentStatus.INITIALIZING:
                self.queue.add_debounced(job.metadata.key)

    @staticmethod
    async def _run_decision(snapshot: JobSnapshot) -> JobPlan:
        return decide_job(snapshot)

    async def _resolve_queries(self, snapshot: JobSnapshot, queries: Sequence[Query]) -> JobSnapshot:
        job_id = snapshot.job_id
        if Query.JOB_DETAILS in queries:
            snapshot = replace(snapshot, query_result=await self._fetch_job(snapshot, job_id))
        if Query.LOG_TAIL in queries:
            snapshot = replace(snapshot, log_tail=await self._fetch_log_tail(snapshot, job_id))
        return replace(snapshot, now=time.time())  # A request can take seconds, and deadlines depend on `now`.

    async def _fetch_job(self, snapshot: JobSnapshot, job_id: str) -> JobQueryResult:
        try:
            dashboard = await self._get_dashboard(snapshot.cluster, snapshot.head)
            return await jobs.fetch_job(
                dashboard, job_id, snapshot.job.metadata.annotations.get(well_known.CODE_DIGEST, "")
            )
        except RayError as error:
            return JobQueryResult(error=str(error))

    async def _fetch_log_tail(self, snapshot: JobSnapshot, job_id: str) -> str:
        try:
            dashboard = await self._get_dashboard(snapshot.cluster, snapshot.head)
            return await jobs.fetch_log_tail(dashboard, job_id, snapshot.log_node)
        except RayError:
            return ""

    async def _get_dashboard(self, cluster: RayCluster | None, head: Pod | None) -> DashboardClient:
        if cluster is None or head is None:
            raise PortClosedError("The cluster has no head")
        return await self._connections.get_dashboard(cluster, head)

    def _find_cluster(self, job: RayJob) -> RayCluster | None:
        cluster = self.cache.clusters.get(_get_job_cluster_key(job))
        return cluster if cluster and is_attempt_cluster(job, cluster) else None

    def _find_head_pod(self, cluster: RayCluster | None) -> Pod | None:
        """Return the head of `cluster`, or else a terminating one: a job can still finish in its grace period."""
        return find_head_pod(self.cache.list_owned_pods(cluster), include_terminating=True) if cluster else None

    def _on_job_change(self, old: RayJob | None, new: RayJob | None) -> None:
        if old:
            job_keys = self._jobs_by_cluster[_get_job_cluster_key(old)]
            job_keys.discard(old.metadata.key)
            if not job_keys:
                del self._jobs_by_cluster[_get_job_cluster_key(old)]
        if new and not (new.spec.cluster_selector and new.status.end_time):
            self._jobs_by_cluster[_get_job_cluster_key(new)].add(new.metadata.key)

    def _on_cluster_change(self, old: KubeObject | None, new: KubeObject | None) -> None:
        if cluster := new or old:
            self._enqueue_cluster_jobs(cluster.metadata.key)

    def _on_pod_change(self, old: Pod | None, new: Pod | None) -> None:
        if (pod := new or old) and pod.head:
            self._enqueue_cluster_jobs(get_cluster_key(pod))

    def _on_submitter_pod_change(self, old: Pod | None, new: Pod | None) -> None:
        if pod := new or old:
            self.enqueue_key((pod.metadata.namespace, pod.metadata.labels.get(well_known.ORIGIN_NAME, "")))

    def _enqueue_cluster_jobs(self, cluster: NamespacedName) -> None:
        for key in self._jobs_by_cluster.get(cluster, ()):
            self.enqueue_key(key)


def _get_submitter_job_key(pod: Pod) -> NamespacedName | None:
    """Return the key of the Job that controls `pod`, which can outlive that Job."""
    owner = pod.metadata.controller
    return (pod.metadata.namespace, owner.name) if owner else None


def _get_job_cluster_key(job: RayJob) -> NamespacedName:
    return job.metadata.namespace, job.status.ray_cluster_name
