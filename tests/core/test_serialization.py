"""A snapshot round-trips through its encoding, which contains no secret."""

import base64

import pytest
from msgspec.structs import replace

from rayward.api.feature_gates import FeatureGates
from rayward.core.cluster.decide import decide_cluster
from rayward.core.random_source import RandomSource
from rayward.core.ray.state import GangRequest, LabelConstraint, ResourceDemand, ResourceShape
from rayward.core.serialization import decode_snapshot, encode_snapshot
from rayward.core.settings import Settings
from tests.compatibility.scenarios import SCENARIOS
from tests.core.cluster.simulator import ClusterSimulator, build_task_demand, start_autoscaling_cluster
from tests.core.cron.test_decide import CronSimulator
from tests.core.job.simulator import JobSimulator
from tests.core.service.manifests import build_serve_config
from tests.core.service.simulator import ServiceSimulator
from tests.harness.manifests import build_group, build_template

PASSWORD = "correct-horse-battery"
SEED = b"seed-of-tokens-and-keys"
SIMULATIONS = {name: run for name, (run, _) in SCENARIOS.items()} | {"cron": lambda: CronSimulator().run_at(60)}


def to_tuple(value):
    return tuple(value) if isinstance(value, list) else value


@pytest.mark.parametrize("name", SIMULATIONS)
def test_snapshot_is_decoded_without_loss(name):
    snapshot = SIMULATIONS[name]().build_snapshot()
    decoded = decode_snapshot(encode_snapshot(snapshot), type(snapshot))
    # These hold the seed or Secrets.
    stripped_fields = {"random_source", "owned_objects", "clusters"}
    for field_name in set(snapshot.__struct_fields__) - stripped_fields:
        assert to_tuple(getattr(decoded, field_name)) == to_tuple(getattr(snapshot, field_name)), field_name
    assert getattr(decoded, "owned_objects", {}).keys() == getattr(snapshot, "owned_objects", {}).keys()


def test_decoded_snapshot_gives_the_same_plan():
    simulator = start_autoscaling_cluster(build_group(replicas=1, maxReplicas=9), policy={"limits": {"cpu": "4"}})
    simulator.set_busy(*simulator.list_workers(), restartable=1)
    shape = ResourceShape((("CPU", 1.0),), ((LabelConstraint("zone", frozenset({"a"}), negated=True),),))
    gang = GangRequest(id="gang", strategy="PACK", options=((shape,),))
    simulator.demand = ResourceDemand(shapes=build_task_demand(5, CPU=1) | {shape: 1}, gangs=(gang,))
    snapshot = replace(simulator.build_snapshot(), random_source=RandomSource(b""))
    plan = decide_cluster(snapshot)
    assert any(plan.stages)
    assert decide_cluster(decode_snapshot(encode_snapshot(snapshot), type(snapshot))) == plan


def run_cluster_with_secrets():
    template = build_template()
    template["spec"]["containers"][0]["env"] = [{"name": "DB_PASSWORD", "value": PASSWORD}]
    settings = Settings(gates=FeatureGates.from_string("RayClusterMTLS=true"))
    spec = {"authOptions": {"mode": "token"}, "tlsOptions": {"enabled": True}}
    return ClusterSimulator(build_group(replicas=1, template=template), settings=settings, **spec).run_until_ready()


def run_job_with_secrets():
    return JobSimulator("K8sJobMode", runtimeEnvYAML=f"env_vars:\n  DB_PASSWORD: {PASSWORD}\n").run_until_running()


def run_service_with_secrets():
    config = build_serve_config(user_config={"database": f"postgres://app:{PASSWORD}@db/app"})
    return ServiceSimulator(serveConfigV2=config).run_until_stable()


@pytest.mark.parametrize("run_simulation", [run_cluster_with_secrets, run_job_with_secrets, run_service_with_secrets])
def test_encoded_snapshot_contains_no_secret(run_simulation):
    simulator = run_simulation()
    snapshot = replace(simulator.build_snapshot(), random_source=RandomSource(SEED))
    secret_data = [value for obj in simulator.store.objects.values() for value in obj.get("data", {}).values()]
    secrets = [PASSWORD.encode(), SEED, *map(str.encode, secret_data), *map(base64.b64decode, secret_data)]
    assert PASSWORD in repr(snapshot)
    encoded = encode_snapshot(snapshot)
    assert [secret for secret in secrets if secret in encoded] == []
