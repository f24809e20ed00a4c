"""Both OpenVINO routes, and both makes of CPU, on whichever machine runs the tests."""

import pytest

from support import models, stock
from support.servers import AVX2, epcache, epcache_json, ok


@pytest.mark.usefixtures("slow_steps")
def test_the_provider_route_takes_over_when_the_native_one_crashes(start_server, tmp_path):
    server = start_server(**{} if stock.IS_INTEL else {"emulator": stock.emulator()})
    source = models.dense(2, activation="Identity")  # under emulation, each further kind of node takes seconds
    source.metadata_props.add(key="labels", value="cat")
    job = server.submit(source)
    server.frozen("compile").kill()
    answer, embedded = server.finished(job)["result"], server.compile(source, embed=True)

    assert server.manifest(answer)["route"] == "provider"
    assert "The native route failed" in server.http.get(f"{job['url']}/log").text
    proof = answer["report"]["proof"]
    assert (proof["verified"], proof["by"]) == ("outputs", "provider" if stock.IS_INTEL else "emulator")
    results = server.save(answer, tmp_path / "separate"), server.save(embedded, tmp_path / "embedded")
    for facts in stock.assert_runs_like(source, models.feed(), *results):
        assert (facts["metadata"]["labels"], facts["rating"]) == ("cat", "EP_SUPPORTED_OPTIMAL")


def test_an_amd_machine_builds_for_intel(tmp_path):
    source, amd = models.with_cpu_only_operator(), {"data_dir": str(tmp_path / "data")}
    if "AuthenticAMD" not in stock.CPU_INFO:
        amd["emulator"] = stock.emulator("EPYC-Rome")
    path = models.saved(source, tmp_path / "m.onnx")
    answer = epcache_json("compile", path, "--target", AVX2, "-o", tmp_path / "out", **amd)
    assert (answer["report"]["proof"]["verified"], answer["report"]["proof"]["by"]) == ("outputs", "openvino")
    haswell = None if stock.IS_INTEL else stock.emulator()  # a whole Intel CPU, and not only its vendor's number
    stock.assert_runs_like(source, models.feed(), tmp_path / "out" / answer["model"], launcher=haswell)
    assert "openvino_route" in epcache("compile", path, status=1, openvino_route="provider", **amd).stderr


def test_every_instruction_set_and_precision_that_is_listed(server):
    listed = ok(server.http.get("/v1/targets"))
    cpus = {each["name"]: each for each in listed["targets"] if each["name"].startswith("openvino-cpu-")}
    assert {"openvino-cpu-sse41", AVX2} <= cpus.keys()
    assert "openvino-gpu" in {*listed["unavailable"], *(each["name"] for each in listed["targets"])}
    own, source = listed["aliases"]["openvino-cpu"], models.dense()
    wanted = [(name, "f32") for name in cpus] + [(own, precision) for precision in cpus[own]["precisions"][1:]]
    answers = [server.compile(source, target=name, precision=precision) for name, precision in wanted]
    assert len({answer["key"] for answer in answers}) == len(wanted)
    for (name, precision), answer in zip(wanted, answers, strict=True):
        assert f"isa={cpus[name]['fingerprint']['isa']}" in answer["compatibility"]
        assert (answer["report"]["proof"]["errors"]["y"] < 1e-5) == (precision == "f32")
