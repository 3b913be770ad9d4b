"""Each Ray version is installed with compatible libraries, including those of Serve and the dashboard."""

import pytest

from rayward.local.cluster import LocalCluster
from rayward.local.options import Options
from tests.harness.clusters import RAY_VERSIONS
from tests.local.fixtures import Kubectl, build_pod, wait_for_pod_log

pytestmark = [pytest.mark.ray, pytest.mark.slow, pytest.mark.timeout(900)]
VERSIONS = (*RAY_VERSIONS, "2.55.0")

PROGRAM = """
import fastapi, ray, requests
from ray import serve

api = fastapi.FastAPI()

@serve.deployment
@serve.ingress(api)
class Version:
    @api.get("/")
    def get(self):
        return ray.__version__

serve.run(Version.bind())
status = requests.get("http://127.0.0.1:8265/api/serve/applications/").json()["applications"]["default"]["status"]
print("answer:", requests.get("http://127.0.0.1:8000/").json(), status)
"""


@pytest.fixture(scope="module")
def kubectl():
    with LocalCluster(Options(ray_versions=VERSIONS)) as cluster:
        yield Kubectl(cluster)


@pytest.mark.parametrize("version", VERSIONS)
def test_ray_job_deploys_a_serve_application(kubectl, version):
    name = f"ray-{version.replace('.', '-')}"
    script = 'echo "$PROGRAM" >app.py && ray start --head --num-cpus=2 && ray job submit -- python app.py'
    env = [{"name": "PROGRAM", "value": PROGRAM}, {"name": "RAY_AUTH_MODE", "value": "disabled"}]
    kubectl.create(build_pod(name, f"rayproject/ray:{version}", command=["bash", "-c", script], env=env))
    assert f"answer: {version} RUNNING" in wait_for_pod_log(kubectl, name)
