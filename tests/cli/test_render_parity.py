"""Compares `rayward render` with the objects that a running operator creates."""

import json
import re
import subprocess
import time
from contextlib import ExitStack

import pytest

from rayward.api import kinds
from tests.cli.commands import RAYWARD
from tests.core.service.manifests import build_serve_config
from tests.harness.kubelet import allocate_address
from tests.harness.manifests import build_cluster_spec, build_group, build_ray_cluster, build_resource
from tests.harness.polling import wait_until
from tests.harness.stub_jobs import StubJobs
from tests.harness.stub_serve import StubServe

COMPARED_KINDS = (
    *(kinds.RAY_CLUSTER, kinds.JOB, kinds.POD, kinds.SERVICE, kinds.SECRET, kinds.CONFIG_MAP),
    *(kinds.SERVICE_ACCOUNT, kinds.ROLE, kinds.ROLE_BINDING, kinds.NETWORK_POLICY, kinds.DISRUPTION_BUDGET),
)
SPEC = build_cluster_spec(build_group(replicas=1))
MANIFESTS = {
    "cluster": build_resource("RayCluster", "made", SPEC),
    "autoscaling": build_ray_cluster("made", build_group(replicas=1), enableInTreeAutoscaling=True),
    "job": build_resource("RayJob", "made", {"entrypoint": "true", "rayClusterSpec": SPEC}),
    "service": build_resource("RayService", "made", {"rayClusterConfig": SPEC, "serveConfigV2": build_serve_config()}),
}


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.mark.parametrize("manifest", MANIFESTS.values(), ids=MANIFESTS)
def test_render_matches_objects_created_by_operator(kube, kubelet, stack, manifest):
    command = [*RAYWARD, "render", "-", "-o", "json", "-n", kube.namespace]
    rendered = json.loads(subprocess.check_output(command, input=json.dumps(manifest), text=True))["items"]
    kube.create(manifest)
    wait_until(lambda: len(kube.list_pods()) == 2)
    (head,) = kube.list_pods("ray.io/node-type=head")
    address = allocate_address()
    stack.enter_context(StubServe(address, time.time) if manifest["kind"] == "RayService" else StubJobs(address))
    for pod in kube.list_pods():
        kubelet.start(pod, ip=address if pod["metadata"]["name"] == head["metadata"]["name"] else None)

    def list_created_objects():
        owned = [
            obj | {"kind": kind.name}
            for kind in COMPARED_KINDS
            for obj in kube.list(kind)
            if any(owner["kind"].startswith("Ray") for owner in obj["metadata"].get("ownerReferences", ()))
        ]
        assert sorted(obj["kind"] for obj in owned) == sorted(obj["kind"] for obj in rendered)
        return owned

    def matches_rendered():
        """Compare the specs. The caller retries, because a serve Service is created before it selects a cluster."""
        stored_objects, expected_objects = (
            sorted(mask_random_values(objects), key=get_object_key) for objects in (list_created_objects(), rendered)
        )
        for stored, expected in zip(stored_objects, expected_objects, strict=True):
            assert get_object_key(stored) == get_object_key(expected)
            expected["metadata"]["labels"].pop("ray.io/serve", None)  # It follows the health of the head's proxy.
            assert_contains(stored["metadata"]["labels"], expected["metadata"]["labels"])
            assert stored.get("data", {}).keys() == expected.get("data", {}).keys()
            assert_contains(stored.get("spec"), expected.get("spec"))
        return True

    wait_until(matches_rendered)


def get_object_key(obj):
    return obj["kind"], obj["metadata"]["name"]


def mask_random_values(objects):
    text = re.sub(r"(made|head|worker)-[a-z0-9]{5}\b", r"\1-xxxxx", json.dumps(objects))
    text = re.sub(r"(head_node\W+)[0-9a-f]{32}", r"\1", text)  # Ray's ID for the head, known once it runs.
    return json.loads(re.sub(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", "uid", text))


def assert_contains(stored, expected, path=""):
    """Assert that `expected` is a subset of `stored`: the API server adds defaults and appends to lists."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_contains((stored or {}).get(key), value, f"{path}.{key}")
    elif isinstance(expected, list):
        for item, value in zip((stored or [])[: len(expected)], expected, strict=True):
            assert_contains(item, value, path)
    else:
        assert stored == expected or not (stored or expected), path
