"""These install packages, from the index that uv is configured with."""

from support import models, stock
from support.servers import epcache, epcache_json, ok, refused


def test_an_older_plugin_beside_the_current_one(server, tmp_path):
    place = ("--data-dir", server.data)
    added = epcache_json("toolchain", "add", "old", "onnxruntime-ep-openvino==1.7.0", *place)
    assert (added["packages"]["onnxruntime-ep-openvino"], added["packages"]["openvino"]) == ("1.7.0", "2026.3.0")
    assert [each["name"] for each in epcache_json("toolchain", "list", *place)["toolchains"]] == ["default", "old"]
    assert ok(server.http.get("/v1/targets"))["toolchains"] == ["default", "old"]
    source = models.with_cpu_only_operator()

    new, old = server.compile(source), server.compile(source, toolchain="old")

    assert (old["cache"], old["report"]["proof"]["verified"]) == ("miss", "outputs")
    assert old["key"] != new["key"]
    assert [server.manifest(each)["fingerprint"]["plugin"] for each in (old, new)] == ["1.7.0", "1.8.1"]
    forms = (
        server.save(old, tmp_path / "old"),
        server.save(server.compile(source, toolchain="old", embed=True), tmp_path / "one"),
    )
    stock.assert_runs_like(source, models.feed(), *forms, python=added["python"])
    stock.assert_runs_like(source, models.feed(), server.save(new, tmp_path / "new"))
    assert "exists" in epcache("toolchain", "add", "old", "numpy", *place, status=1).stderr

    epcache("toolchain", "remove", "old", *place)
    refused(server.post(source, toolchain="old"), "unknown_toolchain")
    assert not list((server.data / "toolchains").iterdir())


def test_a_toolchain_that_cannot_be_made_leaves_nothing(tmp_path):
    place = ("--data-dir", tmp_path)
    assert "0.0.404" in epcache("toolchain", "add", "bad", "onnxruntime-ep-openvino==0.0.404", *place, status=1).stderr
    assert "not a name" in epcache("toolchain", "add", "../up", "numpy", *place, status=1).stderr
    assert "no toolchain" in epcache("toolchain", "remove", "..", *place, status=1).stderr
    assert not list(tmp_path.glob("toolchains/*"))
