"""A namespace's state without its nondeterministic parts: random names, times, addresses and secrets."""

import difflib
import json
import re

from rayward.api import kinds, well_known
from rayward.core.job.stopping import STOP_ACCEPTED_AT
from rayward.core.service.shared_endpoints import ENDPOINT_LABEL
from tests.fault_injection.observer import WATCHED_KINDS

_NONDETERMINISTIC_PATTERN = re.compile(
    r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}|[0-9a-f]{32,}|(?<=-)[a-z0-9]{5}\b|\d+\.\d+\.\d+\.\d+"
    r"|\d{4}-\d\d-\d\dT[\d:.]+Z|\b\d{10,}\b"
)
_IGNORED_KEYS = {
    "managedFields",
    "resourceVersion",
    "data",
    # These count or list the steps taken, and a fault adds steps.
    "generation",
    "observedGeneration",
    "decisions",
    "podNames",
    # Which of several identical workers is retained is nondeterministic.
    well_known.REPLICA_INDEX,
    # A worker that becomes ready just before the promotion may not get this label.
    ENDPOINT_LABEL,
    # Only a worker that is created before its head is ready has an init container.
    "initContainers",
    # An operator that is killed just after a stop request does not record it.
    STOP_ACCEPTED_AT,
    # The hashed spec may contain a random name.
    well_known.RECREATE_HASH,
    # These depend on the run's duration: idle workers lose these annotations, and most heads are polled rarely.
    well_known.PROTECTED,
    well_known.KARPENTER_DO_NOT_DISRUPT,
    well_known.SAFE_TO_EVICT,
    "used",
    "respondingHead",
}


def capture_state(trial):
    lines = []
    for kind in WATCHED_KINDS:
        texts = (
            _format_object({**obj, "kind": kind.name, "apiVersion": kind.api_version})
            for obj in trial.list_objects(kind)
        )
        lines += "\n".join(sorted(texts)).splitlines()
    return lines


def format_diff(expected, actual):
    return "\n".join(list(difflib.unified_diff(expected, actual, "baseline", "this run", n=4, lineterm=""))[:40])


def _format_object(obj):
    if obj["kind"] == kinds.POD.name:
        obj = {**obj, "status": obj["status"]["phase"]}
    elif obj["kind"] == kinds.RAY_JOB.name and "endTime" in (status := obj.get("status", {})):
        # An ended job retains the conditions that its cluster had written by then, and those writes may be delayed.
        cluster_status = {**status.get("rayClusterStatus", {}), "conditions": []}
        obj = {**obj, "status": {**status, "rayClusterStatus": cluster_status}}
    text = json.dumps(_strip_ignored_keys(obj), indent=1, sort_keys=True)
    return _NONDETERMINISTIC_PATTERN.sub("*", re.sub(r"trial-\d+", "trial", text))


def _strip_ignored_keys(value):
    if isinstance(value, list):
        return list(map(_strip_ignored_keys, value))
    if not isinstance(value, dict):
        return value
    trimmed = {key: _strip_ignored_keys(entry) for key, entry in value.items() if key not in _IGNORED_KEYS}
    if isinstance(trimmed.get("conditions"), list):
        trimmed["conditions"].sort(key=lambda entry: entry["type"])
    return trimmed
