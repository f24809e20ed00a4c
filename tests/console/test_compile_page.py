"""The ways off the straight path on the page that compiles."""

import io
import json
import os
import random
import re
import secrets
import subprocess
import sys
import zipfile

from playwright.sync_api import expect

from support import models
from support.browser import button, downloaded, drop, drop_folder, go, in_every_browser, is_chromium, settled, visit
from support.disproofs import disprove
from support.folders import Folder, untarred
from support.servers import AVX2, environment, ok, sha256

_HASH = """async (pieces) => {
  const {Sha256} = await import("./console/sha256.js");
  return pieces.map((each) => {
    const hash = new Sha256();
    for (const piece of each) hash.update(Uint8Array.from(piece));
    return hash.finish();
  });
}"""


def queued(server):
    return [job["order"]["builds"] for job in ok(server.http.get("/v1/jobs?status=queued"))["jobs"]]


def compile_and_queue(page, server):
    """Returns the builds of the job."""
    before = len(queued(server))
    button(page, "Compile").dblclick()
    settled(page)
    expect(page.get_by_role("status").first).to_have_text(re.compile("queued|waiting"))
    assert len(queued(server)) == before + 1
    return queued(server)[0]


def only_target(page, name):
    for box in page.get_by_role("group", name="Targets").get_by_role("checkbox").all():
        box.set_checked(box.get_attribute("name") == f"target {name}")


@in_every_browser
def test_the_page_hashes_as_sha256_does(browser, stuck):
    rng = random.Random(1)
    sizes = [[0], [55], [56], [63], [64], [119], [120], *([rng.randrange(200) for _ in range(4)] for _ in range(20))]
    pieces = [[rng.randbytes(size) for size in each] for each in sizes]
    with visit(browser, stuck) as page:
        found = page.evaluate(_HASH, [[list(piece) for piece in each] for each in pieces])
    assert found == [sha256(b"".join(each)) for each in pieces]


@in_every_browser
def test_weights_that_were_overwritten_are_never_taken_for_the_old_ones(browser, stuck, tmp_path):
    (graph, weights), (_, new) = models.split(models.dense()), models.split(models.dense())
    files = [models.saved(graph, tmp_path / "m.onnx"), models.saved(weights, tmp_path / "weights.bin")]
    os.utime(files[1], (1, 1))
    with visit(browser, stuck) as page:
        page.locator(".drop input").set_input_files(files)
        assert compile_and_queue(page, stuck)[0]["files"] == {"weights.bin": sha256(weights)}
        files[1].write_bytes(new)
        button(page, "Compile").click()
        expect(page.get_by_role("alert")).to_contain_text("weights.bin has changed or gone since you chose it")
        uploads = stuck.log.read_text().count("POST /v1/uploads")
        page.locator(".drop input").set_input_files(files[1])
        expect(page.get_by_role("alert")).to_be_empty()
        settled(page)
        assert compile_and_queue(page, stuck)[0]["files"] == {"weights.bin": sha256(new)}
        assert stuck.log.read_text().count("POST /v1/uploads") == uploads + 1  # the server had the graph

        os.utime(
            archive := models.saved(models.zipped({"z.onnx": graph, "weights.bin": weights}), tmp_path / "z.zip"),
            (1, 1),
        )
        page.locator(".drop input").set_input_files(archive)
        expect(page.get_by_role("list", name="Files")).to_contain_text("z.onnx")
        settled(page)
        archive.write_bytes(models.zipped({"z.onnx": graph, "weights.bin": new}))
        button(page, "Compile").click()
        expect(page.get_by_role("alert")).to_contain_text("The zip has changed")


@in_every_browser
def test_the_form_asks_for_sizes_and_comes_back_after_a_reload_with_its_job(browser, stuck):
    source = {"m.onnx": models.dense().SerializeToString()}
    with visit(browser, stuck) as page:
        drop(page, source)
        expect(button(page, "Compile")).to_be_visible()
        only_target(page, "qnn-htp-v73")
        button(page, "Compile").click()
        expect(page.get_by_label("batch")).to_be_focused()
        assert "Give the size of batch" in page.get_by_label("batch").evaluate("field => field.validationMessage")
        page.keyboard.type("3")
        page.get_by_text("More options").click()
        page.get_by_label("Precision").select_option("bf16")
        page.get_by_text("More options").click()
        button(page, "Compile").click()
        expect(page.get_by_label("Precision")).to_be_focused()
        page.get_by_label("Precision").select_option("")
        for label, text in (("Tolerance", "0.5"), ("Memory budget", "1 GiB"), ("Provider options", "vtcm_mb = 2")):
            page.get_by_label(label).fill(text)
        (build,) = compile_and_queue(page, stuck)
        chosen = [build[name] for name in ("target", "dims", "tolerance", "memory_budget", "options")]
        assert chosen == ["qnn-htp-v73", {"batch": 3}, 0.5, 1 << 30, {"vtcm_mb": "2"}]

        button(page, "Cancel").dblclick()
        expect(page.get_by_role("status")).to_have_text("cancelled")
        button(page, "Retry").dblclick()
        expect(page.get_by_role("status")).to_have_text("queued")
        assert page.evaluate("Boolean(document.activeElement.closest('section'))")

        page.reload()
        expect(page.get_by_role("status")).to_have_text("queued")
        expect(page.get_by_label("Tolerance")).to_have_value("0.5")
        button(page, "Compile").click()
        expect(page.get_by_role("alert")).to_contain_text("Choose m.onnx again")
        drop(page, source)
        page.get_by_label("batch").press("Control+a")
        page.keyboard.type("4")
        assert compile_and_queue(page, stuck) == [build | {"dims": {"batch": 4}}]


def test_samples_can_be_replaced_and_removed_and_many_missing_files_take_one_line(browser, stuck):
    many = models.dense(102, width=2)
    for number, tensor in enumerate(many.graph.initializer):
        tensor.external_data.add(key="location", value=f"model.layers.{number}.mlp.weight")
    right = models.npz(**models.feed())
    with visit(browser, stuck) as page:
        files = page.get_by_role("list", name="Files")
        drop(page, {"many.onnx": many.SerializeToString()})
        button(page, "Compile").click()
        expect(page.get_by_role("alert")).to_contain_text("needs 102 more files")
        assert len(page.get_by_role("alert").inner_text() + files.inner_text()) < 400

        drop(page, {"m.onnx": models.dense().SerializeToString(), "wrong.npz": models.npz(z=[1])})
        expect(files).to_contain_text("wrong.npz")
        drop(page, {"notes.txt": b"notes"})
        expect(page.get_by_role("alert")).to_contain_text("Not taken: notes.txt")
        drop(page, {"Right.NPZ": right})
        expect(files).not_to_contain_text("wrong.npz")
        assert compile_and_queue(page, stuck)[0]["samples"] == {"Right.npz": sha256(right)}
        button(page, "Remove Right.npz").click()
        assert compile_and_queue(page, stuck)[0]["samples"] == {}


@in_every_browser
def test_a_zip_or_a_folder_takes_the_place_of_the_model_before(browser, stuck, tmp_path, monkeypatch):
    graph, weights = models.split(models.dense(), "data/é.bin")
    inside = {"export/onnx/m.onnx": graph, "export/onnx/data/é.bin": weights, "export/README.md": b"notes"}
    inside["__MACOSX/export/onnx/._m.onnx"] = b"junk"
    with monkeypatch.context() as patch:
        patch.setattr(zipfile, "ZIP64_LIMIT", 100)
        wide = models.zipped(inside)
    with zipfile.ZipFile(stored := io.BytesIO(), "w") as archive:
        archive.writestr("m.onnx", models.dense().SerializeToString())
    flipped = bytearray(stored.getvalue())
    flipped[2000] ^= 1
    for path, content in inside.items():
        models.saved(content, tmp_path / "top" / path)

    with visit(browser, stuck) as page:
        ways = [
            lambda: drop(page, {"export.zip": models.zipped(inside)}),
            lambda: drop(page, {"wide.ZIP": wide}),
            lambda: drop_folder(page, tmp_path / "top"),
        ]
        if is_chromium(browser):  # Playwright cannot hand Firefox a folder
            ways.append(lambda: page.get_by_label("Choose a folder").set_input_files(tmp_path / "top"))
        for batch, way in enumerate(ways, 1):
            drop(page, {"earlier.onnx": stored.getvalue()[36:].partition(b"PK\x01\x02")[0]})
            expect(page.get_by_role("list", name="Files")).to_contain_text("earlier.onnx")
            way()
            expect(page.get_by_role("list", name="Files")).to_contain_text("README.mdnot needed")
            page.get_by_label("batch").fill(str(batch))
            (build,) = compile_and_queue(page, stuck)
            assert (build["model"], build["files"]) == (sha256(graph), {"data/é.bin": sha256(weights)})
        drop(page, {"flipped.zip": bytes(flipped)})
        expect(page.get_by_role("alert")).to_contain_text("flipped.zip is damaged")


def test_a_folder_of_models_becomes_a_bundle_and_is_not_uploaded_twice(browser, server, tmp_path):
    folder = Folder()
    with visit(browser, server) as page:
        drop_folder(page, folder.saved(tmp_path / "speech"))
        expect(page.get_by_role("list", name="Files")).to_contain_text("speech2 models")
        only_target(page, AVX2)
        page.get_by_label("Prove").select_option("load")
        page.get_by_label("beams").fill("2")
        button(page, "Compile").click()
        expect(page.get_by_role("list", name="Models").get_by_role("link")).to_have_text(list(folder.sources))
        saved = untarred(downloaded(page, "Download", tmp_path).read_bytes())
        assert {path: saved[path] for path in folder.plain} == folder.plain
        assert all(b"EPContext" in saved[path] for path in folder.sources)

        uploads = server.log.read_text().count("POST /v1/uploads")
        button(page, "Compile").click()
        expect(page.get_by_role("status")).to_have_text(["cached", "succeeded"])
        assert server.log.read_text().count("POST /v1/uploads") == uploads


def test_an_error_leads_to_its_remedy_and_offers_no_retry(browser, server):
    with visit(browser, server) as page:
        drop(page, {"m.onnx": models.dense().SerializeToString()})
        page.get_by_text("More options").click()
        page.get_by_label("Memory budget").fill("1MiB")
        button(page, "Compile").click()
        button(page, "Set the memory budget").click()
        expect(page.get_by_label("Memory budget")).to_be_focused()
        page.get_by_label("Memory budget").fill("")
        page.get_by_label("Tolerance").fill("0")
        page.get_by_text("More options").click()
        button(page, "Compile").click()
        button(page, "Set the tolerance").click()
        expect(page.get_by_label("Tolerance")).to_be_focused()
        expect(button(page, "Keep nodes on the CPU")).to_be_visible()
        expect(button(page, "Retry")).to_have_count(0)
        page.keyboard.press("Control+a")
        page.keyboard.type("0.01")
        page.keyboard.press("Enter")
        expect(page.get_by_role("status")).to_have_text([re.compile("cached|succeeded"), "failed"])


def test_a_folders_files_can_be_swapped_and_removed_and_links_are_explained(browser, stuck, tmp_path):
    folder, new = Folder(), models.dense().SerializeToString()
    pointer = b"version https://git-lfs.github.com/spec/v1\n"
    root = folder.saved(tmp_path / "speech")
    for path in ("big.onnx", "vocabulary.bin"):
        (root / path).write_bytes(pointer)
    (snapshot := tmp_path / "snapshot").mkdir()
    (snapshot / "model.onnx").symlink_to(root / "encoder.onnx")
    with visit(browser, stuck) as page:
        files = page.get_by_role("list", name="Files")
        drop_folder(page, snapshot)
        expect(page.get_by_role("alert")).to_contain_text("has only links. Copy it with cp -rL")
        drop_folder(page, root)
        expect(page.get_by_text("Is a file missing? A browser leaves the links out")).to_be_visible()
        expect(files.get_by_text("Git LFS pointer")).to_have_count(2)
        button(page, "Compile").click()
        expect(page.get_by_role("alert")).to_contain_text("big.onnx is only a Git LFS pointer")
        button(page, "Remove big.onnx").click()
        drop(page, {"vocabulary.bin": b"words", "encoder.onnx": new})
        expect(files).not_to_contain_text("Git LFS")
        assert page.questions[-1].startswith("Put it in the place of encoder.onnx in speech?")
        builds = compile_and_queue(page, stuck)
        assert [each["model"] for each in builds] == [sha256(new), sha256(folder.files["onnx/decoder.onnx"])]
        button(page, "Start over").click()
        expect(button(page, "Compile")).to_be_hidden()


def test_loose_models_get_a_shape_each_a_retry_that_gives_a_bundle_and_lines_that_run(browser, server, tmp_path):
    name = secrets.token_hex(4)
    sources = {f"{name}.onnx": models.dense(batch=None), "narrow.onnx": models.dense(width=32, batch=None)}
    paths = [models.saved(source, tmp_path / "app" / path) for path, source in sources.items()]
    with visit(browser, server) as page:
        page.locator(".drop input").set_input_files(paths)
        page.get_by_label(f"shape of x in {name}.onnx").fill(f"2x{models.WIDTH}")
        page.get_by_label("shape of x in narrow.onnx").fill("3x32")
        only_target(page, "qnn-htp-v73")
        page.get_by_label("Prove").select_option("load")
        with page.expect_response(lambda reply: "/v1/bundles" in reply.url and reply.status == 202):
            button(page, "Compile").click()
        job = ok(server.http.get("/v1/jobs", params={"search": name}))["jobs"][0]
        ok(server.http.post(f"{job['url']}/cancel"))
        button(page, "Retry").click()
        expect(page.get_by_role("list", name="Models").get_by_role("link")).to_have_text(sorted(sources))
        lines = page.get_by_label("Python lines", exact=True).text_content()
        variables = environment(cache_dir=str(tmp_path / "cache"))
        printed = subprocess.check_output([sys.executable, "-c", lines], cwd=tmp_path / "app", env=variables, text=True)
        assert "server" in printed

        page.get_by_role("link", name="Log").click()
        expect(page.get_by_role("heading", name="Log")).to_be_visible()
        page.get_by_role("link", name="See the bundle").click()
        expect(page.get_by_role("heading", level=1)).to_contain_text(name)
        assert re.fullmatch(rf".*{name}.*-qnn-htp-v73-\w{{8}}\.tar", downloaded(page, "Download", tmp_path).name)
        button(page, "Pin").click()
        go(page, "Bundles")
        row = page.get_by_role("row").filter(has_text=name)
        button(row, "Unpin").click()
        expect(row).not_to_contain_text("pinned")
        row.get_by_role("link").click()
        page.get_by_role("list", name="Models").get_by_role("link", name="narrow.onnx").click()
        expect(page.get_by_role("heading", level=1)).to_have_text("narrow.onnx")
        button(page, "Delete").click()
        expect(page.get_by_role("heading", level=1)).to_have_text("Artifacts")
        assert re.search(f"also deletes 1 bundle: .*{name}", page.questions[-1])
        go(page, "Compile")
        expect(page.get_by_text("no longer on the server")).to_be_visible()


def test_cards_keep_their_order_over_a_reload_and_follow_their_artifacts(browser, server, tmp_path):
    (graph, first), (_, second) = models.split(models.dense()), models.split(models.dense())
    with visit(browser, server) as page:
        cards = page.locator("section", has=page.locator("time"))
        for number, weights in enumerate((first, second, first), 1):
            drop(page, {"m.onnx": graph, "weights.bin": weights})
            only_target(page, AVX2)
            page.get_by_label("Prove").select_option("load")
            button(page, "Compile").click()
            expect(button(page, "Download")).to_have_count(number)
        page.reload()
        expect(page.get_by_role("status")).to_have_text(["cached", "succeeded", "succeeded"])
        links = cards.get_by_role("link", name="See the artifact")
        expect(links).to_have_count(3)
        top, middle, bottom = (each.get_attribute("href").rpartition("/")[2] for each in links.all())
        assert top == bottom != middle
        expect(cards.first).to_contain_text(top[:12])
        assert downloaded(cards.first, "Download", tmp_path).name == f"m_ctx-{AVX2}-{top[:8]}.tar"

        disprove(server.data, {"key": top})
        server.http.delete(f"/v1/artifacts/{middle}").raise_for_status()
        expect(cards).to_contain_text(["shown to be wrong", "no longer on the server", "shown to be wrong"])
        expect(button(page, "Download")).to_have_count(0)
        cards.first.get_by_role("link", name=top[:12]).click()
        button(page, "Reinstate").click()
        expect(page.get_by_role("list", name="Reinstatements")).to_be_visible()
        expect(button(page, "Download")).to_be_visible()


def test_the_form_sends_ranges_buckets_calibration_and_a_chats_options(browser, stuck, tmp_path):
    inputs = models.npz(**models.feed())
    with visit(browser, stuck) as page:
        drop(page, {"m.onnx": models.dense().SerializeToString()})
        only_target(page, "qnn-htp-v73")
        page.get_by_label("batch").fill("2, 4")
        expect(page.get_by_text("batch has a graph for each of 2 and 4")).to_be_visible()
        page.get_by_text("More options").click()
        page.get_by_label("Ranges").fill("x = -1:2.5")
        page.get_by_label("Quantise").select_option("w8a8")
        page.get_by_label("Largest error").fill("0.1")
        button(page, "Compile").click()
        expect(page.get_by_role("alert")).to_contain_text("Quantising needs real inputs")
        data = models.saved(inputs, tmp_path / "real.npz")
        page.get_by_label("Choose calibration data").set_input_files(data)
        expect(page.get_by_text("1 file of real inputs")).to_be_visible()
        builds = compile_and_queue(page, stuck)
        assert [(each["ranges"], each["quantize"], each["max_error"]) for each in builds] == [
            ({"x": [-1, 2.5]}, "w8a8", 0.1)
        ] * 2
        assert stuck.http.head(f"/v1/uploads/{sha256(inputs)}").status_code == 200

        config = {"model": {"type": "llama", "context_length": 256, "decoder": {"filename": "model.onnx"}}}
        drop(page, {"model.onnx": models.dense().SerializeToString(), "genai_config.json": json.dumps(config).encode()})
        expect(page.get_by_role("list", name="Files")).to_contain_text("a chat model")
        only_target(page, "qnn-htp-v73")
        page.get_by_label("Prompt window").fill("16")
        assert [each["prompt_window"] for each in compile_and_queue(page, stuck)] == [16, 16]
