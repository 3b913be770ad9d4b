"""Memoizes validation, which costs more than the remainder of a typical reconcile."""

from collections.abc import Callable

from rayward.api.meta import KubeObject, NamespacedName
from rayward.api.validation import ValidationContext


class ValidationCache[Object: KubeObject, Result]:
    """Holds the latest result of `validate` for each object. `validate` must not depend on the object's status."""

    def __init__(self, validate: Callable[[Object, ValidationContext], Result]) -> None:
        self._validate = validate
        self._entries: dict[NamespacedName, tuple[tuple[object, ...], Result]] = {}

    def get_result(self, obj: Object, context: ValidationContext) -> Result:
        metadata = obj.metadata
        # Labels and annotations are validated too, but changing them does not increment the generation.
        inputs = metadata.uid, metadata.generation, metadata.labels, metadata.annotations, context
        entry = self._entries.get(metadata.key)
        if entry is None or entry[0] != inputs:
            entry = self._entries[metadata.key] = inputs, self._validate(obj, context)
        return entry[1]

    def forget_object(self, key: NamespacedName) -> None:
        self._entries.pop(key, None)
