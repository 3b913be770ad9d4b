"""Finds the objects in a document, and the errors for which kubectl would not send one to the API server."""

from collections.abc import Iterator
from difflib import get_close_matches
from typing import Any, NamedTuple

import msgspec

from rayward.api.meta import KubeObject, Manifest
from rayward.api.validation.errors import FieldError, FieldErrors, FieldPath, Severity, format_value
from rayward.api.validation.metadata import MAX_ANNOTATION_BYTES, count_annotation_bytes
from rayward.api.well_known import KUBECTL_LAST_APPLIED

MAX_OBJECT_BYTES = 1536 * 1024
"""The default request limit of etcd."""

_TYPE_FIELDS = ("apiVersion", "kind")


class FoundObject(NamedTuple):
    path: FieldPath
    manifest: Manifest


def find_objects(value: Any, path: FieldPath = ()) -> Iterator[FoundObject | FieldError]:
    """Yield the object in `value` or the items of a List, and errors with paths from the document's root."""
    if isinstance(value, list) and not path:
        hint = "separate the objects with ---, or put them in the items of a List (apiVersion: v1, kind: List)"
        yield FieldError((), "the document is a list, not an object", hint)
        for index, item in enumerate(value):
            yield from find_objects(item, (index,)) if isinstance(item, dict) else ()
    elif not isinstance(value, dict):
        message = "is not an object" if path else "the document is not an object"
        yield FieldError(path, message, "give it an apiVersion and a kind, or start a comment with #")
    elif "items" in value and path:
        yield FieldError(path, "is a List inside a List", "move its items to the outer List")
    elif "items" in value:
        yield from _expand_list(value)
    elif value.get("kind") == "List":
        yield FieldError((*path, "items"), "is missing", "add it")
    else:
        yield FoundObject(path, value)


def _expand_list(manifest: Manifest) -> Iterator[FoundObject | FieldError]:
    yield from validate_type_fields(manifest)
    if not isinstance(items := manifest["items"], list | None):
        yield FieldError(("items",), "is not a list", "start each entry with a dash")
        return
    # The API server omits apiVersion and kind from the items of a typed list.
    implied = {"apiVersion": manifest.get("apiVersion"), "kind": str(manifest.get("kind")).removesuffix("List")}
    for index, item in enumerate(items or ()):
        if isinstance(item, dict) and not any(map(item.get, _TYPE_FIELDS)):
            item.update(implied)
        yield from find_objects(item, ("items", index))


def validate_type_fields(manifest: Manifest) -> FieldErrors:
    """Check that `manifest`, of any kind, has an `apiVersion` and a `kind`."""
    keys = {key.lower()[:20]: key for key in manifest if key not in _TYPE_FIELDS}
    for name in _TYPE_FIELDS:
        if value := manifest.get(name):
            if not isinstance(value, str):
                yield FieldError((name,), f"is {format_value(value)}, not text", "correct it")
        elif matches := get_close_matches(name.lower(), keys, n=1, cutoff=0.7):
            yield FieldError((keys[matches[0]],), "is not a known field", f"did you mean {name}?")
        else:
            yield FieldError((name,), "is missing", "add it")


def is_manifest_like(value: Any) -> bool:
    """Return whether `value` is intended as Kubernetes objects, unlike Helm values or another tool's settings."""
    if isinstance(value, list):
        return any(map(is_manifest_like, value))
    return isinstance(value, dict) and any(key.lower() in ("kind", "metadata") for key in value)


def validate_request(manifest: Manifest, resource: KubeObject) -> FieldErrors:
    """Check the size of `manifest`, and what only a client-side `kubectl apply` rejects."""
    if not manifest.get("metadata", {}).get("name"):
        hint = "use `kubectl create`, or set metadata.name"
        yield FieldError(("metadata", "generateName"), "is rejected by `kubectl apply`", hint, Severity.WARNING)
    annotations = {key: value for key, value in resource.metadata.annotations.items() if key != KUBECTL_LAST_APPLIED}
    size = len(msgspec.json.encode(manifest | {"metadata": manifest["metadata"] | {"annotations": annotations}}))
    if size > MAX_OBJECT_BYTES:
        message = f"the object has {size:,} bytes, above etcd's limit of {MAX_OBJECT_BYTES:,}"
        yield FieldError((), message, "move large values to a ConfigMap")
    elif size + count_annotation_bytes(annotations | {KUBECTL_LAST_APPLIED: ""}) > MAX_ANNOTATION_BYTES:
        message = f"the object has {size:,} bytes, too many for the annotation that `kubectl apply` copies it to"
        yield FieldError((), message, "use `kubectl apply --server-side`", Severity.WARNING)
