"""The real command on a real API server, read with the client by users who have the chart's roles."""

import asyncio
import base64
import hashlib
import json
import os
import subprocess
import sys
import time
from contextlib import asynccontextmanager

import pytest
from click.testing import CliRunner

from rayward import AsyncClient, HistoryUnavailableError, NotFoundError, PackageTooLargeError, PermissionDeniedError
from rayward.api import kinds
from rayward.cli.commands import history as history_command
from rayward.history import key_publisher
from rayward.history.keys import Access, KeySigner
from rayward.history.options import HistoryOptions
from rayward.sdk.history import HistoryClient
from rayward.sdk.kube.client import KubeClient
from rayward.sdk.kube.credentials import ConfigLoader
from tests.harness.fixtures import create_test_namespace
from tests.harness.helm import CHART, parse_manifests, run_helm
from tests.harness.history import HistoryProcess
from tests.harness.polling import wait_until, wait_until_async
from tests.harness.s3 import create_store_url
from tests.harness.service_account import CLUSTER_BINDING, CLUSTER_ROLE, write_account_kubeconfig

PACKAGE = b"PK" + os.urandom(6 << 20)
DIGEST = hashlib.sha256(PACKAGE).hexdigest()


@pytest.fixture
def kube(kube_without_operator):
    return kube_without_operator


@asynccontextmanager
async def open_history(kubeconfig, namespace):
    async with AsyncClient(kubeconfig=kubeconfig) as client:
        yield HistoryClient(await client.get_session(), namespace)


async def iter_package(on_last_chunk=lambda: None):
    yield PACKAGE[:-1]
    on_last_chunk()
    yield PACKAGE[-1:]


async def list_rights(kubeconfig, namespace):
    """Return which of summaries and logs the user of `kubeconfig` may read in `namespace`."""
    rights = []
    async with open_history(kubeconfig, namespace) as history:
        for access in Access:
            try:
                await (history.fetch_json("status") if access is Access.SUMMARIES else anext(history.stream("status")))
            except PermissionDeniedError as error:
                assert f"get Secret {access.secret_name}" in str(error)
            else:
                rights.append(access.value)
    return rights


def create_user(kube, name, credential, role=None, binding_kind=kinds.ROLE_BINDING):
    """Return the kubeconfig of a user with `role`, who presents a token or, by impersonation, a client certificate."""
    kube.create({"metadata": {"name": name}}, kinds.SERVICE_ACCOUNT)
    if role:
        subject = {"kind": "ServiceAccount", "name": name, "namespace": kube.namespace}
        reference = {"apiGroup": CLUSTER_ROLE.group, "kind": CLUSTER_ROLE.name, "name": f"history-test-{role}"}
        kube.create({"metadata": {"name": name}, "subjects": [subject], "roleRef": reference}, binding_kind)
    path = write_account_kubeconfig(kube, name)
    if credential == "certificate":
        config = json.loads(kube.cluster.kubeconfig.read_text())
        config["users"][0]["user"]["as"] = f"system:serviceaccount:{kube.namespace}:{name}"
        path.write_text(json.dumps(config))
    return path


async def test_rbac_decides_who_reads_what_per_namespace(kube, tmp_path):
    options = ("--show-only=templates/user-roles.yaml", "--set=fullnameOverride=history-test")
    for role in parse_manifests(run_helm(kube.cluster, "template", "rayward", CHART, *options).stdout):
        kube.create(role, CLUSTER_ROLE)
    users = {
        "nobody": create_user(kube, "nobody", "token"),
        "viewer": create_user(kube, "viewer", "token", "viewer"),
        "editor": create_user(kube, "editor", "certificate", "editor"),
        "auditor": create_user(kube, "auditor", "certificate", "viewer", CLUSTER_BINDING),
        "admin": kube.cluster.kubeconfig,
    }
    none, summaries, both = [], ["summaries"], ["summaries", "logs"]
    process = HistoryProcess(kube.cluster, tmp_path, "--key-owner=history-test-viewer")
    with process, create_test_namespace(kube.cluster) as other:
        namespaces = (kube.namespace, other.namespace, "deleted", "")
        for namespace in (kube.namespace, other.namespace, ""):
            process.read_key(namespace)
        rights = {name: [await list_rights(path, scope) for scope in namespaces] for name, path in users.items()}
        assert rights == {
            "nobody": [none, none, none, none],
            "viewer": [summaries, none, none, none],
            "editor": [both, none, none, none],
            "auditor": [summaries] * 4,
            "admin": [both] * 4,
        }
        assert process.send_request(other.namespace, "status", process.read_key(kube.namespace)).status == 403
        assert process.read_key(kube.namespace) not in process.read_output()
    kube.delete(CLUSTER_ROLE, "history-test-viewer")
    for namespace in (kube.namespace, "kube-system"):
        wait_until(lambda name=namespace: not kube.with_namespace(name).get(kinds.SECRET, Access.LOGS.secret_name))


async def test_client_reports_whether_the_service_is_absent_down_or_without_its_store(kube, tmp_path, s3):
    async with open_history(kube.cluster.kubeconfig, kube.namespace) as history:
        with pytest.raises(
            HistoryUnavailableError, match=f"no history service is installed for namespace {kube.namespace}"
        ):
            await history.fetch_json("status")
        flags = (f"--watch-namespace={kube.namespace}", f"--store={create_store_url()}", "--max-code-size=7Mi")
        with HistoryProcess(kube.cluster, tmp_path, *flags) as process:
            process.read_key(kube.namespace)
            assert await history.is_available()
            with pytest.raises(PackageTooLargeError, match="accepts 7340032"):
                await history.upload_code(DIGEST, iter_package(), 8 << 20)

            with pytest.raises(HistoryUnavailableError, match="the history service is down"):
                await history.upload_code(DIGEST, iter_package(process.kill), len(PACKAGE))
            assert not await history.is_available()
            old_key = process.read_key(kube.namespace)
            await asyncio.to_thread(process.start)
            assert process.send_request(kube.namespace, "status", old_key).status == 401
            assert not await history.has_code(DIGEST)
            with pytest.raises(NotFoundError, match="has no package"):
                await anext(history.stream(f"code/{DIGEST}"))

            s3.set_mode("down")
            with pytest.raises(HistoryUnavailableError, match="the store is unavailable"):
                await history.has_code(DIGEST)
            s3.set_mode("up")
            await history.upload_code(DIGEST, iter_package(), len(PACKAGE))
            assert b"".join([chunk async for chunk in history.stream(f"code/{DIGEST}")]) == PACKAGE

            kube.delete(kinds.SECRET, Access.LOGS.secret_name)
            process.read_key(kube.namespace)
            assert await history.has_code(DIGEST)


def test_second_service_stands_by_while_the_first_holds_the_lease(kube, tmp_path):
    holder = {"holderIdentity": "other-pod", "leaseDurationSeconds": 3600}
    kube.create({"metadata": {"name": "rayward-history"}, "spec": holder}, kinds.LEASE)
    command = [sys.executable, "-m", "rayward", "history", f"--kubeconfig={kube.cluster.kubeconfig}"]
    command += [f"--service={kube.namespace}/history", f"--watch-namespace={kube.namespace}"]
    command += [f"--store={tmp_path}/store", "--address=127.0.0.1:0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert "other-pod holds it" in process.stdout.readline()
            assert not (tmp_path / "store").exists()
            kube.patch(kinds.LEASE, "rayward-history", {"spec": {"holderIdentity": ""}})
            wait_until(lambda: kube.get(kinds.SECRET, Access.LOGS.secret_name))
            kube.patch(kinds.LEASE, "rayward-history", {"spec": holder})
            assert process.communicate(timeout=60)[1].startswith(f"Error: lost Lease {kube.namespace}/rayward-history")
        finally:
            process.kill()


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--retention-days=0", "'--retention-days': 0 is not a finite number above zero"),
        ("--log-retention-days=nan", "'--log-retention-days': nan is not"),
        ("--max-size=8GB", "write a size such as 500Mi or 8Gi"),
        ("--max-code-size=-1", "less than one byte"),
        ("--service=history", "is not NAMESPACE/NAME"),
        ("--url=history:8083", "is not an http:// or https:// URL"),
        ("--watch-namespace=Team", "is not a valid namespace name"),
    ],
)
def test_command_names_the_invalid_flag(flag, message):
    result = CliRunner().invoke(history_command.command, [flag])
    assert result.exit_code != 0
    assert message in result.output


async def test_keys_are_replaced_before_they_expire(kube, monkeypatch):
    monkeypatch.setattr(key_publisher, "ROTATION_SECONDS", 2)
    signer, options = KeySigner(), HistoryOptions(store="", namespaces=(kube.namespace,))
    grants = set()

    def count_grants():
        if secret := kube.get(kinds.SECRET, Access.LOGS.secret_name):
            grants.add(signer.find_grant(base64.b64decode(secret["data"]["key"]).decode(), time.time()))
        return len(grants)

    async with KubeClient(ConfigLoader(str(kube.cluster.kubeconfig))) as client, asyncio.TaskGroup() as tasks:
        tasks.create_task(key_publisher.KeyPublisher(client, signer, options).run())
        await wait_until_async(lambda: count_grants() == 3, interval=0.2)
        tasks.cancel()
    assert {(grant.namespace, grant.access) for grant in grants} == {(kube.namespace, Access.LOGS)}
