import pytest

from rayward.api import kinds, well_known
from rayward.api.meta import ObjectMeta
from rayward.api.policy import DisruptionBudget, RayPolicySpec
from rayward.core.builders.cluster_objects import OWNED_KINDS, PRUNED_KINDS, build_owned_objects
from rayward.core.builders.pods import build_head_pod
from rayward.core.builders.services import build_head_service, build_serve_service
from rayward.core.owned_objects import DesiredObject, plan_apply, plan_prune
from rayward.core.policy import EffectivePolicy
from rayward.core.settings import Settings
from tests.core.builders.factories import (
    NOW,
    build_cluster,
    build_context,
    build_objects_of_kind,
    build_running_pod,
    build_stored_objects,
    build_template,
    build_worker,
)

OWNER = ObjectMeta(name="app", namespace="ml", uid="owner-uid")
OPERATOR = Settings(operator_namespace="rayward", operator_labels={"app": "rayward"})
MEMBERS = {"podSelector": {"matchLabels": {well_known.CLUSTER: "demo"}}}


def get_head_service(cluster, **fields):
    [service] = build_objects_of_kind(cluster, kinds.SERVICE, **fields).values()
    return service


def get_ports(service):
    return {port["name"]: port["port"] for port in service["spec"]["ports"]}


def list_pruned_names(before, after, **fields):
    state = build_context(
        after, **({"owned_objects": build_stored_objects(build_owned_objects(build_context(before)))} | fields)
    )
    return [action.name for action in plan_prune(build_owned_objects(state), state.owned_objects, PRUNED_KINDS)]


def build_origin_metadata(kind, **more_labels):
    owner = {"kind": kind, "name": "app", "controller": True}
    return {
        "labels": {well_known.ORIGIN_KIND: kind, well_known.ORIGIN_NAME: "app", **more_labels},
        "ownerReferences": [owner],
    }


@pytest.mark.parametrize(
    ("spec", "mode", "expected"),
    [
        ({}, "Off", ["Service"]),
        ({"authOptions": {"mode": "token"}}, "Off", ["Service", "Secret"]),
        ({"enableInTreeAutoscaling": True}, "BuiltIn", ["Service", "ServiceAccount"]),
        ({"enableInTreeAutoscaling": True}, "Sidecar", ["Service", "ServiceAccount", "Role", "RoleBinding"]),
        (
            {"head": {"template": build_template({"serviceAccountName": "own"})}},
            "Sidecar",
            ["Service", "Role", "RoleBinding"],
        ),
    ],
)
def test_owned_objects_depend_on_spec_and_autoscaler_mode(spec, mode, expected):
    desired_objects = build_owned_objects(build_context(build_cluster(**spec), autoscaler=mode))
    assert [desired.kind.name for desired in desired_objects] == expected
    assert all(desired.kind in OWNED_KINDS for desired in desired_objects)


def test_head_service_is_headless_with_default_ports():
    service = get_head_service(build_cluster(headServiceAnnotations={"a": "b"}))
    assert get_ports(service) == {
        "client": 10001,
        "dashboard": 8265,
        "gcs-server": 6379,
        "metrics": 8080,
        "serve": 8000,
    }
    assert (service["spec"]["clusterIP"], service["spec"]["publishNotReadyAddresses"]) == ("None", True)
    assert service["metadata"]["annotations"] == {"a": "b"}
    assert "clusterIP" not in get_head_service(build_cluster(), settings=Settings(head_cluster_ip_service=True))["spec"]


def test_custom_head_service_keeps_ports_but_not_selector():
    user_defined = {
        "metadata": {"name": "front", "namespace": "elsewhere"},
        "spec": {"selector": {"a": "b"}, "ports": [{"name": "web", "port": 8265}]},
    }
    declared = build_template(ports=[{"containerPort": 6379}, {"name": "dashboard", "containerPort": 8265}])
    service = get_head_service(
        build_cluster(head={"headService": user_defined, "serviceType": "NodePort", "template": declared})
    )
    assert (service["metadata"]["name"], service["metadata"]["namespace"]) == ("front", "ml")
    assert get_ports(service) == {"web": 8265, "6379-port": 6379, "metrics": 8080}
    assert service["spec"]["type"] == "NodePort" and "a" not in service["spec"]["selector"]


def test_head_service_selects_running_head_when_labels_change():
    renamed = build_cluster(head={"labels": {"app.kubernetes.io/name": "mine", "app.kubernetes.io/created-by": "me"}})
    old, new = (build_head_pod(build_context(ray_cluster)) for ray_cluster in (build_cluster(), renamed))
    existing = build_stored_objects(build_owned_objects(build_context(build_cluster())))
    for pod, head in (old, build_running_pod(old)), (new, None):
        selector = get_head_service(renamed, head=head, owned_objects=existing)["spec"]["selector"]
        assert selector.items() <= pod["metadata"]["labels"].items()


def test_service_is_recreated_when_it_needs_cluster_ip():
    assert list_pruned_names(build_cluster(), build_cluster(head={"serviceType": "LoadBalancer"})) == ["demo-head-svc"]
    assert (
        list_pruned_names(
            build_cluster(head={"serviceType": "NodePort"}), build_cluster(head={"serviceType": "LoadBalancer"})
        )
        == []
    )


def test_previous_head_service_is_retained_while_older_pods_exist():
    renamed = build_cluster(head={"headService": {"metadata": {"name": "front"}}})
    both = build_stored_objects(build_owned_objects(build_context(build_cluster()))) | build_stored_objects(
        build_owned_objects(build_context(renamed)), created=NOW + 9
    )
    assert (
        list_pruned_names(
            build_cluster(), renamed, owned_objects=both, pods=[build_running_pod(build_worker(build_cluster()))]
        )
        == []
    )
    assert list_pruned_names(
        build_cluster(), renamed, owned_objects=both, pods=[build_running_pod(build_worker(renamed), created=NOW + 10)]
    ) == ["demo-head-svc"]


def test_serve_and_headless_services_are_built_when_requested():
    demo = build_cluster(worker={"numOfHosts": 2}, metadata={"annotations": {"ray.io/enable-serve-service": "true"}})
    services = build_objects_of_kind(demo, kinds.SERVICE)
    assert services["demo-headless"]["spec"]["selector"] == {well_known.CLUSTER: "demo", well_known.NODE_TYPE: "worker"}
    assert services["demo-serve-svc"]["spec"]["selector"] == {well_known.CLUSTER: "demo"}
    assert list_pruned_names(demo, build_cluster()) == ["demo-headless", "demo-serve-svc"]


def test_serve_service_of_incremental_upgrade_is_not_pruned():
    demo = build_cluster(metadata=build_origin_metadata("RayService"))
    body = build_serve_service(kinds.RAY_CLUSTER, demo.metadata, demo)
    state = build_context(demo, owned_objects=build_stored_objects([DesiredObject(kind=kinds.SERVICE, body=body)]))
    desired_objects = build_owned_objects(state)
    assert body["spec"]["selector"] == {well_known.CLUSTER: "demo", well_known.SERVE: "true"}
    assert plan_prune(desired_objects, state.owned_objects, PRUNED_KINDS) == []
    assert [action.body["metadata"]["name"] for action in plan_apply(desired_objects, state.owned_objects)] == [
        "demo-head-svc"
    ]


def test_owner_services_select_current_cluster():
    declared = [
        {"name": name, "containerPort": port} for name, port in (("serve", 1), ("serve-grpc", 2), ("server", 3))
    ]
    demo = build_cluster(head={"template": build_template(ports=declared)})
    user_defined = {"spec": {"ports": [{"name": "serve", "port": 80, "targetPort": 1}]}}
    assert get_ports(build_serve_service(kinds.RAY_SERVICE, OWNER, demo, user_defined)) == {
        "serve": 80,
        "serve-grpc": 2,
    }
    assert (
        build_serve_service(
            kinds.RAY_SERVICE, OWNER, build_cluster(head={"template": build_template(ports=declared[2:])})
        )
        is None
    )
    service = build_head_service(kinds.RAY_JOB, OWNER, demo, Settings())
    assert (service["metadata"]["name"], service["spec"]["selector"][well_known.CLUSTER]) == ("app-head-svc", "demo")


def test_ingress_inherits_cluster_annotations_except_internal_ones():
    annotations = {
        "kubernetes.io/ingress.class": "nginx",
        "nginx/rewrite": "/",
        "kubectl.kubernetes.io/last-applied-configuration": "{}",
        well_known.AUTOSCALED_REPLICAS: "{}",
    }
    options = {"host": "ray.example.com", "path": "/ray", "tls": [{"secretName": "tls"}]}
    demo = build_cluster(head={"enableIngress": True, "ingressOptions": options}, metadata={"annotations": annotations})
    ingress = build_objects_of_kind(demo, kinds.INGRESS)["demo-head-ingress"]
    backend = {"service": {"name": "demo-head-svc", "port": {"number": 8265}}}
    assert ingress["metadata"]["annotations"] == {"nginx/rewrite": "/"}
    assert ingress["spec"] == {
        "ingressClassName": "nginx",
        "tls": [{"secretName": "tls"}],
        "rules": [
            {"host": "ray.example.com", "http": {"paths": [{"path": "/ray", "pathType": "Prefix", "backend": backend}]}}
        ],
    }


def test_openshift_route_host_fits_dns_label():
    demo = build_cluster(head={"enableIngress": True}, metadata={"name": "c" * 48})
    [(name, route)] = build_objects_of_kind(demo, kinds.ROUTE, settings=Settings(openshift=True)).items()
    assert (name, route["spec"]["port"]) == ("c" * 48, {"targetPort": 8265})
    assert build_objects_of_kind(demo, kinds.INGRESS, settings=Settings(openshift=True)) == {}
    assert build_objects_of_kind(demo, kinds.INGRESS, settings=Settings(openshift=True, ingress_on_openshift=True))


@pytest.mark.parametrize(
    ("metadata", "expected_ports"),
    [
        ({}, [6379]),
        (build_origin_metadata("RayJob"), [6379, 8265]),
        (build_origin_metadata("RayService"), [6379, 8265, 8000]),
    ],
)
def test_network_policy_allows_operator_only_on_required_head_ports(metadata, expected_ports):
    policies = build_objects_of_kind(
        build_cluster(networkPolicy={}, metadata=metadata), kinds.NETWORK_POLICY, settings=OPERATOR
    )
    operator = {
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "rayward"}},
        "podSelector": {"matchLabels": {"app": "rayward"}},
    }
    assert policies["demo-head"]["spec"]["ingress"] == [
        {"from": [MEMBERS]},
        {"from": [operator], "ports": [{"protocol": "TCP", "port": port} for port in expected_ports]},
    ]
    assert policies["demo-workers-cpu"]["spec"]["ingress"] == [{"from": [MEMBERS]}]
    assert all(policy["spec"]["egress"] == [{"to": [MEMBERS]}] for policy in policies.values())


def test_network_policy_allows_submitter_on_dashboard_port():
    demo = build_cluster(
        networkPolicy={}, metadata=build_origin_metadata("RayJob", **{"ray.io/job-submission-mode": "K8sJobMode"})
    )
    submitter = {"podSelector": {"matchLabels": {well_known.ORIGIN_NAME: "app", well_known.ORIGIN_KIND: "RayJob"}}}
    assert build_objects_of_kind(demo, kinds.NETWORK_POLICY)["demo-head"]["spec"]["ingress"][1:] == [
        {"from": [submitter], "ports": [{"protocol": "TCP", "port": 8265}]}
    ]


def test_network_policy_applies_group_overrides_and_covers_removed_groups():
    dns, web = ({"ports": [{"port": port}]} for port in (53, 443))
    config = {
        "mode": "DenyAllEgress",
        "worker": {"egressRules": [dns]},
        "workerGroups": [{"groupName": "cpu", "egressRules": [web]}],
    }
    leftover = build_running_pod(build_worker(build_cluster(worker={"groupName": "gone"})))
    policies = build_objects_of_kind(build_cluster(networkPolicy=config), kinds.NETWORK_POLICY, pods=[leftover])
    assert {name: policy["spec"]["egress"][1:] for name, policy in policies.items()} == {
        "demo-head": [],
        "demo-workers-cpu": [web],
        "demo-workers-gone": [dns],
    }
    assert all(policy["spec"]["policyTypes"] == ["Egress"] for policy in policies.values())


@pytest.mark.parametrize(
    ("allowed", "replicas", "live", "retained"), [(1, 6, 0, 5), ("25%", 6, 6, 4), (1, 2, 4, 3), (1, 0, 0, 0)]
)
def test_disruption_budget_follows_worker_count(allowed, replicas, live, retained):
    policy = EffectivePolicy(spec=RayPolicySpec(disruption_budget=DisruptionBudget(max_unavailable=allowed)))
    demo = build_cluster(worker={"replicas": replicas})
    [budget] = build_objects_of_kind(
        demo, kinds.DISRUPTION_BUDGET, policy=policy, pods=[build_running_pod(build_worker(demo))] * live
    ).values()
    assert budget["spec"]["selector"] == {"matchLabels": {well_known.CLUSTER: "demo", well_known.NODE_TYPE: "worker"}}
    assert budget["spec"]["minAvailable"] == retained
