"""A pod spec's resource requests and tolerations, as kube-scheduler evaluates them."""

from collections.abc import Iterable
from fractions import Fraction

from rayward.api.meta import Manifest
from rayward.api.quantity import parse_quantity

type ResourceList = dict[str, Fraction]
"""Amounts by Kubernetes resource name."""


def compute_effective_requests(pod_spec: Manifest) -> ResourceList:
    """Return the non-zero amounts that the scheduler reserves for `pod_spec`, sorted by resource name.

    An init container runs together with the native sidecars that precede it, and before all other containers.
    """
    sidecar_total: ResourceList = {}
    phases = []
    for container in pod_spec.get("initContainers") or ():
        phase = _sum_resource_lists([sidecar_total, _get_container_requests(container)])
        phases.append(phase)
        if container.get("restartPolicy") == "Always":
            sidecar_total = phase
    peak = _sum_resource_lists([sidecar_total, *map(_get_container_requests, pod_spec.get("containers") or ())])
    for phase in phases:
        peak |= {name: max(amount, peak.get(name, amount)) for name, amount in phase.items()}
    # A pod-level request overrides the containers'. A pod-level limit is the default only if they request nothing.
    requests = get_quantities(pod_spec, "limits") | peak | get_quantities(pod_spec, "requests")
    total = _sum_resource_lists([requests, parse_quantities(pod_spec.get("overhead") or {})])
    return {name: amount for name, amount in sorted(total.items()) if amount > 0}


def get_quantities(owner: Manifest, section: str) -> ResourceList:
    """Return `resources[section]` of `owner`, which is a container or a pod spec."""
    return parse_quantities((owner.get("resources") or {}).get(section) or {})


def parse_quantities(quantities: Manifest) -> ResourceList:
    """Parse `quantities` and skip invalid ones: validation reports them, and an invalid spec still gets a status."""
    amounts = {}
    for name, text in quantities.items():
        try:
            amounts[name] = parse_quantity(text)
        except ValueError:
            continue
    return amounts


def tolerates_taint(pod_spec: Manifest, key: str, value: str | None = None, effect: str = "NoSchedule") -> bool:
    """Return whether `pod_spec` tolerates a taint. If `value` is `None`, a toleration of any value counts."""
    return any(
        toleration.get("key") in (None, "", key)
        and toleration.get("effect") in (None, "", effect)
        and (value is None or toleration.get("operator") == "Exists" or (toleration.get("value") or "") == value)
        for toleration in pod_spec.get("tolerations") or ()
    )


def _get_container_requests(container: Manifest) -> ResourceList:
    # The API server defaults a missing request to the limit.
    return get_quantities(container, "limits") | get_quantities(container, "requests")


def _sum_resource_lists(resource_lists: Iterable[ResourceList]) -> ResourceList:
    total: ResourceList = {}
    for resource_list in resource_lists:
        for name, amount in resource_list.items():
            total[name] = total.get(name, 0) + amount
    return total
