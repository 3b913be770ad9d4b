"""Patch and delete actions, JSON merge patches (RFC 7386) and JSON patches (RFC 6902)."""

from copy import deepcopy
from typing import Any, Required, TypedDict, Unpack

from rayward.api.kinds import Kind
from rayward.api.meta import Manifest, ObjectMeta
from rayward.core.plan import Action, Cause, Delete, Patch


class ActionFields(TypedDict, total=False):
    """The fields of `Action`, as keyword arguments."""

    cause: Required[Cause]
    backoff_key: Required[str]
    records_event: bool
    on_failure: str
    follow_up_actions: tuple[Action, ...]


def patch_object(
    kind: Kind, metadata: ObjectMeta, body: Manifest | list[Manifest], **fields: Unpack[ActionFields]
) -> Patch:
    """Build the action that applies `body` to the object that `metadata` identifies by name and UID."""
    return Patch(kind=kind, name=metadata.name, uid=metadata.uid, body=body, **fields)


def delete_object(
    kind: Kind,
    metadata: ObjectMeta,
    *,
    only_if_unchanged: bool = False,
    force: bool = False,
    **fields: Unpack[ActionFields],
) -> Delete:
    """Build the action that deletes an object. `only_if_unchanged` makes its resource version a precondition."""
    version = metadata.resource_version if only_if_unchanged else ""
    return Delete(kind=kind, name=metadata.name, uid=metadata.uid, resource_version=version, force=force, **fields)


def build_add_operation(path: str, value: object) -> Manifest:
    return {"op": "add", "path": path, "value": value}


def build_replace_operation(path: str, value: object) -> Manifest:
    return {"op": "replace", "path": path, "value": value}


def build_test_operation(path: str, value: object) -> Manifest:
    return {"op": "test", "path": path, "value": value}


def build_version_precondition(metadata: ObjectMeta) -> Manifest:
    """Build the operation that fails a JSON patch with 409 Conflict if the object has changed since `metadata`."""
    return build_replace_operation("/metadata/resourceVersion", metadata.resource_version)


def format_annotation_path(key: str) -> str:
    """Return the JSON pointer to annotation `key`."""
    return "/metadata/annotations/" + key.replace("~", "~0").replace("/", "~1")


def build_merge_patch(old: Manifest, new: Manifest) -> Manifest:
    """Build a patch that sets every field of `new` and removes those only in `old`. Other fields are unaffected."""
    patch: Manifest = {key: None for key in old if key not in new}
    for key, value in new.items():
        before = old.get(key)
        patch[key] = build_merge_patch(before, value) if isinstance(value, dict) and isinstance(before, dict) else value
    return patch


def apply_patch(document: Manifest, patch: Manifest | list[Manifest]) -> Manifest:
    """Return `document` with `patch` applied: a list is a JSON patch, a mapping a merge patch. Neither is modified."""
    if isinstance(patch, list):
        return _apply_json_patch(deepcopy(document), deepcopy(patch))
    merged: Manifest = _apply_merge_patch(document, patch)
    return merged


def _apply_merge_patch(target: Any, patch: Any) -> Any:
    if not isinstance(patch, dict):
        return patch
    old = target if isinstance(target, dict) else {}
    merged = old | {key: _apply_merge_patch(old.get(key), value) for key, value in patch.items()}
    return {key: value for key, value in merged.items() if value is not None}


def _apply_json_patch(document: Manifest, operations: list[Manifest]) -> Manifest:
    """Apply the add, replace and remove `operations` in place, and skip the tests.

    Missing parents are created, because an encoded model omits empty fields that the stored object has.
    """
    for operation in operations:
        if operation["op"] == "test":
            continue
        segments = operation["path"].split("/")[1:]
        *parents, last = (segment.replace("~1", "/").replace("~0", "~") for segment in segments)
        node: Any = document
        for segment in parents:
            node = node[int(segment)] if isinstance(node, list) else node.setdefault(segment, [] if last == "-" else {})
        if isinstance(node, list):
            start = len(node) if last == "-" else int(last)
            end = start if operation["op"] == "add" else start + 1
            node[start:end] = [operation["value"]] if "value" in operation else []
        elif "value" in operation:
            node[last] = operation["value"]
        else:
            node.pop(last, None)
    return document
