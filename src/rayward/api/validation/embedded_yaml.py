"""Keys that Ray would silently ignore in `serveConfigV2` and `runtimeEnvYAML`.

Newer versions of Ray add keys, so an unknown key is rejected only if it is a near miss of a known one.
"""

import re
from collections.abc import Collection
from typing import Any

from rayward.api.validation.errors import FieldError, FieldErrors, FieldPath, Severity, format_value
from rayward.api.yaml_codec import FIELD_LIMITS, YamlDocument, load_all

# By the key that holds each mapping: the union of its keys in Ray 2.10 to 2.61.
_KEYS_BY_SECTION = {
    "serveConfigV2": """applications proxy_location http_options grpc_options controller_options logging_config
        tracing_config target_capacity config_id""",
    "http_options": "host port root_path request_timeout_s keep_alive_timeout_s",
    "grpc_options": "port grpc_servicer_functions request_timeout_s",
    "applications": """name route_prefix import_path runtime_env host port deployments autoscaling_policy args
        logging_config external_scaler_enabled""",
    "deployments": """name num_replicas route_prefix max_concurrent_queries max_ongoing_requests max_queued_requests
        backpressure_config user_config autoscaling_config graceful_shutdown_wait_loop_s graceful_shutdown_timeout_s
        health_check_period_s health_check_timeout_s ray_actor_options placement_group_bundles
        placement_group_strategy placement_group_bundle_label_selector max_replicas_per_node logging_config
        request_router_config gang_scheduling_config deployment_actors rolling_update_percentage max_surge_percent""",
    "autoscaling_config": """min_replicas initial_replicas max_replicas target_ongoing_requests
        target_num_ongoing_requests_per_replica metrics_interval_s look_back_period_s smoothing_factor
        upscale_smoothing_factor downscale_smoothing_factor upscaling_factor downscaling_factor downscale_delay_s
        downscale_to_zero_delay_s upscale_delay_s aggregation_function policy""",
    "ray_actor_options": """runtime_env num_cpus num_gpus memory object_store_memory resources accelerator_type
        label_selector fallback_strategy""",
    "runtime_env": """py_modules py_executable java_jars working_dir conda pip uv container excludes env_vars config
        worker_process_setup_hook image_uri""",
}
_KNOWN_KEYS = frozendict({section: tuple(keys.split()) for section, keys in _KEYS_BY_SECTION.items()})
# Wrong indentation moves these to a mapping where Serve ignores them.
_PARENT_BY_KEY = frozendict(
    {
        "import_path": "an application",
        "route_prefix": "an application",
        "deployments": "an application",
        "num_replicas": "a deployment",
        "autoscaling_config": "a deployment",
        "ray_actor_options": "a deployment",
        "user_config": "a deployment",
        "min_replicas": "autoscaling_config",
        "max_replicas": "autoscaling_config",
        "num_cpus": "ray_actor_options",
        "num_gpus": "ray_actor_options",
        "env_vars": "runtime_env",
        "working_dir": "runtime_env",
        "pip": "runtime_env",
    }
)
_ALIASES = frozendict({"apps": "applications", "appname": "name", "replicas": "num_replicas", "route": "route_prefix"})
_LONG_KEY_LENGTH = 8
_MAX_UNKNOWN_KEYS = 200


def validate_embedded_yaml(text: str, document: YamlDocument, section: str, path: FieldPath) -> FieldErrors:
    """Yield the ignored parts of `text`, the field at `path`, whose first `document` has the keys of `section`."""
    for line, key in document.repeated_keys:
        message = f"repeats the key {format_value(key)} at its line {line}, which discards the earlier value"
        yield FieldError(path, message, "remove one, or start a list entry with a dash", Severity.ERROR_ON_CREATE, line)
    for extra in load_all(text, FIELD_LIMITS)[1:] if "---" in text else ():
        if extra.value is not None:
            message = f"has another YAML document at its line {extra.line}, which would be ignored"
            yield FieldError(path, message, "remove the --- before it", Severity.ERROR_ON_CREATE, extra.line)
    unknown_keys: dict[tuple[str, str], FieldPath] = {}
    _collect_unknown_keys(document.value, section, (), unknown_keys)
    # Computing edit distances is slow, and validation delays the reconciles of other objects.
    for (parent, key), key_path in list(unknown_keys.items())[:_MAX_UNKNOWN_KEYS]:
        if key in _PARENT_BY_KEY and section != "runtime_env":
            hint = f"move it into {_PARENT_BY_KEY[key]}"
        elif expected := find_near_miss(key, _KNOWN_KEYS[parent]):
            hint = f"did you mean {expected}?"
        else:
            continue
        line = document.find_line(key_path)
        yield FieldError(
            path, f"has the unknown key {format_value(key)} at its line {line}", hint, Severity.ERROR_ON_CREATE, line
        )


def find_near_miss(key: str, known_keys: Collection[str]) -> str | None:
    """Return the closest of `known_keys` within one edit of `key`, or two if long. Case and separators are ignored."""
    normalized_key = _normalize_key(key)
    if (alias := _ALIASES.get(normalized_key)) and alias in known_keys:
        return alias
    matches = []
    for known in known_keys:
        expected = _normalize_key(known)
        limit = 2 if len(expected) >= _LONG_KEY_LENGTH else 1
        if (
            abs(len(normalized_key) - len(expected)) <= limit
            and (distance := _count_edits(normalized_key, expected)) <= limit
        ):
            matches.append((distance, known))
    return min(matches)[1] if matches else None


def _collect_unknown_keys(value: Any, section: str, path: FieldPath, found: dict[tuple[str, str], FieldPath]) -> None:
    if isinstance(value, list):
        for index, item in enumerate(value):
            _collect_unknown_keys(item, section, (*path, index), found)
    elif isinstance(value, dict):
        for key, item in value.items():
            if key not in _KNOWN_KEYS[section]:
                found.setdefault((section, str(key)), (*path, key))
            elif key in _KNOWN_KEYS:
                _collect_unknown_keys(item, key, (*path, key), found)


def _normalize_key(key: str) -> str:
    return re.sub(r"[-_ ]", "", key).lower()


def _count_edits(source: str, target: str) -> int:
    """Compute the edit distance, with a transposition of adjacent characters as one edit."""
    rows = [list(range(len(target) + 1))]
    for i, source_character in enumerate(source, 1):
        row = [i]
        for j, target_character in enumerate(target, 1):
            cost = min(rows[-1][j] + 1, row[-1] + 1, rows[-1][j - 1] + (source_character != target_character))
            is_transposed = i > 1 and j > 1 and source_character == target[j - 2] and target_character == source[i - 2]
            row.append(min(cost, rows[-2][j - 2] + 1) if is_transposed else cost)
        rows.append(row)
    return rows[-1][-1]
