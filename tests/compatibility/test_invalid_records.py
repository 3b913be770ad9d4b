"""An undecodable stored record is reported as an error on its object, and does not disrupt running workloads."""

import base64
from datetime import UTC, datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rayward.api import kinds
from rayward.core.conditions import find_condition
from rayward.core.records import RecordError, decode_json_annotation, parse_int_annotation
from rayward.diagnostics.summary import summarize_object
from rayward.local.errors import LocalClusterError
from rayward.local.state import read_record
from tests.compatibility import scenarios
from tests.core.job import simulator as job_simulation
from tests.core.service import simulator as service_simulation
from tests.core.service.manifests import build_serve_config
from tests.harness.client import get_name
from tests.harness.manifests import build_group, build_ray_cluster
from tests.harness.polling import wait_until

SUBMITTED_TO = "rayward.io/submitted-to"
LAST_APPLIED = "rayward.io/last-applied"
INVALID_VALUES = ["", "{", "null", "[]", "{}", '{"renamed":1}', "-1"]
SERVICE_RECORDS = ["delivery.json", "rayward.io/applied-in-place", "ray.io/num-worker-groups", "rayward.io/retired-at"]


def set_invalid_service_record(simulator, cluster, key, value):
    """Return the mapping that holds the record."""
    if key == "delivery.json":
        fields = simulator.objects[kinds.SECRET, f"{cluster}-serve-config"]["data"]
        value = base64.b64encode(value.encode()).decode()
    else:
        fields = simulator.get_cluster(cluster)["metadata"]["annotations"]
    fields[key] = value
    return fields


@given(st.text())
def test_parsers_return_a_value_or_raise_record_error(text):
    for parse in (
        lambda: parse_int_annotation({"key": text}, "key", "pod a"),
        lambda: decode_json_annotation({"key": text}, "key", dict[str, int], "pod a"),
    ):
        try:
            result = parse()
        except RecordError as error:
            result = error
        assert isinstance(result, int | dict) or "annotation key of pod a" in str(result)


@pytest.mark.parametrize("value", INVALID_VALUES)
def test_job_is_not_submitted_again_when_its_record_is_invalid(value):
    simulator = job_simulation.JobSimulator().run_until_stable().set_cluster_ready()
    while not simulator.runs:
        simulator.run_step()
    simulator.manifest["metadata"]["annotations"][SUBMITTED_TO] = value
    simulator.restart_ray().run_until_stable()
    assert len(simulator.runs) == 1
    assert SUBMITTED_TO in simulator.status.message
    assert SUBMITTED_TO in find_condition(simulator.status.conditions, "RecordsValid").message
    assert simulator.delete().run_until_stable().is_deleted


@pytest.mark.parametrize("mode", ["HTTPMode", "SidecarMode"])
def test_running_job_completes_when_its_record_is_invalid(mode):
    simulator = scenarios.run_job(mode)
    simulator.manifest["metadata"]["annotations"][SUBMITTED_TO] = "{"
    assert simulator.run_until_stable().phase == "Running"
    assert find_condition(simulator.status.conditions, "RecordsValid").reason == "InvalidRecord"
    assert simulator.job.metadata.annotations[SUBMITTED_TO] == "{"
    assert SUBMITTED_TO in summarize_object(simulator.job).message
    assert simulator.set_ray_job_status("SUCCEEDED").run_until_stable().run_until_stable(after=600).phase == "Complete"


@pytest.mark.parametrize("key", SERVICE_RECORDS)
@pytest.mark.parametrize("value", INVALID_VALUES)
def test_service_applies_no_edit_when_a_record_is_invalid(key, value):
    simulator = service_simulation.ServiceSimulator().run_until_stable()
    cluster = simulator.active
    set_invalid_service_record(simulator, cluster, key, value)
    simulator.upgrade_cluster(serveConfigV2=build_serve_config("elastic:app")).wait(600)
    assert (simulator.clusters, simulator.get_traffic()) == ([cluster], {cluster: 100})
    assert len(simulator.serve_controllers[cluster].configs) == 1
    assert simulator.get_condition("Ready").status == "True"
    assert key in simulator.get_condition("RecordsValid").message
    assert key in summarize_object(simulator.service).message


@pytest.mark.parametrize("key", SERVICE_RECORDS)
def test_service_resumes_when_an_invalid_record_is_removed(key):
    simulator = scenarios.run_service_retirement()
    retired = simulator.created[0]
    fields = set_invalid_service_record(simulator, retired, key, "{")
    assert retired in simulator.wait(600).clusters
    if key == "delivery.json":
        del simulator.store.objects[kinds.SECRET, f"{retired}-serve-config"]
    else:
        del fields[key]
    assert retired not in simulator.wait(600).clusters
    assert simulator.get_condition("RecordsValid") is None


@pytest.mark.parametrize("key", SERVICE_RECORDS)
def test_service_is_deleted_when_a_record_is_invalid(key):
    simulator = service_simulation.ServiceSimulator().run_until_stable()
    set_invalid_service_record(simulator, simulator.active, key, "{")
    simulator.manifest["metadata"]["deletionTimestamp"] = datetime.fromtimestamp(simulator.now, UTC).isoformat()
    simulator.run_step()
    assert simulator.clusters == []


def test_cluster_reports_an_invalid_last_applied_record_and_still_scales(kube):
    kube.create(build_ray_cluster("demo", build_group(replicas=1)))
    service = get_name(wait_until(lambda: kube.get(kinds.SERVICE, "demo-head-svc")))
    kube.patch(kinds.SERVICE, service, {"metadata": {"annotations": {LAST_APPLIED: '{"metadata":1}'}}})
    [event] = wait_until(lambda: kube.list_events("InvalidRecord", "demo"))
    assert f"{LAST_APPLIED} of Service {service}" in event["note"]
    wait_until(lambda: LAST_APPLIED in str(kube.get_status(kinds.RAY_CLUSTER, "demo")["conditions"]), timeout=15)
    kube.edit_group("demo", replicas=2)
    kube.wait_for_workers("demo", 2)

    kube.patch(kinds.SERVICE, service, {"metadata": {"annotations": {LAST_APPLIED: None}}})
    wait_until(lambda: kube.get(kinds.SERVICE, service)["metadata"]["annotations"][LAST_APPLIED])


def test_local_cluster_record_raises_an_error_when_invalid(tmp_path):
    (tmp_path / "record.json").write_text("{}")
    with pytest.raises(LocalClusterError, match=r"record\.json"):
        read_record(tmp_path)
