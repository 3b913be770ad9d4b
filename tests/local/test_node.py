import re
import subprocess
import sys
import urllib.request

import pytest

from rayward import __version__
from rayward.local.cluster import LocalCluster
from tests.harness.clusters import RAY_VERSIONS
from tests.harness.polling import wait_until
from tests.local.fixtures import build_pod, create_test_namespace, wait_for_pod_log


@pytest.fixture
def kubectl(local_cluster):
    with create_test_namespace(local_cluster) as kubectl:
        yield kubectl


def build_service(name, port):
    spec = {"selector": {"app": name}, "ports": [{"port": port}]}
    return {"apiVersion": "v1", "kind": "Service", "metadata": {"name": name}, "spec": spec}


def build_shell_command(script):
    return ["bash", "-lc", script]


def test_image_tag_selects_the_ray_version(kubectl):
    default, middle, oldest = RAY_VERSIONS
    expected = {f"rayproject/ray:{middle}-py311-gpu": middle, f"example.test/own:{oldest}": oldest, "busybox": default}
    program = "from importlib.metadata import version; print(version('ray'))"
    kubectl.create(*(build_pod(f"p{i}", image, command=["python", "-c", program]) for i, image in enumerate(expected)))
    assert [wait_for_pod_log(kubectl, f"p{i}") for i in range(len(expected))] == list(expected.values())


def test_pod_is_reachable_by_dns_exec_and_port_forward(kubectl, local_cluster):
    script = "echo hello >index.html; exec python -m http.server 8000"
    probe = {
        "exec": {"command": build_shell_command("wget -qO- localhost:8000 | grep hello && openssl version")},
        "periodSeconds": 1,
    }
    kubectl.create(
        build_pod("web", command=build_shell_command(script), readinessProbe=probe), build_service("web", 8000)
    )
    kubectl.wait("condition=Ready", "pod/web")

    fetch = "until wget -qO- -T1 -t1 {}:8000; do sleep 0.1; done"
    assert kubectl("exec", "web", "--", *build_shell_command(fetch.format("web"))) == "hello"
    program = f"import urllib.request as r; print(r.urlopen('http://web.{kubectl.namespace}.svc:8000').read())"
    assert b"hello" in subprocess.check_output(local_cluster.command([sys.executable, "-c", program]))

    with subprocess.Popen([*kubectl.argv, "port-forward", "service/web", ":8000"], stdout=subprocess.PIPE) as forward:
        try:
            port = int(re.search(rb":(\d+) ->", forward.stdout.readline())[1])
            with urllib.request.urlopen(f"http://127.0.0.1:{port}") as response:
                assert response.read() == b"hello\n"
        finally:
            forward.kill()


def test_network_has_no_default_route(local_cluster):
    table = subprocess.check_output(local_cluster.command(["cat", "/proc/net/route"]), text=True)
    assert {line.split()[1] for line in table.splitlines()[1:]} == {"0000F40A", "0000600A"}  # pods and Services


def test_redis_image_accepts_flags_and_config_files_and_serves_other_pods(kubectl):
    path = "/usr/local/etc/redis/redis.conf"
    kubectl("create", "configmap", "redis", "--from-literal=redis.conf=maxclients 30")
    with_file = {
        "spec": {"volumes": [{"name": "config", "configMap": {"name": "redis"}}]},
        "volumeMounts": [{"name": "config", "mountPath": path, "subPath": "redis.conf"}],
    }
    kubectl.create(
        build_pod("plain", "redis:7"),
        build_pod("flags", "redis:7", args=["--maxclients", "20"]),
        build_pod("file", "redis:7", command=["sh", "-c", f"redis-server {path}"], **with_file),
    )
    kubectl.wait("condition=Ready", "pod/plain", "pod/flags", "pod/file")

    def query_redis(server, client, redis_command):
        address = kubectl("get", "pod", server, "-ojsonpath={.status.podIP}")
        return kubectl(
            "exec",
            client,
            "--",
            *build_shell_command(f"until redis-cli -h {address} {redis_command}; do sleep 0.1; done"),
        )

    assert query_redis("plain", "flags", "ping") == "PONG"
    assert query_redis("flags", "plain", "config get maxclients") == "maxclients\n20"
    assert query_redis("file", "plain", "config get maxclients") == "maxclients\n30"


def test_volume_persists_across_pods_and_is_deleted_with_its_claim(kubectl):
    spec = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "5Ti"}}}
    kubectl.create({"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": "data"}, "spec": spec})
    kubectl.wait("jsonpath={.status.phase}=Bound", "pvc/data")
    mounted = {
        "spec": {"volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}]},
        "volumeMounts": [{"name": "data", "mountPath": "/mnt"}],
    }
    for name, expected in ("first", "first"), ("second", "first\nsecond"):
        kubectl.create(build_pod(name, command=build_shell_command(f"echo {name} >>/mnt/log; cat /mnt/log"), **mounted))
        assert wait_for_pod_log(kubectl, name) == expected
    volume = kubectl("get", "pvc", "data", "-ojsonpath={.spec.volumeName}")
    kubectl("delete", "pod/first", "pod/second", "pvc/data")
    kubectl.wait("delete", f"pv/{volume}")


def test_rayward_image_runs_this_installation_when_the_root_is_read_only(kubectl):
    security_context = {"readOnlyRootFilesystem": True, "runAsNonRoot": True, "capabilities": {"drop": ["ALL"]}}
    kubectl.create(build_pod("own", "example.test/rayward:1", args=["--version"], securityContext=security_context))
    assert wait_for_pod_log(kubectl, "own") == f"rayward, version {__version__}"


def test_node_reports_fake_capacity_and_fails_to_pull_a_missing_image(kubectl):
    large = {"limits": {"cpu": "100", "memory": "500Gi", "nvidia.com/gpu": "8"}}
    kubectl.create(build_pod("large", command=["echo", "ran"], resources=large), build_pod("missing", "no-such-image"))
    assert wait_for_pod_log(kubectl, "large") == "ran"
    reason = "-ojsonpath={.status.containerStatuses[0].state.waiting.reason}"
    wait_until(lambda: kubectl("get", "pod", "missing", reason) in {"ErrImagePull", "ImagePullBackOff"})


@pytest.mark.slow
def test_kubelet_is_restarted_when_it_exits():
    with LocalCluster() as cluster, create_test_namespace(cluster) as kubectl:
        (pid,) = re.findall(r"Started kubelet as process (\d+)", (cluster.logs / "supervisor.log").read_text())
        subprocess.run(
            cluster.command(build_shell_command(f"grep -qx kubelet /proc/{pid}/comm && kill -9 {pid}")), check=True
        )
        kubectl.create(build_pod("after", command=build_shell_command("echo alive")))
        assert wait_for_pod_log(kubectl, "after") == "alive"
