"""Proxy locations, fixed addresses, and edits of a service that has never served."""

import json

import msgspec
import pytest

from rayward.api import well_known
from rayward.api.cluster import RayCluster
from rayward.api.kinds import RAY_CLUSTER, RAY_JOB, RAY_SERVICE, SERVICE
from tests.core.builders.factories import build_worker, get_ray_container
from tests.core.namespace import NamespaceSimulator
from tests.core.service.manifests import build_cluster_spec, build_group, build_serve_config
from tests.core.service.simulator import ServiceSimulator

TOLERATIONS = [{"key": "nvidia.com/gpu", "operator": "Exists"}]


def build_config(**fields):
    return json.dumps(json.loads(build_serve_config()) | fields)


def build_tolerating_spec():
    group = build_group()
    group["template"]["spec"]["tolerations"] = TOLERATIONS
    return build_cluster_spec(workerGroupSpecs=[group])


def start_pending_service():
    simulator = ServiceSimulator()
    simulator.heads_start = False
    return simulator.run_until_stable()


@pytest.mark.parametrize("location", ["EveryNode", "HeadOnly", "Disabled"])
def test_worker_is_an_endpoint_only_when_it_runs_a_proxy(location):
    simulator = ServiceSimulator(serveConfigV2=build_config(proxy_location=location)).run_until_stable()
    worker = build_worker(msgspec.convert(simulator.get_cluster(), RayCluster))
    checks_proxy = get_ray_container(worker)["readinessProbe"]["httpGet"]["path"] == "/-/healthz"
    assert checks_proxy == (worker["metadata"]["labels"][well_known.SERVE] == "true") == (location == "EveryNode")


def test_service_is_ready_without_endpoints_when_proxies_are_disabled():
    simulator = ServiceSimulator(serveConfigV2=build_config(proxy_location="Disabled")).run_until_stable()
    assert simulator.get_status_and_reason("Ready") == ("True", "ProxiesDisabled")
    expected = simulator.status
    assert simulator.restart_operator().run_until_stable().status == expected


def test_service_is_upgraded_when_its_proxy_location_changes():
    simulator = ServiceSimulator().run_until_stable()
    old_cluster = simulator.active
    simulator.edit_spec(serveConfigV2=build_config(proxy_location="HeadOnly")).run_until_stable()
    assert simulator.active != old_cluster


def test_cluster_is_annotated_in_place_when_it_predates_the_proxy_location_record():
    simulator = ServiceSimulator(serveConfigV2=build_config(proxy_location="HeadOnly")).run_until_stable()
    del simulator.get_cluster()["metadata"]["annotations"][well_known.PROXY_LOCATION]
    annotations = simulator.run_until_stable().get_cluster()["metadata"]["annotations"]
    assert (annotations[well_known.PROXY_LOCATION], len(simulator.created)) == ("HeadOnly", 1)


@pytest.mark.parametrize("kind", [RAY_SERVICE, RAY_JOB], ids=lambda kind: kind.name)
def test_fixed_node_port_goes_to_one_service_and_annotations_go_to_both(kind):
    spec = build_cluster_spec(headServiceAnnotations={"team": "a"})
    port = {"name": "dashboard", "port": 8265, "nodePort": 30265}
    spec["headGroupSpec"]["headService"] = {"spec": {"type": "NodePort", "ports": [port]}}
    namespace = NamespaceSimulator().create(kind, "c", spec).run_until_stable()
    [cluster] = namespace.list_names(RAY_CLUSTER)
    stable, cluster_service = (namespace.get(SERVICE, f"{name}-head-svc") for name in ("c", cluster))
    exposed, internal = (stable, cluster_service) if kind == RAY_SERVICE else (cluster_service, stable)
    assert port in exposed["spec"]["ports"] and internal["spec"]["type"] == "ClusterIP"
    assert not any("nodePort" in port for port in internal["spec"]["ports"])
    assert stable["metadata"]["annotations"]["team"] == cluster_service["metadata"]["annotations"]["team"] == "a"


@pytest.mark.parametrize(
    "patch",
    [
        {"spec": {"rayClusterConfig": build_tolerating_spec()}},
        {"spec": {"serveConfigV2": build_config(http_options={"port": 9000})}},
        {"metadata": {"annotations": {"ray.io/overwrite-container-cmd": "true"}}},
        {"metadata": {"labels": {"ray.io/priority-class-name": "high"}}},
    ],
    ids=["tolerations", "http_options", "annotation", "label"],
)
def test_cluster_is_replaced_for_an_edit_only_when_it_has_never_served(patch):
    pending, active = start_pending_service(), ServiceSimulator().run_until_stable()
    for simulator in (pending, active):
        simulator.store.patch(RAY_SERVICE, "shop", patch)
        simulator.run_until_stable()
    assert (len(pending.created), len(pending.clusters), len(active.created)) == (2, 1, 1)


def test_pending_cluster_of_an_upgrade_gets_new_tolerations():
    simulator = ServiceSimulator().run_until_stable()
    simulator.heads_start = False
    simulator.upgrade_cluster().run_until_stable()
    spec = build_tolerating_spec() | {"headGroupSpec": build_cluster_spec("b")["headGroupSpec"]}
    cluster = simulator.get_cluster(simulator.edit_spec(rayClusterConfig=spec).run_until_stable().pending)
    assert cluster["spec"]["workerGroupSpecs"][0]["template"]["spec"]["tolerations"] == TOLERATIONS


def test_pending_cluster_gets_other_labels_and_appended_groups_in_place():
    simulator = start_pending_service()
    simulator.store.patch(RAY_SERVICE, "shop", {"metadata": {"labels": {"team": "a"}}})
    simulator.edit_spec(rayClusterConfig=build_cluster_spec(workerGroupSpecs=[build_group(), build_group("cpu")]))
    cluster = simulator.get_cluster(simulator.run_until_stable().pending)
    assert (cluster["metadata"]["labels"]["team"], len(cluster["spec"]["workerGroupSpecs"])) == ("a", 2)
    assert len(simulator.created) == 1
