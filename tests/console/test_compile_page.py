"""The ways off the straight path on the page that compiles."""

import io
import os
import random
import re
import zipfile

from playwright.sync_api import expect

from support import models
from support.browser import button, downloaded, drop, drop_folder, is_chromium, settled, visit
from support.folders import Folder, untarred
from support.servers import AVX2, ok, sha256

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


def test_the_page_hashes_as_sha256_does(browser, stuck):
    rng = random.Random(1)
    sizes = [[0], [55], [56], [63], [64], [119], [120], *([rng.randrange(200) for _ in range(4)] for _ in range(20))]
    pieces = [[rng.randbytes(size) for size in each] for each in sizes]
    with visit(browser, stuck) as page:
        found = page.evaluate(_HASH, [[list(piece) for piece in each] for each in pieces])
    assert found == [sha256(b"".join(each)) for each in pieces]


def test_weights_that_were_overwritten_are_never_taken_for_the_old_ones(browser, stuck, tmp_path):
    (graph, weights), (_, new) = models.split(models.dense()), models.split(models.dense())
    files = [models.saved(graph, tmp_path / "m.onnx"), models.saved(weights, tmp_path / "weights.bin")]
    os.utime(files[1], (1, 1))
    with visit(browser, stuck) as page:
        page.locator("[multiple]").set_input_files(files)
        assert compile_and_queue(page, stuck)[0]["files"] == {"weights.bin": sha256(weights)}
        files[1].write_bytes(new)
        button(page, "Compile").click()
        expect(page.get_by_role("alert")).to_contain_text("weights.bin has changed or gone since you chose it")
        uploads = stuck.log.read_text().count("POST /v1/uploads")
        page.locator("[multiple]").set_input_files(files[1])
        expect(page.get_by_role("alert")).to_be_empty()
        settled(page)
        assert compile_and_queue(page, stuck)[0]["files"] == {"weights.bin": sha256(new)}
        assert stuck.log.read_text().count("POST /v1/uploads") == uploads + 1  # the server had the graph

        os.utime(
            archive := models.saved(models.zipped({"z.onnx": graph, "weights.bin": weights}), tmp_path / "z.zip"),
            (1, 1),
        )
        page.locator("[multiple]").set_input_files(archive)
        expect(page.get_by_role("list", name="Files")).to_contain_text("z.onnx")
        settled(page)
        archive.write_bytes(models.zipped({"z.onnx": graph, "weights.bin": new}))
        button(page, "Compile").click()
        expect(page.get_by_role("alert")).to_contain_text("The zip has changed")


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
