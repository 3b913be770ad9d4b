"""Find the validation errors that an admission request introduces."""

from collections import Counter
from functools import reduce
from operator import getitem
from typing import Any

import msgspec

from rayward.api.meta import ApiModel, Manifest
from rayward.api.validation import FieldError, Severity, ValidationContext
from rayward.api.validation.errors import FieldPath
from rayward.api.validation.manifest import validate_manifest
from rayward.api.validation.service import EMPTY_SERVE_CONFIG
from rayward.api.well_known import KUBECTL_LAST_APPLIED

_VALIDATED_METADATA = ("name", "generateName", "namespace", "labels", "annotations")


class AdmissionRequest(ApiModel, frozen=True, kw_only=True):
    uid: str
    namespace: str = ""
    object: Manifest | None = None
    old_object: Manifest | None = None


def needs_review(request: AdmissionRequest) -> bool:
    """Return whether `request` changes a validated field. Deletions and finalizer removals must never be blocked."""
    new, old = request.object, request.old_object
    if new is None or new.get("metadata", {}).get("deletionTimestamp"):
        return False
    return old is None or _extract_validated_fields(old) != _extract_validated_fields(new)


def find_new_errors(request: AdmissionRequest, context: ValidationContext) -> list[FieldError]:
    """Return the errors of the new object that the old one lacks. An error whose list index changed is not new."""
    errors = _validate_object(request.object, context)
    existing_counts = (
        Counter(map(_get_error_key, _validate_object(request.old_object, context))) if errors else Counter()
    )
    new_errors = []
    for error in errors:
        if existing_counts[_get_error_key(error)]:
            existing_counts[_get_error_key(error)] -= 1
        elif error == EMPTY_SERVE_CONFIG and request.old_object:
            new_errors.append(error._replace(severity=Severity.ERROR_ON_CREATE))
        else:
            new_errors.append(error)
    return new_errors


def _validate_object(manifest: Manifest | None, context: ValidationContext) -> list[FieldError]:
    if not manifest:
        return []
    errors = validate_manifest(_extract_validated_fields(manifest), context).errors
    return errors + [error for error in _find_pruned_typos(manifest, context) if error not in errors]


def _find_pruned_typos(manifest: Manifest, context: ValidationContext) -> list[FieldError]:
    """Find unknown fields that the API server pruned, in the copy that a client-side apply leaves."""
    annotations = manifest.get("metadata", {}).get("annotations") or {}
    try:
        applied = msgspec.json.decode(annotations.get(KUBECTL_LAST_APPLIED, ""), type=dict[str, Any])
    except msgspec.DecodeError:
        return []
    # Owners copy annotations to owned objects of another kind.
    if applied.get("kind") != manifest.get("kind"):
        return []
    errors = validate_manifest(_extract_validated_fields(manifest) | {"spec": applied.get("spec")}, context).errors
    return [
        error
        for error in errors
        if error.is_blocking() and _has_path(applied, error.path) and not _has_path(manifest, error.path)
    ]


def _has_path(value: Any, path: FieldPath) -> bool:
    try:
        reduce(getitem, path, value)
    except LookupError, TypeError:
        return False
    return True


def _extract_validated_fields(manifest: Manifest) -> Manifest:
    """Return the user-written fields of `manifest`, without its status and server-managed metadata."""
    metadata = manifest.get("metadata", {})
    parts = {key: manifest[key] for key in ("apiVersion", "kind", "spec") if key in manifest}
    return parts | {"metadata": {key: metadata[key] for key in _VALIDATED_METADATA if key in metadata}}


def _get_error_key(error: FieldError) -> tuple[Any, ...]:
    return *(segment for segment in error.path if isinstance(segment, str)), error.message
