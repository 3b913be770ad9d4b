"""The CustomResourceDefinitions, generated from the models."""

import msgspec

from rayward.api import kinds
from rayward.api.kinds import Kind
from rayward.api.meta import Manifest
from rayward.api.schema import build_resource_schema, strip_kubernetes_types
from rayward.api.scheme import MODELS, list_api_versions
from rayward.api.well_known import DEFAULT_TEMPLATE


def _build_column(name: str, path: str, value_type: str = "string", *, wide: bool = False) -> Manifest:
    return {"name": name, "type": value_type, "jsonPath": path} | ({"priority": 1} if wide else {})


_AGE = _build_column("age", ".metadata.creationTimestamp", "date")
_COLUMNS = frozendict(
    {
        kinds.RAY_CLUSTER: [
            _build_column("desired workers", ".status.desiredWorkerReplicas", "integer"),
            _build_column("available workers", ".status.availableWorkerReplicas", "integer"),
            _build_column("cpus", ".status.desiredCPU"),
            _build_column("memory", ".status.desiredMemory"),
            _build_column("gpus", ".status.desiredGPU"),
            _build_column("tpus", ".status.desiredTPU", wide=True),
            _build_column("status", ".status.state"),
            _AGE,
            _build_column("head pod IP", ".status.head.podIP", wide=True),
            _build_column("head service IP", ".status.head.serviceIP", wide=True),
        ],
        kinds.RAY_JOB: [
            _build_column("job status", ".status.jobStatus"),
            _build_column("deployment status", ".status.jobDeploymentStatus"),
            _build_column("ray cluster name", ".status.rayClusterName"),
            _build_column("start time", ".status.startTime"),
            _build_column("end time", ".status.endTime"),
            _AGE,
        ],
        kinds.RAY_SERVICE: [
            _build_column("service status", ".status.serviceStatus"),
            _build_column("num serve endpoints", ".status.numServeEndpoints"),
        ],
        kinds.RAY_CRON_JOB: [
            _build_column("schedule", ".spec.schedule"),
            _build_column("timezone", ".spec.timeZone"),
            _build_column("last schedule", ".status.lastScheduleTime", "date"),
            _AGE,
            _build_column("suspend", ".spec.suspend", "boolean"),
        ],
        kinds.RAY_POLICY: [_build_column("precedence", ".spec.precedence", "integer"), _AGE],
        kinds.RAY_CLUSTER_TEMPLATE: [
            _build_column("default", ".metadata.annotations." + DEFAULT_TEMPLATE.replace(".", r"\.")),
            _build_column("image", ".spec.rayClusterSpec.headGroupSpec.template.spec.containers[0].image"),
            _build_column("standbys", ".spec.standbyClusters", "integer"),
            _build_column("ready", ".status.readyStandbyClusters", "integer"),
            _AGE,
        ],
        kinds.RAY_QUOTA: [
            _build_column("gpus", ".status.used.gpu"),
            _build_column("gpu limit", ".status.limits.gpu"),
            _build_column("cpus", ".status.used.cpu"),
            _build_column("cpu limit", ".status.limits.cpu"),
            _build_column("spent", ".status.budget.spent", "number", wide=True),
            _build_column("budget", ".spec.budget.amount", "number", wide=True),
            _build_column("clusters", ".status.clusterCount", "integer"),
            _build_column("waiting", ".status.waitingCount", "integer"),
            _build_column("ready", '.status.conditions[?(@.type=="Ready")].status'),
            _AGE,
        ],
    }
)


def build_crds() -> list[Manifest]:
    """Build every CRD. The results share no objects, so the caller may mutate them."""
    return msgspec.json.decode(msgspec.json.encode([_build_crd(kind) for kind in MODELS]), type=list[Manifest])


def _build_crd(kind: Kind) -> Manifest:
    names = {"kind": kind.name, "listKind": f"{kind.name}List", "plural": kind.plural, "singular": kind.name.lower()}
    return {
        "apiVersion": kinds.CRD.api_version,
        "kind": kinds.CRD.name,
        "metadata": {"name": f"{kind.plural}.{kind.group}"},
        "spec": {
            "group": kind.group,
            "scope": "Namespaced" if kind.namespaced else "Cluster",
            # `kubectl delete all` should delete workloads, not the platform team's configuration.
            "names": names | {"categories": ["all"]} if kind.group == kinds.RAY_CLUSTER.group else names,
            "versions": [_build_crd_version(kind, api_version) for api_version in list_api_versions(kind)],
        },
    }


def _build_crd_version(kind: Kind, api_version: str) -> Manifest:
    # Deprecated versions have the same schema: a looser one would admit objects that Go clients cannot decode.
    schema = build_resource_schema(MODELS[kind])
    if kind is kinds.RAY_CLUSTER_TEMPLATE:
        # No Go client decodes a template, and each object that is made from one is validated by its own CRD.
        schema = strip_kubernetes_types(schema)
    version = {
        "name": api_version.rpartition("/")[2],
        "served": True,
        "storage": api_version == kind.api_version,
        "additionalPrinterColumns": _COLUMNS[kind],
        "schema": {"openAPIV3Schema": schema},
    }
    if "status" in schema["properties"]:
        version["subresources"] = {"status": {}}
    if api_version != kind.api_version:
        warning = f"{api_version} {kind.name} is deprecated; change apiVersion to {kind.api_version}"
        version |= {"deprecated": True, "deprecationWarning": warning}
    return version
