"""Alternative names for generated objects whose default name belongs to another object.

The default names are KubeRay's, and two Ray objects can generate the same one. The API server decides which of them
gets it. The other one lists the name in its annotation `rayward.io/taken-names`, and uses an alternative from then on.
"""

import hashlib
from collections.abc import Iterable, Iterator

from rayward.api import kinds, well_known
from rayward.api.kinds import Kind
from rayward.api.meta import ObjectMeta
from rayward.core.formatting import format_list
from rayward.core.ownership import has_same_named_owner, is_generated
from rayward.core.patches import patch_object
from rayward.core.plan import Action, ActionFailures, Cause, NameConflict

_SUFFIX_LENGTH = 5
# The name of a Service or a Job must fit in one DNS label. OpenShift adds the namespace to that of a Route.
_MAX_NAME_LENGTH = 63
_EXTERNALLY_REFERENCED_KINDS = frozenset(
    {kinds.SERVICE, kinds.INGRESS, kinds.ROUTE, kinds.GATEWAY, kinds.HTTP_ROUTE, kinds.SERVICE_ACCOUNT}
)
"""Clients and cloud identities refer to these by name, so a user's object is reported instead of being duplicated."""


def resolve_name(owner: ObjectMeta, kind: Kind, name: str) -> str:
    """Return the name that `owner` uses for its object of `kind` whose default name is `name`."""
    if well_known.TAKEN_NAMES not in owner.annotations:
        return name
    *_, resolved_name = iter_used_names(owner, kind, name)
    return resolved_name


def iter_used_names(owner: ObjectMeta, kind: Kind, name: str) -> Iterator[str]:
    """Yield `name`, and the alternative of each yielded name that `owner` has recorded as taken."""
    taken_names = _parse_taken_names(owner)
    yield name
    while (entry := _format_entry(kind, name)) in taken_names:
        taken_names.remove(entry)
        name = format_alternative_name(kind, name)
        yield name


def format_alternative_name(kind: Kind, name: str) -> str:
    max_length = len(name) if kind == kinds.ROUTE else _MAX_NAME_LENGTH
    prefix = name[: max(1, max_length - _SUFFIX_LENGTH - 1)].rstrip("-.")
    return f"{prefix}-{hashlib.sha256(name.encode()).hexdigest()[:_SUFFIX_LENGTH]}"


def list_conflicts(failures: ActionFailures) -> list[NameConflict]:
    return [failure.conflict for failure in failures.values() if failure.conflict]


def can_rename(conflict: NameConflict, owner_kind: Kind, owner: ObjectMeta) -> bool:
    """Return whether `owner` should use an alternative name, rather than wait for the name in `conflict`."""
    existing = conflict.existing.metadata
    is_released_soon = existing.deletion_timestamp or any(
        has_same_named_owner(reference, owner_kind, owner) for reference in existing.owner_references
    )
    return not is_released_soon and (conflict.kind not in _EXTERNALLY_REFERENCED_KINDS or is_generated(existing))


def plan_renames(
    owner_kind: Kind, owner: ObjectMeta, keys: Iterable[tuple[Kind, str]], failures: ActionFailures
) -> list[Action]:
    """Record on `owner` that the names in `keys` are taken."""
    taken_names = _parse_taken_names(owner)
    added = {entry: key for key in keys if (entry := _format_entry(*key)) not in taken_names}
    if not added:
        return []
    descriptions = [
        f"{kind.name} {name} is not available, so {format_alternative_name(kind, name)} is used instead"
        for kind, name in added.values()
    ]
    patch = patch_object(
        owner_kind,
        owner,
        {"metadata": {"annotations": {well_known.TAKEN_NAMES: ",".join(sorted(taken_names | added.keys()))}}},
        cause=Cause("NameTaken", format_list(descriptions, 5, "; "), warning=True),
        # Sharing the failed creation's key keeps its backoff growing if this patch fails too.
        backoff_key=next(
            (key for key, failure in failures.items() if failure.conflict and failure.conflict.key in added.values()),
            "taken-names",
        ),
        on_failure=f"FailedToUpdate{owner_kind.name}",
    )
    return [patch]


def get_taken_names_annotation(owner: ObjectMeta) -> dict[str, str]:
    """Return the annotation for a cluster of `owner`, whose pods and certificates refer to the objects of `owner`."""
    value = owner.annotations.get(well_known.TAKEN_NAMES)
    return {well_known.TAKEN_NAMES: value} if value else {}


def _parse_taken_names(owner: ObjectMeta) -> set[str]:
    return set(owner.annotations.get(well_known.TAKEN_NAMES, "").split(",")) - {""}


def _format_entry(kind: Kind, name: str) -> str:
    return f"{kind.name}/{name}"
