"""Which provider opens a model of a folder. tests/runtimes/ opens compiled ones."""

import json

import pytest

import epcache_client
from epcache_client import Problem
from support import models

INDEX = {"target": "acme-npu", "provider": "AcmeExecutionProvider", "device": "npu"}


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "out" / "onnx").mkdir(parents=True)
    for name in ("compiled", "source"):
        models.saved(models.dense(), tmp_path / "out" / "onnx" / f"{name}.onnx")
    listed = {"onnx/compiled.onnx": {"provider_options": {}}, "onnx/source.onnx": None}
    (tmp_path / "out" / "epcache.json").write_text(json.dumps(INDEX | {"models": listed}))
    return tmp_path / "out"


def refusal(path):
    with pytest.raises(Problem) as raised:
        epcache_client.open_model(path)
    return f"{raised.value.code}: {raised.value.detail}"


def test_a_source_opens_on_the_cpu_with_or_without_an_index(folder):
    for _ in range(2):
        session = epcache_client.open_model(
            folder / "onnx" / "source.onnx", configure=lambda o: setattr(o, "logid", "a")
        )
        assert (session.get_providers(), session.get_session_options().logid) == (["CPUExecutionProvider"], "a")
        (folder / "epcache.json").unlink(missing_ok=True)


def test_a_compiled_model_needs_its_device_however_its_path_is_written(folder, monkeypatch):
    (folder.parent / "link").symlink_to(folder / "onnx")
    monkeypatch.chdir(folder / "onnx")
    for path in ("compiled.onnx", "../onnx/compiled.onnx", folder.parent / "link" / "compiled.onnx"):
        assert refusal(path).startswith(f"target_unavailable: {path} is compiled for acme-npu. AcmeExecutionProvider")


def test_a_pulled_model_has_an_index_of_its_own(folder):
    (folder / "onnx" / "source.epcache.json").write_text(json.dumps(INDEX | {"key": "abc", "provider_options": {}}))
    assert "is compiled for acme-npu" in refusal(folder / "onnx" / "source.onnx")


def test_the_sidecars_folder_of_one_model(folder):
    (folder / "epcache.json").write_text(json.dumps(INDEX | {"key": "abc", "provider_options": {}}))
    assert refusal(folder / "onnx" / "source.onnx").startswith("target_unavailable")
    (folder / "epcache.json").write_text(json.dumps({"key": None}))
    assert epcache_client.open_model(folder / "onnx" / "source.onnx").get_providers() == ["CPUExecutionProvider"]


def test_a_wrong_path_is_told_the_models_beside_it(folder):
    assert refusal(folder / "onnx" / "model.onnx").endswith("are: 'compiled.onnx', 'source.onnx'.")


def test_a_model_that_does_not_load(folder):
    (folder / "onnx" / "source.onnx").write_text("version https://git-lfs")
    assert refusal(folder / "onnx" / "source.onnx").startswith("load_failed")


@pytest.mark.parametrize("text", ["", "[]", "{}", '{"models": 1}', '{"models": {"onnx/compiled.onnx": {}}}'])
def test_a_damaged_index(folder, text):
    (folder / "epcache.json").write_text(text)
    assert refusal(folder / "onnx" / "compiled.onnx").startswith("invalid_bundle")
