"""Paths that are unsafe on Windows, alone and in each kind of request."""

import pytest

from epcache_base.paths import relative_path, require_portable
from epcache_client import BatchRequest, Build, BundleRequest, Problem, Publication, ResolveRequest
from epcache_client.local.folder import list_folder
from epcache_client.protocol.models import BundlePublication
from epcache_client.protocol.request_paths import check_paths
from epcache_client.protocol.spec import default_name
from support import models

DIGEST = "0" * 64
UNSAFE = {
    "leaves": ["../w", "/w", "C:/w", "C:\\w", "\\\\host\\share\\w", "\\\\?\\C:\\w", "a/../../w", "w\0"],
    "drive or a stream": ["D:w.bin", "D:", "a/D:w.bin", "./D:w.bin", "D:a/../w", "w.bin:s", "w::$DATA"],
    "device": [
        *("CON", "nul", "NUL.txt", "aux.tar.gz", "prn/w.bin", "a\\Com1", "LPT9.bin", "COM¹", "lpt³.x"),
        *("nul .txt", "CONIN$", "conout$.x"),
    ],
    "cannot hold": ["a<", "a>", 'a"', "a|", "a?", "a*", "a\tb", "a\n", "\x1f/w"],
    "at the end": ["w.", "w ", "a./w", "a /w", "...", ".. ", ".. /w"],
    "short name": ["EPCACH~1.JSO", "model~12", "GIT~1/config"],
    "at most 255": ["w" * 256, "😀" * 128],
}
SAFE = [
    *("w.bin", ".hidden", " w", "a b/#1 %20é&.txt", "console", "com10", "null.bin", "aux_ctx.onnx", "a.con", "模型"),
    *("w.bin~", "~1", "weights~1.bin", "w~1.data", "w" * 255),
]


def outcome(function, argument):
    try:
        return function(argument)
    except Problem as error:
        return error.code, error.detail


@pytest.mark.parametrize("cause", UNSAFE)
def test_an_unsafe_path_is_refused_with_its_cause(cause):
    for path in UNSAFE[cause]:
        code, detail = outcome(relative_path, path)
        assert code == "unsafe_path" and cause in detail and repr(path) in detail


def test_other_paths_pass():
    assert [relative_path(path) for path in SAFE] == SAFE
    assert relative_path(".\\a//b/../e\u0301") == "a/é"
    require_portable([*SAFE, "a/w", "a/x", "./a/w", "b/W", "b/A/w"])


@pytest.mark.parametrize(
    "paths", [("w.bin", "W.bin"), ("a/x", "A/y"), ("a", "A/y"), ("b/é", "b\\E\u0301"), ("\u03c3", "ς"), ("i", "\u0131")]
)
def test_names_that_differ_only_in_case_are_refused(paths):
    code, detail = outcome(require_portable, paths)
    assert code == "unsafe_path" and "only in case" in detail


@pytest.mark.parametrize("paths", [["D:w.bin"], ["a/w", "A/x"]])
def test_every_field_with_paths_is_checked(paths):
    files = dict.fromkeys(paths, DIGEST)
    for request in (
        Build(model=DIGEST, files=files),
        Build(model=DIGEST, samples=files),
        BatchRequest(builds=[Build(model=DIGEST), Build(model=DIGEST, reference={"model": DIGEST, "files": files})]),
        Publication(model=DIGEST, files=files),
        BundleRequest(folder=files),
        BundlePublication(folder=files),
        ResolveRequest(model=DIGEST, files=files, target="t"),
        ResolveRequest(folder=files, target="t"),
    ):
        assert outcome(check_paths, request)[0] == "unsafe_path"


def test_names_are_checked_against_those_that_epcache_adds():
    for request in (
        Build(model=DIGEST, name="nul"),
        ResolveRequest(model="m:1", name="D:m", target="t"),
        Publication(model=DIGEST, files={"Model.onnx": DIGEST}),
        BundleRequest(folder={"EPCACHE.json": DIGEST}),
        BundleRequest(folder={"m.onnx": DIGEST}, samples={"*.onnx:nul.npz": DIGEST}),
    ):
        assert outcome(check_paths, request)[0] == "unsafe_path"
    check_paths(BundleRequest(folder={"m.onnx": DIGEST, "aux/x": DIGEST}, omit=["aux"], samples={"*:s.npz": DIGEST}))
    assert [default_name(each) for each in ("a:b.onnx", "con.1.onnx", "con.onnx")] == [
        "model_ctx.onnx",
        "model_ctx.onnx",
        "con_ctx.onnx",
    ]


@pytest.mark.parametrize("path", ["aux/notes.txt", "M.onnx"])
def test_a_local_folder_is_refused_unless_the_file_is_omitted(tmp_path, path):
    for name in ("m.onnx", "m.onnx:Zone.Identifier", path):
        models.saved(b"", tmp_path / name)
    assert outcome(list_folder, tmp_path)[0] == "unsafe_path"
    assert list(list_folder(tmp_path, [path]).files) == ["m.onnx"]
