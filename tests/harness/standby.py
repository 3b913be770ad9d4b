"""A RayClusterTemplate with standby clusters."""

from rayward.api.kinds import RAY_CLUSTER, RAY_CLUSTER_TEMPLATE
from rayward.core.standby_marks import STANDBY_LABEL
from tests.harness.client import get_name
from tests.harness.manifests import build_resource
from tests.harness.polling import wait_until

TEMPLATE_NAME = "small"


def build_standby_template(cluster_spec, standby_count=1, **metadata):
    spec = {"rayClusterSpec": cluster_spec, "standbyClusters": standby_count}
    return build_resource("RayClusterTemplate", TEMPLATE_NAME, spec, "rayward.io/v1alpha1", **metadata)


def list_standbys(kube):
    return [
        get_name(cluster)
        for cluster in kube.list(RAY_CLUSTER)
        if STANDBY_LABEL in cluster["metadata"].get("labels", {})
    ]


def wait_for_standbys(kube, count=1, timeout=60):
    wait_until(lambda: kube.get_status(RAY_CLUSTER_TEMPLATE, TEMPLATE_NAME)["readyStandbyClusters"] == count, timeout)
