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
# Folders have recorded it, so a new option that is not set must not change it.
PLAIN = "b0bcc16d76e03e6c395df9a6a707f87c21630c8b44389b5960b2d04974749c26"


def listed(folder, entry):
    (folder / "models.toml").write_text(f"models.m = {entry}")
    return read_model_list(folder / "models.toml", [], {}).models["m"]


def is_ready(folder, entry, recorded_digest):
    (folder / "m").mkdir()
    (folder / "m" / "epcache.json").write_text(json.dumps({"asked": recorded_digest, "version": "m:1", "files": []}))
    return ModelUpdater(folder, "m", entry, MACHINE, lambda: None, strict=False, has_own_runtime=False).status().ready


@pytest.mark.parametrize("is_listed", [True, False])
def test_a_folder_is_ready_for_the_entry_that_it_records(tmp_path, is_listed):
    entry = listed(tmp_path, '"m:1"') if is_listed else read_model_list(None, ["m:1"], {}).models["m"]
    assert is_ready(tmp_path, entry, PLAIN)


@pytest.mark.parametrize(
    "option", ['memory_budget = "1GiB"', 'cpu = ["Softplus"]', 'require = "outputs"', "allow_cpu = false"]
)
def test_an_option_changes_the_digest_when_it_is_set(tmp_path, option):
    assert not is_ready(tmp_path, listed(tmp_path, f'{{ model = "m:1", {option} }}'), PLAIN)


@pytest.mark.parametrize("option", ['toolchain = "older"', 'name = "other.onnx"', "force = true"])
def test_an_option_that_a_sidecar_cannot_honour_is_refused(tmp_path, option):
    with pytest.raises(Problem, match=f"{option.split()[0]} cannot be set here"):
        listed(tmp_path, f'{{ model = "m:1", {option} }}')
