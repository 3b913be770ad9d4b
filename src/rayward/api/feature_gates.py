"""Feature gates, under KubeRay's names."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import StrEnum
from typing import Self


class FeatureGate(StrEnum):
    STATUS_CONDITIONS = "RayClusterStatusConditions"
    JOB_DELETION_POLICY = "RayJobDeletionPolicy"
    MULTI_HOST_INDEXING = "RayMultiHostIndexing"
    INCREMENTAL_UPGRADE = "RayServiceIncrementalUpgrade"
    CRON_JOB = "RayCronJob"
    SIDECAR_SUBMITTER_RESTART = "SidecarSubmitterRestart"
    NETWORK_POLICY = "RayClusterNetworkPolicy"
    EMBEDDED_STORAGE = "GCSFaultToleranceEmbeddedStorage"
    MTLS = "RayClusterMTLS"
    HISTORY_SERVER = "RayClusterHistoryServer"
    KUBERNETES_WAS = "KubernetesWAS"


_ON_BY_DEFAULT = frozenset(
    {
        FeatureGate.STATUS_CONDITIONS,
        FeatureGate.JOB_DELETION_POLICY,
        FeatureGate.MULTI_HOST_INDEXING,
        FeatureGate.INCREMENTAL_UPGRADE,
        FeatureGate.CRON_JOB,
    }
)
_BOOLEAN_VALUES = frozendict({"true": True, "t": True, "1": True, "false": False, "f": False, "0": False})


@dataclass(frozen=True)
class FeatureGates:
    """The enabled feature gates; `FeatureGates()` has the defaults. `in` accepts a `FeatureGate` or its name."""

    enabled: frozenset[FeatureGate] = _ON_BY_DEFAULT

    def __contains__(self, gate: str) -> bool:
        return gate in self.enabled

    def __iter__(self) -> Iterator[FeatureGate]:
        return iter(sorted(self.enabled))

    @classmethod
    def from_string(cls, text: str) -> Self:
        """Parse `text`, such as `A=true,B=false`, as overrides of the defaults. Raises ValueError."""
        enabled = set(_ON_BY_DEFAULT)
        for setting in filter(str.strip, text.split(",")):
            name, _, switch = (part.strip() for part in setting.partition("="))
            if name not in set(FeatureGate):
                raise ValueError(f"unknown feature gate {name!r}; the gates are {', '.join(sorted(FeatureGate))}")
            if switch.lower() not in _BOOLEAN_VALUES:
                raise ValueError(f"feature gate {name} is set to {switch!r}; write {name}=true or {name}=false")
            (enabled.add if _BOOLEAN_VALUES[switch.lower()] else enabled.discard)(FeatureGate(name))
        return cls(frozenset(enabled))
