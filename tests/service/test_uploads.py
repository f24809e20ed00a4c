"""However a model is packed, it is the same model."""

import subprocess
import unicodedata

import pytest

from support import models
from support.models import tar, zipped

SOURCE = models.dense()
GRAPH, DATA = models.split(SOURCE, "données/w.bin")
INLINE = SOURCE.SerializeToString()
PLAIN = {"m.onnx": GRAPH, "données/w.bin": DATA}
IN_FOLDER = {f"My Model/{name}": data for name, data in PLAIN.items()}
LITTER = {
    "__MACOSX/My Model/._m.onnx": b"\0\5\26\7",
    "My Model/._m.onnx": b"\0\5\26\7",
    "My Model/.DS_Store": b"Bud1",
    "My Model/Thumbs.db": b"x",
    "My Model/desktop.ini": b"x",
    "My Model/m.onnx:Zone.Identifier": b"[ZoneTransfer]",
}
PACKINGS = {
    "tar": {"body": tar(PLAIN)},
    "tar of a dot": {"body": tar({f"./{name}": data for name, data in PLAIN.items()})},
    "tar.gz with litter": {"body": tar(IN_FOLDER | LITTER, "w:gz")},
    "tar.bz2": {"body": tar(IN_FOLDER, "w:bz2")},
    "zip with litter": {"body": zipped(LITTER | IN_FOLDER | {"My Model/": b""})},
    "zip from Windows": {"body": zipped({name.replace("/", "\\"): data for name, data in IN_FOLDER.items()})},
    "zip from macOS": {"body": zipped({unicodedata.normalize("NFD", name): data for name, data in PLAIN.items()})},
    "zip with a root entry": {"body": zipped({"/": b""} | PLAIN)},
    "zip with a folder in an old code page": {"body": zipped({"Mod#le#/m.onnx": INLINE}).replace(b"#le#", b"\x8ales")},
    "zip of unmarked UTF-8": {
        "body": zipped({"m.onnx": GRAPH, "donn##es/w.bin": DATA}).replace(b"n##es", "nées".encode())
    },
    "other files": {"body": tar(PLAIN | {"README.md": b"# Model"})},
    "a choice": {"body": tar(IN_FOLDER | {"My Model/other.onnx": b"x"}), "model": "m.onnx"},
    "form": {"body": None, "files": [("files", (name, data)) for name, data in PLAIN.items()]},
    "form without folders": {"body": None, "files": {"model": ("blob", GRAPH), "weights": ("w.bin", DATA)}},
    "form with an archive": {"body": None, "files": {"model": ("m.zip", zipped(PLAIN))}},
    "in small pieces": {"body": iter([tar(PLAIN)[:3], tar(PLAIN)[3:]])},
}


@pytest.fixture(scope="module")
def key(server):
    return server.compile(SOURCE, verify="load")["key"]


@pytest.mark.parametrize("packing", PACKINGS)
def test_packing(server, key, packing):
    answer = server.compile(**PACKINGS[packing], verify="load")
    assert (answer["cache"], answer["key"]) == ("hit", key)


def test_what_the_tar_command_packs(server, key, tmp_path):
    for name, data in IN_FOLDER.items():
        models.saved(data, tmp_path / name)
    subprocess.run(["tar", "czf", "packed.tgz", "My Model"], cwd=tmp_path, check=True)
    answer = server.compile(tmp_path / "packed.tgz", verify="load")
    assert (answer["key"], answer["model"]) == (key, "m_ctx.onnx")
