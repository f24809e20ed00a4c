"""Lists that hold still, and the page of a named model."""

import re
import secrets

import psutil
from playwright.sync_api import expect

from epcache_client import Client, ResolveRequest
from support import models
from support.agents import new_token
from support.browser import button, settled, visit
from support.disproofs import cache_in
from support.folders import Folder
from support.servers import AVX2, ok, sha256


def push(server, reference, source, **fields):
    content = source.SerializeToString()
    ok(server.http.put(f"/v1/uploads/{sha256(content)}", content=content), 201)
    ok(server.http.put(f"/v1/models/{reference}", json={"model": sha256(content), "verify": "load", **fields}))


def search_for(page, text):
    page.get_by_role("searchbox").fill(text)
    page.wait_for_function("text => new URLSearchParams(location.hash.split('?')[1]).get('search') === text", arg=text)


def test_rows_hold_still_under_the_pointer_and_a_second_click_retries_nothing(browser, stuck):
    name = secrets.token_hex(4)
    push(stuck, f"{name}:1", source := models.dense())
    first, second = (stuck.submit(source, name=name, dim=f"batch={size}") for size in (1, 2))
    with visit(browser, stuck, f"jobs?search={name}") as page:
        rows = page.locator("tbody tr")
        place = button(rows.filter(has_text="batch=2"), "Cancel").bounding_box()
        page.mouse.move(*(point := (place["x"] + place["width"] / 2, place["y"] + place["height"] / 2)))
        third = stuck.submit(source, name=name, dim="batch=3")
        expect(page.get_by_text("Updates when the pointer leaves")).to_be_visible()
        page.mouse.click(*point)
        expect(rows.filter(has_text="batch=2")).to_contain_text("cancelled")
        expect(rows.filter(has_text="batch=2").get_by_role("link")).to_be_focused()
        page.mouse.click(*point)
        page.mouse.move(0, 0)
        expect(rows).to_contain_text(["batch=3", "batch=2", "batch=1"])
        found = ok(stuck.http.get("/v1/jobs", params={"search": name}))["jobs"]
        statuses = [(third["id"], "queued"), (second["id"], "cancelled"), (first["id"], "queued")]
        assert [(job["id"], job["status"]) for job in found] == statuses

        search_for(page, f"{name} batch=2")
        expect(rows).to_have_count(1)
        button(rows, "Retry").click()
        expect(page.get_by_role("heading", level=1)).to_have_text(f"{name}.onnx")


def test_versions_go_by_number_and_a_long_alias_fits(browser, stuck):
    name, alias, source = secrets.token_hex(4), "w" * 40, models.dense()
    for version in range(1, 52):
        push(stuck, f"{name}:{version}", source, aliases=[alias] * (version == 2), dims={"batch": version})
    with visit(browser, stuck, f"models?search={name}", viewport={"width": 800, "height": 700}) as page:
        versions = page.locator("tbody td:first-child a")
        expect(versions).to_have_text([f"{name}:{version}" for version in range(1, 51)])
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
        button(page, "Next").dblclick()
        expect(versions).to_have_text([f"{name}:51"])
        expect(versions).to_be_focused()
        versions.click()
        expect(page.get_by_role("heading", level=1)).to_have_text("Artifacts")
        page.go_back()
        expect(versions).to_have_text([f"{name}:51"])
        button(page, "Previous").click()
        expect(versions).to_have_count(50)
        assert page.evaluate("scrollY") == 0
        for text, version in ((alias[:9], 2), ("batch=37", 37), ("latest", 51)):
            search_for(page, f"{name} {text}")
            expect(versions).to_have_text([f"{name}:{version}"])


def test_a_frozen_server_is_noticed_and_backticks_are_code(browser, stuck):
    with visit(browser, stuck, "deliveries") as page:
        expect(page.get_by_text("No hook has sent")).to_be_visible()
        (process := psutil.Process(stuck.process.pid)).suspend()
        try:
            expect(page.get_by_text("does not answer. What you see may be out of date")).to_be_visible()
        finally:
            process.resume()
        expect(page.get_by_text("out of date")).to_be_hidden()
        page.goto(f"{stuck.url}/#/artifacts?model=nothing:1")
        expect(page.locator(".problem code")).to_have_text("epcache model push")


def test_a_models_page_builds_the_rest_and_moves_aliases(browser, server):
    name, source = f"team/{secrets.token_hex(4)}", models.dense()
    push(server, f"{name}:1", source, dims={"batch": 1}, aliases=["prod"])
    push(server, f"{name}:10", source := models.dense(), dims={"batch": 10})
    source.doc_string = "exported again"
    push(server, f"{name}:2", source, dims={"batch": 10})
    ok(server.http.post("/v1/resolve", json={"model": f"{name}:10", "target": AVX2}))
    with visit(browser, server, f"models?search={name}") as page:
        page.get_by_role("link", name="All builds").first.click()
        cells = page.locator("tbody td")
        expect(cells).to_have_text(["loads", "Build", "Build"])
        button(page, "Build the rest").click()
        expect(cells).to_have_text(["loads"] * 3)

        page.get_by_label("Shapes").fill("batch=1")
        expect(cells).to_have_text(["Build", "Build", "loads"])

        page.get_by_label("Target").select_option("qnn-htp-v73")
        button(page, "Add the target").click()
        page.get_by_label("Shapes").fill("batch")
        button(page, f"Build {name}:1 for qnn-htp-v73").click()
        expect(page.get_by_role("alert")).to_contain_text("batch is no shape")

        page.get_by_label("Version of prod").select_option("10")
        button(page, "Move prod").click()
        expect(page.get_by_role("rowheader").first).to_contain_text("prod")
        page.get_by_label("New alias", exact=True).fill("canary")
        button(page, "Add").click()
        button(page, "Delete prod").click()
        expect(page.get_by_role("rowheader").first).to_have_text(f"{name}:10canarybatch=10")
        page.get_by_label("New alias", exact=True).fill("canary")
        page.get_by_label("Version of the new alias").select_option("1")
        button(page, "Add").click()
        expect(page.get_by_role("rowheader").last).to_contain_text("canary")
        assert page.questions[-1].startswith("canary is already there, at version 10")

        page.get_by_label("Version of canary").select_option("2")
        page.get_by_label("Share of canary").fill("25")
        button(page, "Move canary").click()
        expect(page.get_by_text("is version 1, and 2 for 25%")).to_be_visible()
        page.get_by_text("History").first.click()
        expect(page.get_by_role("list", name="History of canary")).to_contain_text("from 1 to 2 for 25%")

        page.get_by_role("link", name=f"{name}:1", exact=True).click()
        rows = page.locator(".listing tbody tr")
        expect(rows).to_have_text([re.compile(r"batch=1\d+(\.\d)? KiB")])
        button(rows, "Delete").click()
        expect(rows).to_have_class("gone")
        page.mouse.move(0, 0)
        expect(rows).to_have_count(0)
        assert f"({AVX2}; batch=1; " in page.questions[-1]
        page.get_by_role("link", name="Show all").click()
        expect(page.get_by_text("Only those of")).to_be_hidden()
        search_for(page, f"{name} batch=10")
        expect(rows).to_have_count(1)
        key = rows.get_attribute("data-id")

        with cache_in(server.data) as cache, cache.store.database.write() as connection:
            connection.exec_driver_sql("UPDATE artifacts SET used_at = 1 WHERE key = ?", (key,))
        rows.get_by_role("link").click()
        expect(page.get_by_role("heading", name="Use it")).to_be_visible()
    (listed,) = ok(server.http.get("/v1/artifacts", params={"search": key}))["artifacts"]
    assert listed["used_at"].startswith("1970")  # looking at it was no use


def test_a_folders_cell_is_built_only_with_all_its_models_and_latest_follows_again(browser, server, tmp_path):
    name, folder = secrets.token_hex(4), Folder()
    with Client(server.url) as client:
        client.push(folder.saved(tmp_path / "folder"), f"{name}:1", verify="load", aliases=["latest"])
        built = client.resolve(ResolveRequest(model=f"{name}:1", target=AVX2))
        client.delete(built.models["encoder.onnx"].key)
    push(server, f"{name}:2", models.dense())
    with visit(browser, server, f"models/{name}") as page:
        cell = page.locator("tbody td").last
        expect(cell).to_have_text("Build")
        button(cell, f"Build {name}:1 for {AVX2}").click()
        expect(cell).to_have_text("loads")

        expect(page.get_by_role("rowheader")).to_have_text([f"{name}:2", f"{name}:1latest"])
        button(page, "Follow the newest").click()
        expect(page.get_by_role("rowheader")).to_have_text([f"{name}:2latest", f"{name}:1"])


def test_the_grid_holds_still_is_live_and_builds_versions_that_it_does_not_show(browser, stuck):
    name, source = f"team/{secrets.token_hex(4)}", models.dense()
    for version in range(1, 24):
        push(stuck, f"{name}:{version}", source, dims={"batch": version}, aliases=["prod"] * (version == 1))
    job = ok(stuck.http.post("/v1/resolve?wait=false", json={"model": f"{name}:23", "target": AVX2}), 202)
    ok(stuck.http.post(f"{job['url']}/cancel"))
    with visit(browser, stuck, f"models/{name}") as page:
        versions, cells = page.get_by_role("rowheader").get_by_role("link"), page.locator("tbody td")
        expect(versions).to_have_text([f"{name}:{version}" for version in (*range(23, 3, -1), 1)])
        expect(cells.first).to_have_text("cancelledBuild")
        page.get_by_label("Version of prod").select_option("5")
        (start := button(page, f"Build {name}:22 for {AVX2}")).hover()
        place = start.bounding_box()
        push(stuck, f"{name}:24", source, dims={"batch": 24})
        ok(stuck.http.post(f"{job['url']}/retry"))
        expect(page.get_by_text("Updates when the pointer leaves")).to_be_visible()
        expect(cells.first).to_have_text(re.compile("^(queued|waiting)$"))
        assert start.bounding_box() == place
        expect(page.get_by_label("Version of prod")).to_have_value("5")

        button(page, "Build the rest").click()
        settled(page)
        assert page.questions == ["Start 23 builds, of 23 versions?"]
    queued = ok(stuck.http.get("/v1/jobs", params={"search": name, "status": "queued"}))["jobs"]
    assert sorted(each["title"] for each in queued) == sorted(f"{name}:{version}" for version in range(1, 25))
    for each in queued:
        ok(stuck.http.post(f"{each['url']}/cancel"))


def test_a_token_that_can_read_nothing_can_sign_out(browser, start_server):
    server = start_server()
    secret = new_token(server.data, "metrics")
    with visit(browser, server) as page:
        page.get_by_label("Token").fill(secret)
        page.keyboard.press("Enter")
        expect(page.locator(".problem")).to_contain_text("scope")
        button(page, "Sign out").click()
        expect(page.get_by_role("heading", level=1)).to_have_text("Sign in")


def test_a_cancelled_job_says_why_it_has_no_retry(browser, stuck):
    job = stuck.submit(models.dense())
    ok(stuck.http.post(f"{job['url']}/cancel"))
    with visit(browser, stuck, f"jobs/{job['id']}") as page:
        expect(page.get_by_text("It cannot be retried. The job's files are gone")).to_be_visible()
