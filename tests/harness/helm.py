"""Helpers that run the real Helm binary on the chart."""

import json
import subprocess
from pathlib import Path

from rayward.api.yaml_codec import load_all

CHART = Path(__file__).parents[2] / "charts" / "rayward"


def run_helm(cluster, *arguments, values=None, check=True):
    home = cluster.directory / "home"
    environment = {"KUBECONFIG": str(cluster.kubeconfig), "HOME": str(home)}
    command = [cluster.helm, *map(str, arguments), *(["--values=-"] if values else [])]
    result = subprocess.run(command, input=json.dumps(values), env=environment, capture_output=True, text=True)
    assert not (check and result.returncode), result.stdout + result.stderr
    return result


def parse_manifests(text):
    return [document.value for document in load_all(text) if document.value]
