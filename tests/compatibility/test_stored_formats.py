"""Format version 1: the bytes that commit 0676b99 writes. Never edit them to make a test pass."""

import json
import re
from pathlib import Path

import msgspec
import pytest
from msgspec.structs import astuple, replace

from rayward.api.cluster import RayClusterSpec, RayClusterStatus
from rayward.api.job import RayJobStatus
from rayward.api.service import RayServiceStatus
from rayward.controllers.plugin_worker import PluginResponse
from rayward.core.builders.hashes import compute_spec_hash, compute_template_hash
from rayward.core.job.submission_record import SubmissionRecord
from rayward.core.scaling.ranking import Candidate
from rayward.core.service.applied_config import AppliedServeConfig
from rayward.local.state import read_record
from tests.compatibility import scenarios
from tests.compatibility.hash_specs import HASH_SPECS

BASELINE = json.loads(Path(__file__).with_name("format_v1.json").read_text())
# Signatures are randomized.
RANDOM_VALUE_KEYS = ("rayward.io/tls-certificate", "rayward.io/tls-issued-for")
STATUS_TYPES = {
    scenarios.dump_job: RayJobStatus,
    scenarios.dump_service: RayServiceStatus,
    scenarios.dump_cluster: RayClusterStatus,
}
LOCAL_CLUSTER_RECORD = (
    b'{"plan":{"folder":"/clusters/demo","options":{"name":"demo","node":true,"controller_manager":true,'
    b'"ray_versions":["2.61.0"],"lent_folders":["/data"],"cpus":256,"memory_gib":1024,"gpus":16,'
    b'"api_server_flags":["-v=2"]},"programs":{"kubernetes_bin":"/bin","node":{"prefix":"/prefix",'
    b'"containerd":"/containerd","nft":"/nft","image_prefix":"/image","ray_environments":{"2.61.0":"/ray"}}}},'
    b'"init":{"pid":10,"started":11},"supervisor":{"pid":20,"started":21}}'
)
APPLIED_SERVE_CONFIG = (
    b'{"config":{"applications":[]},"capacity":50,"pins":{"app":{"Model":{"max_replicas":8}}},'
    b'"floors":{"app":{"Model":5}},"exact":true,"replaces":1.5,"last_taken":{"applications":[{"name":"old"}]}}'
)
PLUGIN_CANDIDATE = (
    b'{"name":"w","group":"g","created_at":1.5,"host_name":"n","host_ip":"192.0.2.1","node_labels":{"a":"b"},'
    b'"neighbours":2,"started":true,"ready":false,"idle_seconds":null,"resources_in_use":{"CPU":1.0},"has_tasks":true,'
    b'"restartable_actors":3,"unrestartable_actors":4,"placement_groups":5,"object_bytes":6,"has_driver":false,'
    b'"deletion_cost":7,"do_not_disrupt":true}'
)


def mask_deploy_time(value):
    """The Serve stub's clock is shared by all tests of a process."""
    return value and re.sub(r'"replaces":[\d.]+', '"replaces":0', value)


def restore_baseline_annotations(simulator, scenario):
    """Leave the cluster and its pods with only the annotations of format version 1, and restart the operator."""
    records = BASELINE["scenarios"][scenario]["records"]
    simulator.manifest["metadata"]["annotations"] = dict(records["cluster"])
    for index, (name, pod) in enumerate(list(simulator.pods.items())):
        foreign = {key: value for key, value in pod.metadata.annotations.items() if not key.startswith("rayward.io/")}
        simulator.update_pod(name, metadata=replace(pod.metadata, annotations=foreign | records[f"pod/{index}"]))
    simulator.restart_operator()
    return simulator


@pytest.mark.parametrize("scenario", scenarios.SCENARIOS)
def test_records_are_written_as_in_format_version_1(scenario):
    run_scenario, dump_state = scenarios.SCENARIOS[scenario]
    actual = dump_state(run_scenario())["records"]
    for owner, expected in BASELINE["scenarios"][scenario]["records"].items():
        for key, value in expected.items():
            if key not in RANDOM_VALUE_KEYS:
                assert mask_deploy_time(actual[owner].get(key)) == mask_deploy_time(value), (owner, key)
            assert key in actual[owner], owner


@pytest.mark.parametrize("scenario", scenarios.SCENARIOS)
def test_stored_status_is_decoded_without_loss(scenario):
    stored = BASELINE["scenarios"][scenario]["status"]
    status = msgspec.convert(stored, STATUS_TYPES[scenarios.SCENARIOS[scenario][1]])
    assert json.loads(msgspec.json.encode(status)) == stored


@pytest.mark.parametrize("name", HASH_SPECS)
def test_hashes_are_unchanged(name):
    spec = msgspec.convert(HASH_SPECS[name], RayClusterSpec)
    groups = (spec.head_group_spec, *spec.worker_group_specs)
    assert [compute_spec_hash(spec), *map(compute_template_hash, groups)] == BASELINE["hashes"][name]


@pytest.mark.parametrize(
    ("model", "stored", "expected"),
    [
        (
            SubmissionRecord,
            b'{"attempt":"job/train-458sx","pod":"pod-4","node":"node-5"}',
            ("job/train-458sx", "pod-4", "node-5"),
        ),
        (PluginResponse, b'{"order":["w"],"error":"x"}', (("w",), "x")),
        (Candidate, PLUGIN_CANDIDATE, tuple(json.loads(PLUGIN_CANDIDATE).values())),
        (AppliedServeConfig, APPLIED_SERVE_CONFIG, tuple(json.loads(APPLIED_SERVE_CONFIG).values())),
    ],
    ids=["submitted-to", "plugin-response", "plugin-request", "delivery.json"],
)
def test_record_is_decoded_and_encoded_without_loss(model, stored, expected):
    record = msgspec.json.decode(stored, type=model)
    assert astuple(record)[: len(expected)] == expected
    assert json.loads(msgspec.json.encode(record)).items() >= json.loads(stored).items()


def test_local_cluster_record_is_decoded_and_encoded_without_loss(tmp_path):
    (tmp_path / "record.json").write_bytes(LOCAL_CLUSTER_RECORD)
    record = read_record(tmp_path)
    assert [astuple(process) for process in astuple(record)[1:]] == [(10, 11), (20, 21)]
    assert json.loads(msgspec.json.encode(record)) == json.loads(LOCAL_CLUSTER_RECORD)


def test_submitter_environment_is_written_as_in_format_version_1():
    assert scenarios.run_job("K8sJobMode").get_submission() == {
        "address": "train-458sx-head-svc.ml.svc.cluster.local:8265",
        "request": {"entrypoint": "python train.py", "submission_id": "train-8p6sf"},
        "head_node": "node-5",
        "local_files": False,
        "sidecar": False,
    }


@pytest.mark.parametrize("scenario", ["scale-up", "reverted-replicas", "rollout", "crash-loop", "recreate-with-tls"])
def test_stored_annotations_cause_no_pod_or_spec_change(scenario):
    simulator = restore_baseline_annotations(scenarios.SCENARIOS[scenario][0](), scenario)
    expected = list(simulator.pods), simulator.get_replicas()
    assert (list(simulator.wait(5).pods), simulator.get_replicas()) == expected


def test_stored_drain_ends_at_its_deadline():
    simulator = restore_baseline_annotations(scenarios.run_rollout(), "rollout")
    draining = list(simulator.pods)[2]
    assert draining in simulator.wait(299).list_workers()
    assert draining not in simulator.wait(2).run_until_stable().list_workers()


def test_stored_pause_delays_the_write_of_replicas():
    simulator = restore_baseline_annotations(scenarios.run_reverted_replicas(), "reverted-replicas")
    assert simulator.wait(20).get_replicas() == 0
    assert simulator.wait(10).run_until_stable().get_replicas() == 1


def test_stored_failure_count_delays_the_replacement():
    simulator = restore_baseline_annotations(scenarios.run_crash_loop(), "crash-loop")
    [worker] = simulator.list_workers()
    simulator.fail_pod(worker)
    assert worker in simulator.wait(3).list_workers()
    assert worker not in simulator.wait(2).run_until_stable().list_workers()
