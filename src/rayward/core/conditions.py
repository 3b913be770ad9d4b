"""Status conditions: lookup, updates, and the SpecValid condition that all kinds share."""

from collections.abc import Iterable, Sequence
from typing import Literal

from rayward.api.kinds import Kind
from rayward.api.meta import Condition, to_timestamp
from rayward.api.validation.errors import FieldError, summarize_errors
from rayward.core.formatting import truncate_text
from rayward.core.plan import Cause

MAX_MESSAGE_LENGTH = 2000
SPEC_VALID = "SpecValid"


def build_invalid_spec_cause(kind: Kind, errors: Sequence[FieldError], suffix: str = "") -> Cause:
    """Build the cause of `SpecValid=False` from non-empty `errors`, with KubeRay's reason and `suffix` appended."""
    section = "Metadata" if errors[0].path[:1] == ("metadata",) else "Spec"
    return Cause(f"Invalid{kind.name}{section}", summarize_errors(errors) + suffix, warning=True)


def find_condition(conditions: Iterable[Condition], condition_type: str) -> Condition | None:
    return next((condition for condition in conditions if condition.type == condition_type), None)


def is_condition_true(conditions: Iterable[Condition], condition_type: str) -> bool:
    condition = find_condition(conditions, condition_type)
    return condition is not None and condition.status == "True"


class ConditionSet:
    """A mutable copy of conditions that preserves their order, and each transition time until the status changes."""

    def __init__(self, stored: Iterable[Condition], generation: int, now: float) -> None:
        self._by_type = {condition.type: condition for condition in stored}
        self._generation = generation
        self._now = now

    def set(self, condition_type: str, value: bool | None, cause: Cause) -> bool:
        """Set a condition, and return whether its status, reason or message changed. A `value` of `None` is Unknown."""
        status: Literal["True", "False", "Unknown"] = "Unknown" if value is None else "True" if value else "False"
        message = truncate_text(cause.message, MAX_MESSAGE_LENGTH)
        old = self._by_type.get(condition_type)
        self._by_type[condition_type] = Condition(
            type=condition_type,
            status=status,
            reason=cause.reason,
            message=message,
            last_transition_time=old.last_transition_time if old and old.status == status else to_timestamp(self._now),
            observed_generation=self._generation,
        )
        return old is None or (old.status, old.reason, old.message) != (status, cause.reason, message)

    def get(self, condition_type: str) -> Condition | None:
        return self._by_type.get(condition_type)

    def remove(self, condition_type: str) -> None:
        self._by_type.pop(condition_type, None)

    def to_tuple(self) -> tuple[Condition, ...]:
        return tuple(self._by_type.values())
