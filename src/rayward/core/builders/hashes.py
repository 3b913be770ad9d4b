"""Hashes of the user's spec, which determine whether a pod or a cluster is outdated.

A changed hash replaces pods. The input is therefore only user-defined fields, never generated ones, and it is
normalized to ignore the changes that a Go client makes when it writes an object back.
"""

import hashlib
from contextlib import suppress
from typing import Any

import msgspec
from msgspec.structs import replace

from rayward.api.cluster import GroupSpec, RayClusterSpec
from rayward.api.fields import INT32_MAX
from rayward.api.memoization import memoize_by_digest
from rayward.api.quantity import parse_quantity

OPERATOR_VERSION = "rayward-1"
"""Stored with a hash. An operator that finds a different version overwrites the hash and replaces no pod."""

# Kueue sets these two while it admits a workload.
_IGNORED_FIELDS = frozenset({"tolerations", "schedulingGates"})
_DEFAULT_VALUES = frozendict({"protocol": "TCP", "divisor": "0", "readOnly": False, "targetPort": 0})
_VERBATIM_FIELDS = frozenset({"labels", "annotations", "nodeSelector", "rayStartParams"})
_QUANTITY_MAPS = frozenset({"limits", "requests", "overhead"})
_QUANTITY_FIELDS = frozenset({"sizeLimit", "size", "divisor"})


def compute_template_hash(group: GroupSpec) -> str:
    hashed_fields = {
        "template": group.template,
        "rayStartParams": group.ray_start_params,
        "resources": group.resources,
        "labels": group.labels,
    }
    return _compute_digest(msgspec.json.encode(hashed_fields))


def compute_spec_hash(spec: RayClusterSpec) -> str:
    """Hash `spec` without replica counts, suspension and other fields that take effect without new pods."""
    groups = tuple(
        replace(group, replicas=0, min_replicas=0, max_replicas=INT32_MAX, scale_strategy=None, suspend=False)
        for group in spec.worker_group_specs
    )
    hashed_fields = replace(
        spec,
        worker_group_specs=groups,
        upgrade_strategy=None,
        suspend=False,
        idle_suspend=False,
        idle_termination_options=None,
    )
    return _compute_digest(msgspec.json.encode(hashed_fields))


def compute_exact_hash(spec: RayClusterSpec) -> str:
    """Hash every field of `spec`."""
    return _compute_exact_digest(msgspec.json.encode(spec))


def normalize_spec(spec: RayClusterSpec) -> Any:
    """Return the JSON value that `compute_exact_hash` hashes."""
    return _normalize_value("", msgspec.json.decode(msgspec.json.encode(spec)), frozenset())


@memoize_by_digest(max_entries=64)
def _compute_exact_digest(text: bytes) -> str:
    return _hash_value(_normalize_value("", msgspec.json.decode(text), frozenset()))


@memoize_by_digest(max_entries=512)
def _compute_digest(text: bytes) -> str:
    return _hash_value(_normalize_value("", msgspec.json.decode(text), _IGNORED_FIELDS))


def _hash_value(value: Any) -> str:
    return hashlib.sha256(msgspec.json.encode(value, order="sorted")).hexdigest()[:20]


def _normalize_value(key: str, value: Any, ignored: frozenset[str]) -> Any:
    if isinstance(value, list):
        return [_normalize_value(key, item, ignored) for item in value]
    if not isinstance(value, dict) or key in _VERBATIM_FIELDS:
        return _normalize_quantity(value) if key in _QUANTITY_FIELDS else value
    if key in _QUANTITY_MAPS:
        return {name: _normalize_quantity(amount) for name, amount in value.items()}
    fields = ((name, _normalize_value(name, item, ignored)) for name, item in value.items() if name not in ignored)
    return {name: item for name, item in fields if item not in (None, "", {}, [], _DEFAULT_VALUES.get(name))}


def _normalize_quantity(value: Any) -> Any:
    with suppress(ValueError):
        return str(parse_quantity(value))
    return value
