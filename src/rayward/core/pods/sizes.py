"""The record of a worker pod that is larger than its group's template."""

from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Annotated

import msgspec

from rayward.api import well_known
from rayward.api.meta import ApiModel
from rayward.api.pod import Pod
from rayward.core.records import decode_json_annotation


class PodSize(ApiModel, frozen=True, kw_only=True):
    """The value of the pod-size annotation. The encoded keys are a stored format."""

    resources: dict[str, Annotated[float, msgspec.Meta(ge=0)]] = {}
    """The Ray resources that replace the template's."""
    price_factor: Annotated[float, msgspec.Meta(ge=1)] = 1.0
    """The pod's price as a multiple of the price of a pod of the template's size."""


def encode_pod_size(size: PodSize) -> str:
    return msgspec.json.encode(size, order="sorted").decode()


def decode_pod_size(pod: Pod) -> PodSize | None:
    """Return the size of `pod`, or `None` if it has its template's. Raise `RecordError` if the record is invalid."""
    return decode_json_annotation(pod.metadata.annotations, well_known.POD_SIZE, PodSize, f"pod {pod.name}")


def find_pod_size(pod: Pod) -> PodSize | None:
    """Return the size of `pod` if it is enlarged. An undecodable record is empty; `list_requests_errors` reports it."""
    text = pod.metadata.annotations.get(well_known.POD_SIZE)
    return None if text is None else _parse_pod_size(text)


def sum_price_factors(pods: Iterable[Pod]) -> float:
    """Return the multiple of a per-pod price that `pods` cost together."""
    return sum(size.price_factor if (size := find_pod_size(pod)) else 1.0 for pod in pods)


def format_size_key(group_name: str, annotations: Mapping[str, str]) -> str:
    """Return a key that is equal for the pods of one group and one size, given a pod's `annotations`."""
    size = annotations.get(well_known.POD_SIZE)
    return group_name if size is None else f"{group_name}/{size}"


@lru_cache(maxsize=256)
def _parse_pod_size(text: str) -> PodSize:
    try:
        return msgspec.json.decode(text, type=PodSize)
    except msgspec.DecodeError, UnicodeError, RecursionError:
        return PodSize()
