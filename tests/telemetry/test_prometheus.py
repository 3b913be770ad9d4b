"""The chart's alerts and dashboard queries, in a real Prometheus that scrapes a real operator."""

import json
import os
import socket
import subprocess
from contextlib import contextmanager, suppress
from functools import partial
from urllib.error import HTTPError
from urllib.parse import urlencode
from urllib.request import ProxyHandler, build_opener

import pytest

from rayward.api import kinds
from rayward.api.yaml_codec import dump_all, load_value
from tests.harness.helm import CHART
from tests.harness.manifests import build_cluster_spec, build_group, build_ray_cluster, build_resource, build_template
from tests.harness.operator import PORT_FLAGS
from tests.harness.polling import assert_remains_true, wait_until
from tests.harness.stub_cluster import StubCluster
from tests.harness.stub_gcs import build_shape

PROMETHEUS = os.environ.get("RAYWARD_TEST_PROMETHEUS")
(RULE_GROUP,) = load_value((CHART / "files" / "alerts.yaml").read_text())["groups"]
DASHBOARD = json.loads((CHART / "files" / "dashboard.json").read_text())
# These need an API server that fails or has other CRDs, so the test only evaluates them.
UNTRIGGERED_ALERTS = {"RaywardNotReady", "RaywardCrdOutdated"}

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not PROMETHEUS, reason="needs RAYWARD_TEST_PROMETHEUS")]


@contextmanager
def run_prometheus(directory, target_port):
    """Yield a function that calls the API. The rules have no `for` and 10 s ranges, so that they fire promptly."""
    rules = [
        rule | {"for": "0s", "expr": rule["expr"].replace("[5m]", "[10s]").replace("[10m]", "[10s]")}
        for rule in RULE_GROUP["rules"]
    ]
    (directory / "rules.yaml").write_text(dump_all([{"groups": [RULE_GROUP | {"rules": rules}]}]))
    # As with the chart's ServiceMonitor, the target has a `namespace` label that conflicts with the metrics' own.
    target = {"targets": [f"127.0.0.1:{target_port}"], "labels": {"namespace": "rayward-system"}}
    configuration = {
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": ["rules.yaml"],
        "scrape_configs": [{"job_name": "rayward", "honor_labels": True, "static_configs": [target]}],
    }
    (directory / "prometheus.yml").write_text(dump_all([configuration]))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"127.0.0.1:{listener.getsockname()[1]}"

    def call_api(path, **parameters):
        try:
            with build_opener(ProxyHandler({})).open(
                f"http://{address}/api/v1/{path}?{urlencode(parameters)}"
            ) as reply:
                return json.load(reply)["data"]
        except HTTPError as error:
            raise AssertionError(f"{parameters}: {error.read()}") from None

    def is_scraping():
        assert process.poll() is None
        with suppress(OSError):
            return call_api("query", query="up == 1")["result"]

    with subprocess.Popen(
        [PROMETHEUS, f"--web.listen-address={address}", "--log.level=warn"], cwd=directory
    ) as process:
        try:
            wait_until(is_scraping, interval=0.5)
            yield call_api
        finally:
            process.kill()


def list_alerts(call_api):
    alerts = call_api("alerts")["alerts"]
    for summary in (alert["annotations"]["summary"] for alert in alerts):
        assert not [text for text in ("<", "  ", " .", " /", "/ ", "rayward-system") if text in summary], summary
    return {(alert["labels"]["alertname"], alert["labels"].get("name", "")) for alert in alerts}


def assert_dashboard_has_data(call_api, namespace, cluster_name):
    variables = {"$__rate_interval": "5m"}
    expected_values = {"namespace": namespace, "cluster": cluster_name}

    def expand_variables(query):
        for name, value in variables.items():
            query = query.replace(name, value)
        return query

    for variable in (variable for variable in DASHBOARD["templating"]["list"] if variable["type"] == "query"):
        selector, _, label = variable["query"].removeprefix("label_values(").removesuffix(")").rpartition(", ")
        values = call_api(f"label/{label}/values", **{"match[]": expand_variables(selector)})
        assert expected_values[variable["name"]] in values
        variables[f"${variable['name']}"] = f"({'|'.join(values)})"
    for query in (target["expr"] for panel in DASHBOARD["panels"] for target in panel["targets"]):
        samples = call_api("query", query=expand_variables(query))["result"]
        assert [sample for sample in samples if sample["value"][1] != "NaN"], query
    return True


def test_alerts_fire_only_for_faults_and_dashboard_has_data(kube_without_operator, start_operator, tmp_path):
    kube, operator = kube_without_operator, start_operator(kube_without_operator, *PORT_FLAGS)
    (port,) = (record["port"] for record in operator.list_records("listening") if record["flag"] == "--metrics-addr")
    group = build_group(template=build_template(cpu=1, gpu=1), maxReplicas=2)
    kube.create(build_ray_cluster("suspended", build_group(), suspend=True, enableInTreeAutoscaling=True))
    kube.create(build_resource("RayService", "suspended", {"rayClusterConfig": build_cluster_spec(), "suspend": True}))
    kube.create(build_resource("RayJob", "j", {"entrypoint": "x", "rayClusterSpec": build_cluster_spec()}))
    cluster = StubCluster(kube, build_ray_cluster("c", group, enableInTreeAutoscaling=True))
    with cluster.gcs, run_prometheus(tmp_path, port) as call_api:
        get_alerts = partial(list_alerts, call_api)
        wait_until(lambda: call_api("query", query="rayward_ready == 1")["result"] and not get_alerts(), interval=0.5)
        assert_remains_true(lambda: not get_alerts(), seconds=3, interval=0.5)

        cluster.gcs.set_demand({build_shape(GPU=1): 5, build_shape(CPU=64): 1})
        for pod in kube.wait_for_workers("c", 2):
            cluster.gcs.add_node(pod["metadata"]["name"], {"CPU": 1, "GPU": 1}, ip=cluster.kubelet.start(pod))
        expected_alerts = {("RayDemandInfeasible", "c"), ("RayDemandUnmet", "c"), ("RayGpusIdle", "c")}
        wait_until(lambda: get_alerts() == expected_alerts, interval=0.5)

        kube.create(build_ray_cluster("invalid", build_group(minReplicas=3, maxReplicas=2)))
        kube.create(build_resource("RayService", "s", {"rayClusterConfig": build_cluster_spec()}))
        rejected_template = build_template(serviceAccountName="absent")
        kube.create(build_ray_cluster("rejected", build_group(replicas=1, template=rejected_template)))
        expected_alerts |= {("RayClusterInvalid", "invalid"), ("RayServiceNotReady", "s")}
        expected_alerts |= {("RayClusterCannotCreatePods", "rejected"), ("RaywardPassesFail", "")}
        wait_until(lambda: get_alerts() == expected_alerts, interval=0.5)

        cluster.gcs.set_demand()
        kube.patch(kinds.RAY_CLUSTER, "c", {"spec": {"autoscalerOptions": {"idleTimeoutSeconds": 0}}})
        kube.wait_for_workers("c", 0)
        kube.edit_group("c", maxReplicas=0)
        cluster.gcs.set_demand({build_shape(GPU=1): 1})
        wait_until(lambda: assert_dashboard_has_data(call_api, kube.namespace, "c"), interval=1)

        cluster.gcs.close()
        wait_until(lambda: ("RayAutoscalerCutOff", "c") in get_alerts(), interval=0.5)
        operator.stop()
        wait_until(lambda: ("RaywardHasNoLeader", "") in get_alerts(), interval=0.5)
        rules = call_api("rules")["groups"][0]["rules"]
    assert {rule["health"] for rule in rules} == {"ok"}
    fired_names = {name for name, _ in expected_alerts} | {"RayAutoscalerCutOff", "RaywardHasNoLeader"}
    assert {rule["name"] for rule in rules} - fired_names == UNTRIGGERED_ALERTS
