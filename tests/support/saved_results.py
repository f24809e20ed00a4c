"""Results that are saved with no server, and whose models are just enough like compiled ones."""

import json

from epcache_client.local.saving.file_sets import FileSet
from epcache_client.local.saving.updates import save_results
from epcache_client.protocol.builds import File
from epcache_client.terminal import silent

from .servers import sha256


def blob(content):
    return f"{sha256(content)[:32]}.bin"


def compiled(content, name="m.onnx"):
    """A model's files, blob first."""
    folder = name[: name.rfind("/") + 1]
    return {folder + blob(content): content, name: b"\x08\x0a\x12\x07epcache " + blob(content).encode()}


def indexed(files):
    """A bundle's files."""
    listed = [{"name": name, "size": len(content), "sha256": sha256(content)} for name, content in files.items()]
    return files | {"epcache.json": json.dumps({"key": "k", "provider": "p", "files": listed}).encode()}


def save(destination, files, fails=None, sources=()):
    """Saves a bundle, or else the model that is the last of `files`. Returns the names that were downloaded."""
    fetched = []

    def fetch(file, offset):
        fetched.append(file.name)
        yield b"wrong" if file.name == fails else files[file.name][offset:]

    listed = [File(name=name, size=len(content), sha256=sha256(content), url="") for name, content in files.items()]
    is_bundle = "epcache.json" in files
    result = FileSet("bundle", listed, index="epcache.json") if is_bundle else FileSet(listed[-1].name, listed)
    save_results([result], destination, fetch, silent, sources)
    return fetched
