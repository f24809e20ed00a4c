"""The sidecar's list of models, and the digest by which a folder is known to be for an entry."""

import json

import pytest

from epcache_base.problems import Problem
from epcache_client.protocol.models import Machine
from epcache_client.sidecar.model_list import read_model_list
from epcache_client.sidecar.updater import ModelUpdater

OPENVINO = "OpenVINOExecutionProvider"
MACHINE = Machine(
    onnxruntime="1.32.0",
    providers={OPENVINO: "1.8.1"},
    devices=[{"provider": OPENVINO, "device": "cpu", "isa": "avx2"}],
)
PLAIN = "4c7d69282ec55e83af0d84bda8b1928285ff4d1c36b5c8e7153c3c1f9d5cd88e"
WITH_DIMS = "7525cee1d7faefefba56fc3c934f77310ef6dc0ec8a86623fa46a88a4d948138"
# Computed by the last release (524916f) for each entry on MACHINE. A change would make every released folder stale.
RELEASED = {
    '"m:1"': PLAIN,
    '{ model = "m:1", target = "openvino-cpu-avx2", dims = { batch = 1 } }': WITH_DIMS,
    '{ model = "m:1", shapes = { x = [1, 3] }, precision = "f16", options = { threads = 2 } }': (
        "1e5b80def40610ac90082a8e7c36a61f600c66e16afc3b0c0e10352b8a1b8c6a"
    ),
    '{ model = "m:1", verify = "outputs", tolerance = 1, embed = true }': (
        "fdb64eaeeaf5264e1fd47ab7080ce01c70e126b99c103258c95629ff86432ef4"
    ),
    '{ model = "/models/m.onnx" }': "3f27c919f35e3183e6264fbb6f541428734f815a3d4ace3f35fe5b400e1f0543",
}


def listed(folder, entry):
    (folder / "models.toml").write_text(f"models.m = {entry}")
    return read_model_list(folder / "models.toml", [], {}).models["m"]


def is_ready(folder, entry, recorded_digest):
    (folder / "m").mkdir()
    (folder / "m" / "epcache.json").write_text(json.dumps({"request": recorded_digest, "version": "m:1", "files": []}))
    return ModelUpdater(folder, "m", entry, MACHINE, lambda: None, strict=False, has_own_runtime=False).status().ready


@pytest.mark.parametrize(("entry", "digest"), RELEASED.items())
def test_a_folder_of_the_last_release_is_still_ready(tmp_path, entry, digest):
    assert is_ready(tmp_path, listed(tmp_path, entry), digest)


@pytest.mark.parametrize(
    ("flags", "digest"), [({}, PLAIN), ({"target": "openvino-cpu-avx2", "dims": {"batch": 1}}, WITH_DIMS)]
)
def test_so_is_one_for_a_model_among_the_arguments(tmp_path, flags, digest):
    assert is_ready(tmp_path, read_model_list(None, ["m:1"], flags).models["m"], digest)


@pytest.mark.parametrize(
    "option", ['memory_budget = "1GiB"', 'cpu = ["Softplus"]', 'require = "outputs"', "allow_cpu = false"]
)
def test_an_option_that_came_later_changes_the_digest_when_it_is_set(tmp_path, option):
    assert not is_ready(tmp_path, listed(tmp_path, f'{{ model = "m:1", {option} }}'), PLAIN)


@pytest.mark.parametrize("option", ['toolchain = "older"', 'name = "other.onnx"', "force = true"])
def test_an_option_that_a_sidecar_cannot_honour_is_refused(tmp_path, option):
    with pytest.raises(Problem, match=f"{option.split()[0]} cannot be set here"):
        listed(tmp_path, f'{{ model = "m:1", {option} }}')
