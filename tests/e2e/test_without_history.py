"""`rayward run` and `rayward dashboard` on real Ray, without the history service and with only `rayward-editor`."""

import json
import random
import urllib.request
import zipfile
from pathlib import Path

import pytest

from rayward.api import kinds
from rayward.api.yaml_codec import load_all
from tests.cli.commands import build_argv, run_in_background, run_in_terminal
from tests.harness.client import get_name
from tests.harness.user_roles import create_user_kubeconfig

pytestmark = [pytest.mark.ray, pytest.mark.timeout(420)]
SERVICE_EXAMPLE = Path(__file__).parents[2] / "examples" / "service" / "service.yaml"
PROGRAM = """
import ray, pricing
print("rate", ray.get(ray.remote(lambda: __import__("tax_rates").RATE).remote()))
"""


@pytest.fixture
def kubeconfig(ray_kube, start_operator):
    start_operator(ray_kube)
    return create_user_kubeconfig(ray_kube, "rayward-editor")


def write_wheel(directory, name, source, *requirements):
    metadata = ["Metadata-Version: 2.1", f"Name: {name}", "Version: 1.0"]
    metadata += [f"Requires-Dist: {requirement}" for requirement in requirements]
    with zipfile.ZipFile(directory / f"{name}-1.0-py3-none-any.whl", "w") as wheel:
        wheel.writestr(f"{name}.py", source)
        wheel.writestr(f"{name}-1.0.dist-info/METADATA", "\n".join(metadata) + "\n")
        wheel.writestr(f"{name}-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(f"{name}-1.0.dist-info/RECORD", "")


def test_run_uploads_to_the_head_with_a_progress_bar_and_installs_requirements(ray_kube, kubeconfig, tmp_path):
    (wheels := tmp_path / "project" / "wheels").mkdir(parents=True)
    write_wheel(wheels, "pricing", "import tax_rates", "tax_rates>=1")
    write_wheel(wheels, "tax_rates", "RATE = 19")
    (wheels.parent / "requirements.txt").write_text("--no-index\n--find-links wheels\npricing==1.0  # Pinned.\n")
    (wheels.parent / "main.py").write_text(PROGRAM)
    (wheels.parent / "data.bin").write_bytes(random.Random(0).randbytes(8 << 20))
    command = build_argv(ray_kube, "run", "--workers=0", "--pip=requirements.txt", kubeconfig=kubeconfig)
    result = run_in_terminal([*command, "--", "python", "main.py"], cwd=wheels.parent)
    print(result.stdout, repr(result.stderr))
    assert (result.returncode, "rate 19\n" in result.stdout) == (0, True)
    assert "The code goes straight to the head" in result.stderr
    assert f"Uploading [{'#' * 24}] 8.0 of 8.0 MiB\r\n" in result.stderr


def test_dashboard_serves_the_head_of_a_service(ray_kube, kubeconfig):
    _, service = (ray_kube.create(entry.value) for entry in load_all(SERVICE_EXAMPLE.read_text()))
    ray_kube.wait_for(kinds.RAY_SERVICE, get_name(service), "Ready", timeout=240)
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), urllib.request.HTTPCookieProcessor())
    command = build_argv(ray_kube, "dashboard", get_name(service), "--no-browser", kubeconfig=kubeconfig)
    with run_in_background(command) as process:
        with opener.open(process.stdout.readline().strip(), timeout=60) as page:
            assert b"Ray Dashboard" in page.read()
        with opener.open(f"{page.url}api/serve/applications/", timeout=60) as response:
            assert [entry["status"] for entry in json.load(response)["applications"].values()] == ["RUNNING"]
