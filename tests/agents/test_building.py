"""Agents compile and prove for a server that cannot."""

import json

import onnxruntime_qnn

from support import disproofs, fleets, models, stock, windows_ml
from support.agents import new_token
from support.application import Application
from support.models import node, value, weight
from support.servers import AVX2, epcache, epcache_json, eventually, ok, refused, sha256

V73 = "qnn-htp-v73"
NONE = "Identity"  # each further kind of node is screened on the agent, in many round trips
BATCH = 8  # a node with fewer values gets twice as many runs


def assert_runs_on_qnn(source, feed, answer, *results):
    options = answer["provider_options"]
    stock.assert_runs_like(source, feed, *results, provider=stock.QNN, options=options, tolerance=0.05)


def agents_of(server):
    return [each for each in ok(server.http.get("/v1/workers"))["workers"] if each["kind"] == "agent"]


def test_an_agent_gives_a_server_the_targets_that_it_lacks(server, start_agent, namespace, tmp_path):
    source = models.with_cpu_only_operator(batch=BATCH)
    refused(server.post(source, target=V73), "target_unavailable", "`qnn` extra")
    agent = start_agent("laptop é", "--target", V73, "--target", "qnn-soc-SM8650").ready()
    listed = {each["name"]: each for each in ok(server.http.get("/v1/targets"))["targets"]}
    assert [name for name in listed if "qnn" in name] == [V73, "qnn-soc-57"]
    assert "agent" in next(line for line in as_user(server, "targets").stdout.splitlines() if V73 in line)
    ((name, targets),) = [(each["host"], each["targets"]) for each in agents_of(server)]
    assert (name, targets) == ("laptop é", {listed[V73]["toolchain"]: [V73, "qnn-soc-57"]})
    assert "epcache_agents 1.0" in server.http.get("/metrics").text

    answer, embedded = server.compile(source, target=V73), server.compile(source, target=V73, embed=True)
    report, manifest = answer["report"], server.manifest(answer)
    assert (report["partitions"], report["nodes_on_cpu"], embedded["cache"]) == (2, 1, "hit")
    proof = report["proof"]
    assert (proof["verified"], proof["by"], proof["device"], report["latency"]) == ("outputs", "emulator", None, None)
    assert proof["node_kinds"] > 0
    assert manifest["built_by"] == proof["agent"] == {"id": proof["agent"]["id"], "name": name, "token": agent.token_id}
    results = server.save(answer, tmp_path / "separate"), server.save(embedded, tmp_path / "embedded")
    assert_runs_on_qnn(source, models.feed(BATCH), answer, *results)
    refused(server.post(source, target=V73, require_device=True), "unproven", "no agent has one")

    large = models.dense(3, width=2048, batch=1, activation=NONE)
    cut = server.compile(large, target=V73, memory_budget="368MiB")
    assert (cut["report"]["partitions"], cut["report"]["proof"]["verified"]) == (2, "outputs")
    assert_runs_on_qnn(large, models.feed(1, 2048), cut, server.save(cut, tmp_path / "cut"))

    device = {"provider": stock.QNN, "device": "npu", "isa": "v73", "soc_model": "43"}
    machine = {"onnxruntime": "1.32.1", "platform": "windows-arm64", "providers": {stock.QNN: "2.7.0"}}
    request = {"model": sha256(source.SerializeToString()), "machine": machine | {"devices": [device]}}
    assert ok(server.http.post("/v1/resolve", json=request))["key"] == answer["key"]

    models.saved(models.dense(batch=1), tmp_path / "m.onnx")
    (tmp_path / "m.toml").write_text(f'model = "m.onnx"\ntargets = ["{AVX2}", "qnn-soc-57"]\nverify = "load"')
    matrix = json.loads(as_user(server, "matrix", tmp_path / "m.toml", "-o", tmp_path / "out", "--json").stdout)
    assert [each["target"] for each in matrix["results"]] == [AVX2, "qnn-soc-57"]
    # The command on the server's data folder drives the agent itself.
    local = ("--target", V73, "--verify", "load", "-o", tmp_path / "local", "--data-dir", server.data)
    assert epcache_json("compile", tmp_path / "m.onnx", *local, namespace=namespace)["cache"] == "miss"

    eventually(lambda: not agent.files(), "the agent deletes the task's files")
    agent.process.terminate()
    assert (agent.ended()[0], agents_of(server), list(agent.work.iterdir())) == (0, [], [])
    assert server.compile(source, target=V73)["cache"] == "hit"


def as_user(server, *arguments):
    return epcache(*arguments, "--server", server.url, token=server.http.headers["Authorization"].split()[1])


def test_a_device_proves_what_another_agent_built_and_its_failure_is_a_disproof(server, start_agent, tmp_path):
    nodes = [node("MatMul", ["x", "w"], ["wide"]), node("MatMul", ["wide", "v"], ["y"], name="narrowing")]
    outputs = [value("wide", (BATCH, models.WIDTH)), value("y", (BATCH, 7))]
    source = models.model(
        nodes, [weight("w"), weight("v", models.WIDTH, 7)], [value("x", (BATCH, models.WIDTH))], outputs
    )
    device = start_agent("snapdragon", "--target", "qnn-soc-43", soc="v73 43")
    builder = start_agent("builder", "--target", V73).ready()
    device.ready()
    built = server.compile(source, target=V73)
    assert (built["report"]["proof"]["by"], server.manifest(built)["built_by"]["name"]) == ("emulator", "builder")

    proven = server.compile(source, target=V73, require_device=True)
    assert (proven["cache"], proven["files"]) == ("hit", built["files"])
    proof = server.manifest(proven)["report"]["proof"]
    assert (proof["verified"], proof["by"], proof["agent"]["name"]) == ("outputs", "provider", "snapdragon")
    assert "(NPU, v73)" in proof["device"]["name"]
    assert min(proof["device"][name] for name in ("load_seconds", "inference_seconds", "runs")) > 0
    assert server.post(source, target=V73, require_device=True, wait=False).status_code == 200

    samples = {"model": source.SerializeToString(), "samples": ("s.npz", models.npz(**models.feed(BATCH)))}
    with device.doing("faulty"):
        repaired = server.compile(None, files=samples, target=V73, require_device=True)
    assert (repaired["cache"], repaired["miss_reason"]) == ("miss", "The cached result was disproved.")
    assert [(each["node"], each["action"]) for each in repaired["report"]["repairs"]] == [("narrowing", "kept_on_cpu")]
    assert server.manifest(repaired)["disproofs"][-1]["agent"]["name"] == "snapdragon"
    refused(disproofs.check_copy(server, built), "disproved")
    assert_runs_on_qnn(source, models.feed(BATCH), repaired, server.save(repaired, tmp_path / "repaired"))

    # Withdrawing the device's token takes its proofs and disproofs, and withdrawing the builder's takes the files.
    said = epcache("token", "revoke", device.token, "--withdraw", "--data-dir", server.data).stdout
    assert ("lost a proof: 1" in said, "no longer count: 0" in said) == (True, False), said
    assert disproofs.check_copy(server, built).is_success
    assert server.manifest(repaired)["report"]["proof"]["verified"] == "none"
    assert device.ended()[0] == 1 and "The token was revoked" in device.log.read_text()
    server.http.delete(repaired["manifest"])
    assert server.compile(source, target=V73, verify="load")["report"]["repairs"] == []
    assert "withdrawn: 1" in epcache("token", "revoke", builder.token, "--withdraw", "--data-dir", server.data).stdout
    refused(disproofs.check_copy(server, repaired), "disproved", "no longer trusted", builder.token_id)


def test_a_laptops_failure_disproves_nothing_but_has_a_device_try(server, start_agent, namespace):
    device = start_agent("snapdragon", "--target", "qnn-soc-43", soc="v73 43").ready()
    start_agent("builder", "--target", V73).ready()
    ok(fleets.push(server.http, "m:1", models.dense(batch=BATCH, activation=NONE), aliases=["prod"]))
    built = ok(server.http.post("/v1/resolve", json={"model": "m:1", "target": V73}))
    token, failure = new_token(server.data, "device", namespace), fleets.failure_of(built)
    fleets.report(server.http, token, "1" * 32, "m:prod", None, **failure, options={"target": V73})

    def by_device():
        return [
            each for each in server.manifest(built)["proofs"] if each["agent"] and each["agent"]["name"] == device.name
        ]

    assert eventually(by_device, "the agent runs it")[-1]["verified"] == "outputs"
    assert not server.manifest(built)["disproved"]


def test_a_folder_with_a_plugin_that_epcache_knows_nothing_of(server, start_agent, tmp_path):
    """Under this name, epcache has no rules for it."""
    plugin = f"QNN={onnxruntime_qnn.get_library_path()}"
    start_agent("acme", "--provider", plugin, "--target", "*-cpu").ready()
    source = models.dense(batch=BATCH, activation=NONE)
    folder = models.tar({"onnx/m.onnx": source.SerializeToString(), "vocab.txt": b"a b"})
    (answer,) = ok(server.http.post("/v1/bundles", content=folder, params={"target": "qnn-cpu"}))["models"].values()
    assert (answer["provider"], answer["report"]["proof"]["verified"]) == ("QNN", "outputs")


def test_openvinos_plugin_compiles_and_proves_the_servers_own_blob(server, start_agent, tmp_path):
    start_agent("intel", "--target", AVX2, as_intel=True, ONEDNN_MAX_CPU_ISA="AVX2").ready()
    source, ((toolchain, _),) = models.dense(batch=BATCH, activation=NONE), agents_of(server)[0]["targets"].items()
    answer = server.compile(source, toolchain=toolchain, verify="load")
    assert (server.manifest(answer)["route"], server.manifest(answer)["built_by"]["name"]) == ("provider", "intel")
    stock.assert_runs_like(source, models.feed(BATCH), server.save(answer, tmp_path / "result"))

    own = server.compile(source, require_device=True)
    proof = own["report"]["proof"]
    assert (own["key"] != answer["key"], server.manifest(own)["built_by"]) == (True, None)
    assert (proof["verified"], proof["by"]) == ("outputs", "provider")
    assert "Intel AVX2" in proof["device"]["name"]
    assert proof["device"]["load_seconds"] > 0


def test_one_laptop_under_windows_ml_compiles_for_all(server, start_agent, namespace, tmp_path):
    """The laptops have no plugin of their own, only the catalogue's, which stands in QNN's emulator for their NPU."""
    source, package = models.dense(batch=BATCH, activation=NONE), "2.2450.47.0"
    listed = {"name": stock.QNN, "library": onnxruntime_qnn.get_library_path(), "version": package}
    catalogue = windows_ml.install(tmp_path / "laptop" / "control", listed)
    (catalogue / "onnxruntime_qnn.py").write_text("raise ImportError")
    ok(fleets.push(server.http, "for-laptops:1", source, aliases=["prod"]))
    start_agent("laptop", soc="v73 60").ready()

    as_npu = "from epcache_client.sessions import runtime; runtime.device_kind = lambda _: 'npu'; "
    as_npu += "import epcache_client.vendors.qnn.vendor as qnn; qnn.Qnn.hardware_in = lambda *_: {'soc_model': '60'}"
    how = {"server": server.url, "token": new_token(server.data, "device", namespace), "cache_dir": tmp_path / "cache"}
    by_hand = {
        "providers": {stock.QNN: package},
        "devices": [{"provider": stock.QNN, "device": "npu", "soc_model": 60}],
    }
    built = ok(server.http.post("/v1/resolve", json={"model": "for-laptops:prod", "machine": by_hand}))
    with Application([], PYTHONPATH=str(catalogue)) as app:
        facts = app.session("for-laptops:prod", models.feed(BATCH), first=as_npu, strict=True, **how)
    assert (facts["key"], facts["provider"], facts["verified"]) == (built["key"], stock.QNN, "outputs")
    assert (built["target"], built["report"]["versions"]["plugin"]) == ("qnn-soc-60", package)
    stock.assert_close(facts["values"], stock.reference(source, models.feed(BATCH)), 0.02)
