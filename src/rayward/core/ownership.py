"""Owner references, adoption and finalizers."""

from collections.abc import Mapping

from msgspec.structs import replace

from rayward.api import kinds, well_known
from rayward.api.kinds import Kind
from rayward.api.meta import Manifest, ObjectMeta, OwnerReference, Unstructured
from rayward.core.patches import patch_object
from rayward.core.plan import Cause, Create, NameConflict, Patch

ADOPTED_KINDS = (kinds.RAY_CLUSTER, kinds.SECRET, kinds.JOB)
"""The kinds, besides pods, whose orphans an owner must find by their labels."""


def build_owner_reference(kind: Kind, owner: ObjectMeta) -> Manifest:
    return {
        "apiVersion": kind.api_version,
        "kind": kind.name,
        "name": owner.name,
        "uid": owner.uid,
        "controller": True,
        "blockOwnerDeletion": True,
    }


def is_owned_by(metadata: ObjectMeta, owner_uid: str) -> bool:
    """Return whether `owner_uid` owns the object. KubeRay's reference on a token Secret is not a controller's."""
    references = [metadata.controller] if metadata.controller else metadata.owner_references
    return any(reference.uid == owner_uid for reference in references)


def has_same_named_owner(reference: OwnerReference, kind: Kind, owner: ObjectMeta) -> bool:
    """Return whether `reference` is to an earlier object with the kind and name of `owner`, which no longer exists."""
    return (
        _is_ray_reference(reference)
        and (reference.kind, reference.name) == (kind.name, owner.name)
        and reference.uid != owner.uid
    )


def is_generated(metadata: ObjectMeta) -> bool:
    """Return whether Rayward or KubeRay created the object, or the one that it is a copy of."""
    return well_known.MANAGED in metadata.labels or any(map(_is_ray_reference, metadata.owner_references))


def is_orphan(metadata: ObjectMeta) -> bool:
    """Return whether the object can be adopted. One with a deleted owner is left to the garbage collector."""
    return not metadata.owner_references and not metadata.deletion_timestamp


def plan_adoption(
    kind: Kind, orphan: ObjectMeta, owner_kind: Kind, owner: ObjectMeta, annotations: Mapping[str, str] = frozendict()
) -> Patch:
    """Make `owner` the controller of `orphan`, and add `annotations`, unless `orphan` has changed."""
    metadata: Manifest = {
        "resourceVersion": orphan.resource_version,
        "ownerReferences": [build_owner_reference(owner_kind, owner)],
    }
    return patch_object(
        kind,
        orphan,
        {"metadata": metadata | ({"annotations": dict(annotations)} if annotations else {})},
        cause=Cause("AdoptedOrphans", f"Adopted the objects of an earlier {owner_kind.name} of this name"),
        backoff_key=f"adoption/{kind.name}",
        on_failure=f"FailedToAdopt{kind.name}",
    )


def resolve_existing(action: Create, existing: Unstructured) -> Manifest | NameConflict:
    """Return the merge patch that makes `existing` the result of `action`, which may be empty, or the conflict."""
    desired, metadata = action.body["metadata"], existing.metadata
    labels, references = desired.get("labels", {}), desired.get("ownerReferences", [])
    preconditions = {"uid": metadata.uid}
    if references and is_owned_by(metadata, references[0]["uid"]):
        # KubeRay created it, or a response was lost.
        needs_labels = well_known.MANAGED in labels and not labels.items() <= metadata.labels.items()
        return {"metadata": preconditions | {"labels": labels}} if needs_labels else {}
    if _is_orphan_of(desired, metadata):
        preconditions["resourceVersion"] = metadata.resource_version
        is_overwritten = action.overwrites_orphan and well_known.RESTORE_NAME not in metadata.labels
        data: Manifest = {
            key: action.body[key] for key in ("data", "stringData") if is_overwritten and key in action.body
        }
        return {"metadata": preconditions | {"labels": labels, "ownerReferences": references}, **data}
    spec = {"selector": existing.spec.get("selector")} if action.kind == kinds.SERVICE else {}
    return NameConflict(
        action.kind,
        Unstructured(metadata=replace(metadata, annotations={}), spec=spec, data=dict.fromkeys(existing.data, "")),
    )


def set_finalizer(kind: Kind, metadata: ObjectMeta, finalizer: str, *, present: bool) -> Patch:
    """Add or remove `finalizer`. The resource version precondition preserves other controllers' concurrent edits."""
    finalizers = [existing for existing in metadata.finalizers if existing != finalizer] + [finalizer] * present
    return patch_object(
        kind,
        metadata,
        {"metadata": {"resourceVersion": metadata.resource_version, "finalizers": finalizers}},
        cause=Cause("UpdatedFinalizers", f"{'Added' if present else 'Removed'} finalizer {finalizer}"),
        records_event=False,
        backoff_key=f"finalizer/{finalizer}",
    )


def _is_ray_reference(reference: OwnerReference) -> bool:
    return reference.api_version.partition("/")[0] == kinds.RAY_CLUSTER.group


def _is_orphan_of(desired: Manifest, existing: ObjectMeta) -> bool:
    """Return whether `existing` has no owner, and was created from metadata like `desired`."""
    labels, annotations = desired.get("labels", {}), desired.get("annotations", {})
    if not is_orphan(existing) or well_known.MANAGED not in labels:
        return False
    if any(existing.labels.get(key) != value for key, value in labels.items() if key.startswith("ray.io/")):
        return False
    is_retained_claim = "ownerReferences" not in desired
    # `kubectl expose` copies the labels, and other copies keep the name of the original in an annotation.
    is_original = (
        well_known.MANAGED in existing.labels
        and (well_known.LAST_APPLIED in existing.annotations) == (well_known.LAST_APPLIED in annotations)
        and existing.annotations.get(well_known.CREATED_AS) == annotations.get(well_known.CREATED_AS)
    )
    return is_retained_claim or is_original or well_known.RESTORE_NAME in existing.labels
