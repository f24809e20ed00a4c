"""The console, as a person uses it."""

import contextlib
import re
import shutil
import subprocess
import sys

import onnx
import pytest
from onnx import TensorProto, helper
from playwright.sync_api import expect

from support import models, registries, stock
from support.browser import button, copied, downloaded, drop, go, in_every_browser, is_chromium, settled, visit
from support.calibration import written
from support.folders import untarred
from support.servers import AVX2, Server, environment, epcache, epcache_json, eventually, ok

MARKUP = "<img src=x onerror=alert(1)>'\"$(touch owned)&"
FILE_NAME = "&lt;img src=x onerror=alert(1)&gt;'$(touch owned)&"  # as much of that as Windows allows
in_chromium_only = pytest.mark.browsers("chromium")
_LINES_OF_LABELS = """() => [...new Set([...document.querySelectorAll(".memory li strong")].map((label) => {
  const range = new Range();
  range.selectNodeContents(label);
  return range.getClientRects().length;
}))]"""
_CONTRASTS = """() => {
  const canvas = new OffscreenCanvas(1, 1).getContext("2d", {willReadFrequently: true});
  const luminance = (layers) => {
    for (const colour of layers) { canvas.fillStyle = colour; canvas.fillRect(0, 0, 1, 1); }
    const linear = [...canvas.getImageData(0, 0, 1, 1).data].map((each) => ((each / 255 + 0.055) / 1.055) ** 2.4);
    return 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2] + 0.05;
  };
  const behind = (each) => (each ? [...behind(each.parentElement), getComputedStyle(each).backgroundColor] : []);
  return [...document.querySelectorAll("body *")]
    .filter((element) => element.checkVisibility() && [...element.childNodes].some((node) => node.data?.trim()))
    .map((element) => [luminance(behind(element)), luminance([getComputedStyle(element).color])])
    .map((pair) => Math.max(...pair) / Math.min(...pair));
}"""


@pytest.fixture(scope="module")
def used(tmp_path_factory):
    """A server with something on every page, and markup wherever a user can put it."""
    with contextlib.closing(registries.Mock()) as registry:
        rules = [{"match": "*", "targets": [AVX2]}]
        hooks = {"inhouse": {"kind": "generic", "url": registry.url, "secret": registries.SECRET, "rules": rules}}
        with Server(tmp_path_factory.mktemp("used"), hooks=hooks) as server:
            server.answer = server.compile(source := models.with_cpu_only_operator(), name=FILE_NAME)
            server.compile(source)
            server.post(models.model([models.node(MARKUP, ["x"], ["y"])]), name="broken")
            server.registry, server.files = registry, {"model.onnx": models.dense().SerializeToString()}
            sent = registries.announce(server, "ranker", "1", server.files, aliases=["prod"])
            registries.ended(server, "failed", id=sent["id"])
            registry.offer("/minilm/3", server.files)
            registries.ended(
                server, id=registries.announce(server, "minilm", "3", server.files, aliases=["prod", "a" * 40])["id"]
            )
            yield server


def run(language, lines, folder, **variables):
    command = ["sh", "-ec", lines] if language == "curl" else [sys.executable, "-c", lines]
    return subprocess.check_output(command, cwd=folder, env=environment(**variables), text=True, stderr=subprocess.PIPE)


def failure_of(language, lines, folder):
    with pytest.raises(subprocess.CalledProcessError) as failed:
        run(language, lines, folder)
    return failed.value.stderr


@in_chromium_only
def test_with_a_token_from_a_dropped_model_to_a_running_one(browser, start_server, tmp_path):
    server = start_server(aliases={"openvino-cpu": AVX2})
    secret = epcache("token", "create", "--data-dir", server.data).stdout.strip()
    graph, weights = models.split(source := models.dense(), "data/é.bin")
    with visit(browser, server) as page:
        page.get_by_label("Token").fill("wrong")
        page.keyboard.press("Enter")
        expect(page.get_by_text("The token is not known")).to_be_visible()
        page.get_by_label("Token").fill(f" Bearer {secret} ")
        page.keyboard.press("Enter")

        drop(page, {f"{FILE_NAME}.onnx": graph, "README.md": b"notes"})
        expect(page.get_by_role("list", name="Inputs")).to_have_text(f"xfloat [batch, {models.WIDTH}]")
        button(page, "Compile").click()
        expect(page.get_by_role("alert")).to_contain_text("Add data/é.bin")
        drop(page, {"e\u0301.bin": weights})
        page.get_by_label("batch").fill("2")
        button(page, "Compile").click()
        expect(page.get_by_text("its outputs match the source's")).to_be_visible()

        written(untarred(downloaded(page, "Download", tmp_path).read_bytes()), tmp_path / "tar")
        embedded = downloaded(page, "Download as one .onnx", tmp_path)
        (tmp_path / "curl").mkdir()
        run("curl", lines := copied(page, "curl"), tmp_path / "curl", token=secret)
        results = [*tmp_path.glob("tar/*.onnx"), *tmp_path.glob("curl/*/*.onnx")]
        assert [each.name for each in results] == [f"{FILE_NAME}_ctx.onnx"] * 2
        assert "EPCACHE_TOKEN: set it" in failure_of("curl", lines, tmp_path / "curl")
        seen = stock.assert_runs_like(source, models.feed(), embedded, *results)
        assert (len(seen), secret in lines, list(tmp_path.rglob("owned"))) == (3, False, [])

        page.get_by_role("checkbox", name=re.compile(f"{AVX2} ")).uncheck()
        page.get_by_label("The number in qnn-soc-N").fill("43")
        button(page, "Compile").click()
        card = page.locator("section", has=page.get_by_role("heading", name="qnn-soc-43"))
        expect(card).to_contain_text("emulator")
        assert downloaded(card, "Download", tmp_path).name.startswith(f"{FILE_NAME}_ctx-qnn-soc-43-")
        models.saved(graph, tmp_path / "app" / f"{FILE_NAME}.onnx")
        models.saved(weights, tmp_path / "app" / "data" / "é.bin")
        lines = card.get_by_label("Python lines", exact=True).text_content() + "\nprint(session.epcache.origin)"
        assert run("Python", lines, tmp_path / "app", token=secret, cache_dir=str(tmp_path / "c")).endswith("server\n")

        card.get_by_role("link", name="See the artifact").click()
        expect(page.get_by_role("heading", name="Use it")).to_be_visible()
        expect(button(page, "Pin")).to_have_count(0)
        lines = copied(page, "Python") + "\nprint(session.get_providers()[0])"
        assert "Run the curl lines here first" in failure_of("Python", lines, tmp_path / "curl")
        run("curl", copied(page, "curl"), tmp_path / "curl", token=secret)
        assert run("Python", lines, tmp_path / "curl").endswith(f"{stock.QNN}\n")

        epcache("token", "revoke", secret, "--data-dir", server.data)
        page.get_by_role("link", name="Jobs").click()
        expect(page.get_by_text("The token was revoked")).to_be_visible()
    assert secret not in server.log.read_text()


@pytest.mark.usefixtures("slow_steps")
@in_every_browser
def test_by_keyboard_watch_cancel_and_retry(browser, used, tmp_path):
    server, source = used, models.dense(batch=None)

    def press(name, key="Enter"):
        """Tab on to a control."""
        for _ in range(60):
            label = "[...document.querySelectorAll('main :is(a,button,input):focus')].map((it) => it.labels?.[0] ?? it)"
            if page.evaluate(f"{label}[0]?.innerText ?? ''").startswith(name):
                return page.keyboard.press(key)
            page.keyboard.press("Tab")
        pytest.fail(f"The keyboard does not reach {name}")

    with visit(browser, server) as page:
        expect(page.get_by_text("Drop an ONNX model")).to_be_visible()
        with page.expect_file_chooser() as chooser:
            press("Drop an ONNX model")
        chooser.value.set_files(models.saved(source, tmp_path / "m.onnx"))
        expect(page.get_by_role("list", name="Inputs")).to_contain_text("[?, ")
        press("shape of x", "3")
        page.keyboard.type(f" x {models.WIDTH}")
        press("Compile")
        server.frozen("compile")
        expect(page.locator("[aria-current=step]")).to_have_text("compile")
        press("Cancel")
        expect(page.get_by_role("status")).to_have_text("cancelled")
        press("Retry")
        expect(page.get_by_role("status")).to_have_text("succeeded")
        press("Log")
        expect(page.get_by_label("Log")).to_contain_text("== publish")
        expect(page.get_by_role("heading", level=1)).to_be_focused()
        expect(page.get_by_role("heading", level=1)).to_have_text("m_ctx.onnx")

        # The page cannot know the source's path, so its lines open the download.
        run("curl", copied(page, "curl"), tmp_path)
        if stock.IS_INTEL:
            run("Python", copied(page, "Python"), tmp_path)
        else:
            assert "only with Intel's hardware" in failure_of("Python", copied(page, "Python"), tmp_path)
    assert ok(server.http.get("/v1/jobs"))["jobs"][0]["order"]["builds"][0]["shapes"] == {"x": [3, models.WIDTH]}


@in_every_browser
def test_the_page_reads_models_as_onnx_does_and_refuses_other_files(browser, used, tmp_path):
    outside = TensorProto(name="c", data_type=TensorProto.FLOAT, dims=[1], data_location=TensorProto.EXTERNAL)
    outside.external_data.add(key="location", value="inner.bin")
    branch = helper.make_graph([models.node("Constant", [], ["c"], value=outside)], "b", [], [models.value("c")])
    inputs = [models.value(MARKUP, [MARKUP, -1, 0], TensorProto.BFLOAT16), models.value("any", None), models.value("w")]
    nodes = [models.node("If", ["any"], ["y"], then_branch=branch, else_branch=branch)]
    awkward = models.model(nodes, [models.weight("w")], inputs).SerializeToString()
    with visit(browser, used) as page:
        drop(page, {"m.onnx": awkward})
        listed = page.get_by_role("list", name="Inputs").get_by_role("listitem")
        expect(listed).to_have_text([f"{MARKUP}bfloat16 [{MARKUP}, ?, 0]", "anyfloat"])
        expect(page.get_by_role("list", name="Files")).to_contain_text("inner.binmissing")
        page.locator(".drop input").set_input_files(shutil.copy(models.minilm(), tmp_path))
        expect(listed.locator("code")).to_have_text([each.name for each in onnx.load(models.minilm()).graph.input])
        for files, cause in (
            ({"cut.onnx": awkward[:-900]}, "cut.onnx is cut short"),
            (
                {"lfs.onnx": b"version https://git-lfs.github.com/spec/v1\n"},
                "Git LFS pointer. Fetch the file itself with git",
            ),
            ({"empty.onnx": b""}, "empty.onnx is empty"),
            ({"page.onnx": b"\n<!doctype html><title>Sign in</title>"}, "page.onnx is a web page"),
            ({"torch.onnx": models.zipped({"data.pkl": b"x"})}, "such as PyTorch saves"),
            ({"notes.onnx": b"Notes on the model"}, "notes.onnx is not an ONNX model"),
            ({"m.tar.gz": models.tar({"m.onnx": awkward}, "w:gz")}, "Unpack m.tar.gz"),
            ({"cut.zip": models.zipped({"m.onnx": awkward})[:-30]}, "cut.zip is damaged"),
        ):
            drop(page, used.files)
            expect(button(page, "Compile")).to_be_visible()
            drop(page, files)
            expect(page.get_by_role("alert")).to_contain_text(cause)
            expect(button(page, "Compile")).to_be_hidden()


@in_every_browser
def test_an_artifacts_pictures(browser, used, tmp_path):
    report, embedded = used.answer["report"], f"{used.answer['manifest']}/embedded/m.onnx"
    with visit(browser, used, f"artifacts/{used.answer['key']}") as page:
        expect(page.get_by_role("heading", level=1)).to_have_text(f"{FILE_NAME}.onnx")
        expect(page.get_by_text("Compiled: 66.7% of the arithmetic.", exact=True)).to_be_visible()
        expect(page.locator(".flow .box")).to_have_text(
            [
                "Inputsx",
                "Partition 1MatMulfrom x",
                re.compile(r"^CPU part 1ai.onnx.ml.LinearRegressor\S+ from Partition 1$"),
                "Partition 2MatMulfrom CPU part 1",
                "Outputsyfrom Partition 2",
            ]
        )
        latency = "One inference is" if report["latency"] else report["no_latency"]
        expect(page.locator("section", has_text="Latency")).to_contain_text(latency)
        names = list(dict.fromkeys(phase["name"] for phase in report["phases"]))
        expect(page.get_by_role("list", name="Steps").locator("strong")).to_contain_text(names)
        heights = page.locator("polygon").evaluate_all("all => all.map((each) => each.getBBox().height)")
        peaks = [max(each["peak_heap_bytes"] for each in report["phases"] if each["name"] == name) for name in names]
        assert [each / max(heights) for each in heights] == pytest.approx([p / max(peaks) for p in peaks], abs=0.02)
        without, loaded = (
            page.locator(".bars").first.locator("div").evaluate_all("all => all.map((each) => each.offsetWidth)")
        )
        startup = report["startup"]
        ratio = startup["with_artifact_seconds"] / startup["without_artifact_seconds"]
        assert loaded / without == pytest.approx(ratio, rel=0.1, abs=0.02)
        assert downloaded(page, "Download as one .onnx", tmp_path).read_bytes() == used.http.get(embedded).content
        expect(page.locator(".proof")).to_contain_text("Proven by the " + report["proof"]["by"])


@in_every_browser
def test_every_page_fits_a_phone_and_can_be_read(browser, used):
    scheme = "dark" if is_chromium(browser) else "light"
    (failed,) = ok(used.http.get("/v1/jobs?search=broken"))["jobs"]
    pages = {"": "Compile", f"artifacts/{used.answer['key']}": FILE_NAME, f"jobs/{failed['id']}": "broken"}
    pages |= {"models/minilm": "minilm"}
    pages |= {
        name.lower(): name for name in ("Artifacts", "Bundles", "Jobs", "Models", "Fleet", "Workers", "Deliveries")
    }
    with visit(browser, used, color_scheme=scheme, viewport={"width": 340, "height": 700}) as page:
        drop(page, used.files)
        expect(button(page, "Compile")).to_be_visible()
        for where, title in pages.items():
            page.goto(f"{used.url}/#/{where}")
            expect(page.get_by_role("heading", level=1)).to_contain_text(title)
            assert page.evaluate("document.documentElement.scrollWidth") <= 340, where
            assert min(page.evaluate(_CONTRASTS)) >= 4.5, where
            assert page.locator("main img").count() == 0
            assert page.evaluate(_LINES_OF_LABELS) in ([], [1]), where
        red = int(re.findall(r"\d+", page.evaluate("getComputedStyle(document.body).backgroundColor"))[0])
        assert (red < 128) == (scheme == "dark")


@in_chromium_only
def test_browse_search_pin_delete_and_retry(browser, used):
    with visit(browser, used) as page:
        rows, search = page.locator("tbody tr"), page.get_by_role("searchbox")
        overview = ok(used.http.get("/v1/overview"))
        rate = round(100 * overview["hits"] / (overview["hits"] + overview["misses"]))
        expect(page.locator(".tiles strong").first).to_have_text(f"{rate}%")

        go(page, "Jobs")
        search.fill("FAILED broken")
        expect(rows).to_have_count(1)
        expect(button(rows, "Retry")).to_have_count(0)
        rows.get_by_role("link").click()
        expect(page.get_by_label("Log")).to_contain_text("no operator '<img'")

        go(page, "Deliveries")
        search.fill("ranker")
        expect(rows).to_have_count(1)
        used.registry.offer("/ranker/1", used.files)
        button(rows, "Retry").click()
        expect(rows).to_contain_text("succeeded")
        rows.get_by_role("link", name="ranker:1").click()
        button(page, "Delete prod").click()
        expect(button(page, "Delete prod")).to_have_count(0)
        go(page, "Models")
        search.fill("ranker")
        expect(rows).to_have_count(1)
        button(page, "Delete").click()
        page.mouse.move(0, 0)
        expect(page.get_by_text("Nothing matches")).to_be_visible()

        search.fill("")
        page.get_by_role("link", name="minilm:3").click()
        button(page, "Pin").click()
        expect(rows).to_contain_text("pinned")
        listed = epcache_json("artifact", "list", "--server", used.url)["artifacts"]
        assert [each["title"] for each in listed if each["pinned"]] == ["minilm:3"]
        button(page, "Unpin").click()
        button(page, "Delete").click()
        settled(page)
        page.mouse.move(0, 0)
        expect(rows).to_have_count(0)
        assert ok(used.http.get("/v1/overview"))["artifacts"] == overview["artifacts"] - 1

        go(page, "Workers")
        expect(rows).to_contain_text([AVX2])


@pytest.mark.usefixtures("slow_steps")
def test_a_hooks_job_is_retried_through_its_delivery(browser, used):
    name, files = f"again-{browser.browser_type.name}", {"model.onnx": models.dense().SerializeToString()}
    used.registry.offer(f"/{name}/1", files)
    sent = registries.announce(used, name, "1", files)
    (job,) = eventually(lambda: ok(used.http.get(f"/v1/jobs?search={name}"))["jobs"], "the job is there")
    ok(used.http.post(f"{job['url']}/cancel"))
    registries.ended(used, "failed", id=sent["id"])
    with visit(browser, used, f"jobs/{job['id']}") as page:
        button(page, "Retry").click()
        expect(page.get_by_role("table", name="Deliveries").locator(".badge")).to_have_text(["succeeded"])
    assert [each["title"] for each in ok(used.http.get(f"/v1/jobs?search={name}"))["jobs"]] == [f"{name}:1"] * 2


@in_every_browser
def test_an_upload_is_not_lost_or_replaced_in_silence(browser, used):
    would_ask = "!dispatchEvent(new Event('beforeunload', {cancelable: true}))"
    with visit(browser, used) as page:
        page.route("**/v1/uploads", lambda _: None)  # never answered
        drop(page, {"new.onnx": models.dense().SerializeToString()})
        button(page, "Compile").click()
        expect(button(page, "Stop")).to_be_visible()
        assert page.evaluate(would_ask)
        page.locator(".drop input").set_input_files(models.minilm())
        expect(page.get_by_role("alert")).to_contain_text("An upload is under way")
        button(page, "Stop").click()
        expect(page.get_by_role("alert")).to_contain_text("The upload was stopped")
        assert not page.evaluate(would_ask)


def test_a_page_that_was_opened_while_the_server_was_down_comes_back(browser, used):
    with visit(browser, used) as page:
        go(page, "Artifacts")
        page.context.set_offline(True)
        page.get_by_role("link", name="Jobs").click()
        expect(page.get_by_role("main")).to_contain_text("The server cannot be reached")
        page.context.set_offline(False)
        expect(page.get_by_role("heading", level=1)).to_have_text("Jobs")


def test_a_card_names_its_model(browser, used):
    with visit(browser, used) as page:
        drop(page, {"unknown.onnx": models.model([models.node("Unknown", ["x"], ["y"])]).SerializeToString()})
        button(page, "Compile").click()
        expect(page.locator("section", has=page.locator(".problem"))).to_contain_text("unknown.onnx")


@in_every_browser
def test_back_does_not_lead_to_an_artifact_that_was_just_deleted(browser, used):
    key = used.compile(models.dense(batch=7), verify="load")["key"]
    with visit(browser, used, "jobs") as page:
        page.goto(f"{used.url}/#/artifacts/{key}")
        button(page, "Delete").click()
        expect(page.get_by_role("heading", level=1)).to_have_text("Artifacts")
        page.go_back()
        expect(page.get_by_role("heading", level=1)).to_have_text("Jobs")
