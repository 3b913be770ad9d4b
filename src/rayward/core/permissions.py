"""The operator's RBAC permissions, from which the chart, `rayward manifests` and the docs are generated."""

from collections.abc import Collection, Iterable
from typing import Literal, NamedTuple

from rayward.api import kinds
from rayward.api.feature_gates import FeatureGate
from rayward.api.kinds import Kind
from rayward.api.meta import Manifest
from rayward.api.scheme import MODELS
from rayward.core.settings import Settings

LEASE_NAME = "ray-operator-leader"
ACCESS_REVIEW = Kind("SubjectAccessReview", "authorization.k8s.io/v1", "subjectaccessreviews", namespaced=False)
PART_OF = "app.kubernetes.io/part-of"
OPERATOR_LABELS = {PART_OF: "rayward"}
"""Set on the pods of every installation. The other labels are KubeRay's, because tools select by them."""
WEBHOOK = "webhook"
WEBHOOK_NAME_PLACEHOLDER = "OWN_NAME"
"""Replaced by the name of the installation's webhook configuration and Secret."""

type RbacScope = Literal["watched", "cluster", "home", "webhook", "installer"]
"""Where a permission is granted.

watched: in each watched namespace. cluster: cluster-wide, unless installed per namespace. home: in the operator's
namespace. webhook: cluster-wide, if the webhook is enabled. installer: to the Job that applies the CRDs.
"""

_READ_VERBS = "list watch"
_WRITE_VERBS = "get list watch create patch"
_MANAGE_VERBS = "get list watch create patch delete"
_WORKLOADS = (kinds.RAY_CLUSTER, kinds.RAY_JOB, kinds.RAY_SERVICE, kinds.RAY_CRON_JOB)


class Permission(NamedTuple):
    kinds: tuple[Kind, ...]
    verbs: str
    purpose: str
    subresource: str = ""
    required_feature: str = ""
    """The gate, batch scheduler or `WEBHOOK` without which it is not granted."""
    scope: RbacScope = "watched"
    names: tuple[str, ...] = ()

    def build_rule(self) -> Manifest:
        suffix = f"/{self.subresource}" if self.subresource else ""
        rule = {
            "apiGroups": [self.kinds[0].group],
            "resources": [kind.plural + suffix for kind in self.kinds],
            "verbs": self.verbs.split(),
        }
        return rule | ({"resourceNames": list(self.names)} if self.names else {})


PERMISSIONS = (
    Permission(
        (kinds.RAY_CLUSTER, kinds.RAY_JOB), _MANAGE_VERBS, "Jobs and services create clusters; cron jobs create jobs"
    ),
    Permission((kinds.RAY_SERVICE,), "list watch patch", "Finalizers"),
    Permission((kinds.RAY_CRON_JOB,), _READ_VERBS, "Schedules"),
    Permission(_WORKLOADS, "patch", "Status", "status"),
    Permission(_WORKLOADS, "update", "Owner references that block a foreground deletion", "finalizers"),
    Permission((kinds.RAY_POLICY,), _READ_VERBS, "Policies"),
    Permission((kinds.RAY_CLUSTER_TEMPLATE,), _READ_VERBS, "Standby clusters"),
    Permission((kinds.RAY_CLUSTER_TEMPLATE,), "patch", "The number of ready standby clusters", "status"),
    Permission((kinds.RAY_CLUSTER_TEMPLATE,), "update", "Owner references of standby clusters", "finalizers"),
    Permission((kinds.POD, kinds.SERVICE), _MANAGE_VERBS, "Heads, workers and their Services"),
    Permission((kinds.POD,), "get create", "Heads that cannot be reached directly", "portforward"),
    Permission((kinds.POD,), "patch", "Granted to Ray's sidecar, which needs it", "resize"),
    Permission((kinds.SECRET,), _MANAGE_VERBS, "Tokens, certificates and the last Serve configuration"),
    Permission((kinds.CONFIG_MAP,), "get", "Whether a head's `envFrom` enables TLS or a token"),
    Permission((kinds.SERVICE_ACCOUNT,), _WRITE_VERBS, "The account of an autoscaling head"),
    Permission((kinds.SERVICE_ACCOUNT,), "create", "Heads that use Kubernetes tokens", "token"),
    Permission((kinds.ROLE, kinds.ROLE_BINDING), _MANAGE_VERBS, "Ray's sidecar, where it runs"),
    Permission((kinds.JOB,), _MANAGE_VERBS, "Submitters and Redis clean-up"),
    Permission((kinds.ENDPOINT_SLICE,), _READ_VERBS, "Which pods a service's traffic reaches"),
    Permission((kinds.DISRUPTION_BUDGET,), _MANAGE_VERBS, "Disruption budgets that a RayPolicy requests"),
    Permission((kinds.INGRESS,), _MANAGE_VERBS, "`enableIngress`"),
    Permission((kinds.ROUTE,), _MANAGE_VERBS, "`enableIngress` on OpenShift"),
    Permission((kinds.EVENT,), "create", "Events"),
    Permission((kinds.CORE_EVENT,), _READ_VERBS, "Whether a node is being provisioned for a pod"),
    Permission((kinds.RESOURCE_CLAIM, kinds.RESOURCE_CLAIM_TEMPLATE), _READ_VERBS, "GPUs claimed through DRA"),
    Permission((kinds.KUEUE_WORKLOAD,), _READ_VERBS, "Which clusters a quota leaves to Kueue"),
    Permission((kinds.DEPLOYMENT,), _READ_VERBS, "Detecting a running KubeRay"),
    Permission((kinds.LEASE,), _READ_VERBS, "Detecting a running KubeRay", names=(LEASE_NAME,)),
    Permission((kinds.CONFIG_MAP,), "list", "Reading KubeRay's watched namespaces", names=("kuberay-operator-config",)),
    Permission(
        (kinds.NETWORK_POLICY,), _MANAGE_VERBS, "Network isolation", required_feature=FeatureGate.NETWORK_POLICY
    ),
    Permission((kinds.VOLUME_CLAIM,), _MANAGE_VERBS, "The GCS's volume", required_feature=FeatureGate.EMBEDDED_STORAGE),
    Permission(
        (kinds.GATEWAY, kinds.HTTP_ROUTE),
        _MANAGE_VERBS,
        "Incremental upgrades",
        required_feature=FeatureGate.INCREMENTAL_UPGRADE,
    ),
    Permission((kinds.VOLCANO_POD_GROUP,), _MANAGE_VERBS, "Gangs", required_feature="volcano"),
    Permission((kinds.PLUGINS_POD_GROUP,), _MANAGE_VERBS, "Gangs", required_feature="scheduler-plugins"),
    Permission((kinds.NODE,), _READ_VERBS, "Cordons, termination notices and dead nodes", scope="cluster"),
    Permission((kinds.RAY_QUOTA,), _READ_VERBS, "Quotas", scope="cluster"),
    Permission((kinds.RAY_QUOTA,), "patch", "A quota's usage, queue and reservations", "status", scope="cluster"),
    Permission((kinds.NAMESPACE,), _READ_VERBS, "The namespaces that a quota selects", scope="cluster"),
    Permission((kinds.DEVICE_CLASS,), _READ_VERBS, "Which claimed devices are GPUs", scope="cluster"),
    Permission((ACCESS_REVIEW,), "create", "Verifying a detected KubeRay's permissions", scope="cluster"),
    Permission(
        (kinds.VALIDATING_WEBHOOK,),
        "list watch patch",
        "Publishing the webhook's CA bundle",
        required_feature=WEBHOOK,
        scope="webhook",
        names=(WEBHOOK_NAME_PLACEHOLDER,),
    ),
    Permission((kinds.LEASE,), "create", "Leader election", scope="home"),
    Permission((kinds.LEASE,), "get patch", "Leader election", scope="home", names=(LEASE_NAME,)),
    Permission((kinds.SECRET,), "create", "The webhook's certificate", required_feature=WEBHOOK, scope="home"),
    Permission(
        (kinds.SECRET,),
        "list watch patch",
        "The webhook's certificate",
        required_feature=WEBHOOK,
        scope="home",
        names=(WEBHOOK_NAME_PLACEHOLDER,),
    ),
    Permission(
        (kinds.CRD,),
        "get create patch",
        "Installing and upgrading the CRDs",
        scope="installer",
        names=tuple(f"{kind.plural}.{kind.group}" for kind in MODELS),
    ),
)


def get_enabled_features(settings: Settings) -> set[str]:
    return {*settings.gates, settings.batch_scheduler}


def iter_granted_permissions(features: Collection[str], scope: RbacScope) -> Iterable[Permission]:
    return (
        permission
        for permission in PERMISSIONS
        if permission.scope == scope and (not permission.required_feature or permission.required_feature in features)
    )


def compute_unused_kinds(settings: Settings) -> set[Kind]:
    """Return the kinds that only disabled features use. The operator has no permission to watch them."""
    watched_kinds = {kind for permission in PERMISSIONS if permission.scope == "watched" for kind in permission.kinds}
    used = {
        kind
        for permission in iter_granted_permissions(get_enabled_features(settings), "watched")
        for kind in permission.kinds
    }
    return (watched_kinds - used) | (set() if settings.openshift else {kinds.ROUTE})
