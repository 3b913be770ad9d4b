import base64
import ipaddress
import subprocess
import sys

import pytest
from cryptography import x509
from cryptography.hazmat.primitives.serialization import load_pem_private_key
from cryptography.x509.verification import PolicyBuilder, Store, VerificationError
from msgspec.structs import replace

from rayward.api.kinds import SECRET
from rayward.api.meta import to_timestamp
from rayward.core.builders import tls
from rayward.core.builders.auth import get_credential_sources
from rayward.core.builders.certificates import LIFETIME_SECONDS, build_tls_secrets
from rayward.core.builders.cluster_objects import get_owned_objects_requeue_time, plan_owned_object_updates
from rayward.core.builders.pods import build_head_pod
from rayward.core.random_source import RandomSource
from tests.core.builders.factories import (
    NOW,
    build_cluster,
    build_context,
    build_running_pod,
    build_stored_objects,
    build_worker,
    get_env,
    get_ray_container,
    map_by_name,
)

SECURED = build_cluster(tlsOptions={"enabled": True})
AUTHORITY, HEAD, WORKERS = "demo-ca-secret-0123abcd", "ray-head-secret-demo", "ray-worker-secret-demo"


def apply_patch(obj, body):
    annotations = obj.metadata.annotations | body.get("metadata", {}).get("annotations", {})
    obj = replace(obj, metadata=replace(obj.metadata, annotations=annotations))
    return replace(obj, data=body["data"]) if "data" in body else obj


def run_until_stable(state):
    """Apply the planned writes until there are none, and return the resulting state."""
    for _ in range(5):
        state = replace(state, owned_objects=state.owned_objects | build_stored_objects(build_tls_secrets(state)))
        patches = {action.name: action.body for action in plan_owned_object_updates(state)}
        if not patches:
            return state
        state = replace(
            state,
            pods=[apply_patch(pod, patches.get(pod.name, {})) for pod in state.pods],
            owned_objects={
                key: apply_patch(child, patches.get(key[1], {})) for key, child in state.owned_objects.items()
            },
        )
    raise AssertionError("the writes do not stop")


def issue_certificates():
    head = build_running_pod(build_head_pod(build_context(SECURED)), ip="127.1.0.1")
    return run_until_stable(
        build_context(SECURED, head=head, pods=[build_running_pod(build_worker(SECURED), ip="127.1.0.2")])
    )


def get_secret_value(state, secret, key):
    return base64.b64decode(state.owned_objects[SECRET, secret].data[key])


def load_certificate(pod):
    return x509.load_pem_x509_certificate(pod.metadata.annotations[tls.CERTIFICATE].encode())


def verify_certificate(pod, host, trusted_by, now=NOW):
    store = Store([x509.load_pem_x509_certificate(get_secret_value(trusted_by, WORKERS, "ca.crt"))])
    policy = PolicyBuilder().store(store).time(to_timestamp(now))
    name = x509.IPAddress(ipaddress.ip_address(host)) if host[0].isdigit() else x509.DNSName(host)
    policy.build_server_verifier(name).verify(load_certificate(pod), [])
    policy.build_client_verifier().verify(load_certificate(pod), [])


def test_pod_certificate_matches_pod_ip_and_secret_key():
    state = issue_certificates()
    head, first = state.pods
    for host in (
        "127.1.0.1",
        "demo-head-svc.ml.svc.cluster.local",
        get_credential_sources(SECURED, head).tls_server_name,
    ):
        verify_certificate(head, host, state)
    verify_certificate(first, "127.1.0.2", state)
    for host in "127.1.0.1", "demo-head-svc.ml.svc.cluster.local":
        with pytest.raises(VerificationError):
            verify_certificate(first, host, state)
    for pod, secret in (head, HEAD), (first, WORKERS):
        assert (
            load_certificate(pod).public_key()
            == load_pem_private_key(get_secret_value(state, secret, "tls.key"), None).public_key()
        )


def test_new_worker_needs_one_write_when_it_has_ip():
    state = issue_certificates()
    assert (
        plan_owned_object_updates(
            replace(state, pods=[*state.pods, build_running_pod(build_worker(SECURED, "new"), ip="")])
        )
        == []
    )
    joined = replace(state, pods=[*state.pods, build_running_pod(build_worker(SECURED, "new"), ip="127.1.0.3")])
    assert [action.name for action in plan_owned_object_updates(joined)] == ["new"]


def test_pod_certificate_is_reissued_when_ip_changes():
    state = issue_certificates()
    moved = run_until_stable(replace(state, pods=[replace(state.pods[1], ip="127.1.0.9")]))
    verify_certificate(moved.pods[0], "127.1.0.9", moved)


def test_renewal_at_half_lifetime_preserves_mutual_trust():
    old = issue_certificates()
    due = get_owned_objects_requeue_time(old)
    assert due == NOW + LIFETIME_SECONDS / 2
    assert plan_owned_object_updates(replace(old, now=due - 1)) == []
    new = run_until_stable(replace(old, now=due))
    verify_certificate(old.pods[1], "127.1.0.2", new, now=due)
    verify_certificate(new.pods[1], "127.1.0.2", old, now=due)
    verify_certificate(new.pods[1], "127.1.0.2", new, now=NOW + LIFETIME_SECONDS + 1)
    assert get_owned_objects_requeue_time(new) == NOW + LIFETIME_SECONDS


@pytest.mark.parametrize("lost", [AUTHORITY, WORKERS])
def test_deleted_secret_is_recreated_and_dependents_are_reissued(lost):
    state = issue_certificates()
    remaining_objects = {key: child for key, child in state.owned_objects.items() if key[1] != lost}
    repaired = run_until_stable(replace(state, owned_objects=remaining_objects, random_source=RandomSource(b"later")))
    verify_certificate(repaired.pods[1], "127.1.0.2", repaired)
    key = load_pem_private_key(get_secret_value(repaired, WORKERS, "tls.key"), None)
    assert load_certificate(repaired.pods[1]).public_key() == key.public_key()


def test_ca_key_is_not_mounted_in_pods():
    for pod in build_head_pod(build_context(SECURED)), build_worker(SECURED):
        assert AUTHORITY not in str(pod)
        assert pod["spec"]["initContainers"][0]["name"] == "wait-for-tls-ip-san"
        assert get_env(get_ray_container(pod))["RAY_TLS_SERVER_CERT"] == "/etc/ray/tls/tls.crt"


@pytest.mark.parametrize(("before", "after"), [(SECURED, build_cluster()), (build_cluster(), SECURED)])
def test_tls_matches_running_head_when_spec_is_edited(before, after):
    head = build_running_pod(build_head_pod(build_context(before)))
    assert ("ray-tls" in map_by_name(build_worker(after, head=head)["spec"]["volumes"])) == before.spec.tls_enabled
    assert bool(get_credential_sources(after, head).tls_secret) == before.spec.tls_enabled


def test_cryptography_is_not_imported_without_tls_clusters():
    program = "import sys, rayward.core.builders.cluster_objects; print('cryptography' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "False\n"
