"""Runs a page's `sh` blocks as one script, and checks that it prints every line of the page's `text` blocks."""

import os
import re
import secrets
import subprocess
import sys
from pathlib import Path

import pytest

from rayward.api import kinds
from rayward.local.cluster import LocalCluster
from tests.harness.manifests import build_group, build_ray_cluster

ROOT = Path(__file__).parents[2]


def extract_code_blocks(page, language):
    return "".join(re.findall(rf"^```{language}\n(.*?)^```", (ROOT / "docs" / page).read_text(), re.M | re.S))


def run_page_commands(script, page, directory, **env):
    (directory / "examples").symlink_to(ROOT / "examples")
    env = {**os.environ, **env}
    env["PATH"] = f"{Path(sys.executable).parent}:{env['PATH']}"
    command = ["bash", "-euo", "pipefail", "-c", script]
    result = subprocess.run(command, cwd=directory, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    print(result.stdout, result.stderr)
    assert script and result.returncode == 0
    assert [line for line in extract_code_blocks(page, "text").splitlines() if line not in result.stdout] == []


@pytest.mark.parametrize("page", ["cli.md", "fitting.md", "running-jobs.md", "troubleshooting.md"])
def test_manual_page_commands_succeed(kube, tmp_path, page):
    kube.create(build_ray_cluster("demo", build_group(replicas=1)))
    kube.wait_for(kinds.RAY_CLUSTER, "demo", "SpecValid")
    (kubeconfig := tmp_path / "kubeconfig").write_text(kube.cluster.kubeconfig.read_text())
    script = f"kubectl config set-context --current --namespace={kube.namespace}\n{extract_code_blocks(page, 'sh')}"
    run_page_commands(
        script, page, tmp_path, KUBECONFIG=str(kubeconfig), PATH=f"{kube.cluster.kubectl.parent}:{os.environ['PATH']}"
    )


def test_simulation_commands_print_documented_output(tmp_path):
    run_page_commands(extract_code_blocks("simulation.md", "sh"), "simulation.md", tmp_path)


@pytest.mark.ray
@pytest.mark.timeout(600)
def test_tutorial_commands_print_documented_output(tmp_path):
    name = f"tutorial-{secrets.token_hex(4)}"  # Avoids the developer's own cluster, named `default`.
    script = re.sub(r"rayward local (up|down)", rf"\g<0> --name={name}", extract_code_blocks("tutorial.md", "sh"))
    try:
        run_page_commands(script, "tutorial.md", tmp_path, KUBECONFIG=str(tmp_path / "none"))
    finally:
        if cluster := LocalCluster.find_running(name):
            cluster.stop()


def test_readme_commands_are_in_the_tutorial():
    def list_commands(page):
        script = re.sub(r" +#.*| --name \S+", "", extract_code_blocks(page, "sh"))
        return [line for line in script.splitlines() if "pip install" not in line]

    tutorial_commands = iter(list_commands("tutorial.md"))
    assert [command for command in list_commands("../README.md") if command not in tutorial_commands] == []
