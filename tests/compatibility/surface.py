"""Lists the names that users depend on. `public_surface_v1.json` holds those of commit 0676b99."""

import tomllib
from pathlib import Path

import click
from msgspec import inspect

from rayward.api.crds import build_crds
from rayward.api.feature_gates import FeatureGate
from rayward.cli.main import main
from rayward.diagnostics.explain.model import Explanation
from rayward.diagnostics.summary import ObjectSummary
from rayward.manifests.checker import FileDiagnostic
from rayward.manifests.feasibility import FeasibilityResult
from rayward.operator.configuration import VARIABLES, OperatorConfiguration
from rayward.telemetry.families import FAMILIES

PYPROJECT = Path(__file__).parents[2] / "pyproject.toml"
# Kubernetes' own schemas, and those that are listed under another kind.
EMBEDDED_SCHEMAS = (
    ".template",
    "PodTemplate",
    ".rayClusterSpec",
    ".rayClusterConfig",
    ".rayClusterStatus",
    ".jobTemplate",
)
OUTPUT_TYPES = {
    "status": ObjectSummary,
    "explain": Explanation,
    "check problems": FileDiagnostic,
    "check needs": FeasibilityResult,
    "configuration": OperatorConfiguration,
}


def list_flags(command, path="rayward"):
    yield path
    for parameter in command.params:
        if isinstance(parameter, click.Option):
            yield from (f"{path} {flag}" for flag in (*parameter.opts, *parameter.secondary_opts))
            yield from (f"{path} {parameter.opts[-1]}={choice}" for choice in getattr(parameter.type, "choices", ()))
    if isinstance(command, click.Group):
        context = click.Context(command)
        for name in command.list_commands(context):
            yield from list_flags(command.get_command(context, name), f"{path} {name}")


def list_json_keys(node, path="", ancestors=()):
    """Yield the path of each encoded key and enumerated value under the msgspec type `node`."""
    match node:
        case inspect.StructType() if node.cls not in ancestors:
            for field in node.fields:
                yield f"{path}.{field.encode_name}"
                yield from list_json_keys(field.type, f"{path}.{field.encode_name}", (*ancestors, node.cls))
        case inspect.UnionType():
            for member in node.types:
                yield from list_json_keys(member, path, ancestors)
        case inspect.CollectionType():
            yield from list_json_keys(node.item_type, path, ancestors)
        case inspect.LiteralType():
            yield from (f"{path}={value}" for value in node.values)
        case inspect.EnumType():
            yield from (f"{path}={member.value}" for member in node.cls)


def list_schema_paths(schema, path=""):
    """Yield the leaves only, each of which implies its parents."""
    children = {} if path.endswith(EMBEDDED_SCHEMAS) else schema.get("properties", {})
    element = schema.get("items") or schema.get("additionalProperties")
    if isinstance(element, dict):
        yield from list_schema_paths(element, path)
    elif not children:
        yield from [f"{path}={value}" for value in schema.get("enum", ())] or [path]
    for name, child in children.items():
        yield from list_schema_paths(child, f"{path}.{name}")


def collect_surface():
    surface = {
        "commands": list_flags(main),
        "scripts": tomllib.loads(PYPROJECT.read_text())["project"]["scripts"],
        "environment": VARIABLES,
        "feature gates": (gate.value for gate in FeatureGate),
        "metrics": (
            f"{name} {family.type} {label}".strip()
            for name, family in FAMILIES.items()
            for label in family.labels.split() or [""]
        ),
    }
    surface |= {name: list_json_keys(inspect.type_info(model)) for name, model in OUTPUT_TYPES.items()}
    for crd in build_crds():
        versions = crd["spec"]["versions"]
        stored = next(version for version in versions if version["storage"])
        paths = list_schema_paths(stored["schema"]["openAPIV3Schema"])
        surface[crd["metadata"]["name"]] = [*paths, *(version["name"] for version in versions if version["served"])]
    return {name: sorted(set(entries)) for name, entries in surface.items()}
