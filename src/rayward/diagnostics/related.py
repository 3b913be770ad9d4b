"""The objects against which an object's status is verified: its pods, its clusters and its jobs."""

from collections import defaultdict
from collections.abc import Iterable

from rayward.api import kinds, well_known
from rayward.api.cluster import RayCluster
from rayward.api.cron import RayCronJob
from rayward.api.job import RayJob
from rayward.api.meta import KubeObject
from rayward.api.pod import Pod, decode_pod
from rayward.diagnostics.lookup import RayObject, describe_forbidden, list_objects
from rayward.kube.sync_client import SyncKubeClient
from rayward.sdk.kube.errors import KubeError

RAY_POD_SELECTOR = well_known.NODE_TYPE


class RelatedObjects:
    """A kind that is None could not be listed, so its look-ups return None."""

    def __init__(
        self,
        clusters: Iterable[RayCluster] | None = None,
        jobs: Iterable[RayJob] | None = None,
        pods: Iterable[Pod] | None = None,
    ) -> None:
        self.clusters = None if clusters is None else {cluster.metadata.key: cluster for cluster in clusters}
        self._jobs = None if jobs is None else _get_owner_index(jobs)
        self._pods = None if pods is None else _get_owner_index(pods)

    def find_cluster(self, namespace: str, name: str) -> RayCluster | None:
        return (self.clusters or {}).get((namespace, name))

    def find_jobs(self, cron_job: RayCronJob) -> list[RayJob] | None:
        return None if self._jobs is None else self._jobs[cron_job.metadata.namespace, cron_job.metadata.uid]

    def find_pods(self, cluster: RayCluster) -> list[Pod] | None:
        return None if self._pods is None else self._pods[cluster.metadata.namespace, cluster.metadata.uid]


def _get_owner_index[T: KubeObject](objects: Iterable[T]) -> defaultdict[tuple[str, str], list[T]]:
    index = defaultdict(list)
    for obj in objects:
        if owner := obj.metadata.controller:
            index[obj.metadata.namespace, owner.uid].append(obj)
    return index


def fetch_related_objects(
    client: SyncKubeClient, namespace: str, objects: list[RayObject], *, is_complete: bool
) -> tuple[RelatedObjects, list[str]]:
    """Fetch what `objects` are verified against, and return a warning for each forbidden kind. Raises KubeError.

    `is_complete` means that `objects` are all the Ray objects in `namespace`.
    """
    if not objects:
        return RelatedObjects(), []
    warnings: list[str] = []

    def list_kind[T: (RayCluster, RayJob)](model: type[T], *, is_needed: bool) -> list[T] | None:
        try:
            is_listed = is_complete or not is_needed
            listed = objects if is_listed else list_objects(client, namespace, kind_name=model.__name__)[0]
        except KubeError as error:
            if error.code not in (403, 404):
                raise
            return None
        return [obj for obj in listed if isinstance(obj, model)]

    has_only_clusters = all(isinstance(obj, RayCluster) for obj in objects)
    clusters = list_kind(RayCluster, is_needed=not has_only_clusters)
    jobs = list_kind(RayJob, is_needed=any(isinstance(obj, RayCronJob) for obj in objects))
    is_one_cluster = has_only_clusters and len(objects) == 1 and len(objects[0].metadata.name) <= 63
    selector = f"{well_known.CLUSTER}={objects[0].metadata.name}" if is_one_cluster else RAY_POD_SELECTOR
    try:
        pods = list(map(decode_pod, client.list(kinds.POD, namespace, labelSelector=selector))) if clusters else None
    except KubeError as error:
        if error.code != 403:
            raise
        pods = None
        warnings.append(f"{describe_forbidden(kinds.POD, namespace)}, so only the operator's status describes them.")
    return RelatedObjects(clusters, jobs, pods), warnings
