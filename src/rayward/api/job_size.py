"""The fields of a RayJob that are too large for Ray, which passes each to the driver as one argument or variable."""

import json
from contextlib import suppress

from rayward.api.job import RayJobSpec
from rayward.api.runtime_env import parse_runtime_env
from rayward.sdk.limits import MAX_ARGUMENT_BYTES

OVERSIZED_MESSAGE = f"is larger than {MAX_ARGUMENT_BYTES >> 10} KiB, the most that Linux lets Ray pass to a process"
OVERSIZED_HINT = "move its data to a file in working_dir or in a volume"
_MAX_JSON_BYTES_PER_CHARACTER = 12


def list_oversized_fields(spec: RayJobSpec) -> list[str]:
    """List the JSON names of the fields that exceed the limit. Ray encodes `runtimeEnvYAML` and `metadata` together."""
    names = ["entrypoint"] if len(spec.entrypoint.encode()) >= MAX_ARGUMENT_BYTES else []
    runtime_env_bytes, metadata_bytes = len(spec.runtime_env_yaml), len(json.dumps(spec.metadata))
    if runtime_env_bytes * _MAX_JSON_BYTES_PER_CHARACTER >= MAX_ARGUMENT_BYTES:  # A short text is not worth parsing.
        with suppress(ValueError):
            runtime_env_bytes = len(json.dumps(parse_runtime_env(spec.runtime_env_yaml), default=str))
    if runtime_env_bytes + metadata_bytes >= MAX_ARGUMENT_BYTES:
        names.append("runtimeEnvYAML" if runtime_env_bytes > metadata_bytes else "metadata")
    return names
