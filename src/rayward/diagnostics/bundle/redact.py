"""Redacts secrets from Kubernetes objects.

A secret can be in any free-form field, so this module has an allowlist of safe fields and redacts all other text.
Messages are kept, without the output of a user's program, without any value that is redacted elsewhere, and without
text that matches a credential pattern.
"""

import re
from collections.abc import Iterable
from typing import Any

from rayward.api import well_known
from rayward.api.meta import Manifest
from rayward.core.message_markers import QUOTING_REASONS, Quotation
from rayward.sdk.redaction import MASK, is_secret_name, redact_text

REDACTED = "<redacted>"

type FieldPath = tuple[str, ...]

_SAFE_FIELDS = frozenset(
    """
    accessModes apiVersion architecture backend claimName concurrencyPolicy containerName containerRuntimeVersion
    creationTimestamp deletionPolicy deletionTimestamp dnsPolicy effect fieldPath finalizers gatewayClassName
    generateName groupName image imagePullPolicy jobDeploymentStatus jobStatus key kind kubeletVersion managedBy medium
    mode mountPath name namespace nodeName operator policy preemptionPolicy priorityClassName protocol rayVersion
    resourceVersion restartPolicy runtimeClassName schedule schedulerName secretName serviceAccount serviceAccountName
    serviceType size sizeLimit storageClassName submissionMode targetPort timeZone topologyKey type uid upscalingMode
    version eventTime firstTimestamp lastTimestamp reason autoscaler maxSurge maxUnavailable
    """.split()  # noqa: SIM905
)
_SAFE_SECTIONS = frozenset(
    """
    affinity clusterSelector labels limits nodeSelector requests resources scaleDown scaleStrategy securityContext
    selector taints tolerations topologySpreadConstraints
    """.split()  # noqa: SIM905
)
_SAFE_START_PARAMS = frozenset(
    "block dashboard-host dashboard-port include-dashboard memory metrics-export-port num-cpus num-gpus "  # noqa: SIM905
    "object-store-memory port resources".split()
)
# Listed one by one: `well_known` also has annotations that contain a whole spec, such as KUBECTL_LAST_APPLIED.
_SAFE_ANNOTATIONS = frozenset(
    {
        well_known.OPERATOR_VERSION,
        well_known.RECREATE_HASH,
        well_known.NO_HEAD_RESTART,
        well_known.PAUSED,
        well_known.RAY_CONTAINER,
        well_known.TEMPLATE_HASH,
        well_known.PREVIOUS_FAILURES,
        well_known.REQUESTS,
        well_known.HOSTS,
        well_known.LAUNCHED_FOR_DEMAND,
        well_known.POD_SIZE,
        well_known.FALLBACK_FROM,
        well_known.REPLACES_GROUP,
        well_known.RETURNING_SINCE,
        well_known.DRAIN_CAUSE,
        well_known.DRAIN_DEADLINE,
        well_known.PROTECTED,
        well_known.AUTOSCALED_REPLICAS,
        well_known.DO_NOT_DISRUPT,
        well_known.DELETE_WORKERS,
        well_known.DELETION_COST,
        well_known.KARPENTER_DO_NOT_DISRUPT,
        well_known.SAFE_TO_EVICT,
    }
)
_USER_OUTPUT_FIELDS = ("terminated", "applicationStatuses")
_FREE_FORM_MAPS = ("annotations", "rayStartParams", "headServiceAnnotations", "volumeAttributes", "options")
_SAFE_EVENTS = re.compile(r"(?!Unhealthy|ProbeWarning|Failed(PostStart|PreStop)Hook)")

# Phrases of Ray and of the API server that are followed by a user's input.
_EXTERNAL_QUOTATIONS = ("runtime_env setup failed", "Invalid value")
_QUOTATION_PREFIX = re.compile(
    "|".join((*(quotation.build_prefix_pattern() for quotation in Quotation), *_EXTERNAL_QUOTATIONS))
)
# The kubelet's errors for a missing Secret, ConfigMap or key contain only names.
_MISSING_REFERENCE = ("secret ", "configmap ", "couldn't find key ")
_TOKEN_PATTERN = re.compile(r"[^\s\"'`=:,;@/\\(){}\[\]]{6,}")
_URL_QUERY = re.compile(r"(?<=\?)[\w-]++=[^\s\"']++")
_VALUE = re.compile(r"[^\s\"'`=:,;@]+")
_MIN_SECRET_LENGTH = 4


class Redactor:
    """Takes all `objects` at once, so that a value redacted in one is also removed from the others' messages."""

    def __init__(self, objects: Iterable[Manifest]) -> None:
        self._redacted_values: set[str] = set()
        self._safe_values: set[str] = set()
        self._secrets: list[str] = []
        for obj in objects:
            self.redact_object(obj)
        secrets = {part for text in self._redacted_values for part in _extract_secret_tokens(text)} - self._safe_values
        self._secrets = sorted(secrets, key=len, reverse=True)

    def redact_object(self, obj: Manifest) -> Manifest:
        if obj.get("kind") == "Event" and not _SAFE_EVENTS.match(obj.get("reason", "")):
            obj = obj | {"message": REDACTED}
        redacted: Manifest = self._redact_value(obj, ())
        return redacted

    def _redact_value(self, value: Any, path: FieldPath, reason: object = None) -> Any:
        if isinstance(value, list):
            return [self._redact_value(item, path) for item in value]
        if isinstance(value, dict):
            if path[-1:] == ("env",) and _is_boolean_variable(value):
                return value
            retained_keys = (key for key in value if key not in ("managedFields", "images"))
            return {
                _mask_credentials(key): self._redact_value(value[key], (*path, key), value.get("reason"))
                for key in retained_keys
            }
        if not isinstance(value, str) or not value:
            return value
        if path[-1] == "message" and path[0] in ("status", "message"):
            return (
                REDACTED if any(part in _USER_OUTPUT_FIELDS for part in path) else self._redact_message(value, reason)
            )
        if _is_safe_path(path):
            self._safe_values.add(value)
            return _mask_credentials(value)
        self._redacted_values.add(value)
        return REDACTED

    def _redact_message(self, text: str, reason: object) -> str:
        first_line, _, log = text.partition("\n")
        if prefix := _find_quotation_prefix(first_line):
            first_line = f"{first_line[: prefix.end()].rstrip(' (')} {REDACTED}"
        elif isinstance(reason, str) and reason in QUOTING_REASONS:
            return REDACTED  # Another operator version worded it, so the start of the quoted text is unknown.
        for secret in self._secrets:
            first_line = first_line.replace(secret, REDACTED)
        return _mask_credentials(first_line) + (f"\n{REDACTED}" if log.strip() else "")


def _find_quotation_prefix(message: str) -> re.Match[str] | None:
    for prefix in _QUOTATION_PREFIX.finditer(message):
        is_container_start = re.fullmatch(Quotation.CONTAINER_START.build_prefix_pattern(), prefix[0])
        if not (is_container_start and message.startswith(_MISSING_REFERENCE, prefix.end())):
            return prefix
    return None


def _is_safe_path(path: FieldPath) -> bool:
    field, parent = path[-1], path[-2] if len(path) > 1 else ""
    if path[0] == "status":
        return True
    if parent == "annotations":
        return field in _SAFE_ANNOTATIONS
    if parent == "rayStartParams":
        return field in _SAFE_START_PARAMS
    if parent in _FREE_FORM_MAPS or path[-3:-1] in (("spec", "metadata"), ("jobTemplate", "metadata")):
        return False
    if _SAFE_SECTIONS.intersection(path[:-1]):
        return not any(map(is_secret_name, (field, *re.split(r"[-_./]", field))))
    return field in _SAFE_FIELDS


def _is_boolean_variable(variable: Manifest) -> bool:
    name = variable.get("name", "")
    return name.startswith("RAY_") and variable.get("value") in ("0", "1", "true", "false")


def _mask_credentials(text: str) -> str:
    """Mask credentials in `text`. A bundle leaves the cluster, so all URL queries are masked too."""
    return redact_text(_URL_QUERY.sub(MASK, text)).replace(MASK, REDACTED)


def _extract_secret_tokens(text: str) -> set[str]:
    """Return `text` and its tokens, except plain words such as `python`, whose removal would only garble messages."""
    words = {
        word
        for word in _TOKEN_PATTERN.findall(text)
        if not word.strip("-").replace("-", "").isalpha() or _is_mixed_case(word)
    }
    assigned = set(_VALUE.findall(text)) - set(_VALUE.findall(_mask_credentials(text)))
    full_text = {text.strip()} if "\n" not in text.strip() else set()
    return {part for part in words | assigned | full_text if len(part) >= _MIN_SECRET_LENGTH}


def _is_mixed_case(word: str) -> bool:
    return word not in (word.lower(), word.upper(), word.capitalize())
