"""Fault tolerance, TLS and authentication on real Ray, each with the built-in autoscaler."""

import base64

import pytest

from rayward.api import kinds
from tests.harness.client import get_condition, get_name
from tests.harness.manifests import IMAGE, build_group, build_ray_cluster, build_template
from tests.harness.polling import wait_until
from tests.harness.ray_driver import RemoteDriver

pytestmark = [pytest.mark.ray, pytest.mark.timeout(600)]

FEATURE_GATE_FLAGS = ("--feature-gates", "RayClusterMTLS=true,GCSFaultToleranceEmbeddedStorage=true")
RBAC = "rbac.authorization.k8s.io/v1"
PASSWORD = "two words"
GET_TASK_POD = "ray.get(ray.remote(lambda: os.environ['RAY_CLOUD_INSTANCE_ID']).remote(), timeout=150)"
START_COUNTER = """
    @ray.remote(num_cpus=1)
    class Counter:
        count = 0
        def add(self):
            self.count += 1
            return self.count
    counter = Counter.options(name="counter", namespace="test", lifetime="detached").remote()
    ray.get(counter.add.remote(), timeout=150)
"""
INCREMENT_COUNTER = "counter = ray.get_actor('counter', namespace='test'); ray.get(counter.add.remote(), timeout=150)"


def build_autoscaling_cluster(image=IMAGE, **fields):
    return build_ray_cluster(
        "demo", build_group(template=build_template(image=image)), image=image, enableInTreeAutoscaling=True, **fields
    )


def start_driver_on_ready_head(kube, previous_head=None):
    def get_ready_head():
        head = kube.wait_for_head("demo")
        assert get_name(head) != previous_head
        assert head["status"]["phase"] == "Running", str(head["status"])
        assert get_condition(head, "Ready")["status"] == "True", str(head["status"])
        return get_name(head)

    return RemoteDriver(kube.cluster, kube.namespace, wait_until(get_ready_head, timeout=150, interval=0.2))


def assert_task_launches_worker(kube, driver):
    before = {get_name(pod) for pod in kube.list_workers("demo")}
    assert driver(GET_TASK_POD) in {get_name(pod) for pod in kube.list_workers("demo")} - before


def assert_cluster_survives_head_loss(kube):
    with start_driver_on_ready_head(kube) as driver:
        assert driver(START_COUNTER) == 1
    [worker], head = kube.list_workers("demo"), get_name(kube.wait_for_head("demo"))
    kube.delete(kinds.POD, head, gracePeriodSeconds=1)
    with start_driver_on_ready_head(kube, previous_head=head) as driver:
        assert driver(INCREMENT_COUNTER) == 2
        assert_task_launches_worker(kube, driver)
    assert kube.get(kinds.POD, get_name(worker))["status"]["containerStatuses"][0]["restartCount"] == 0


def create_secret(kube, name, **data):
    kube.create({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}, "stringData": data})


def fetch_dashboard_status(driver, token):
    return driver(f"""
        import http.client
        connection = http.client.HTTPConnection("127.0.0.1", 8265)
        connection.request("GET", "/api/jobs/", headers={{"Authorization": "Bearer {token}"}})
        connection.getresponse().status
    """)


@pytest.mark.parametrize("version", ["2.61.0", pytest.param("2.10.0", marks=pytest.mark.slow)])
def test_redis_cluster_survives_head_loss_and_cleans_up_redis(ray_kube, start_operator, version):
    kube = ray_kube
    start_operator(kube)
    server = {"name": "redis", "image": "redis:7.4", "args": ["--requirepass", PASSWORD]}
    kube.create({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "redis"}, "spec": {"containers": [server]}})
    create_secret(kube, "redis", password=PASSWORD)
    address = wait_until(lambda: kube.get_status(kinds.POD, "redis")["podIP"])
    password = {"valueFrom": {"secretKeyRef": {"name": "redis", "key": "password"}}}
    options = {"redisAddress": f"{address}:6379", "redisPassword": password}
    kube.create(build_autoscaling_cluster(f"rayproject/ray:{version}", gcsFaultToleranceOptions=options))

    def count_redis_keys():
        return int(kube.run_kubectl("exec", "redis", "--", "redis-cli", "-a", PASSWORD, "dbsize").stdout)

    assert_cluster_survives_head_loss(kube)
    assert count_redis_keys() > 0
    kube.delete(kinds.RAY_CLUSTER, "demo")
    wait_until(lambda: kube.get(kinds.RAY_CLUSTER, "demo") is None, timeout=150, interval=0.2)
    assert count_redis_keys() == 0


@pytest.mark.parametrize(
    "version", ["2.61.0", *(pytest.param(version, marks=pytest.mark.slow) for version in ("2.46.0", "2.10.0"))]
)
def test_tls_cluster_scales_and_rejects_clients_without_certificate(ray_kube, start_operator, version):
    start_operator(ray_kube, *FEATURE_GATE_FLAGS)
    ray_kube.create(build_autoscaling_cluster(f"rayproject/ray:{version}", tlsOptions={"enabled": True}))
    with start_driver_on_ready_head(ray_kube) as driver:
        assert_task_launches_worker(ray_kube, driver)
        driver("""
            import socket, ssl
            def is_served(with_certificate):
                context = ssl.create_default_context(cafile=os.environ["RAY_TLS_CA_CERT"])
                context.set_alpn_protocols(["h2"])
                if with_certificate:
                    context.load_cert_chain(os.environ["RAY_TLS_SERVER_CERT"], os.environ["RAY_TLS_SERVER_KEY"])
                host = ray.util.get_node_ip_address()
                try:
                    with context.wrap_socket(socket.create_connection((host, 6379), 60), server_hostname=host) as gcs:
                        return bool(gcs.recv(1))
                except (ssl.SSLError, ConnectionError):
                    return False
        """)
        assert driver("is_served(True), is_served(False)") == [True, False]


@pytest.mark.slow
def test_rocksdb_cluster_survives_head_loss(ray_kube, start_operator):
    start_operator(ray_kube, *FEATURE_GATE_FLAGS)
    ray_kube.create(build_autoscaling_cluster(gcsFaultToleranceOptions={"backend": "rocksdb"}))
    assert_cluster_survives_head_loss(ray_kube)


@pytest.mark.slow
def test_token_authentication_uses_user_defined_secret(ray_kube, start_operator):
    start_operator(ray_kube)
    create_secret(ray_kube, "mine", auth_token="my-own-token")
    ray_kube.create(build_autoscaling_cluster(rayVersion="2.61.0", authOptions={"mode": "token", "secretName": "mine"}))
    with start_driver_on_ready_head(ray_kube) as driver:
        assert_task_launches_worker(ray_kube, driver)
        assert (fetch_dashboard_status(driver, "my-own-token"), fetch_dashboard_status(driver, "another")) == (200, 403)
    [secret] = ray_kube.list(kinds.SECRET)
    assert base64.b64decode(secret["data"]["auth_token"]) == b"my-own-token"


@pytest.mark.slow
def test_kubernetes_token_authentication_accepts_only_authorized_account(ray_kube, start_operator):
    kube = ray_kube
    start_operator(kube)
    kube.run_kubectl("create", "serviceaccount", "ray")
    kube.create(
        {
            "apiVersion": RBAC,
            "kind": "Role",
            "metadata": {"name": "ray"},
            "rules": [{"apiGroups": ["ray.io"], "resources": ["rayclusters"], "verbs": ["ray:write"]}],
        }
    )
    account = f"--serviceaccount={kube.namespace}:ray"
    kube.run_kubectl("create", "rolebinding", "ray", "--role=ray", account)
    kube.run_kubectl("create", "clusterrolebinding", kube.namespace, "--clusterrole=system:auth-delegator", account)
    manifest = build_autoscaling_cluster(rayVersion="2.61.0", authOptions={"mode": "token", "enableK8sTokenAuth": True})
    for group_spec in manifest["spec"]["headGroupSpec"], *manifest["spec"]["workerGroupSpecs"]:
        group_spec["template"]["spec"]["serviceAccountName"] = "ray"
    kube.create(manifest)
    with start_driver_on_ready_head(kube) as driver:
        assert_task_launches_worker(kube, driver)
        tokens = [kube.run_kubectl("create", "token", name).stdout.strip() for name in ("ray", "default")]
        assert [fetch_dashboard_status(driver, token) for token in tokens] == [200, 403]
