import pytest
from msgspec.structs import replace

from rayward.api import well_known
from rayward.api.kinds import JOB, VOLUME_CLAIM
from rayward.api.meta import Unstructured, to_timestamp
from rayward.core.builders.cluster_objects import plan_owned_object_updates
from rayward.core.builders.fault_tolerance import build_gcs_claims
from rayward.core.builders.pods import build_head_pod
from rayward.core.builders.redis_cleanup import FINALIZER, needs_finalizer, plan_redis_cleanup
from rayward.core.plan import ActionFailure, Create, Delete
from rayward.core.settings import Settings
from tests.core.builders.factories import (
    NOW,
    UID,
    build_cluster,
    build_context,
    build_objects_of_kind,
    build_running_pod,
    build_stored_objects,
    build_worker,
    get_env,
    get_ray_container,
    map_by_name,
)

PASSWORD = {"secretKeyRef": {"name": "redis", "key": "password"}}
REDIS = {"redisAddress": "redis:6379", "redisUsername": {"value": "ray"}, "redisPassword": {"valueFrom": PASSWORD}}
JOB_NAME = "demo-redis-cleanup"


def build_rocksdb_cluster(**storage):
    return build_cluster(gcsFaultToleranceOptions={"backend": "rocksdb", "storage": storage})


def build_terminating_cluster(annotations=None, other_finalizer="other", **spec):
    metadata = {
        "deletionTimestamp": to_timestamp(NOW),
        "finalizers": [other_finalizer, FINALIZER],
        "annotations": annotations or {},
    }
    return build_cluster(metadata=metadata, **({"gcsFaultToleranceOptions": REDIS} | spec))


def get_only_action(plan):
    [[action]] = plan.stages
    return action


def build_owned_job(condition):
    return {(JOB, JOB_NAME): Unstructured(status={"conditions": [{"type": condition, "status": "True"}]})}


def build_job_failure(message):
    return {f"Job/{JOB_NAME}": ActionFailure(reason="", message=message, code=403, count=1, since=NOW, retry_at=NOW)}


def test_redis_options_configure_head_and_workers():
    cluster = build_cluster(gcsFaultToleranceOptions=REDIS)
    pod = build_head_pod(build_context(cluster))
    expected = {"RAY_REDIS_ADDRESS": "redis:6379", "REDIS_USERNAME": "ray", "REDIS_PASSWORD": PASSWORD}
    assert get_env(get_ray_container(pod)).items() >= (expected | {"RAY_external_storage_namespace": UID}).items()
    assert '--redis-password="$REDIS_PASSWORD" --redis-username="$REDIS_USERNAME"' in get_ray_container(pod)["args"][0]
    assert pod["metadata"]["annotations"]["ray.io/ft-enabled"] == "true"
    assert get_env(get_ray_container(build_worker(cluster)))["RAY_gcs_rpc_server_reconnect_timeout_s"] == "600"


def test_legacy_annotations_enable_fault_tolerance():
    annotations = {"ray.io/ft-enabled": "true", "ray.io/external-storage-namespace": "kept"}
    cluster = build_cluster(head={"rayStartParams": {"redis-password": "pw"}}, metadata={"annotations": annotations})
    expected = {"RAY_external_storage_namespace": "kept", "REDIS_PASSWORD": "pw"}
    assert get_env(get_ray_container(build_head_pod(build_context(cluster)))).items() >= expected.items()
    assert needs_finalizer(cluster, Settings())
    assert not needs_finalizer(cluster, Settings(redis_cleanup=False))


@pytest.mark.parametrize(
    ("storage", "claim", "created"), [({}, "demo-gcs-pvc", True), ({"claimName": "own"}, "own", False)]
)
def test_rocksdb_backend_mounts_volume_claim(storage, claim, created):
    cluster = build_rocksdb_cluster(**storage, subPath="gcs")
    pod = build_head_pod(build_context(cluster))
    assert map_by_name(pod["spec"]["volumes"])["gcs-storage"]["persistentVolumeClaim"] == {"claimName": claim}
    assert {"name": "gcs-storage", "mountPath": "/data/gcs", "subPath": "gcs"} in get_ray_container(pod)["volumeMounts"]
    assert list(build_objects_of_kind(cluster, VOLUME_CLAIM)) == [claim] * created
    assert not needs_finalizer(cluster, Settings())


@pytest.mark.parametrize(("before", "after", "owners"), [("", "Retain", []), ("Retain", "DeleteWithCluster", [UID])])
def test_claim_owner_follows_deletion_policy(before, after, owners):
    claims = build_stored_objects(build_gcs_claims(build_rocksdb_cluster(deletionPolicy=before)))
    assert (
        plan_owned_object_updates(build_context(build_rocksdb_cluster(deletionPolicy=before), owned_objects=claims))
        == []
    )
    [patch] = plan_owned_object_updates(
        build_context(build_rocksdb_cluster(deletionPolicy=after), owned_objects=claims)
    )
    assert [owner["uid"] for owner in patch.body["metadata"]["ownerReferences"]] == owners


def test_bound_claim_grows_and_never_shrinks():
    bound = {
        key: replace(claim, status={"phase": "Bound"})
        for key, claim in build_stored_objects(build_gcs_claims(build_rocksdb_cluster())).items()
    }
    assert plan_owned_object_updates(build_context(build_rocksdb_cluster(size="500Mi"), owned_objects=bound)) == []
    [patch] = plan_owned_object_updates(build_context(build_rocksdb_cluster(size="2Gi"), owned_objects=bound))
    assert patch.body == {"spec": {"resources": {"requests": {"storage": "2Gi"}}}}


def test_cleanup_job_waits_for_head_deletion():
    cluster = build_terminating_cluster()
    head, first = build_running_pod(build_head_pod(build_context(cluster))), build_running_pod(build_worker(cluster))
    [actions] = plan_redis_cleanup(build_context(cluster, head=head, pods=[first]), {}).stages
    assert [(type(action), action.uid) for action in actions] == [(Delete, pod.metadata.uid) for pod in (head, first)]
    terminating = replace(head, metadata=replace(head.metadata, deletion_timestamp=to_timestamp(NOW)))
    waiting = plan_redis_cleanup(build_context(cluster, pods=[terminating]), {})
    assert (waiting.stages, waiting.requeue_at) == ((), NOW + 300)


def test_cleanup_job_has_only_head_container_and_is_not_ray_node():
    cluster = build_terminating_cluster(enableInTreeAutoscaling=True, tlsOptions={"enabled": True})
    create = get_only_action(plan_redis_cleanup(build_context(cluster, autoscaler="Sidecar"), {}))
    pod = create.body["spec"]["template"]
    assert isinstance(create, Create) and create.body["metadata"]["name"] == JOB_NAME
    assert pod["metadata"]["labels"][well_known.NODE_TYPE] == "redis-cleanup"
    assert (len(pod["spec"]["containers"]), pod["spec"].get("initContainers")) == (1, None)
    assert (
        get_env(get_ray_container(pod)).items()
        >= {"REDIS_PASSWORD": PASSWORD, "RAY_external_storage_namespace": UID}.items()
    )
    assert plan_redis_cleanup(build_context(cluster, owned_objects=build_owned_job("Suspended")), {}).stages == ()


def test_cleanup_is_deferred_by_foreground_deletion_and_skipped_by_orphan_deletion():
    assert (
        plan_redis_cleanup(build_context(build_terminating_cluster(other_finalizer="foregroundDeletion")), {}).stages
        == ()
    )
    orphaning = build_terminating_cluster(other_finalizer="orphan")
    release = get_only_action(
        plan_redis_cleanup(
            build_context(orphaning, head=build_running_pod(build_head_pod(build_context(orphaning)))), {}
        )
    )
    assert release.body["metadata"]["finalizers"] == ["orphan"]


@pytest.mark.parametrize(
    ("cluster", "fields", "failures", "warning"),
    [
        (build_terminating_cluster(), {"owned_objects": build_owned_job("Complete")}, {}, None),
        (build_terminating_cluster(gcsFaultToleranceOptions=None), {}, {}, None),
        (build_terminating_cluster(), {"settings": Settings(redis_cleanup=False)}, {}, None),
        (build_terminating_cluster(head={"template": {}}), {}, {}, None),
        (build_terminating_cluster(), {"owned_objects": build_owned_job("Failed")}, {}, "failed"),
        (build_terminating_cluster(), {"now": NOW + 300}, build_job_failure("exceeded quota"), "exceeded quota"),
        (build_terminating_cluster({"ray.io/gcs-ft-deletion-timeout": "5"}), {"now": NOW + 5}, {}, "more than 5 s"),
        (
            build_terminating_cluster({"ray.io/gcs-ft-deletion-timeout": "soon"}),
            {"now": NOW + 300},
            {},
            "more than 300 s",
        ),
        (
            build_terminating_cluster(),
            {},
            build_job_failure("namespace ml because it is being terminated"),
            "namespace",
        ),
    ],
)
def test_cleanup_finalizer_is_removed_on_every_outcome(cluster, fields, failures, warning):
    release = get_only_action(plan_redis_cleanup(build_context(cluster, **fields), failures))
    assert release.body["metadata"]["finalizers"] == ["other"]
    assert release.records_event == bool(warning)
    assert not warning or (warning in release.cause.message and f"RAY{UID}@*" in release.cause.message)
