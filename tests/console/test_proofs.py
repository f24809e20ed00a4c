"""What the console shows of repairs, of a proof's reach, and of an artifact that cannot be trusted."""

import re

from playwright.sync_api import expect

from epcache.store.namespace import tasks
from epcache_client.protocol.reports import (
    AgentIdentity,
    Conversation,
    DeviceRun,
    Exchange,
    Latency,
    ProofCase,
    Quantisation,
    Repair,
)
from support import models
from support.agents import new_token
from support.browser import button, drop, go, visit
from support.catalogs import QNN, announcement
from support.disproofs import DETAIL, cache_in, disproof_of, disprove
from support.servers import ok

PHONE = {"viewport": {"width": 340, "height": 700}}
_ARROWS = """() => {
  const boxes = [...document.querySelectorAll(".flow .box")];
  const nameAt = (y) => boxes.find((box) => Math.abs(y - (({top, bottom}) => Math.min(Math.max(y, top), bottom))(
    box.getBoundingClientRect())) < 2)?.firstChild.textContent;
  const ends = ({top, bottom}) => [nameAt(top), nameAt(bottom)];
  return [...document.querySelectorAll(".flow .arrow")].map((arrow) => ends(arrow.getBoundingClientRect()));
}"""


def test_repairs_and_what_a_proof_tried(browser, server):
    key, long_name = server.compile(models.dense())["key"], "past_key_values.*.decoder.key" * 3
    with cache_in(server.data) as cache:
        manifest = cache.manifest(key)
        report, steps = manifest.report, ("prepare", "screen", "compile", "prove", "search", "compile", "prove")
        report.phases = [report.phases[0].model_copy(update={"name": name}) for name in steps]
        report.repairs = [
            Repair(node="<b>soft</b>", output="s", operator="Softmax", error="NaN", action="kept_on_cpu"),
            Repair(node="mod", output="m", operator="Mod", error="wrong sign", action="rewritten"),
        ]
        report.proof.cases = [ProofCase(description="a decoding step", inputs={long_name: "float [1, 3] in -1..1"})]
        report.proof.node_kinds, report.proof.left_out = 12, ["the else branch: no time"]
        times = {"artifact_seconds": 0.002, "cpu_provider_seconds": 0.005, "runs": 9, "cpu_prepacked": True}
        report.latency = Latency(**times, by="provider", case=report.proof.cases[0], machine="a laptop")
        cache.artifacts.amend(manifest)

    with visit(browser, server, f"artifacts/{key}", **PHONE) as page:
        expect(page.locator("section", has_text="Latency")).to_contain_text("2.5 times as fast. Medians of 9 runs")
        expect(page.get_by_role("list", name="Repairs", exact=True).get_by_role("listitem")).to_have_text(
            ["<b>soft</b> (Softmax) was kept on the CPU: NaN", "mod (Mod) was rewritten: wrong sign"]
        )
        expect(page.get_by_role("list", name="Left out")).to_have_text("the else branch: no time")
        expect(page.locator(".proof")).to_contain_text("12 kinds of node")
        page.get_by_text("a decoding step", exact=True).click()
        expect(page.get_by_text("float [1, 3] in -1..1")).to_be_visible()
        columns = page.get_by_role("list", name="Steps").locator("strong")
        expect(columns).to_have_text(["prepare", "screen", "compile \xd72", "prove \xd72", "search"])
        assert page.evaluate("document.documentElement.scrollWidth") <= 340


def test_what_quantising_cost_and_how_a_chat_went(browser, server):
    key = server.compile(models.dense(), verify="load")["key"]
    raised = {"node": "<i>norm</i>", "operator": "LayerNormalization", "kind": "weights", "to": "16", "reason": "harm"}
    cost = {"scheme": "w8a16", "max_error": 0.05, "error": 0.012, "cosine": 0.99999, "top_agreement": 0.75}
    cost |= {"calibration_inputs": 24, "held_out_inputs": 8, "compiled_inputs": 3, "judged": ["y"], "cpu": []}
    cost |= {"float_bytes": 4 << 20, "quantised_bytes": 1 << 20, "on_cpu": {}, "compiled": {}, "float_operators": {}}
    cost |= {"activation_bits": {"16": 1}, "weight_bits": {"8": 0.9, "16": 0.1}, "raised": [raised], "raised_count": 1}
    prompt = Exchange(description="a prompt", tokens=19, error=0.001, same_token=True)
    step = Exchange(description="a step", tokens=1, error=0.002, same_token=False)
    with cache_in(server.data) as cache:
        manifest = cache.manifest(key)
        manifest.report.quantisation = Quantisation.model_validate(cost)
        chat = Conversation(on_cpu=[prompt, step], compiled=[prompt], stopped="time ran out", tolerance=0.03)
        manifest.report.conversation = chat
        cache.artifacts.amend(manifest)

    with visit(browser, server, f"artifacts/{key}", **PHONE) as page:
        quantising = page.locator("section", has_text="What quantising cost")
        for said in ("off from the float model by 0.012, of 0.05", "0.9999", "75%", "the compiled result ran 3"):
            expect(quantising).to_contain_text(said)
        page.get_by_text("1 value got more bits").click()
        expect(page.get_by_role("list", name="Raised")).to_contain_text(
            "<i>norm</i> (LayerNormalization), weights to 16"
        )
        chatting = page.locator("section", has_text="The chat that was tried")
        expect(chatting.locator("tbody tr")).to_contain_text(["same token", "not run"])
        expect(chatting).to_contain_text("did not run all of it: time ran out.")
        assert page.evaluate("document.documentElement.scrollWidth") <= 340


def test_a_disproved_artifact_is_not_offered_and_an_old_one_says_so(browser, server):
    job = server.finished(server.submit(models.dense()))
    wrong, old = job["result"], server.compile(models.dense())
    disprove(server.data, wrong)
    with cache_in(server.data) as cache:
        cache.artifacts.amend(cache.manifest(old["key"]).model_copy(update={"pipeline": 1}))

    with visit(browser, server) as page:
        for where, said, downloads in (
            (f"artifacts/{wrong['key']}", "no longer served", 0),
            (f"artifacts/{old['key']}", "predates the checks", 1),
            (f"jobs/{job['id']}", DETAIL, 0),
        ):
            page.goto(f"{server.url}/#/{where}")
            expect(page.get_by_role("main")).to_contain_text(said)
            expect(button(page, "Download")).to_have_count(downloads)
        go(page, "Artifacts")
        for answer, mark in ((wrong, "disproved"), (old, "predates checks")):
            page.get_by_role("searchbox").fill(answer["key"])
            expect(page.locator("tbody .badge")).to_have_text([mark])


def test_the_form_keeps_nodes_on_the_cpu_and_a_job_shows_the_steps_of_a_repair(browser, stuck):
    with visit(browser, stuck) as page:
        drop(page, {"m.onnx": models.dense().SerializeToString()})
        page.get_by_label("Keep on the CPU").fill(" Tanh, /a b/Add,")
        page.get_by_label("Prove").select_option("required")
        button(page, "Compile").click()
        expect(page.get_by_role("status")).to_have_text("queued")
        (job,) = ok(stuck.http.get("/v1/jobs?status=queued"))["jobs"]
        (build,) = job["order"]["builds"]
        assert (build["cpu"], build["require"]) == (["/a b/Add", "Tanh"], "outputs")

        with cache_in(stuck.data) as cache:
            (worker,) = ok(stuck.http.get("/v1/workers"))["workers"]
            for phase, done in (("screen", ["prepare"]), ("search", ["prepare", "compile"])):
                with cache.store.database.write() as connection:
                    tasks.change(connection, tasks.TaskId(job["id"], 0), 1, worker=worker["id"], phase=phase)
                expect(page.locator("[aria-current=step]")).to_have_text(phase)
                expect(page.locator(".phases .done")).to_have_text(done)


def test_agents_and_their_proofs(browser, start_server):
    server = start_server(open=True)
    device = {"provider": QNN, "device": "npu", "isa": "v73", "details": {"FULL_DEVICE_NAME": "<b>Hexagon</b>"}}
    token = {"Authorization": f"Bearer {new_token(server.data)}"}
    ok(server.http.post("/v1/agents", json=announcement(device, name="<i>laptop</i>"), headers=token), 201)
    key = server.compile(models.dense(), verify="load")["key"]
    with cache_in(server.data) as cache:
        manifest = cache.manifest(key)
        manifest.built_by = manifest.report.proof.agent = AgentIdentity(id="1", name="<i>laptop</i>", token="abc")
        times = {"load_seconds": 0.25, "inference_seconds": 0.0031}
        manifest.report.proof.device = DeviceRun(name="Hexagon", platform="windows-arm64", versions={}, **times)
        cache.artifacts.amend(manifest)
    with visit(browser, server, f"artifacts/{key}", **PHONE) as page:
        expect(page.locator(".proof")).to_contain_text("on the agent <i>laptop</i>: Hexagon, windows-arm64")
        expect(page.locator(".proof")).to_contain_text("loads in 250 ms, and one inference takes 3.1 ms")
        expect(page.locator("main")).to_contain_text("<i>laptop</i>, with the token abc")
        go(page, "Workers")
        row = page.get_by_role("row").filter(has_text="<i>laptop</i>")
        for text in ("agent", "<b>Hexagon</b> (NPU, v73)", "qnn-htp-v73", "0 of 1"):
            expect(row).to_contain_text(text)
        assert page.evaluate("document.documentElement.scrollWidth") <= 340


def test_independent_branches_are_not_joined_and_failed_proofs_are_listed(browser, server):
    key = server.compile(models.with_two_branches(), cpu="Tanh", verify="load")["key"]
    with cache_in(server.data) as cache:
        manifest = cache.manifest(key)
        manifest.disproofs = [disproof_of(["0" * 64])]
        manifest.files.append(manifest.files[0].model_copy(update={"name": "weights.data"}))
        cache.artifacts.amend(manifest)
    with visit(browser, server, f"artifacts/{key}") as page:
        expect(page.get_by_role("list", name="Failed proofs")).to_contain_text(
            re.compile(f"An earlier build.*{DETAIL}")
        )
        expect(page.locator(".level")).to_have_text(f"blob, {manifest.files[1].size / 1024:.0f} KiB")
        assert sorted(page.evaluate(_ARROWS)) == [
            ["CPU part 1", "Outputs"],
            ["CPU part 2", "Outputs"],
            ["Inputs", "CPU part 1"],
            ["Inputs", "Partition 1"],
            ["Partition 1", "CPU part 2"],
        ]
