"""`rayward simulate` on demand that the real history service recorded from a stub of Ray."""

import json

import pytest
from click.testing import CliRunner

from rayward.api import kinds
from rayward.cli.main import main
from rayward.diagnostics.simulation import sources
from tests.cli.commands import RAYWARD, build_argv, run_rayward
from tests.harness.history import HistoryProcess
from tests.harness.manifests import build_group, build_ray_cluster, build_ray_policy
from tests.harness.polling import wait_until
from tests.harness.stub_cluster import StubCluster
from tests.harness.stub_gcs import build_shape


def test_recorded_cluster_is_replayed_before_and_after_its_deletion(kube, tmp_path, monkeypatch):
    def invoke_simulate(*arguments, code=0):
        result = CliRunner().invoke(main, build_argv(kube, "simulate", *arguments)[len(RAYWARD) :])
        assert result.exit_code == code, result.output
        return result

    def wait_for_sample(is_expected):
        wait_until(lambda: is_expected(history.get(kube.namespace, "demand").json()["samples"][-1]), interval=0.5)

    prices = [{"name": "workers", "pricePerHour": 3600}]
    kube.create(build_ray_policy(groups=prices, scaleDown={"idleTimeout": "Adaptive"}))
    arguments = ("demo", "--since", "1h", "--set", "idleTimeoutSeconds=100,300", "-o", "json")
    with HistoryProcess(kube.cluster, tmp_path, "--watch-namespace", kube.namespace) as history:
        cluster = StubCluster(kube, build_ray_cluster("demo", build_group(), enableInTreeAutoscaling=True))
        with cluster.gcs:
            cluster.gcs.set_demand({build_shape(CPU=1): 1})
            wait_for_sample(lambda sample: sample["pendingCount"] and sample["groups"][0]["starting"])
            (worker,) = cluster.join_workers(1)
            cluster.gcs.set_busy(worker)
            cluster.gcs.set_demand()
            wait_for_sample(lambda sample: sample["used"] and not sample["pendingCount"])
            cluster.gcs.set_idle(worker)
            wait_for_sample(lambda sample: sample["groups"][0]["idle"])

            short_timeout, long_timeout = json.loads(run_rayward(kube, "simulate", *arguments).stdout)
            assert (short_timeout["tasks"], short_timeout["coldStarts"], short_timeout["unfinishedTasks"]) == (1, 1, 0)
            assert (short_timeout["idleCost"], long_timeout["idleCost"]) == pytest.approx((100, 300), abs=0.01)
            assert 0 < short_timeout["startupSeconds"]["workers"] < 60
            assert any("not single tasks" in note_text for note_text in short_timeout["notes"])
            wait_until(lambda: kube.get_status(kinds.RAY_CLUSTER, "demo")["autoscaler"]["idleTimeouts"])
            explanation = " ".join(run_rayward(kube, "explain", "demo").stdout.split())
            assert "The adaptive idle timeout of group workers is 60 s: the default, until" in explanation

            kube.delete(kinds.RAY_CLUSTER, "demo")
            wait_for_sample(lambda sample: not sample["known"])
        monkeypatch.setattr(sources, "_PAGE_SIZE", 2)
        deleted, _ = json.loads(invoke_simulate(*arguments).stdout)
        assert deleted["cost"] == pytest.approx(short_timeout["cost"], abs=0.01)
        assert any("no longer exists" in note_text for note_text in deleted["notes"])
        assert "No demand is recorded for a RayCluster other" in invoke_simulate("other", code=1).stderr
