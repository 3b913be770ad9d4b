"""Routes traffic to a RayService: its Services, and the label that makes a head pod a Serve endpoint."""

from functools import partial

from msgspec.structs import replace

from rayward.api import kinds, well_known
from rayward.api.kinds import Kind
from rayward.api.meta import Manifest, ObjectMeta, Unstructured
from rayward.api.serve_config import get_serve_port
from rayward.core.builders import names, services
from rayward.core.name_conflicts import resolve_name
from rayward.core.owned_objects import DesiredObject, build_backoff_key, plan_apply, plan_delete_owned, plan_prune
from rayward.core.patches import patch_object
from rayward.core.plan import Action, Cause
from rayward.core.service import gateway, shared_endpoints
from rayward.core.service.shared_endpoints import ENDPOINT_LABEL
from rayward.core.service.snapshot import ManagedCluster, ServiceSnapshot

INGRESS_KINDS = (kinds.SERVICE, kinds.GATEWAY, kinds.HTTP_ROUTE)


def plan_ingress_objects(snapshot: ServiceSnapshot) -> list[Action]:
    """Point the Services and routes at the active cluster. Without one, existing objects keep their addresses."""
    active, service = snapshot.active, snapshot.service
    if active is None:
        return _reserve_address(snapshot)
    # The active cluster may be outdated, and is then not edited in place.
    spec = replace(
        active.cluster.spec, head_service_annotations=service.spec.ray_cluster_config.head_service_annotations
    )
    bodies = [
        services.build_head_service(
            kinds.RAY_SERVICE, service.metadata, replace(active.cluster, spec=spec), snapshot.settings
        )
    ]
    # A serve Service created under an earlier strategy may still have clients.
    if not snapshot.upgrade_options or _list_serve_services(snapshot):
        bodies.append(_build_serve_service(kinds.RAY_SERVICE, service.metadata, active, service.spec.serve_service))
        if shared_endpoints.is_shared_selector_due(snapshot, _list_serve_services(snapshot)):
            bodies[-1]["spec"]["selector"] = {ENDPOINT_LABEL: snapshot.pending_name, well_known.SERVE: "true"}
    desired = [DesiredObject(kind=kinds.SERVICE, body=body, records_creation_event=True) for body in bodies]
    replaced = _list_replaced_serve_services(snapshot, bodies[-1])
    desired = services.filter_patchable(desired, snapshot.owned_objects)
    actions = plan_apply(desired + gateway.build_gateway_objects(snapshot), snapshot.owned_objects)
    selector = {key: bodies[-1]["spec"]["selector"].get(key) for key in (well_known.CLUSTER, ENDPOINT_LABEL)}
    actions += [
        _plan_selector_update(old, selector)
        for old in replaced
        if any((old.spec.get("selector") or {}).get(key) != value for key, value in selector.items())
    ]
    prunable = {key: value for key, value in snapshot.owned_objects.items() if value not in replaced}
    actions += plan_prune(desired, prunable, [kinds.SERVICE], partial(names.is_original, service.metadata))
    for managed_cluster in filter(None, (active, snapshot.pending)) if gateway.is_in_use(snapshot) else ():
        actions += plan_apply([_build_cluster_service(snapshot, managed_cluster)], managed_cluster.owned_objects)
    return actions


def _reserve_address(snapshot: ServiceSnapshot) -> list[Action]:
    """Create the serve Service without endpoints, so that its load balancer is provisioned while Ray starts."""
    pending, service = snapshot.pending, snapshot.service
    if pending is None or snapshot.upgrade_options or _list_serve_services(snapshot):
        return []
    body = _build_serve_service(kinds.RAY_SERVICE, service.metadata, pending, service.spec.serve_service)
    body["spec"]["selector"][well_known.CLUSTER] = ""
    return plan_apply(
        [DesiredObject(kind=kinds.SERVICE, body=body, records_creation_event=True)], snapshot.owned_objects
    )


def list_ingress_objects(snapshot: ServiceSnapshot) -> list[tuple[Kind, Unstructured]]:
    """List the Services, Gateway and route that the service created, without users' copies of them."""
    metadata, user_defined_key = snapshot.service.metadata, (kinds.SERVICE, _get_user_serve_service_name(snapshot))
    return [
        (key[0], owned_object)
        for key, owned_object in snapshot.owned_objects.items()
        if key[0] in INGRESS_KINDS
        and (key == user_defined_key or names.is_original(metadata, key[0], owned_object.metadata))
    ]


def list_generated_keys(snapshot: ServiceSnapshot) -> list[tuple[Kind, str]]:
    """List the kinds and names of the service's Services, Gateway and route, unless the user has defined the name."""
    metadata = snapshot.service.metadata
    keys = [(kind, gateway.get_object_name(snapshot, kind)) for kind in (kinds.GATEWAY, kinds.HTTP_ROUTE)]
    keys.append((kinds.SERVICE, names.get_owner_head_service_name(metadata)))
    if not _get_user_serve_service_name(snapshot):
        keys.append(
            (kinds.SERVICE, resolve_name(metadata, kinds.SERVICE, names.format_serve_service_name(metadata.name)))
        )
    return keys


def delete_ingress_objects(snapshot: ServiceSnapshot, cause: str) -> list[Action]:
    return [
        plan_delete_owned(kind, ingress_object, cause)
        for kind, ingress_object in list_ingress_objects(snapshot)
        if not ingress_object.metadata.deletion_timestamp
    ]


def get_selected_cluster(snapshot: ServiceSnapshot) -> str:
    return next(map(_get_cluster_selector, _list_serve_services(snapshot)), "")


def has_route_to(snapshot: ServiceSnapshot, cluster: str) -> bool:
    selected = any(
        _get_cluster_selector(service) == cluster
        or shared_endpoints.selects_cluster(service, snapshot.clusters[cluster])
        for service in _list_serve_services(snapshot)
    )
    return selected or gateway.has_route_to(snapshot, cluster)


def is_split_applied(snapshot: ServiceSnapshot) -> bool:
    """Return whether the serve Service's endpoints follow the traffic split of the rolling upgrade."""
    values = map(shared_endpoints.get_selector_value, _list_serve_services(snapshot))
    return all(value == snapshot.pending_name for value in values) and not shared_endpoints.plan_endpoint_labels(
        snapshot
    )


def describe_service_failure(snapshot: ServiceSnapshot) -> str:
    prefix = build_backoff_key(kinds.SERVICE, "")
    return next(
        (failure.message for backoff_key, failure in snapshot.failures.items() if backoff_key.startswith(prefix)), ""
    )


def count_endpoints(snapshot: ServiceSnapshot) -> int:
    active, pending = snapshot.active, snapshot.pending
    if active is None:
        return 0
    routed = (
        [active, pending] if pending and snapshot.status.pending_service_status.traffic_routed_percent else [active]
    )
    serve_services = [*filter(None, map(gateway.find_cluster_service, routed))] if snapshot.upgrade_options else []
    serve_services = serve_services or _list_serve_services(snapshot)
    if not serve_services and active.serving and not describe_service_failure(snapshot):
        return snapshot.status.num_serve_endpoints  # KubeRay's Service is not in the cache until it is adopted.
    return len(
        set[str]().union(
            *(snapshot.endpoints.get(ingress_object.metadata.uid, ()) for ingress_object in serve_services)
        )
    )


def get_proxy_port(snapshot: ServiceSnapshot, managed_cluster: ManagedCluster) -> int:
    """Return the port for the head proxy's health check, or 0 if the result is known or has no effect."""
    head, applications = managed_cluster.head, managed_cluster.applications
    labelled = head is not None and head.metadata.labels.get(well_known.SERVE) == "true"
    deployed = applications is None or any(application.deployments for application in applications.values())
    should_probe = (
        (labelled or (deployed and managed_cluster.serve_state is not None))
        and not snapshot.service.spec.exclude_head_pod_from_serve_svc
        and managed_cluster.has_proxies
    )
    return get_serve_port(managed_cluster.cluster.spec.head_group_spec) if should_probe else 0


def plan_head_label(snapshot: ServiceSnapshot, managed_cluster: ManagedCluster) -> list[Action]:
    """Label the head with its proxy's health. A readiness probe cannot do this: Serve needs a ready head to start."""
    head = managed_cluster.head
    is_serving = False if snapshot.service.spec.exclude_head_pod_from_serve_svc else managed_cluster.proxy_healthy
    if head is None or is_serving is None or snapshot.service.malformed:
        return []
    value = str(is_serving).lower()
    if head.metadata.labels.get(well_known.SERVE) == value:
        return []
    patch = patch_object(
        kinds.POD,
        head.metadata,
        {"metadata": {"labels": {well_known.SERVE: value}}},
        cause=Cause(
            "UpdatedHeadPodServeLabel", f"Head pod {head.name} {'accepts' if is_serving else 'accepts no'} requests"
        ),
        backoff_key=build_backoff_key(kinds.POD, head.name),
        on_failure="FailedToUpdateHeadPodServeLabel",
    )
    return [patch]


def _get_user_serve_service_name(snapshot: ServiceSnapshot) -> str:
    return ((snapshot.service.spec.serve_service or {}).get("metadata") or {}).get("name") or ""


def _list_replaced_serve_services(snapshot: ServiceSnapshot, desired: Manifest) -> list[Unstructured]:
    """List the serve Services that must keep serving because `desired`, which has a new name, does not exist yet."""
    name = desired["metadata"]["name"]
    if (kinds.SERVICE, name) in snapshot.owned_objects:
        return []
    failure = snapshot.failures.get(build_backoff_key(kinds.SERVICE, name))
    # A node port or cluster IP can move to the new Service only after the old one has released it.
    # The API server does not allocate external addresses, so sharing one never causes a rejection.
    allocated = desired["spec"] | {"loadBalancerIP": None, "externalIPs": None}
    required = services.list_fixed_addresses(allocated) if failure and failure.code == 422 else set()
    return [
        old for old in _list_serve_services(snapshot) if required.isdisjoint(services.list_fixed_addresses(old.spec))
    ]


def _plan_selector_update(service: Unstructured, selector: Manifest) -> Action:
    name = service.metadata.name
    return patch_object(
        kinds.SERVICE,
        service.metadata,
        {"spec": {"selector": selector}},
        cause=Cause("UpdatedService", f"Service {name} now selects the pods that serve"),
        backoff_key=build_backoff_key(kinds.SERVICE, name),
        on_failure="FailedToUpdateService",
    )


def _get_cluster_selector(service: Unstructured) -> str:
    return str((service.spec.get("selector") or {}).get(well_known.CLUSTER, ""))


def _list_serve_services(snapshot: ServiceSnapshot) -> list[Unstructured]:
    return [
        ingress_object
        for kind, ingress_object in list_ingress_objects(snapshot)
        if kind == kinds.SERVICE and well_known.SERVE in ingress_object.metadata.labels
    ]


def _build_serve_service(
    kind: Kind, owner: ObjectMeta, managed_cluster: ManagedCluster, custom: Manifest | None
) -> Manifest:
    """Build a serve Service, with Serve's default port if the head container declares none."""
    custom = custom or {}
    spec = custom.get("spec") or {}
    default_ports = [{"name": "serve", "port": get_serve_port(managed_cluster.cluster.spec.head_group_spec)}]
    body = services.build_serve_service(
        kind, owner, managed_cluster.cluster, {**custom, "spec": {**spec, "ports": spec.get("ports") or default_ports}}
    )
    assert body is not None
    return body


def _build_cluster_service(snapshot: ServiceSnapshot, managed_cluster: ManagedCluster) -> DesiredObject:
    custom = snapshot.service.spec.serve_service or {}
    unnamed = {**custom, "metadata": {**(custom.get("metadata") or {}), "name": ""}}
    body = _build_serve_service(kinds.RAY_CLUSTER, managed_cluster.cluster.metadata, managed_cluster, unnamed)
    body["spec"] = services.remove_fixed_addresses(body["spec"])
    return DesiredObject(kind=kinds.SERVICE, body=body, records_creation_event=True)
