"""The chart's rendered objects, and their equivalence to `rayward manifests`."""

import json
import os
from pathlib import Path

import pytest
from click.testing import CliRunner

from rayward import __version__
from rayward.api.kinds import Kind
from rayward.api.yaml_codec import load_value
from rayward.cli.commands import history, manifests, operator
from rayward.core.history_permissions import HISTORY_PERMISSIONS
from rayward.core.permissions import PERMISSIONS
from rayward.operator.configuration import build_default_policies, load_configuration
from scripts import chart_permissions
from tests.harness.client import BlockingKubeClient
from tests.harness.helm import CHART, parse_manifests, run_helm

KUBERAY_CHARTS = os.environ.get("RAYWARD_TEST_KUBERAY_CHARTS")
KUBERAY_VALUES = {
    "image": {"repository": "quay.io/kuberay/operator", "tag": "v1.7.0"},
    "operatorCommand": "/manager",
    "fullnameOverride": "kuberay-operator",
    "serviceAccount": {"name": "mine"},
    "env": None,
    "reconcileConcurrency": 1,
    "kubeClient": {"qps": 100.0, "burst": 200},
    "batchScheduler": {"enabled": True},
    "leaderElectionEnabled": False,
    "useKubernetesProxy": True,
    "watchNamespace": ["a", "b"],
    "featureGates": [{"name": "RayCronJob", "enabled": False}, {"name": "RayClusterMTLS", "enabled": True}],
    "logging": {"baseDir": "/logs", "fileName": "a.log", "stdoutEncoder": "console"},
    "configuration": {"enabled": True, "defaultContainerEnvs": [{"name": "A", "value": "1"}]},
    "resources": {"limits": {"cpu": "100m", "memory": "512Mi"}},
    "livenessProbe": {"initialDelaySeconds": 10},
    "tolerations": [{"operator": "Exists"}],
}
MONITORING = {feature: {"enabled": True} for feature in ("serviceMonitor", "prometheusRule", "grafanaDashboard")}


@pytest.fixture
def render(control_plane):
    def render_chart(check=True, **values):
        """Render the chart, without the history service unless `values` has the key `history`."""
        values.setdefault("history", {"enabled": False})
        result = run_helm(
            control_plane, "template", "rayward", CHART, "-n", "rayward-system", values=values, check=check
        )
        return parse_manifests(result.stdout) if check else result.stderr

    return render_chart


def map_by_name(objects):
    """Index `objects`, omitting expected differences: the chart's Job is a hook, and Helm creates the namespace."""
    matches = {}
    for obj in objects:
        obj["metadata"].pop("annotations", None)
        if obj["kind"] == "Job":
            del obj["metadata"]["name"]
        name = obj["metadata"].get("name", "")
        if obj["kind"] != "Namespace" and not name.endswith(("-viewer", "-editor")):
            matches[obj["kind"], obj["metadata"].get("namespace"), name] = obj
    return matches


def get_pod_spec(objects, kind="Deployment"):
    return get_only_object(objects, kind)["spec"]["template"]["spec"]


def load_rendered_configuration(objects, directory):
    flags = operator.command.make_context("operator", get_pod_spec(objects)["containers"][0]["args"][1:]).params
    if path := flags["config"] and directory / "file":
        path.write_text(get_only_object(objects, "ConfigMap")["data"]["config.yaml"])
    provided = {name: value for name, value in flags.items() if value is not None and name != "config"}
    return load_configuration(path, provided, {})


def get_only_object(objects, kind):
    (match,) = (obj for obj in objects if obj["kind"] == kind)
    return match


@pytest.mark.parametrize(
    ("flags", "values"),
    [
        ("", {"history": {}}),
        ("--no-history-claim", {"history": {"persistence": {"enabled": False}}}),
        ("--history-store s3://bucket/a", {"history": {"store": "s3://bucket/a"}}),
        ("--watch-namespace a,b", {"singleNamespaceInstall": True, "watchNamespace": ["a", "b"], "history": {}}),
        (
            "--no-history --no-webhook --no-crds --batch-scheduler volcano "
            "--feature-gates RayClusterNetworkPolicy=true",
            {
                "webhook": {"enabled": False},
                "crds": {"install": False},
                "batchScheduler": {"name": "volcano"},
                "featureGates": [{"name": "RayClusterNetworkPolicy", "enabled": True}],
            },
        ),
    ],
)
def test_manifests_command_matches_chart(render, flags, values):
    assert map_by_name(parse_manifests(CliRunner().invoke(manifests.command, flags).output)) == map_by_name(
        render(**values)
    )


def test_chart_version_and_permissions_match_source_and_docs():
    assert chart_permissions.TARGET.read_text() == chart_permissions.render_permissions(), (
        "run scripts/chart_permissions.py"
    )
    chart = load_value((CHART / "Chart.yaml").read_text())
    assert chart["version"] == chart["appVersion"] == __version__
    manual = (CHART.parents[1] / "docs" / "security.md").read_text()
    for entry in (*PERMISSIONS, *HISTORY_PERMISSIONS):
        assert (
            f"| {', '.join(entry.build_rule()['resources'])} | {entry.verbs.replace(' ', ', ')} | {entry.purpose} |"
            in manual
        )


def test_kuberay_values_render_valid_operator_configuration(render, tmp_path):
    objects = render(**KUBERAY_VALUES)
    (container,) = get_only_object(objects, "Deployment")["spec"]["template"]["spec"]["containers"]
    assert (container["image"], container.get("command")) == (f"rayward:{__version__}", None)
    configuration = load_rendered_configuration(objects, tmp_path)
    assert (configuration.namespaces, configuration.batch_scheduler, configuration.qps) == (("a", "b"), "volcano", 100)
    assert (configuration.enable_leader_election, configuration.use_kubernetes_proxy) == (False, True)
    assert configuration.feature_gates == "RayCronJob=false,RayClusterMTLS=true"
    assert configuration.default_container_envs == ({"name": "A", "value": "1"},)


@pytest.mark.parametrize(
    ("limits", "expected_requests"),
    [
        ({"cpu": "100m", "memory": "512Mi"}, {"cpu": "100m", "memory": "256Mi"}),
        ({"cpu": 0.25, "memory": "200M"}, {"cpu": 0.25, "memory": "200M"}),
        ({"cpu": 2, "memory": 2**30}, {"cpu": "300m", "memory": "256Mi"}),
        (None, {"cpu": "300m", "memory": "256Mi"}),
    ],
)
def test_default_requests_are_lowered_to_the_limits(render, limits, expected_requests):
    objects = render(resources={"limits": limits})
    for kind in ("Deployment", "Job"):
        (container,) = get_only_object(objects, kind)["spec"]["template"]["spec"]["containers"]
        assert container["resources"]["requests"] == expected_requests


@pytest.mark.slow
@pytest.mark.skipif(not KUBERAY_CHARTS, reason="needs RAYWARD_TEST_KUBERAY_CHARTS")
def test_chart_accepts_complete_kuberay_values_file(render):
    assert get_only_object(
        render(**load_value(Path(KUBERAY_CHARTS, "kuberay-operator", "values.yaml").read_text())), "Deployment"
    )


@pytest.mark.parametrize(
    ("values", "expected_text"),
    [
        ({"wachNamespace": ["a"]}, "wachNamespace"),
        ({"featureGates": [{"name": "Teleport", "enabled": True}]}, "featureGates/0/name"),
        ({"replicas": 2, "leaderElectionEnabled": False}, "set leaderElectionEnabled to true"),
        ({"history": {"store": "bucket"}}, "history/store"),
        ({"history": {"retentionDays": 0}}, "history/retentionDays"),
        ({"image": {"digest": "abc"}}, "image/digest"),
        ({"ports": {"health": 9443}}, "give each a different number"),
        ({"hostNetwork": True, "networkPolicy": {"enabled": True}}, "set one of them to false"),
    ],
)
def test_chart_error_names_the_invalid_value(render, values, expected_text):
    assert expected_text in render(check=False, **values)


@pytest.mark.parametrize(("enabled", "expected_labels"), [({}, {"a": "b"}), ({"enabled": False}, {})])
def test_configuration_applies_unless_disabled(render, tmp_path, enabled, expected_labels):
    values = {"configuration": enabled | {"defaultPodLabels": {"a": "b"}}}
    assert load_rendered_configuration(render(**values), tmp_path).default_pod_labels == expected_labels


def test_default_policies_are_passed_to_operator_configuration(render, tmp_path):
    objects = render(defaultPolicies={"platform": {"limits": {"gpu": 8}}}, configuration={"enabled": False})
    (policy,) = build_default_policies(load_rendered_configuration(objects, tmp_path))
    assert (policy.metadata.name, policy.spec.limits.gpu) == ("default/platform", 8)


def test_replicas_are_spread_by_default(render):
    template = get_only_object(render(replicas=2), "Deployment")["spec"]["template"]
    constraints = template["spec"]["topologySpreadConstraints"]
    assert [constraint["topologyKey"].split("/")[1] for constraint in constraints] == ["hostname", "zone"]
    for constraint in constraints:
        assert constraint["labelSelector"]["matchLabels"].items() <= template["metadata"]["labels"].items()
    assert "topologySpreadConstraints" not in get_pod_spec(render(topologySpreadConstraints=[]))


def test_pod_options_are_passed_to_operator_and_accepted_by_api_server(render, control_plane, tmp_path):
    digest, volume, mount = f"sha256:{'a' * 64}", {"name": "ca", "emptyDir": {}}, {"name": "ca", "mountPath": "/ca"}
    values = {
        "image": {"digest": digest},
        "envFrom": [{"secretRef": {"name": "proxy"}}],
        "extraArgs": ["--log-level=debug"],
        "extraVolumes": [volume],
        "extraVolumeMounts": [mount],
        "ports": {"metrics": 18080, "health": 18082},
    }
    objects, network_objects = render(**values, hostNetwork=True), render(**values, networkPolicy={"enabled": True})
    pod, configuration = get_pod_spec(objects), load_rendered_configuration(objects, tmp_path)
    (container,) = pod["containers"]
    assert container["image"] == get_pod_spec(objects, "Job")["containers"][0]["image"]
    assert container["image"] == f"rayward:{__version__}@{digest}"
    assert (container["envFrom"], container["volumeMounts"][-1], pod["volumes"][-1]) == (
        values["envFrom"],
        mount,
        volume,
    )
    assert (pod["hostNetwork"], pod["dnsPolicy"]) == (True, "ClusterFirstWithHostNet")
    assert get_only_object(objects, "Deployment")["spec"]["strategy"]["rollingUpdate"]["maxSurge"] == 0
    assert [port["containerPort"] for port in container["ports"]] == [18080, 18082, 9443]
    assert (configuration.metrics_addr, configuration.probe_addr, configuration.log_level) == (
        ":18080",
        ":18082",
        "debug",
    )
    policy = get_only_object(network_objects, "NetworkPolicy")
    assert [rule["ports"][0]["port"] for rule in policy["spec"]["ingress"]] == [18080, 9443]
    assert policy["spec"]["egress"] == [{}]
    for obj in policy, get_only_object(objects, "Deployment"):
        del obj["metadata"]["namespace"]
        BlockingKubeClient(control_plane).run_kubectl("apply", "--dry-run=server", "-f", "-", stdin=json.dumps(obj))


def test_single_namespace_install_renders_only_namespaced_objects(render):
    objects = render(singleNamespaceInstall=True, webhook={"enabled": False}, crds={"install": False}, history={})
    assert {obj["metadata"].get("namespace") for obj in objects} == {"rayward-system"}


def test_dry_run_renders_no_crd_job_or_webhook(render):
    assert not {"Job", "ValidatingWebhookConfiguration"} & {obj["kind"] for obj in render(dryRun=True)}


def test_monitoring_selects_metrics_port_and_embeds_alerts_and_dashboard(render):
    objects = render(metrics=MONITORING, replicas=2)
    monitor = get_only_object(objects, "ServiceMonitor")["spec"]
    selected = [
        obj
        for obj in objects
        if obj["kind"] == "Service"
        and monitor["selector"]["matchLabels"].items() <= obj["metadata"]["labels"].items()
        and monitor["endpoints"][0]["port"] in [port["name"] for port in obj["spec"]["ports"]]
    ]
    assert len(selected) == 1
    assert get_only_object(objects, "PrometheusRule")["spec"] == load_value(
        (CHART / "files" / "alerts.yaml").read_text()
    )
    assert (
        get_only_object(objects, "ConfigMap")["data"]["rayward.json"]
        == (CHART / "files" / "dashboard.json").read_text()
    )
    assert get_only_object(objects, "PodDisruptionBudget")


def select_history_objects(objects):
    return [obj for obj in objects if obj["metadata"]["labels"]["app.kubernetes.io/component"] == "history"]


def test_history_values_are_passed_to_its_command_and_not_the_operator(render):
    values = {
        "persistence": {"size": "100Gi", "storageClassName": "fast"},
        "logRetentionDays": 0.5,
        "envFrom": [{"secretRef": {"name": "bucket"}}],
        "podLabels": {"a": "b"},
        "proxyGroups": ["ml", "platform"],
    }
    shared = {"defaultPolicies": {"platform": {}}, "metrics": MONITORING, "networkPolicy": {"enabled": True}}
    all_objects = render(history=values, **shared)
    objects = select_history_objects(all_objects)
    assert [obj for obj in all_objects if obj not in objects] == render(**shared)
    (container,) = get_pod_spec(objects)["containers"]
    flags = history.command.make_context("history", container["args"][1:]).params
    assert (flags["max_size"], flags["log_retention_days"], flags["config"].name) == (80 << 30, 0.5, "config.yaml")
    assert container["envFrom"] == values["envFrom"]
    assert get_only_object(objects, "PersistentVolumeClaim")["spec"]["storageClassName"] == "fast"
    (binding,) = (obj for obj in objects if "subjects" in obj and obj["metadata"]["name"].endswith("-proxy"))
    assert [subject["name"] for subject in binding["subjects"]] == ["ml", "platform"]
    assert {"ServiceMonitor", "NetworkPolicy"} <= {obj["kind"] for obj in objects}


@pytest.mark.parametrize("values", [{"dryRun": True}, {"rbacEnable": False}])
def test_history_is_omitted_when_it_could_not_run(render, values):
    assert not select_history_objects(render(history={}, **values))


def test_chart_renders_without_the_values_that_an_earlier_release_lacks(render):
    """`helm upgrade --reuse-values` replaces the chart's defaults with the previous release's values."""
    missing_values = dict.fromkeys(("history", "hostNetwork", "ports", "networkPolicy", "defaultPolicies", "extraArgs"))
    assert render(**missing_values) == render()
    assert "--reset-then-reuse-values" in render(check=False, history={"enabled": True, "persistence": None})


def test_history_uses_an_empty_dir_when_the_cluster_has_no_default_storage_class(control_plane):
    def install_dry_run():
        arguments = ("install", "rayward", CHART, "--dry-run=server", "--no-hooks", "--output=json")
        release = json.loads(run_helm(control_plane, *arguments).stdout)
        volumes = get_pod_spec(select_history_objects(parse_manifests(release["manifest"])))["volumes"]
        return "persistentVolumeClaim" in volumes[1], "no persistent volume" in release["info"]["notes"]

    assert install_dry_run() == (False, True)
    kube, kind = BlockingKubeClient(control_plane), Kind("StorageClass", "storage.k8s.io/v1", "storageclasses", False)
    metadata = {"name": "default", "annotations": {"storageclass.kubernetes.io/is-default-class": "true"}}
    kube.create({"metadata": metadata, "provisioner": "example.com/none"}, kind)
    try:
        assert install_dry_run() == (True, False)
    finally:
        kube.delete(kind, "default")
