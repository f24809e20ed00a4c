"""What is saved together, and is replaced together by its next version."""

import hashlib
import posixpath
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from epcache_base.files import sha256_of
from epcache_base.problems import Problem
from epcache_client.protocol.builds import CompileResult, File, Resolved, Result, StoredFile
from epcache_client.protocol.bundles import BundleResult, index_file
from epcache_client.protocol.layout import INDEX_FILE, index_beside
from epcache_client.protocol.models import ModelVersion
from epcache_client.protocol.spec import OpenModel
from epcache_client.protocol.verification import Verified, least_of

Content = bytes | Path
"""A file that is not downloaded. A path is that of a scratch file, which saving may move."""


class ModelIndex(OpenModel):
    """The contents of `NAME.epcache.json`, which tells an application how to open the model `NAME.onnx` beside it."""

    format: int = 1
    version: str | None
    """`NAME:VERSION`, for a named model."""
    key: str
    target: str
    provider: str
    device: str
    provider_options: dict[str, str]
    verified: Verified
    """What the server has shown."""
    self_test: str | None
    """Its file's name."""
    files: list[StoredFile]
    """The model is the first."""


@dataclass(frozen=True)
class FileSet:
    name: str
    """It replaces the result of this name in its folder. A single model has the name of its file."""
    files: Sequence[File] = ()
    """Where they cannot appear at once, they appear in this order. So a file comes before one that refers to it."""
    folder: str = ""
    """Relative to the destination. All other paths are relative to this."""
    index: str | None = None
    """The file that lists the others, if this kind of result can have one."""
    contents: Mapping[str, Content] = field(default_factory=dict)
    is_earlier_version: Callable[[bytes], bool] | None = None
    """Tells by its bytes whether epcache wrote the file called `name`, if no record says so."""

    def with_downloads(self, files: Sequence[File]) -> Self:
        """Return the result with further files of the server's. Their names may have folders."""
        return replace(self, files=[*self.files, *files])

    def with_contents(self, contents: Mapping[str, Content]) -> Self:
        """Return the result with further files that are at hand, by path."""
        files = [File(**dict(_described(name, content)), url="") for name, content in contents.items()]
        return replace(self.with_downloads(files), contents={**self.contents, **contents})

    def path_of(self, name: str) -> str:
        """Return the path of one of its files in the destination."""
        return posixpath.join(self.folder, name)


def file_set_of(answer: Result | ModelVersion, folder: str = "") -> FileSet:
    """Return what is saved of a server's answer. What `pull` has resolved also gets its self-test and an index."""
    files = answer.files[::-1]
    if isinstance(answer, ModelVersion):
        return FileSet("source", files, folder)
    if not isinstance(answer, CompileResult):
        return FileSet("bundle", files, folder, INDEX_FILE)
    saved = FileSet(answer.model, files, folder, index_beside(answer.model))
    if not isinstance(answer, Resolved):
        return saved
    tests = [answer.self_test] if answer.self_test else []
    shown = {"verified": least_of([answer.report.proof.verified]), "self_test": tests[0].name if tests else None}
    index = ModelIndex.model_validate(dict(answer) | shown | {"files": [*answer.files, *tests]})
    return saved.with_downloads(tests).with_contents(
        {index_beside(answer.model): index.model_dump_json(indent=2).encode() + b"\n"}
    )


def portable_set_of(result: Result) -> FileSet:
    """Return the files of a resolved result, with an index whose provider options work on any system."""
    portable = result.portable()
    saved = file_set_of(portable)
    if not isinstance(portable, BundleResult):
        return saved
    others = [file for file in saved.files if file.name != INDEX_FILE]
    return replace(saved, files=others).with_contents({INDEX_FILE: index_file(portable)})


def quantised_sets_of(result: Result) -> list[FileSet]:
    """Return each quantised ONNX model of a result, with its weights. Raises `invalid_request` if it has none."""
    sets = []
    models = dict(result.artifacts())
    for source, routing in result.routings().items():
        models[source] = [models.pop(graph.model) for graph in routing.graphs][-1]  # one serves every size
    for path, each in models.items():
        if files := each.quantised_beside(posixpath.basename(path)):
            sets.append(FileSet(files[0].name, files[::-1], posixpath.dirname(path)))
    if not sets:
        raise Problem(
            "invalid_request", "epcache has not quantised this model, so there is none to save. Add `quantize`."
        )
    return sets


def _described(name: str, content: Content) -> StoredFile:
    if isinstance(content, Path):
        return StoredFile(name=name, size=content.stat().st_size, sha256=sha256_of(content))
    return StoredFile(name=name, size=len(content), sha256=hashlib.sha256(content).hexdigest())
