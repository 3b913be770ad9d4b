"""A RayJob's `runtimeEnvYAML` and `entrypointResources`."""

import msgspec

from rayward.api.meta import Manifest
from rayward.api.yaml_codec import load_mapping


def parse_runtime_env(text: str) -> Manifest:
    """Parse `text` into a new mapping, which is empty for empty text. Raises YamlError, a ValueError."""
    runtime_env: Manifest = load_mapping(text).value
    return runtime_env


def parse_entrypoint_resources(text: str) -> dict[str, float]:
    """Parse `text` as a JSON object of resource quantities. Raises ValueError."""
    try:
        return msgspec.json.decode(text or "{}", type=dict[str, float])
    except msgspec.DecodeError as error:
        raise ValueError(str(error)) from None
