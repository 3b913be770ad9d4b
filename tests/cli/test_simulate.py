"""`rayward simulate` on files. `tests/history` replays a recorded cluster."""

import json

import pytest
from click.testing import CliRunner

from rayward.cli.main import main
from tests.harness.manifests import build_cluster_spec, build_group, build_ray_cluster, build_ray_policy, build_resource

PRICES = build_ray_policy("prices", groups=[{"name": "workers", "pricePerHour": 3600}])
CLUSTER = build_ray_cluster("c", build_group(idleTimeoutSeconds=45), enableInTreeAutoscaling=True)


@pytest.fixture(autouse=True)
def input_files(tmp_path, monkeypatch):
    """15 tasks of 10 s, 200 s apart, on a cluster whose worker costs 1 per second."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "missing"))
    write_objects("c.yaml", CLUSTER, PRICES)
    rows = "".join(f"{index * 200},10,1\n" for index in range(15))
    (tmp_path / "t.csv").write_text(f"arrival_seconds,duration_seconds,cpu\n{rows}")


def write_objects(path, *objects):
    with open(path, "w") as file:  # noqa: PTH123
        file.write("\n---\n".join(map(json.dumps, objects)))


def run_simulate(*arguments, code=0):
    result = CliRunner().invoke(main, ["simulate", "-f", "c.yaml", "--trace", "t.csv", *arguments])
    assert result.exit_code == code, result.output
    return result


def simulate_json(*arguments):
    return json.loads(run_simulate(*arguments, "-o", "json").stdout)


def test_json_has_one_result_per_value():
    short_timeout, long_timeout = simulate_json("--set", "idleTimeoutSeconds=10,300")
    assert (short_timeout["settings"], short_timeout["coldStarts"], long_timeout["coldStarts"]) == (
        {"idleTimeoutSeconds": 10},
        15,
        1,
    )
    assert (short_timeout["cost"], short_timeout["idleCost"]) == pytest.approx((15 * 80, 15 * 10), abs=0.01)
    assert (
        short_timeout["waitSeconds"]["p50"],
        long_timeout["waitSeconds"]["p50"],
        long_timeout["waitSeconds"]["max"],
    ) == (60.2, 0, 60.2)


def test_table_and_plot_show_each_variant():
    lines = run_simulate("--set", "idleTimeoutSeconds=10,300").stdout.splitlines()
    assert lines[0] == "Replayed 15 tasks over 47m. Pods start in 60 s."
    assert lines[3].split()[:6] == ["A", "idleTimeoutSeconds=10", "1,200.00", "150.00", "15", "60.2s"]
    points = [line.partition("|")[2] for line in lines if "|" in line and not line.endswith("|")]
    assert points == [" " * 4 + "B", " " * 56 + "A"]


def test_settings_combine_and_apply_by_group():
    results = simulate_json("--set", "workers.spareWorkers=0,1", "--set", "startupSeconds=5,20")
    assert results[1]["name"] == "workers.spareWorkers=0 startupSeconds=20"
    assert [result["waitSeconds"]["p50"] for result in results] == [5.2, 20.2, 0, 0]


def test_adaptive_value_replaces_explicit_timeout():
    fixed, adaptive = simulate_json("--set", "idleTimeoutSeconds=60,adaptive", "--set", "startupSeconds=10")
    assert adaptive["idleCost"] < fixed["idleCost"]


def test_policy_file_outranks_cluster_policies():
    prices = [{"name": "workers", "pricePerHour": 1800}]
    write_objects("p.yaml", build_ray_policy("zone", groups=prices, selector={"matchLabels": {"other": "label"}}))
    (expected,), (actual,) = simulate_json(), simulate_json("--policy", "p.yaml")
    assert (actual["name"], actual["cost"]) == ("policy=p.yaml", pytest.approx(expected["cost"] / 2))


def test_cluster_of_job_is_replayed_with_notes():
    spec = {"entrypoint": "true", "rayClusterSpec": build_cluster_spec(build_group())}
    write_objects("c.yaml", build_resource("RayJob", "train", spec))
    fixed, autoscaled = simulate_json("--set", "enableInTreeAutoscaling=false,true")
    assert (fixed["unfinishedTasks"], autoscaled["unfinishedTasks"]) == (15, 0)
    assert ("15 tasks never ran" in fixed["notes"][-1], "Prices are estimated" in autoscaled["notes"][-1]) == (
        True,
        True,
    )


@pytest.mark.parametrize(
    ("arguments", "code", "expected"),
    [
        (["--set", "idleTimeoutSeconds"], 2, "is not [GROUP.]FIELD=VALUE"),
        (["--set", "idleTimeout=5"], 2, "use one of idleTimeoutSeconds"),
        (["--set", "idleTimeoutSeconds=10,-1"], 2, "idleTimeoutSeconds is '-1'; use an integer from 0"),
        (["--set", "startupSeconds=nan"], 2, "startupSeconds is 'nan'"),
        (["--set", "gpu.maxReplicas=1"], 1, "the cluster's groups are workers"),
        (["--set", "minReplicas=11"], 1, "The cluster is invalid (minReplicas=11)"),
        (["--set", "replicas=1", "--set", "replicas=2"], 1, "has replicas twice"),
        (["--set", "replicas=6000", "--set", "maxReplicas=6000"], 1, "above the limit of 5,000"),
        (["--set", f"replicas={','.join(map(str, range(65)))}"], 1, "65 variants, above the limit of 64"),
        (["--since", "1d"], 2, "do not apply to --trace"),
        (["--trace", "c.yaml"], 1, "c.yaml: row 1 has no column"),
        (["rayjob/train"], 2, "is not a RayCluster"),
    ],
)
def test_invalid_option_is_named(arguments, code, expected):
    assert expected in run_simulate(*arguments, code=code).stderr


@pytest.mark.parametrize(
    ("objects", "expected"),
    [
        ([PRICES], "have no RayCluster"),
        ([CLUSTER, build_ray_cluster("d")], "several clusters (c, d)"),
        ([CLUSTER, build_ray_policy(autoscaler="Sidecar")], "Only the built-in autoscaler"),
        ([build_ray_cluster("c", build_group(minReplicas=-1))], "minReplicas"),
    ],
)
def test_unusable_manifest_is_rejected(objects, expected):
    write_objects("c.yaml", *objects)
    assert expected in run_simulate(code=1).stderr


def test_input_is_required():
    result = CliRunner().invoke(main, ["simulate", "-f", "c.yaml"])
    assert (result.exit_code, "both -f and --trace" in result.stderr) == (2, True)
