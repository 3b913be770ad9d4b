"""Every name that commit 0676b99 published still exists. Additions pass, and removals fail."""

import importlib
import json
import tomllib
from importlib.metadata import EntryPoint
from pathlib import Path

import msgspec
import pytest
from click.testing import CliRunner

from rayward.cli.main import main
from tests.compatibility.surface import PYPROJECT, collect_surface
from tests.harness.manifests import build_group, build_ray_cluster

BASELINE_SURFACE = json.loads(Path(__file__).with_name("public_surface_v1.json").read_text())
# Strings, so that a refactoring tool cannot rename them together with the definitions.
PYTHON_API = {
    "rayward.local.cluster:LocalCluster": "kubectl_argv command restart_api_server",
    "rayward.local.options:Options": "ray_versions node",
    "rayward.core.scaling.ranking:Candidate": (
        "name group created_at host_name host_ip node_labels neighbours started ready idle_seconds resources_in_use "
        "has_tasks restartable_actors unrestartable_actors placement_groups object_bytes has_driver deletion_cost "
        "do_not_disrupt"
    ),
}


@pytest.fixture(scope="module")
def current_surface():
    return collect_surface()


@pytest.mark.parametrize("section", BASELINE_SURFACE)
def test_published_names_still_exist(section, current_surface):
    assert sorted(set(BASELINE_SURFACE[section]) - set(current_surface[section])) == []


@pytest.mark.parametrize("reference", PYTHON_API)
def test_python_api_keeps_its_attributes(reference):
    module_name, _, class_name = reference.partition(":")
    api_class = getattr(importlib.import_module(module_name), class_name)
    assert [name for name in PYTHON_API[reference].split() if not hasattr(api_class, name)] == []


def test_console_scripts_resolve():
    for name, target in tomllib.loads(PYPROJECT.read_text())["project"]["scripts"].items():
        assert callable(EntryPoint(name, target, "console_scripts").load())


def test_check_keeps_its_top_level_keys():
    manifest = msgspec.json.encode(build_ray_cluster("demo", build_group()))
    result = CliRunner().invoke(main, ["check", "-", "--needs", "CPU=1", "-o", "json"], input=manifest)
    assert json.loads(result.stdout).keys() >= {"objects", "problems", "needs"}
