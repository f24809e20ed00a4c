"""Fuzz targets: `python targets.py reader|archives CORPUS [libFuzzer flags]`. Only a clear refusal may come out."""

import contextlib
import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["ep_context", "epcache.uploads", "tarfile", "zipfile"]):
    for name in ("tarfile", "zipfile"):
        sys.modules.pop(name, None)
    from ep_context import ModelError
    from ep_context.reader import read_graph
    from epcache.config.settings import Settings
    from epcache.uploads.bodies import Part
    from epcache.uploads.selection import select_source
    from epcache.uploads.spool import Spools
    from epcache_base.problems import Problem

import onnx
from google.protobuf.message import DecodeError

SETTINGS = Settings(max_upload_size=1 << 20, max_upload_files=20)


def reader(data):
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(data)
        with contextlib.suppress(ModelError):
            graph = read_graph(file.name)
            written = b"".join(graph.into_stream())
            assert outcome(written) == outcome(data)


def archives(data):
    with tempfile.TemporaryDirectory() as folder, Spools.within(Path(folder)) as spools:
        with contextlib.suppress(ModelError, Problem):
            source = select_source([Part("", "", spools.copy([data]))], spools, SETTINGS, None, None)
            assert not any(path.startswith("/") or ".." in path.split("/") for path in source.files)
        assert all(path.name.startswith("received-") for path in Path(folder).iterdir())
        assert sum(path.stat().st_size for path in Path(folder).iterdir()) <= len(data) + SETTINGS.max_upload_size


def outcome(data):
    """The reader does not look inside a payload, so damage there must come out as it went in."""
    try:
        return onnx.ModelProto.FromString(data).SerializeToString()
    except DecodeError:
        return None


atheris.Setup([sys.argv[0], *sys.argv[2:]], {"reader": reader, "archives": archives}[sys.argv[1]])
atheris.Fuzz()
