"""Which files of a local folder are its source, and what saving a bundle does to a folder."""

import hashlib
import json
import os

import pytest

from epcache_client.bundle_saving import save_bundle
from epcache_client.local_folder import list_folder
from epcache_client.local_model import LocalModel
from epcache_client.problems import Problem
from epcache_client.terminal import silent
from epcache_client.wire import File


def fill(folder, files):
    for path, content in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text(content)
    return folder


def tree(folder):
    return {path.relative_to(folder).as_posix(): path.is_file() and path.read_text() for path in folder.rglob("*")}


def save(files, folder, fails_at=None):
    """Returns the paths that were downloaded."""

    def described(name, text):
        return {"name": name, "size": len(text), "sha256": hashlib.sha256(text.encode()).hexdigest()}

    facts = dict.fromkeys(["key", "target", "provider", "device"], "") | {"provider_options": {}, "models": {}}
    files = {"epcache.json": json.dumps(facts | {"files": [described(*each) for each in files.items()]})} | files
    fetched = []

    def fetch(file, offset):
        fetched.append(file.name)
        yield b"wrong" if file.name == fails_at else files[file.name].encode()

    save_bundle([File(**described(*each), url="") for each in files.items()], folder, fetch, silent)
    return fetched


def test_what_systems_tools_and_earlier_runs_leave_is_no_part_of_the_source(tmp_path):
    left = [".DS_Store", "._m.onnx", ".git/HEAD", "m.onnx:Zone.Identifier", ".cache/huggingface/download/m.lock"]
    left += ["out/epcache.json", "out/m.onnx", ".x1.partial/files/m.onnx", "big.safetensors"]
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


def test_a_new_bundle_replaces_the_last_and_leaves_the_users_files(tmp_path):
    save({"m.onnx": "1", "sub/old.bin": "1", "same.txt": "s", "edited.txt": "e"}, out := tmp_path / "a" / "out")
    fill(out, {"notes.txt": "mine", "edited.txt": "mine"})
    assert save({"m.onnx": "2", "new.bin": "2", "same.txt": "s"}, out) == ["new.bin", "m.onnx", "epcache.json"]
    kept = {path: text for path, text in tree(out).items() if text and path != "epcache.json"}
    assert kept == {"m.onnx": "2", "new.bin": "2", "same.txt": "s", "notes.txt": "mine", "edited.txt": "mine"}
    assert save({"m.onnx": "2", "new.bin": "2", "same.txt": "s"}, out) == []


@pytest.mark.parametrize("is_new", [True, False])
def test_a_failed_download_leaves_nothing(tmp_path, is_new):
    out = tmp_path / "a" / "out"
    if not is_new:
        save({"m.onnx": "1", "b.bin": "1"}, out)
    before = tree(tmp_path)
    with pytest.raises(Problem, match="wrong digest"):
        save({"m.onnx": "2", "b.bin": "2"}, out, fails_at="m.onnx")
    assert tree(tmp_path) == before


@pytest.mark.parametrize(
    ("there", "named"),
    [({"sub/m.onnx": "mine"}, "did not write"), ({"sub": "mine"}, "in the way"), ({"sub/m.onnx/x": ""}, "in the way")],
)
def test_no_file_of_the_users_is_replaced(tmp_path, there, named):
    before = tree(fill(tmp_path, there))
    with pytest.raises(Problem, match=named):
        save({"sub/m.onnx": "1"}, tmp_path)
    assert tree(tmp_path) == before
