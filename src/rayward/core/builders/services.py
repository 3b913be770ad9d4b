"""The Services of a RayCluster, and those by which a RayJob or RayService exposes its current cluster."""

from rayward.api import well_known
from rayward.api.cluster import RayCluster, RayClusterSpec
from rayward.api.kinds import RAY_CLUSTER, RAY_SERVICE, SERVICE, Kind
from rayward.api.meta import Manifest, ObjectMeta
from rayward.core.builders import names
from rayward.core.builders.context import BuildContext
from rayward.core.builders.metadata import (
    APP_LABELS,
    IDENTIFIER,
    build_owned_manifest,
    build_pod_labels,
    format_identifier,
    get_origin_kind,
)
from rayward.core.builders.ports import get_head_ports, get_port
from rayward.core.owned_objects import DesiredObject, OwnedObjects
from rayward.core.settings import Settings
from rayward.sdk.ports import DASHBOARD, GCS

_ADDRESS_FIELDS = frozenset(
    {
        "clusterIP",
        "clusterIPs",
        "externalIPs",
        "externalTrafficPolicy",
        "healthCheckNodePort",
        "loadBalancerIP",
        "loadBalancerClass",
        "loadBalancerSourceRanges",
        "allocateLoadBalancerNodePorts",
    }
)


def build_cluster_services(context: BuildContext) -> list[DesiredObject]:
    cluster = context.cluster
    services = [_build_cluster_head_service(context)]
    if any(group.num_of_hosts > 1 for group in cluster.spec.worker_group_specs):
        services.append(_build_headless_service(cluster))
    if cluster.metadata.annotations.get(well_known.ENABLE_SERVE_SERVICE) == "true":
        services.extend(filter(None, [build_serve_service(RAY_CLUSTER, cluster.metadata, cluster)]))
    desired = [DesiredObject(kind=SERVICE, body=service) for service in services]
    retained_names = _list_previous_head_services(context)
    if get_origin_kind(cluster) == RAY_SERVICE.name:
        # For an incremental upgrade, the RayService creates this Service with the cluster as its owner.
        retained_names.append(names.format_serve_service_name(cluster.metadata.name))
    retained = [
        DesiredObject(kind=SERVICE, body={"metadata": {"name": name}}, update_mode="keep")
        for name in retained_names
        if (SERVICE, name) in context.owned_objects
    ]
    return filter_patchable(desired, context.owned_objects) + retained


def build_head_service(kind: Kind, owner: ObjectMeta, cluster: RayCluster, settings: Settings) -> Manifest:
    """Build the Service `<owner>-head-svc` of a RayJob or a RayService."""
    metadata, spec = _build_head_service_parts(cluster, settings)
    metadata["name"] = names.format_owner_head_service_name(owner.name)
    metadata["annotations"].pop(well_known.CREATED_AS, None)
    if kind != RAY_SERVICE:
        spec = remove_fixed_addresses(spec)  # A job's cluster has them, as it is used before this Service exists.
    metadata["labels"] = {
        well_known.ORIGIN_NAME: owner.name,
        well_known.ORIGIN_KIND: kind.name,
        well_known.NODE_TYPE: "head",
        IDENTIFIER: format_identifier(owner.name, "head"),
    }
    return build_owned_manifest(SERVICE, kind, owner, metadata, spec=spec)


def build_serve_service(
    kind: Kind, owner: ObjectMeta, cluster: RayCluster, custom: Manifest | None = None
) -> Manifest | None:
    """Build `<owner>-serve-svc`, based on `custom`, a RayService's `serveService`. Return `None` if it has no port."""
    metadata, spec = _copy_custom_service(custom, cluster.spec)
    user_ports = {port.get("name"): port for port in spec.get("ports") or ()}
    serve_ports = {
        name: port for name, port in get_head_ports(cluster.spec).items() if name.partition("-")[0] == "serve"
    }
    spec["ports"] = [user_ports.get(name, {"name": name, "port": port}) for name, port in serve_ports.items()] or [
        *user_ports.values()
    ]
    if not spec["ports"]:
        return None
    is_for_ray_service = kind == RAY_SERVICE or get_origin_kind(cluster) == RAY_SERVICE.name
    spec["selector"] = {well_known.CLUSTER: cluster.metadata.name} | (
        {well_known.SERVE: "true"} if is_for_ray_service else {}
    )
    metadata["name"] = metadata.get("name") or names.format_serve_service_name(owner.name)
    metadata["labels"] |= {
        well_known.ORIGIN_NAME: owner.name,
        well_known.ORIGIN_KIND: (RAY_SERVICE if is_for_ray_service else kind).name,
        well_known.SERVE: f"{owner.name}-serve",
    }
    return build_owned_manifest(SERVICE, kind, owner, metadata, spec=spec)


def list_fixed_addresses(spec: Manifest) -> set[str | int]:
    """List the node ports and IP addresses in `spec`, each of which only one Service can have."""
    addresses = [spec.get(field) for field in ("clusterIP", "loadBalancerIP", "healthCheckNodePort")]
    addresses += [*(spec.get("clusterIPs") or ()), *(spec.get("externalIPs") or ())]
    addresses += [port.get("nodePort") for port in spec.get("ports") or ()]
    return {address for address in addresses if address and address != "None"}


def remove_fixed_addresses(spec: Manifest) -> Manifest:
    """Return `spec` as that of an internal Service, if it has addresses that another Service must get.

    The type changes too, because the API server keeps the node ports of an existing Service that omits them.
    """
    if not list_fixed_addresses(spec):
        return spec
    ports = [{key: value for key, value in port.items() if key != "nodePort"} for port in spec["ports"]]
    internal_spec = {key: value for key, value in spec.items() if key not in _ADDRESS_FIELDS}
    return internal_spec | {"type": "ClusterIP", "ports": ports} | ({"clusterIP": "None"} if _is_headless(spec) else {})


def filter_patchable(desired: list[DesiredObject], existing: OwnedObjects) -> list[DesiredObject]:
    """Exclude Services that must gain or lose a cluster IP, which is immutable. They are pruned and then recreated."""
    return [
        service
        for service in desired
        if service.key not in existing
        or _is_headless(existing[service.key].spec) == _is_headless(service.body.get("spec", {}))
    ]


def _build_cluster_head_service(context: BuildContext) -> Manifest:
    cluster = context.cluster
    metadata, spec = _build_head_service_parts(cluster, context.settings)
    name = metadata["name"] = names.get_head_service_name(cluster)
    if get_origin_kind(cluster) == RAY_SERVICE.name:
        spec = remove_fixed_addresses(spec)  # They belong to the RayService's Service, which outlives the cluster.
    if spec.get("type", "ClusterIP") == "ClusterIP" and not spec.get("externalIPs"):
        # Workers and submitters need these. An external Service must not expose a port that the user left out.
        required_ports = {port.names[0]: get_port(cluster.spec.head_group_spec, port) for port in (GCS, DASHBOARD)}
        spec["ports"] = _add_missing_ports(spec["ports"], required_ports)
    metadata["labels"] |= spec["selector"] | {IDENTIFIER: format_identifier(cluster.metadata.name, "head")}
    existing = context.owned_objects.get((SERVICE, name))
    if context.head and existing and existing.spec.get("selector"):
        # The running head keeps the labels that it started with.
        spec["selector"] = {key: existing.spec["selector"].get(key, value) for key, value in spec["selector"].items()}
    return build_owned_manifest(SERVICE, RAY_CLUSTER, cluster.metadata, metadata, spec=spec)


def _build_head_service_parts(cluster: RayCluster, settings: Settings) -> tuple[Manifest, Manifest]:
    head = cluster.spec.head_group_spec
    metadata, spec = _copy_custom_service(head.head_service, cluster.spec)
    metadata["annotations"] |= cluster.spec.head_service_annotations
    head_labels = build_pod_labels(cluster.metadata.name, head)
    spec["selector"] = {
        key: head_labels[key] for key in (well_known.CLUSTER, well_known.NODE_TYPE, IDENTIFIER, *APP_LABELS)
    }
    spec["ports"] = _add_missing_ports(spec.get("ports") or [], get_head_ports(cluster.spec))
    if head.head_service is None and head.service_type in ("", "ClusterIP") and not settings.head_cluster_ip_service:
        # Workers connect as soon as the GCS listens, which is before the head is ready.
        spec |= {"clusterIP": "None", "publishNotReadyAddresses": True}
    return metadata, spec


def _add_missing_ports(service_ports: list[Manifest], numbers: dict[str, int]) -> list[Manifest]:
    """Return `service_ports` and each entry of `numbers` whose name and number are both unused."""
    used = {port.get(field) for port in service_ports for field in ("name", "port")}
    return service_ports + [
        {"name": name, "port": number, "appProtocol": "tcp"}
        for name, number in numbers.items()
        if used.isdisjoint((name, number))
    ]


def _build_headless_service(cluster: RayCluster) -> Manifest:
    name = cluster.metadata.name
    metadata = {"name": names.format_headless_service_name(name), "labels": {"ray.io/headless-worker-svc": name}}
    selector = {well_known.CLUSTER: name, well_known.NODE_TYPE: "worker"}
    spec = {"clusterIP": "None", "publishNotReadyAddresses": True, "selector": selector}
    return build_owned_manifest(SERVICE, RAY_CLUSTER, cluster.metadata, metadata, spec=spec)


def _list_previous_head_services(context: BuildContext) -> list[str]:
    """List former head Services, which are retained while pods that were created with their name exist."""
    name = names.get_head_service_name(context.cluster)
    current = context.owned_objects.get((SERVICE, name))
    renamed_at = current.metadata.created_at if current else context.now
    return [
        service_name
        for (kind, service_name), owned_object in context.owned_objects.items()
        if kind == SERVICE
        and service_name != name
        and owned_object.metadata.labels.get(well_known.NODE_TYPE) == "head"
        and any(pod.metadata.created_at <= renamed_at for pod in context.pods)
    ]


def _copy_custom_service(custom: Manifest | None, spec: RayClusterSpec) -> tuple[Manifest, Manifest]:
    """Return mutable copies of the metadata and the spec of `custom`, the user-defined Service."""
    provided, service_spec = (custom or {}).get("metadata") or {}, dict((custom or {}).get("spec") or {})
    metadata: Manifest = {section: dict(provided.get(section) or {}) for section in ("labels", "annotations")}
    if provided.get("name"):
        metadata["annotations"][well_known.CREATED_AS] = provided["name"]
    if service_type := service_spec.get("type") or spec.head_group_spec.service_type:
        service_spec["type"] = service_type
    return metadata | {key: provided[key] for key in ("name", "finalizers") if provided.get(key)}, service_spec


def _is_headless(service_spec: Manifest) -> bool:
    return service_spec.get("clusterIP") == "None"
