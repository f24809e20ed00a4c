"""A small folder of models, as an exporter writes one."""

import io
import tarfile

from . import models, stock


class Folder:
    """An encoder, and a decoder that has a weight file and a dimension of another name."""

    def __init__(self):
        self.sources = {"encoder.onnx": models.dense(), "onnx/decoder.onnx": models.dense(batch="beams")}
        graph, weights = models.split(self.sources["onnx/decoder.onnx"], "decoder.onnx_data")
        self.plain = {"tokenizer.json": weights[:64].hex().encode(), "a b/#1 %20é&.txt": b""}
        self.files = self.plain | {
            "encoder.onnx": self.sources["encoder.onnx"].SerializeToString(),
            "onnx/decoder.onnx": graph,
            "onnx/decoder.onnx_data": weights,
        }

    def saved(self, folder):
        for path, content in self.files.items():
            models.saved(content, folder / path)
        return folder

    def assert_is_ready(self, *folders):
        """Each has the plain files, and models that the stock runtime runs as their sources."""
        for folder in folders:
            assert {path: (folder / path).read_bytes() for path in self.plain} == self.plain
            assert not (folder / "onnx" / "decoder.onnx_data").exists()
        pairs = [(folder / path, source) for folder in folders for path, source in self.sources.items()]
        assert all(b"EPContext" in path.read_bytes() for path, _ in pairs)
        seen = stock.run([stock.Case(path, models.feed()) for path, _ in pairs])
        for facts, (_, source) in zip(seen, pairs, strict=True):
            stock.assert_close(facts["values"], stock.reference(source, models.feed()))


def tree(folder):
    """Every file but epcache's records of what it saved."""
    files = (path for path in folder.rglob("*") if path.is_file() and ".epcache-saved" not in path.parts)
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def untarred(content):
    with tarfile.open(fileobj=io.BytesIO(content)) as archive:
        return {entry.name: archive.extractfile(entry).read() for entry in archive}
