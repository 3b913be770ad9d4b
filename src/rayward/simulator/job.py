"""Simulates the reconciler of a RayJob."""

from typing import override

from msgspec.structs import replace

from rayward.api import kinds
from rayward.api.cluster import RayCluster
from rayward.api.job import RayJob
from rayward.api.template import RayClusterTemplate
from rayward.api.validation import validate_object
from rayward.core.job.decide import decide_job
from rayward.core.job.identity import is_attempt_cluster
from rayward.core.job.snapshot import JobPlan, JobQueryResult, JobSnapshot, Query, StandbyCandidate, StandbyPool
from rayward.core.pods.lookup import find_head_pod
from rayward.core.standby_marks import CLAIMED_AT
from rayward.rayclient.programs import read_program
from rayward.simulator.reconciler import SimulatedReconciler

_HEAD_NODE_ID = "0" * 32


class JobSimulator(SimulatedReconciler[RayJob]):
    """Simulates a RayJob. Ray has no record of the job, unless a subclass overrides `resolve_query`."""

    kind, model = kinds.RAY_JOB, RayJob

    def resolve_query(self, snapshot: JobSnapshot, query: Query) -> JobSnapshot:
        return replace(snapshot, query_result=JobQueryResult(head_node=_HEAD_NODE_ID), log_tail="")

    def build_snapshot(self) -> JobSnapshot:
        job = self.get_object()
        cluster = self.store.get(kinds.RAY_CLUSTER, job.status.ray_cluster_name, RayCluster)
        cluster = cluster if cluster and is_attempt_cluster(job, cluster) else None
        pods = self.store.list_owned_pods(cluster.metadata) if cluster else ()
        head = find_head_pod(pods, include_terminating=True)
        return JobSnapshot(
            job=job,
            validation_errors=tuple(validate_object(job, self.build_validation_context(head))),
            cluster=cluster,
            head=head,
            owned_objects=self.store.get_owned_objects(job.metadata),
            orphans=self.store.get_orphans(self.kind, job.metadata),
            failures=frozendict(self.failures),
            standby_pools=self._list_standby_pools(),
            claimed_clusters=[
                owned
                for owned in self.store.list_owned(kinds.RAY_CLUSTER, job.metadata, RayCluster)
                if CLAIMED_AT in owned.metadata.annotations
            ],
            settings=self.settings,
            program=read_program("submit_job"),
            random_source=self.create_random_source(),
            now=self.store.now,
        )

    @override
    def decide_plan(self) -> JobPlan:
        snapshot = self.build_snapshot()
        while (plan := decide_job(snapshot)).queries:
            for query in plan.queries:
                snapshot = self.resolve_query(snapshot, query)
        return plan

    def _list_standby_pools(self) -> list[StandbyPool]:
        pools = []
        for kind, name in self.store.objects:
            template = self.store.get(kind, name, RayClusterTemplate) if kind == kinds.RAY_CLUSTER_TEMPLATE else None
            if template and template.spec.standby_clusters:
                clusters = self.store.list_owned(kinds.RAY_CLUSTER, template.metadata, RayCluster)
                candidates = [StandbyCandidate(cluster=cluster) for cluster in clusters]
                pools.append(StandbyPool(template=template, candidates=candidates))
        return pools
