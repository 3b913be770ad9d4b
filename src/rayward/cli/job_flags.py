"""The arguments and flags of the job commands: their parsing and completion."""

import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path

import click

from rayward.cli.kube_flags import Completer, KubeFlags, create_completer
lazy from rayward.api import kinds
lazy from rayward.api.decoding import decode_resource
lazy from rayward.api.duration import parse_timeout
lazy from rayward.api.meta import KubeObject, Manifest
lazy from rayward.api.yaml_codec import YamlError, load_mapping
lazy from rayward.diagnostics.lookup import parse_kinds
lazy from rayward.sdk.requirements import ARCHIVE_SUFFIXES, read_requirements_file

_WORKERS_PATTERN = re.compile(r"([0-9]{1,9})(?::([0-9]{1,9}))?")
_REQUIREMENTS_SUFFIXES = (".txt", ".in")
_OTHER_FILE_SUFFIXES = (".toml", ".py", ".cfg", ".yaml", ".yml", "uv.lock", "poetry.lock")


def _create_name_completer(kind_attribute: str) -> Completer:
    """`kind_attribute` is a name in `kinds`, which is imported only to complete."""

    def list_names(kube_flags: KubeFlags, incomplete: str) -> Iterable[str]:
        objects = kube_flags.client.list(getattr(kinds, kind_attribute), kube_flags.namespace)
        return (decode_resource(KubeObject, raw).metadata.name for raw in objects)

    return create_completer(list_names)


complete_jobs = _create_name_completer("RAY_JOB")
complete_clusters = _create_name_completer("RAY_CLUSTER")
complete_templates = _create_name_completer("RAY_CLUSTER_TEMPLATE")


def parse_job_name(target: str) -> str:
    """Return the name in `target`, which is `NAME`, or `rayjob/NAME` as `rayward status` prints it."""
    kind_name, _, name = target.rpartition("/")
    if kinds.RAY_JOB not in parse_kinds(kind_name):
        raise ValueError(f"{target!r} is not a RayJob")
    return name


def parse_workers(text: str) -> tuple[int, int]:
    match = _WORKERS_PATTERN.fullmatch(text)
    if not match or int(match[1]) > int(match[2] or match[1]):
        raise ValueError(f"{text!r} is neither a number nor MIN:MAX with MIN at most MAX, such as 0:8")
    return int(match[1]), int(match[2] or match[1])


def parse_duration(text: str) -> float:
    return parse_timeout(text)  # Naming `parse_timeout` in an option would import it at start-up.


def parse_variable(text: str) -> tuple[str, str]:
    """Parse `NAME=VALUE`, or `NAME`, which takes its value from this process's environment."""
    name, separator, value = text.partition("=")
    if not separator and name not in os.environ:
        raise ValueError("it names no variable of this environment; write NAME=VALUE")
    return name, value if separator else os.environ[name]


def parse_label(text: str) -> tuple[str, str]:
    key, separator, value = text.partition("=")
    if not (key and separator):
        raise ValueError(f"{text!r} is not KEY=VALUE")
    return key, value


def read_requirements(text: str) -> list[str]:
    """Return the requirements in the file `text`, or `text` itself if it is a requirement."""
    is_file = text.endswith(_REQUIREMENTS_SUFFIXES) or Path(text).is_file()
    if not is_file or "://" in text or text.endswith(ARCHIVE_SUFFIXES):
        return [text]
    if text.endswith(_OTHER_FILE_SUFFIXES):
        raise ValueError(f"{text} is not a requirements file; pass one, such as requirements.txt")
    return read_requirements_file("pip", Path(text))


def read_runtime_env(path: str) -> Manifest:
    try:
        runtime_env: Manifest = load_mapping(Path(path).read_text("utf-8-sig")).value
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeError:
        raise ValueError(f"{path} is not UTF-8; save it as UTF-8") from None
    except YamlError as error:
        raise ValueError(f"{path}:{error.line}: {error.cause}; {error.hint}") from None
    return runtime_env


job_argument = click.argument("name", type=parse_job_name, shell_complete=complete_jobs)
detach_option = click.option("-d", "--detach", is_flag=True, help="Print the job's name and exit, without waiting.")
quiet_option = click.option("-q", "--quiet", is_flag=True, help="Print no progress.")


def create_timeout_option(description: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    return click.option("--timeout", type=parse_duration, metavar="DURATION", help=description)
