"""The records that Rayward stores in pod annotations."""

from collections.abc import Iterable, Mapping
from typing import Annotated

import msgspec

from rayward.api import well_known
from rayward.api.pod import Pod
from rayward.core.pods.sizes import decode_pod_size
from rayward.core.records import RecordError, decode_json_annotation, parse_int_annotation

_REQUESTS_MODEL = dict[str, Annotated[float, msgspec.Meta(ge=0)]]
_INTEGER_KEYS = (well_known.DRAIN_DEADLINE, well_known.HOSTS, well_known.PREVIOUS_FAILURES, well_known.RETURNING_SINCE)


def encode_requests(requests: Mapping[str, float]) -> dict[str, str]:
    """Return the annotation that records a pod's `requests`."""
    amounts = {name: amount for name, amount in requests.items() if amount}
    return {well_known.REQUESTS: msgspec.json.encode(amounts).decode()}


def decode_requests(pod: Pod) -> dict[str, float] | None:
    """Return the recorded requests, or `None` for a pod that another operator created. Raise `RecordError`."""
    return decode_json_annotation(pod.metadata.annotations, well_known.REQUESTS, _REQUESTS_MODEL, f"pod {pod.name}")


def parse_int_record(pod: Pod, key: str) -> int | None:
    """Return annotation `key`, or `None` if it is absent or undecodable. `list_integer_errors` reports the latter."""
    try:
        return parse_int_annotation(pod.metadata.annotations, key, f"pod {pod.name}")
    except RecordError:
        return None


def parse_int(text: str | None) -> int:
    """Parse a label or a user's annotation that only affects ordering. An absent or invalid value is 0."""
    try:
        return int(text or 0)
    except ValueError:
        return 0


def list_requests_errors(pods: Iterable[Pod]) -> tuple[str, ...]:
    """Return one error message for each distinct requests or size record that cannot be decoded."""
    pods_by_record = {
        pod.metadata.annotations.get(well_known.POD_SIZE) or pod.metadata.annotations.get(well_known.REQUESTS): pod
        for pod in pods
    }
    errors = []
    for pod in pods_by_record.values():
        try:
            decode_requests(pod)
            decode_pod_size(pod)
        except RecordError as error:
            errors.append(str(error))
    return tuple(sorted(errors))


def list_integer_errors(pods: Iterable[Pod]) -> tuple[str, ...]:
    """Return one error message for each integer record that cannot be decoded."""
    errors = []
    for pod in pods:
        annotations = pod.metadata.annotations
        for key in _INTEGER_KEYS:
            if key in annotations:
                try:
                    parse_int_annotation(annotations, key, f"pod {pod.name}")
                except RecordError as error:
                    errors.append(str(error))
    return tuple(sorted(errors))
