"""Victim plug-ins in a running operator."""

import pytest

from rayward.api.kinds import RAY_CLUSTER
from tests.harness import plugins
from tests.harness.client import get_name
from tests.harness.manifests import build_group, build_ray_cluster, build_ray_policy
from tests.harness.polling import wait_until


@pytest.fixture
def site_directory(tmp_path):
    return plugins.install_plugins(tmp_path)


def test_scale_down_uses_plugin_order_and_default_order_when_plugin_fails(
    kube_without_operator, kubelet_without_operator, start_operator, site_directory
):
    """By default, an unready worker is removed first. `by_name` removes the first in name order instead."""
    kube = kube_without_operator
    plugins_by_cluster = {"follows": "by_name", "raises": "raises", "spins": "spins", "missing": "missing"}
    for cluster, plugin in plugins_by_cluster.items():
        order = [{"policy": "Plugin", "values": [plugin]}]
        kube.create(build_ray_policy(cluster, selector={"matchLabels": {"case": cluster}}, scaleDown={"order": order}))
        manifest = build_ray_cluster(cluster, build_group(replicas=3))
        manifest["metadata"]["labels"] = {"case": cluster}
        kube.create(manifest)
    start_operator(kube, env={"PYTHONPATH": str(site_directory)})

    workers = {}
    for cluster in plugins_by_cluster:
        workers[cluster] = sorted(kube.wait_for_workers(cluster, 3), key=get_name)
        kubelet_without_operator.start(kube.wait_for_head(cluster))
        for pod in workers[cluster]:
            kubelet_without_operator.start(pod, ready=pod is not workers[cluster][1])
        wait_until(lambda cluster=cluster: kube.get_status(RAY_CLUSTER, cluster)["availableWorkerReplicas"] == 3)
    for cluster in plugins_by_cluster:
        kube.edit_group(cluster, replicas=2)

    for cluster, (first, unready, last) in workers.items():
        retained_workers = [unready, last] if cluster == "follows" else [first, last]
        assert sorted(map(get_name, kube.wait_for_workers(cluster, 2))) == list(map(get_name, retained_workers))
    for cluster, expected_text in {
        "raises": "raised KeyError",
        "spins": "did not respond",
        "missing": "not installed",
    }.items():
        event = wait_until(lambda cluster=cluster: kube.list_events("VictimPluginFailed", object_name=cluster))[0]
        assert event["type"] == "Warning"
        assert expected_text in event["note"]
    assert kube.list_events("VictimPluginFailed", object_name="follows") == []
