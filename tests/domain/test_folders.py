"""Which files of a local folder are its source."""

import os

import pytest

from epcache_base.problems import Problem
from epcache_client.local.folder import list_folder
from epcache_client.local.model import LocalModel


def fill(folder, files):
    for path, content in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text(content)
    return folder


def test_what_systems_tools_and_earlier_runs_leave_is_no_part_of_the_source(tmp_path):
    left = [".DS_Store", "._m.onnx", ".git/HEAD", "m.onnx:Zone.Identifier", ".cache/huggingface/download/m.lock"]
    left += [
        "out/epcache.json",
        "out/m.onnx",
        ".x1.partial/files/m.onnx",
        ".epcache-saved/source.json",
        "big.safetensors",
    ]
    fill(tmp_path, dict.fromkeys(["M.ONNX", ".gitattributes", "a b/cafe\u0301.txt", *left], ""))
    assert set(list_folder(tmp_path, ["*.safetensors"]).files) == {"M.ONNX", ".gitattributes", "a b/caf\u00e9.txt"}


def test_links_are_followed_as_far_as_the_hubs_cache_needs(tmp_path):
    fill(tmp_path, {"blobs/1": "model", "blobs/2": "config", "secret": ""})
    (snapshot := tmp_path / "snapshot").mkdir()
    for name, target in {"m.onnx": "../blobs/1", "config.json": "../blobs/2"}.items():
        (snapshot / name).symlink_to(target)
    assert set(list_folder(snapshot).files) == {"m.onnx", "config.json"}
    for target, named in {"../secret": "leaves the folder", "../blobs": "link to a folder", "gone": "broken"}.items():
        (snapshot / "link").symlink_to(target)
        with pytest.raises(Problem, match=named):
            list_folder(snapshot)
        assert len(list_folder(snapshot, ["link"]).files) == 2
        (snapshot / "link").unlink()


def test_a_name_that_cannot_travel_is_refused(tmp_path):
    fill(tmp_path, {"m.onnx": "", os.fsdecode(b"caf\xe9.txt"): ""})
    with pytest.raises(Problem, match="not UTF-8"):
        list_folder(tmp_path)


@pytest.mark.parametrize("change", [{"m.onnx": "new"}, {"deep/er/new.txt": ""}], ids=["written", "added"])
def test_a_folder_is_read_again_after_any_change(tmp_path, change):
    before = LocalModel.read_folder(fill(tmp_path, {"m.onnx": "", "deep/er/a.txt": ""}))
    assert before.is_unchanged()
    os.utime(tmp_path / "deep" / "er", (0, 0))  # the clock may not have moved on by itself
    before = LocalModel.read_folder(tmp_path)
    fill(tmp_path, change)
    assert not before.is_unchanged()
    assert LocalModel.read_folder(tmp_path, known=before) == LocalModel.read_folder(tmp_path) != before
