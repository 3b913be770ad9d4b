"""The pods that count for each cluster, whatever their labels. A tenant who may patch pods can edit any label."""

import asyncio
import time
from collections.abc import Callable, Coroutine
from functools import partial
from itertools import count
from typing import override

import msgspec

from rayward.api import kinds, well_known
from rayward.api.meta import NamespacedName
from rayward.api.pod import Pod, decode_pod
from rayward.controllers.cache import get_cluster_key
from rayward.controllers.context import ReconcilerContext
from rayward.core.backoff import compute_backoff_seconds
from rayward.core.builders.user_command import START_COMMAND_VARIABLE
from rayward.kube.informer import Informer
from rayward.sdk.kube.errors import KubeError

_NODE_TYPES = ("head", "worker")
_RAY_POD_MARKER = f'"{START_COMMAND_VARIABLE}"'.encode()
_INITIAL_RETRY_SECONDS, _MAX_RETRY_SECONDS = 0.2, 30.0


class _UnlabeledPodInformer(Informer[Pod]):
    """Watches the pods that the shared informer excludes, and caches those with a Ray pod's immutable environment."""

    def __init__(self, context: ReconcilerContext) -> None:
        super().__init__(
            context.client,
            kinds.POD,
            decode_pod,
            namespaces=context.cache.namespaces,
            selectors={"labelSelector": f"{well_known.NODE_TYPE} notin ({','.join(_NODE_TYPES)})"},
            index=get_holder_key,
        )

    @override
    def _try_decode(self, raw: msgspec.Raw) -> Pod | None:
        pod = super()._try_decode(raw) if _RAY_POD_MARKER in bytes(raw) else None
        return pod if pod and not _is_cleanup_pod(pod) else None


class PodIndex:
    """`on_change` receives the key of each cluster whose pods have changed."""

    def __init__(self, context: ReconcilerContext, on_change: Callable[[NamespacedName], None]) -> None:
        self._context, self._on_change = context, on_change
        self._labeled, self._unlabeled = context.cache.pods, _UnlabeledPodInformer(context)
        self.synced = self._unlabeled.synced
        self._misindexed: dict[NamespacedName, dict[str, Pod]] = {}
        """By holder and UID, the labeled pods whose cluster label does not name their controller."""
        self._unconfirmed: dict[NamespacedName, dict[str, Pod]] = {}
        """By holder and UID, the pods that have left one watch. They may be about to enter the other."""
        self._restoring_uids: set[str] = set()
        self._requests = asyncio.Queue[Callable[[], Coroutine[None, None, None]]]()
        for pod in self._labeled.list_all():
            self._get_holder_key(None, pod)
        self._labeled.on_change(self._get_holder_key)
        for informer in (self._labeled, self._unlabeled):
            informer.on_change(self._on_pod_change)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            group.create_task(self._unlabeled.run())
            while True:
                send_request = await self._requests.get()
                group.create_task(send_request())

    def list_holder_keys(self) -> set[NamespacedName]:
        return {*map(get_holder_key, (*self._labeled.list_all(), *self._unlabeled.list_all())), *self._unconfirmed}

    def list_pods(self, key: NamespacedName) -> list[Pod]:
        pods = [pod for pod in self._labeled.list_by_index(key) if get_holder_key(pod) == key]
        others = [*self._unconfirmed.get(key, {}).values(), *self._list_mislabeled(key)]
        return list({pod.metadata.uid: pod for pod in (*others, *pods)}.values()) if others else pods

    def restore_labels(self, key: NamespacedName, cluster_uid: str) -> None:
        """Label the pods of the cluster `key` again, so that it manages them and the history service meters them."""
        for pod in self._list_mislabeled(key) if not self._context.dry_run_executor else ():
            owner, uid = pod.metadata.controller, pod.metadata.uid
            if owner and owner.uid == cluster_uid and uid not in self._restoring_uids:
                self._restoring_uids.add(uid)
                self._requests.put_nowait(partial(self._send_labels, pod))

    def _list_mislabeled(self, key: NamespacedName) -> list[Pod]:
        return [*self._unlabeled.list_by_index(key), *self._misindexed.get(key, {}).values()]

    def _get_holder_key(self, old: Pod | None, new: Pod | None) -> None:
        if old and self._misindexed:
            _remove_pod(self._misindexed, old)
        if new and (key := get_holder_key(new)) != get_cluster_key(new):
            self._misindexed.setdefault(key, {})[new.metadata.uid] = new

    def _on_pod_change(self, old: Pod | None, new: Pod | None) -> None:
        if old and not new:
            # A watch reports a pod that no longer matches its selector as deleted.
            deadline = old.metadata.deletion_timestamp
            if deadline is None or deadline.timestamp() > time.time():
                self._unconfirmed.setdefault(get_holder_key(old), {})[old.metadata.uid] = old
                self._requests.put_nowait(partial(self._confirm_deletion, old))
        for key in {get_holder_key(pod) for pod in (old, new) if pod}:
            self._on_change(key)

    async def _confirm_deletion(self, pod: Pod) -> None:
        for failure_count in count(1):
            try:
                self._store_reply(await self._context.client.request("GET", kinds.POD.build_path(*pod.metadata.key)))
                break
            except KubeError as error:
                if error.code == 404:
                    break
            await asyncio.sleep(compute_backoff_seconds(failure_count, _INITIAL_RETRY_SECONDS, _MAX_RETRY_SECONDS))
        _remove_pod(self._unconfirmed, pod)
        self._on_change(get_holder_key(pod))

    async def _send_labels(self, pod: Pod) -> None:
        key, node_type = get_holder_key(pod), pod.metadata.labels.get(well_known.NODE_TYPE)
        if node_type not in _NODE_TYPES:
            node_type = "head" if pod.group == well_known.HEAD_GROUP else "worker"
        labels = {well_known.CLUSTER: key[1], well_known.NODE_TYPE: node_type}
        try:
            body = {"metadata": {"uid": pod.metadata.uid, "labels": labels}}
            self._store_reply(await self._context.client.patch(kinds.POD.build_path(*pod.metadata.key), body))
            await asyncio.sleep(_INITIAL_RETRY_SECONDS)  # It bounds the writes if another program reverts the labels.
        except KubeError:
            await asyncio.sleep(_MAX_RETRY_SECONDS)  # The pod counts meanwhile.
        self._restoring_uids.discard(pod.metadata.uid)
        self._on_change(key)

    def _store_reply(self, reply: bytes) -> None:
        pod = decode_pod(reply)
        if pod.metadata.labels.get(well_known.NODE_TYPE) in _NODE_TYPES:
            self._labeled.assume_written(reply)
        elif _RAY_POD_MARKER in reply and not _is_cleanup_pod(pod):
            self._unlabeled.assume_written(reply)


def get_holder_key(pod: Pod) -> NamespacedName:
    """Return the key of the cluster that controls `pod`, or else of the one that its label names."""
    owner = pod.metadata.controller
    is_controlled = owner is not None and owner.kind == kinds.RAY_CLUSTER.name
    return (pod.metadata.namespace, owner.name) if owner and is_controlled else get_cluster_key(pod)


def _is_cleanup_pod(pod: Pod) -> bool:
    """Return whether `pod` belongs to a Job, as does the Redis cleanup's copy of a head."""
    owner = pod.metadata.controller
    return owner is not None and owner.kind == kinds.JOB.name


def _remove_pod(pods_by_holder: dict[NamespacedName, dict[str, Pod]], pod: Pod) -> None:
    key = get_holder_key(pod)
    if (pods := pods_by_holder.get(key)) and pods.pop(pod.metadata.uid, None) and not pods:
        del pods_by_holder[key]
