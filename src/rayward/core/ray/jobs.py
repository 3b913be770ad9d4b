"""Requests to Ray's job API."""

from rayward.api.job import RayJobSpec
from rayward.api.meta import Manifest
from rayward.api.runtime_env import parse_entrypoint_resources, parse_runtime_env
from rayward.core.plan import RayAction


class SubmitJob(RayAction, frozen=True, kw_only=True):
    request: Manifest


class StopJob(RayAction, frozen=True, kw_only=True):
    job_id: str


def build_submission_request(spec: RayJobSpec, job_id: str) -> Manifest:
    """Build the body of `POST /api/jobs/`. Unset fields are omitted, because an older Ray may reject them."""
    optional = {
        "runtime_env": parse_runtime_env(spec.runtime_env_yaml),
        "metadata": spec.metadata,
        "entrypoint_num_cpus": spec.entrypoint_num_cpus,
        "entrypoint_num_gpus": spec.entrypoint_num_gpus,
        "entrypoint_resources": _parse_resources(spec.entrypoint_resources),
    }
    provided = {name: value for name, value in optional.items() if value}
    return {"entrypoint": spec.entrypoint, "submission_id": job_id} | provided


def has_local_files(runtime_env: Manifest) -> bool:
    """Return whether `runtime_env` may refer to files that the submitter has to read or upload."""
    modules = runtime_env.get("py_modules")
    paths = [runtime_env.get("working_dir"), *(modules if isinstance(modules, list) else ())]
    requirements = [runtime_env.get(installer) for installer in ("pip", "uv", "conda")]
    requirements += [entry.get("packages") for entry in requirements if isinstance(entry, dict)]
    return any(isinstance(entry, str) and "://" not in entry for entry in paths + requirements)


def _parse_resources(text: str) -> dict[str, float] | str:
    try:
        return parse_entrypoint_resources(text)
    except ValueError:
        # Validation only warns about an edit after the job has started. Ray rejects the value with its own error.
        return text
