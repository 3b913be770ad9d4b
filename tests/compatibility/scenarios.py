"""Simulations that write every stored format. `format_v1.json` holds what they wrote under commit 0676b99."""

import base64

import msgspec

from rayward.api.feature_gates import FeatureGates
from rayward.core.settings import Settings
from tests.core.cluster.simulator import ClusterSimulator, build_task_demand, start_autoscaling_cluster
from tests.core.job import simulator as job_simulation
from tests.core.service import simulator as service_simulation
from tests.core.service.manifests import build_incremental_strategy, build_serve_config
from tests.harness.manifests import build_group, build_template

STORED_KEY_PREFIXES = ("rayward.io/", "ray.io/")


def run_job(mode="HTTPMode"):
    return job_simulation.JobSimulator(mode).run_until_running()


def run_service_upgrade():
    """Stop while the pending cluster is pre-scaled, when its applied config has the most keys."""
    simulator = service_simulation.ServiceSimulator(serveConfigV2=build_serve_config("elastic:app")).run_until_stable()
    simulator.serve_controllers[simulator.active].set_load(5)
    simulator.run_until_stable().on_serve_start = lambda model: setattr(model, "replica_capacity", 3)
    return simulator.upgrade_cluster().run_until_stable()


def run_service_retirement():
    return service_simulation.ServiceSimulator().run_until_stable().upgrade_cluster().run_until_stable()


def run_incremental_upgrade():
    return (
        service_simulation.ServiceSimulator(upgradeStrategy=build_incremental_strategy())
        .run_until_stable()
        .upgrade_cluster()
        .run_until_stable()
    )


def run_scale_up():
    simulator = start_autoscaling_cluster(build_group(numOfHosts=2))
    simulator.demand = msgspec.structs.replace(simulator.demand, shapes=build_task_demand(2, CPU=1))
    return simulator.run_until_stable()


def run_reverted_replicas():
    """Reset `replicas` as a GitOps tool does, until the autoscaler pauses its writes."""
    simulator = run_scale_up().run_until_ready()
    for _ in range(6):
        simulator.edit_spec(0, replicas=0)
        simulator.wait(1)
    return simulator


def run_rollout():
    simulator = start_autoscaling_cluster(
        build_group(replicas=2), policy={"rollout": {"maxSurge": 0, "maxUnavailable": 1}}
    )
    for name in simulator.list_workers():
        simulator.set_busy(name, restartable=1)
    simulator.edit_spec(0, template=build_template(memory="2Gi"))
    return simulator.run_until_stable()


def run_crash_loop():
    simulator = ClusterSimulator(build_group(replicas=1)).run_until_ready()
    for _ in range(2):
        simulator.fail_pod(*simulator.list_workers())
        simulator.wait(5).run_until_ready()
    return simulator


def run_recreate_with_tls():
    settings = Settings(gates=FeatureGates.from_string("RayClusterMTLS=true"))
    spec = {"upgradeStrategy": {"type": "Recreate"}, "tlsOptions": {"enabled": True}}
    return ClusterSimulator(build_group(replicas=1), settings=settings, **spec).run_until_ready()


def get_annotations(obj):
    annotations = obj["metadata"].get("annotations", {}) if isinstance(obj, dict) else obj.metadata.annotations
    return {key: value for key, value in annotations.items() if key.startswith(STORED_KEY_PREFIXES)}


def dump_job(simulator):
    records = {"job": get_annotations(simulator.job)}
    records |= {kind.name: get_annotations(child) for (kind, _), child in simulator.children.items()}
    return {"records": records, "status": msgspec.to_builtins(simulator.status)}


def dump_service(simulator):
    records = {}
    for (kind, name), obj in simulator.objects.items():
        data = {key: base64.b64decode(value).decode() for key, value in obj.get("data", {}).items() if ".json" in key}
        records[f"{kind.name}/{name}"] = get_annotations(obj) | data
    return {"records": records, "status": msgspec.to_builtins(simulator.status)}


def dump_cluster(simulator):
    """Pods are keyed by creation order, since their names are random."""
    records = {"cluster": get_annotations(simulator.manifest)}
    records |= {f"pod/{index}": get_annotations(pod) for index, pod in enumerate(simulator.pods.values())}
    records |= {f"{kind.name}/{name}": get_annotations(child) for (kind, name), child in simulator.children.items()}
    return {"records": records, "status": msgspec.to_builtins(simulator.status)}


SCENARIOS = {
    "job": (run_job, dump_job),
    "service-upgrade": (run_service_upgrade, dump_service),
    "service-retirement": (run_service_retirement, dump_service),
    "incremental-upgrade": (run_incremental_upgrade, dump_service),
    "scale-up": (run_scale_up, dump_cluster),
    "reverted-replicas": (run_reverted_replicas, dump_cluster),
    "rollout": (run_rollout, dump_cluster),
    "crash-loop": (run_crash_loop, dump_cluster),
    "recreate-with-tls": (run_recreate_with_tls, dump_cluster),
}
