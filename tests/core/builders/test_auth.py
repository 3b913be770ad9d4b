import base64

import pytest

from rayward.api.kinds import SECRET
from rayward.core.builders.auth import (
    CredentialSources,
    get_credential_sources,
    get_inherited_mode,
    resolve_auth_options,
)
from rayward.core.builders.pods import build_head_pod
from rayward.core.settings import Settings
from tests.core.builders.factories import (
    build_cluster,
    build_context,
    build_objects_of_kind,
    build_running_pod,
    build_template,
    build_worker,
    get_env,
    get_ray_container,
    map_by_name,
)

TOKEN, DISABLED = {"mode": "token"}, {"mode": "disabled"}
OWN_SECRET, KUBERNETES = TOKEN | {"secretName": "mine"}, TOKEN | {"enableK8sTokenAuth": True}
OLD_RAY = {role: {"template": build_template(image="rayproject/ray:2.10.0")} for role in ("head", "worker")}
IMPORTING = {"template": build_template(envFrom=[{"secretRef": {"name": "everything"}}])}


def build_secret_key_ref(name, key="auth_token"):
    return {"secretKeyRef": {"name": name, "key": key}}


def get_auth_env(container):
    return {name: value for name, value in get_env(container).items() if "AUTH" in name}


def build_running_head(cluster):
    return build_running_pod(build_head_pod(build_context(cluster)))


def build_kuberay_head():
    """Build a head as KubeRay does without `authOptions`: with no authentication variable."""
    return build_running_head(build_cluster(**OLD_RAY))


@pytest.mark.parametrize(
    ("spec", "by_default", "choice"),
    [
        ({}, True, TOKEN),
        ({}, False, DISABLED),
        ({"head": {"template": build_template(image="acme/trainer:1.0")}}, True, TOKEN),
        ({"rayVersion": "2.51.0"}, True, TOKEN),
        (OLD_RAY, True, None),
        ({"authOptions": DISABLED}, True, None),
        ({"authOptions": {"secretName": "mine"}}, False, OWN_SECRET),
        ({"head": {"template": build_template(env=[{"name": "RAY_AUTH_MODE", "value": "disabled"}])}}, True, None),
    ],
)
def test_new_cluster_auth_mode_follows_spec_and_default(spec, by_default, choice):
    assert resolve_auth_options(build_cluster(**spec), Settings(token_auth_by_default=by_default), None) == choice


@pytest.mark.parametrize("options", [TOKEN, DISABLED, OWN_SECRET, KUBERNETES])
def test_auth_options_are_inferred_from_running_head_when_removed(options):
    assert (
        resolve_auth_options(build_cluster(), Settings(), build_running_head(build_cluster(authOptions=options)))
        == options
    )


def test_auth_stays_disabled_when_head_is_from_kuberay():
    demo = build_cluster(rayVersion="2.55.0")
    assert resolve_auth_options(demo, Settings(), build_kuberay_head()) == DISABLED
    assert get_auth_env(get_ray_container(build_worker(demo, head=build_kuberay_head()))) == {
        "RAY_AUTH_MODE": "disabled"
    }


def test_auth_mode_is_not_set_when_env_from_may_provide_it():
    assert resolve_auth_options(build_cluster(head=IMPORTING), Settings(), build_kuberay_head()) is None
    assert get_auth_env(get_ray_container(build_worker(build_cluster(head=IMPORTING), head=build_kuberay_head()))) == {}
    importing = {"template": build_template(image="acme/app", envFrom=[{"secretRef": {"name": "everything"}}])}
    recorded = build_cluster(head=importing, rayVersion="2.55.0", authOptions=DISABLED)
    assert get_auth_env(get_ray_container(build_head_pod(build_context(recorded)))) == {}


@pytest.mark.parametrize(
    ("spec", "variables", "sources", "has_secret"),
    [
        (
            {"authOptions": TOKEN},
            {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": build_secret_key_ref("demo")},
            {"token_secret": "demo", "token_key": "auth_token"},
            True,
        ),
        (
            {"authOptions": OWN_SECRET},
            {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": build_secret_key_ref("mine")},
            {"token_secret": "mine", "token_key": "auth_token"},
            False,
        ),
        (
            {"authOptions": KUBERNETES, "enableInTreeAutoscaling": True},
            {"RAY_AUTH_MODE": "token", "RAY_ENABLE_K8S_TOKEN_AUTH": "true"},
            {"token_account": "demo"},
            False,
        ),
        ({"authOptions": DISABLED}, {"RAY_AUTH_MODE": "disabled"}, {}, False),
        ({"authOptions": DISABLED, "head": IMPORTING}, {"RAY_AUTH_MODE": "disabled"}, {}, False),
        (OLD_RAY, {}, {}, False),
        (
            {"head": {"template": build_template(env=[{"name": "RAY_AUTH_TOKEN", "value": "plain"}])}},
            {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": "plain"},
            {"token": "plain"},
            False,
        ),
    ],
)
def test_head_workers_and_operator_use_same_credentials(spec, variables, sources, has_secret):
    demo = build_cluster(**spec)
    assert (
        get_auth_env(get_ray_container(build_head_pod(build_context(demo))))
        == get_auth_env(get_ray_container(build_worker(demo)))
        == variables
    )
    assert get_auth_env(get_ray_container(build_worker(demo, head=build_running_head(demo)))) == variables
    assert get_credential_sources(demo, build_running_head(demo)) == CredentialSources(**sources)
    assert bool(build_objects_of_kind(demo, SECRET)) == has_secret


@pytest.mark.parametrize(("before", "after"), [(TOKEN, DISABLED), (DISABLED, TOKEN), (TOKEN, KUBERNETES)])
def test_credentials_match_running_head_when_spec_is_edited(before, after):
    old, new = build_cluster(authOptions=before), build_cluster(authOptions=after)
    assert get_auth_env(get_ray_container(build_worker(new, head=build_running_head(old)))) == get_auth_env(
        get_ray_container(build_worker(old))
    )
    assert get_credential_sources(new, build_running_head(old)) == get_credential_sources(old, None)


def test_token_file_takes_precedence_and_resolves_to_its_secret():
    volume = {"name": "token", "secret": {"secretName": "vault", "items": [{"key": "k", "path": "t"}]}}
    user_template = build_template(
        {"volumes": [volume]},
        env=[{"name": "RAY_AUTH_TOKEN_PATH", "value": "/secrets/t"}],
        volumeMounts=[{"name": "token", "mountPath": "/secrets/"}],
    )
    demo = build_cluster(head={"template": user_template}, worker={"template": user_template}, authOptions=TOKEN)
    assert get_auth_env(get_ray_container(build_worker(demo))) == {
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN_PATH": "/secrets/t",
    }
    assert get_credential_sources(demo, build_running_head(demo)) == CredentialSources(
        token_secret="vault", token_key="k"
    )


def test_kubernetes_token_is_mounted_only_in_ray_clients():
    user_template = build_template()
    user_template["spec"]["containers"] += [{"name": "ray-job-submitter"}, {"name": "logs"}]
    pod = build_head_pod(build_context(build_cluster(head={"template": user_template}, authOptions=KUBERNETES)))
    mounted = [
        container["name"]
        for container in pod["spec"]["containers"]
        if "ray-token" in map_by_name(container.get("volumeMounts", []))
    ]
    assert mounted == ["ray", "ray-job-submitter"]


def test_token_is_32_random_bytes_and_absent_from_repr():
    token = build_objects_of_kind(build_cluster(authOptions=TOKEN), SECRET)["demo"]["stringData"]["auth_token"]
    assert len(base64.b64decode(token)) == 32
    assert token not in repr(CredentialSources(token=token))


@pytest.mark.parametrize("version", ["", "2.46.0"])
@pytest.mark.parametrize(
    "image",
    [
        "rayproject/ray:2.55.0",
        "rayproject/ray:nightly",
        "rayproject/ray:2.46.0@sha256:abc",
        "myco/app:1.2.3",
        "myco/app:2.3.0-py310",
        "myco/ray:2.3.0",
        "myco/app",
    ],
)
def test_new_cluster_gets_token_when_ray_version_is_uncertain(version, image):
    group = {"template": build_template(image=image)}
    spec = {"head": group, "worker": group, "rayVersion": version}
    assert resolve_auth_options(build_cluster(**spec), Settings(), None) == TOKEN
    assert (
        get_auth_env(get_ray_container(build_head_pod(build_context(build_cluster(**spec, authOptions=TOKEN)))))[
            "RAY_AUTH_MODE"
        ]
        == "token"
    )


def test_running_head_keeps_spec_and_workers_match_when_ray_version_is_stale():
    stale, head = build_cluster(rayVersion="2.46.0"), build_kuberay_head()
    assert resolve_auth_options(stale, Settings(), head) is None
    assert get_auth_env(get_ray_container(build_worker(stale, head=head))) == {"RAY_AUTH_MODE": "disabled"}


def test_user_token_enables_authentication_when_mode_is_unset():
    head = {
        "template": build_template(image="rayproject/ray:2.55.0", env=[{"name": "RAY_AUTH_TOKEN", "value": "plain"}])
    }
    assert (
        get_auth_env(get_ray_container(build_head_pod(build_context(build_cluster(head=head)))))["RAY_AUTH_MODE"]
        == "token"
    )


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        (OLD_RAY, ""),
        ({"rayVersion": "2.46.0"}, ""),
        ({}, "disabled"),
        ({"head": {"template": build_template(env=[{"name": "RAY_AUTH_TOKEN", "value": "plain"}])}}, "token"),
    ],
)
def test_successor_inherits_mode_unless_ray_version_was_old(spec, expected):
    assert get_inherited_mode(build_cluster(**spec)) == expected
