"""The page in headless Chromium, on a real API server."""

import http.client
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect

from rayward.api import kinds
from rayward.history.storage.store import HistoryStore
from rayward.sdk import history_names
from tests.cli.commands import build_argv, create_degraded_cluster, run_in_background, write_reader_kubeconfig
from tests.harness.fault_proxy import FaultProxy
from tests.harness.history import HistoryProcess
from tests.harness.manifests import build_cluster_spec, build_group, build_ray_cluster, build_resource, build_template
from tests.harness.server_thread import run_on_server_thread
from tests.ui.history_records import seed_jobs
from tests.ui.in_memory import pause_server_thread


@contextmanager
def open_page(browser, kube, kubeconfig=None):
    with run_in_background(build_argv(kube, "ui", kubeconfig=kubeconfig)) as server, browser.new_page() as page:
        link, errors, requested_urls = server.stdout.readline().strip(), [], []
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", lambda request: requested_urls.append(urlsplit(request.url).netloc))
        page.goto(link)
        yield page
        assert (errors, set(requested_urls)) == ([], {urlsplit(link).netloc})


def test_page_lists_problems_first_and_renders_updates_as_text(browser, kube):
    kube.create(build_ray_cluster("asleep", suspend=True))
    with create_degraded_cluster(kube) as cluster, open_page(browser, kube) as page:
        expect(page.locator(".row b")).to_have_text(["train", "asleep"])
        expect(page.locator(".hint")).to_contain_text("tolerations")
        expect(page.locator(".decision.added title").last).to_contain_text("to group gpu for 1 x (1 GPU)")
        assert "token" not in page.url

        markup = "<img src=x onerror=alert(1)>"
        cluster.kubelet.set_unschedulable(kube.get(kinds.POD, cluster.unschedulable_pod_name), markup)
        expect(page.locator(".entries").first).to_contain_text(markup)
        assert page.locator("main img").count() == 0

        page.get_by_role("link", name="asleep").click()
        expect(page.locator(".headline")).to_have_text("RayCluster asleep is suspended.")


def test_page_is_not_live_while_api_server_is_frozen(browser, kube, tmp_path):
    kube.create(build_ray_cluster("asleep", suspend=True))
    with FaultProxy(kube.cluster, tmp_path) as proxy, open_page(browser, kube, proxy.kubeconfig) as page:
        expect(page.locator("h1")).to_contain_text("asleep")
        expect(page.locator("#connection")).to_have_text("Live")
        with pause_server_thread():
            expect(page.locator("#banner")).to_contain_text("The API server does not respond")
            expect(page.locator("#connection")).to_have_text("Not live")
        expect(page.locator("#connection")).to_have_text("Live")
        kube.delete(kinds.RAY_CLUSTER, "asleep")
        expect(page.locator("h1 .state")).to_have_text("Deleted")


def test_page_reads_history_process_with_users_permissions(browser, kube, tmp_path):
    async def seed_store():
        async with HistoryStore(str(tmp_path / "store")) as store:
            await seed_jobs(store, kube.namespace, line_count=100)

    run_on_server_thread(seed_store())
    kubeconfig = write_reader_kubeconfig(kube, tmp_path, "rayclusters", "rayjobs", "rayservices", "raycronjobs", "pods")

    def grant_secret(name):
        kube.run_kubectl("create", "role", name, "--verb=get", "--resource=secrets", f"--resource-name={name}")
        kube.run_kubectl("create", "rolebinding", name, f"--role={name}", f"--serviceaccount={kube.namespace}:user")

    with open_page(browser, kube, kubeconfig) as page:
        page.get_by_role("link", name="Jobs").click()
        expect(page.locator(".placeholder")).to_contain_text("rayward-viewer")
        grant_secret(history_names.SUMMARIES_SECRET)
        expect(page.locator(".placeholder")).to_contain_text("No history service is installed")
        with HistoryProcess(kube.cluster, tmp_path, "--watch-namespace", kube.namespace):
            page.get_by_role("link", name="finetune-llm").click(timeout=60_000)
            expect(page.locator(".placeholder")).to_contain_text("rayward-editor")
            grant_secret(history_names.LOGS_SECRET)
            expect(page.locator(".log")).to_contain_text("OutOfMemoryError")
            page.get_by_role("link", name="Spend").click()
            expect(page.locator(".tiles dd").first).to_have_text("18.50")
        page.get_by_role("link", name="Jobs").click()
        expect(page.locator(".placeholder")).to_contain_text("History is unavailable")


def test_page_shows_queue_that_operator_writes(browser, kube):
    selector = {"matchLabels": {"kubernetes.io/metadata.name": kube.namespace}}
    spec = {"namespaceSelector": selector, "limits": {"gpu": 2}}
    kube.create(build_resource("RayQuota", kube.namespace, spec, "rayward.io/v1alpha1"), kinds.RAY_QUOTA)
    group = build_group(replicas=2, minReplicas=2, template=build_template(gpu=1))
    try:
        with open_page(browser, kube) as page:
            page.get_by_role("link", name="Quotas").click()
            expect(page.locator(".quota .title .state")).to_have_text("Enforced")
            kube.create(build_ray_cluster("first", group))
            expect(page.locator(".gauges dd")).to_contain_text("2 of 2")
            kube.create(
                build_resource("RayJob", "second", {"entrypoint": "e", "rayClusterSpec": build_cluster_spec(group)})
            )
            expect(page.locator("[data-key=Queue] tbody tr")).to_contain_text(
                f"1second RayJob in {kube.namespace}2 GPU"
            )
            expect(page.locator("[data-key='Who holds what'] tbody b")).to_have_text(["first"])
    finally:
        kube.delete(kinds.RAY_QUOTA, kube.namespace)


def test_server_requires_token_and_loopback_host(kube):
    with run_in_background(build_argv(kube, "ui")) as server:
        link = urlsplit(server.stdout.readline().strip())
        token = {"Authorization": f"Bearer {link.fragment.removeprefix('token=')}"}

        def send_request(path, headers, method="GET"):
            with closing(http.client.HTTPConnection(link.netloc)) as connection:
                connection.request(method, path, headers=headers)
                response = connection.getresponse()
                assert response.getheader("Content-Security-Policy").startswith("default-src 'none'")
                return response.status

        assert link.hostname == "127.0.0.1"
        assert send_request("/api/fleet", token) == 200
        assert (
            send_request("/api/fleet", {}) == send_request("/api/RayCluster/a/b", {"Authorization": "Bearer é"}) == 401
        )
        assert send_request("/api/fleet", token | {"Host": "example.test"}) == 421
        assert send_request("/api/fleet", token, "POST") == 405
        assert send_request("/server.py", token) == 404


@pytest.mark.slow
def test_page_truncates_and_filters_1000_clusters(browser, kube_without_operator):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(kube_without_operator.create, (build_ray_cluster(f"c-{number}") for number in range(1000))))
    with open_page(browser, kube_without_operator) as page:
        expect(page.locator("#totals")).to_contain_text("1,000 clusters")
        expect(page.locator("#fleet .empty")).to_contain_text("850 more")
        page.get_by_label("Filter").fill("c-999")
        expect(page.locator(".row b")).to_have_text(["c-999"])
