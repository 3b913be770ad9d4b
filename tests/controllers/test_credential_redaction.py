"""Credentials that Ray returns reach neither status, events nor the operator's log."""

import json
from contextlib import ExitStack

from rayward.api.kinds import RAY_JOB, RAY_SERVICE
from tests.controllers.test_job import JobEnvironment
from tests.controllers.test_service import ServiceEnvironment
from tests.core.service.manifests import build_serve_config
from tests.harness.polling import wait_until

PASSWORD = "Zq7xW9"
DATABASE_URL = f"postgres://app:{PASSWORD}@db/app"
MASKED_URL = "postgres://app:***@db/app"


def read_outputs(kube, control_plane_with_operator, kind, name):
    _, operator = control_plane_with_operator
    return json.dumps([kube.get_status(kind, name), kube.list_events()]) + operator.read_output()


def test_serve_error_is_redacted(kube, kubelet, control_plane_with_operator):
    with ExitStack() as stack:
        environment = ServiceEnvironment(kube, kubelet, stack)
        serve = environment.serve_controllers[environment.create_active_service()]
        get_details = serve.get_details

        def get_failed_details():
            details = get_details()
            for application in details["applications"].values():
                application.update(status="DEPLOY_FAILED", message=f"sent {serve.token} to {DATABASE_URL}")
            return details

        serve.get_details = get_failed_details
        environment.edit_spec(serveConfigV2=build_serve_config(num_replicas=2))
        wait_until(lambda: MASKED_URL in json.dumps(kube.list_events()))
        outputs = read_outputs(kube, control_plane_with_operator, RAY_SERVICE, "shop")
        kubelet.stop()
    assert serve.token not in outputs
    assert PASSWORD not in outputs


def test_driver_log_is_redacted(kube, kubelet, control_plane_with_operator):
    token = "hf_" + "a1" * 17
    with ExitStack() as stack:
        jobs = JobEnvironment(kube, kubelet, stack)
        ray, job_id = jobs.start_job()
        ray.set_status(job_id, "FAILED", f"cannot reach {DATABASE_URL}", log=f"{token}\n{DATABASE_URL}\n")
        jobs.wait_for_status(jobDeploymentStatus="Failed", message=MASKED_URL)
        wait_until(lambda: MASKED_URL in json.dumps(kube.list_events()))
        outputs = read_outputs(kube, control_plane_with_operator, RAY_JOB, "train")
    assert token not in outputs
    assert PASSWORD not in outputs
