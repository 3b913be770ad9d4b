"""An autoscaling Ray cluster with its operator, a driver on its head, and a log of every worker pod created."""

import re
import subprocess
from collections import Counter
from contextlib import ExitStack, contextmanager

from rayward.api import kinds
from tests.harness.client import get_name
from tests.harness.fixtures import create_test_namespace
from tests.harness.manifests import IMAGE, build_group, build_ray_cluster, build_template
from tests.harness.operator import OperatorProcess
from tests.harness.polling import wait_until
from tests.harness.ray_driver import RemoteDriver

NAME = "demo"
IDLE_SECONDS = 2
TIMEOUT_SECONDS = 150

PRELUDE = f"""
import uuid
from ray.autoscaler.sdk import request_resources
from ray.experimental import internal_kv as kv
from ray.util.placement_group import placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

def get(refs):
    return ray.get(refs, timeout={TIMEOUT_SECONDS})

def signal_barrier(barrier):
    kv._internal_kv_put(f"{{barrier}}/{{uuid.uuid4()}}", "")

def wait_for_barrier(barrier, count):
    deadline = time.time() + {TIMEOUT_SECONDS}
    while len(kv._internal_kv_list(f"{{barrier}}/")) < count:
        assert time.time() < deadline, f"Timed out waiting for {{count}} signals on barrier {{barrier}}"
        time.sleep(0.1)

@ray.remote(max_retries=0)
def join_barrier(barrier, count):
    "Return the pod's name after `count` signals, which forces that many tasks to run concurrently."
    signal_barrier(barrier)
    wait_for_barrier(barrier, count)
    return os.environ["RAY_CLOUD_INSTANCE_ID"]

def submit_tasks(count, **options):
    barrier = uuid.uuid4().hex
    return [join_barrier.options(**options).remote(barrier, count) for _ in range(count)]

@ray.remote
class PodActor:
    def get_pod(self):
        return os.environ["RAY_CLOUD_INSTANCE_ID"]

def list_bundle_pods(group):
    assert group.wait({TIMEOUT_SECONDS})
    strategies = (PlacementGroupSchedulingStrategy(group, index) for index in range(group.bundle_count))
    return get([submit_tasks(1, num_cpus=0, scheduling_strategy=strategy)[0] for strategy in strategies])
"""


def build_worker_group(name, cpu=1, *, image=IMAGE, gpu=0, **fields):
    return build_group(
        name, template=build_template(cpu, image=image, gpu=gpu, terminationGracePeriodSeconds=0), **fields
    )


def build_autoscaling_cluster(*groups, options=None, **fields):
    options = {"idleTimeoutSeconds": IDLE_SECONDS, **(options or {})}
    manifest = build_ray_cluster(NAME, *groups, enableInTreeAutoscaling=True, autoscalerOptions=options, **fields)
    manifest["spec"]["headGroupSpec"]["template"]["spec"]["terminationGracePeriodSeconds"] = 0
    return manifest


def parse_group_name(pod_name):
    return pod_name.removeprefix(f"{NAME}-").partition("-worker-")[0]


class ClusterEnvironment:
    def __init__(self, kube, operator, pod_log, stack):
        self.kube, self.operator, self._pod_log, self._stack = kube, operator, pod_log, stack
        self._driver = None

    @property
    def head(self):
        return get_name(self.kube.wait_for_head(NAME))

    @property
    def cluster(self):
        return self.kube.get(kinds.RAY_CLUSTER, NAME)

    def run(self, code):
        """Run `code` in the driver on the head, which is started on first use."""
        self._driver = self._driver or self.start_driver(self.head)
        return self._driver(code)

    def end_driver(self):
        driver, self._driver = self._driver, None
        if driver:
            driver.close()

    def start_driver(self, pod):
        driver = self._stack.enter_context(RemoteDriver(self.kube.cluster, self.kube.namespace, pod))
        driver(PRELUDE)
        return driver

    def exec_on_head(self, *command):
        return self.kube.run_kubectl("exec", self.head, "-c", "ray", "--", *command).stdout

    def wait_for_condition(self, condition_type, status="True", reason=None):
        return self.kube.wait_for(kinds.RAY_CLUSTER, NAME, condition_type, status, reason, timeout=TIMEOUT_SECONDS)

    def edit_group(self, name, **fields):
        index = [worker_group["groupName"] for worker_group in self.cluster["spec"]["workerGroupSpecs"]].index(name)
        self.kube.edit_group(NAME, index, **fields)

    def get_group_status(self, name):
        return {worker_group["name"]: worker_group for worker_group in self.cluster["status"]["workerGroups"]}[name]

    def list_worker_names(self, name=None):
        return {get_name(pod) for pod in self.kube.list_workers(NAME, name, terminating=True)}

    def wait_for_worker_set(self, *pods):
        def check_workers():
            assert self.list_worker_names() == set(pods)
            return True

        wait_until(check_workers, timeout=TIMEOUT_SECONDS, interval=0.2)

    @contextmanager
    def expect_launches(self, **expected):
        """After the block, wait until no worker remains and assert the `expected` count of pods created per group."""
        before = self._list_observed_workers()
        yield
        self.wait_for_worker_set()
        assert Counter(map(parse_group_name, self._list_observed_workers() - before)) == expected

    def print_diagnostics(self):
        print(self.kube.run_kubectl("get", "pods", "-owide", check=False).stdout)
        print((self.cluster or {}).get("status"))
        for event in self.kube.list_events(object_name=NAME)[-30:]:
            print(event["eventTime"], event["reason"], event.get("note"))
        print(*(line for line in self.operator.read_output().splitlines() if '"info"' not in line), sep="\n")
        kubelet = (self.kube.cluster.logs / "kubelet.log").read_text(errors="replace")
        print(*re.findall(r"(?ms)^(?:panic|fatal error):.{1,2000}", kubelet), kubelet[-1000:], sep="\n")

    def _list_observed_workers(self):
        return {line.removeprefix("pod/") for line in self._pod_log.read_text().split()}


@contextmanager
def create_cluster_environment(cluster, directory, *manifests, flags=(), inside=True):
    with ExitStack() as stack:
        kube = stack.enter_context(create_test_namespace(cluster))
        operator = OperatorProcess(
            cluster, directory / "operator.log", ("--watch-namespace", kube.namespace, *flags), inside=inside
        )
        stack.callback(operator.stop)
        watch = ["get", "pods", "-n", kube.namespace, "-l", "ray.io/node-type=worker", "--watch", "-oname"]
        watcher = subprocess.Popen(
            [*cluster.kubectl_argv, *watch], stdout=stack.enter_context((directory / "pods").open("w"))
        )
        stack.callback(watcher.wait)
        stack.callback(watcher.kill)
        for manifest in manifests:
            kube.create(manifest)
        environment = ClusterEnvironment(kube, operator, directory / "pods", stack)
        try:
            environment.wait_for_condition("Ready")
            yield environment
        except BaseException:
            environment.print_diagnostics()
            raise
        assert "Traceback" not in operator.read_output(), operator.read_output()
