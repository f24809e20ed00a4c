"""The fleet's page, and an alias that its machines hold back."""

import secrets

from playwright.sync_api import expect

from support import models
from support.agents import new_token
from support.browser import button, visit
from support.fleets import build, laptop, push, report
from support.servers import ok


def test_machines_are_shown_as_text_and_hold_an_alias_back(browser, start_server):
    server, name = start_server(open=True), secrets.token_hex(4)
    http, token = server.http, new_token(server.data, "device")
    for number, aliases in ((1, ["prod"]), (2, [])):
        ok(push(http, f"{name}:{number}", models.dense(), aliases=aliases))
    machine = laptop(http, result := build(http, f"{name}:1"))
    report(http, token, "1" * 32, f"{name}:prod", machine, result, self_test="passed")
    report(
        http,
        token,
        "2" * 32,
        f"{name}:prod",
        machine | {"platform": "<b>x</b>", "devices": []},
        origin="cpu",
        problem="no_fit",
    )
    with visit(browser, server, f"models/{name}") as page:
        page.get_by_label("Version of prod").select_option("2")
        button(page, "Move prod").click()
        expect(page.get_by_text("is version 2")).to_have_count(2)
        assert ok(http.get(f"/v1/aliases/{name}:prod"))["moves"][0]["forced"]
        page.get_by_role("link", name="Fleet").click()
        expect(page.get_by_role("table", name="Machines")).to_contain_text("<b>x</b>")
        bars = {
            title: page.get_by_role("list", name=title).get_by_role("listitem") for title in ("Hardware", "Fallbacks")
        }
        assert sorted(bars["Fallbacks"].all_text_contents()) == ["an artifact1", "source, on the CPU: no_fit1"]
        expect(bars["Hardware"]).to_have_count(2)
        expect(page.get_by_role("list", name="Versions")).to_contain_text(f"{name}:1")
        gaps = page.get_by_role("table", name="Without an artifact").locator("tbody tr")
        expect(gaps).to_have_count(2)
        button(page, f"Build {name}:2").click()
        expect(gaps).to_have_count(1)
        page.goto(f"{server.url}/#/artifacts/{result['key']}")
        expect(page.get_by_text("passed on 1 real device, failed on 0")).to_be_visible()
