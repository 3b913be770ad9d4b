"""The list of workloads and the detail of one, in headless Chromium, on in-memory objects."""

import re

import pytest
from playwright.sync_api import expect

from rayward.api import kinds
from tests.harness.manifests import build_template
from tests.ui.browser import assert_fits_phone
from tests.ui.in_memory import InMemoryUi, build_reconciled_cluster, format_past_time, pause_server_thread

STALE = re.compile(r"\bstale\b")


@pytest.fixture
def ui():
    with InMemoryUi() as ui:
        ui.put(*map(build_reconciled_cluster, ("alpha", "beta", "gamma")))
        yield ui


def build_decision(age_seconds, reason, waiting):
    time = format_past_time(age_seconds)
    return {"time": time, "reason": reason, "message": "Added 2 workers", "waiting": waiting, "workers": 2}


def test_link_opens_object_in_another_tab(ui, context, page):
    page.goto(ui.link)
    page.get_by_role("link", name="beta").click()
    expect(page.locator("h1")).to_contain_text("beta")
    assert "token" not in page.url

    other_tab = context.new_page()
    other_tab.goto(page.url)
    expect(other_tab.locator("h1")).to_contain_text("beta")
    expect(other_tab).to_have_title("beta · Rayward")

    other_tab.goto(f"{ui.origin}#token=of-an-earlier-start")
    other_tab.reload()
    page.reload()
    expect(page.locator("h1")).to_contain_text("beta")


def test_link_keeps_its_object_when_token_arrives_later(ui, context, page):
    page.goto(f"{ui.origin}#/RayCluster/research/gamma")
    expect(page.locator("#banner")).to_contain_text("Open the link that rayward ui printed")
    expect(page.locator("#connection")).to_have_text("Not live")
    context.new_page().goto(ui.link)
    expect(page.locator("h1")).to_contain_text("gamma")


def test_filter_survives_selection_reload_and_back_button(ui, page):
    page.goto(ui.link)
    expect(page.locator("h1")).to_contain_text("alpha")
    page.get_by_label("Filter").press_sequentially("ready mm")
    page.get_by_role("link", name="gamma").click()
    page.reload()
    expect(page.get_by_label("Filter")).to_have_value("ready mm")
    expect(page.locator(".row b")).to_have_text(["gamma"])
    expect(page.locator("h1")).to_contain_text("gamma")

    page.get_by_label("Filter").fill("?&#%=")
    page.reload()
    expect(page.get_by_label("Filter")).to_have_value("?&#%=")
    page.go_back()
    expect(page.get_by_label("Filter")).to_have_value("ready mm")
    expect(page.locator("h1")).to_contain_text("alpha")


def test_detail_is_legible_at_390_px(ui, page):
    name = "a-cluster-with-a-name-that-is-as-long-as-allowed-here"
    decisions = [build_decision(200, "CreatedHeadPod", 0), build_decision(60, "CreatedWorkerPod", 125_000)]
    ui.put(build_reconciled_cluster(name, waiting=40_000, decisions=decisions))
    labels = {"ray.io/cluster": name, "ray.io/group": "workers", "ray.io/node-type": "worker"}
    condition = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable", "message": "0/9 nodes " * 9}
    ui.fleet.client.objects[kinds.POD] = [
        {
            "metadata": {"name": f"{name}-worker-{index}", "labels": labels},
            "spec": build_template()["spec"],
            "status": {"phase": "Pending", "conditions": [condition]},
        }
        for index in range(2)
    ]
    page.goto(ui.link)
    expect(page.locator("td .state")).to_have_text(["Unschedulable"] * 2)
    assert page.locator(".chart text").count() > 6
    assert_fits_phone(page, "workloads")


def test_page_is_not_live_while_server_is_frozen(ui, page):
    page.goto(ui.link)
    expect(page.locator("h1")).to_contain_text("alpha")
    expect(page.locator("#connection")).to_have_text("Live")
    with pause_server_thread():
        expect(page.locator("#connection")).to_have_text("Not live")
        expect(page.locator("#banner")).to_contain_text("has not responded for 5 s")
        expect(page.locator("#fleet")).to_have_class(STALE)
        expect(page.locator("#detail")).to_have_class(STALE)
    expect(page.locator("#connection")).to_have_text("Live")
    expect(page.locator(".stale")).to_have_count(0)


def test_deleted_object_is_dimmed_until_it_is_recreated(ui, page):
    page.goto(ui.link)
    expect(page.locator("h1 .state")).to_have_text("Ready")
    ui.delete("alpha")
    expect(page.locator("h1 .state")).to_have_text("Deleted")
    expect(page.locator("main [role=status]")).to_contain_text("RayCluster alpha was deleted")
    expect(page.locator("main .stale")).to_have_css("opacity", "0.55")
    expect(page.locator("#connection")).to_have_text("Live")

    ui.put(build_reconciled_cluster("alpha"))
    expect(page.locator("h1 .state")).to_have_text("Ready")
    expect(page.locator(".stale")).to_have_count(0)


def test_page_explains_link_to_nothing(ui, page):
    page.goto(ui.link)
    page.goto(f"{ui.origin}#/RayCluster/research/absent")
    expect(page.locator(".placeholder")).to_contain_text("There is no RayCluster absent in namespace research.")
    page.goto(f"{ui.origin}#/../fleet%")
    expect(page.locator(".placeholder")).to_contain_text("No such page")


def test_chart_draws_no_line_where_demand_is_unknown(ui, page):
    ui.put(build_reconciled_cluster("alpha", mode="Off"), build_reconciled_cluster("beta", demand="Unknown"))
    ui.put(build_reconciled_cluster("fixed", mode="Off", decisions=[build_decision(50, "CreatedWorkerPod", 0)]))
    page.goto(ui.link)
    page.get_by_role("link", name="fixed").click()
    expect(page.locator(".legend")).to_contain_text("Demand is unknown")
    expect(page.locator(".chart .waiting")).to_have_count(0)

    page.get_by_role("link", name="beta").click()
    expect(page.locator(".legend")).to_contain_text("Demand unknown")
    expect(page.locator(".line.waiting")).to_have_count(1)
    ui.put(build_reconciled_cluster("beta", waiting=3))
    expect(page.locator(".line.waiting")).to_have_count(2)
    expect(page.locator(".chart .unknown")).to_have_count(1)


def test_totals_mark_price_as_lower_bound_when_one_is_unknown(ui, page):
    ui.put(build_reconciled_cluster("alpha") | {"status": {"state": "ready"}})
    page.goto(ui.link)
    expect(page.locator("#totals")).to_have_text("3 clusters · 4 workers · at least 6.00 an hour")


def test_focus_follows_row_when_list_changes(ui, page):
    page.goto(ui.link)
    expect(page.locator("h1")).to_contain_text("alpha")
    gamma = page.get_by_role("link", name="gamma")
    gamma.focus()
    ui.put(build_reconciled_cluster("gamma", ready=False), build_reconciled_cluster("delta"))
    expect(page.locator(".row b")).to_have_text(["gamma", "alpha", "beta", "delta"])
    expect(gamma).to_be_focused()
    page.keyboard.press("Enter")
    expect(page.locator("h1")).to_contain_text("gamma")
    ui.put(build_reconciled_cluster("gamma"))
    expect(page.locator(".row b")).to_have_text(["alpha", "beta", "delta", "gamma"])
    expect(gamma).to_be_focused()

    ui.delete("gamma")
    expect(page.get_by_role("link", name="delta")).to_be_focused()
