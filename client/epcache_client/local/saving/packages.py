"""The files of an export: a folder for each target as `pull` saves it, the source's, and the manifest."""

import json
import posixpath
from collections.abc import Iterator, Mapping, Sequence
from pathlib import PurePosixPath
from typing import Any

from epcache_client.local.saving.file_sets import FileSet, portable_set_of
from epcache_client.protocol import package
from epcache_client.protocol.builds import Result
from epcache_client.protocol.layout import GENAI_CONFIG
from epcache_client.protocol.models import Credits, ModelVersion
from epcache_client.protocol.package import Variant

SOURCE_FOLDER = "cpu"
_COMPONENT, _CPU = "model", ("CPUExecutionProvider", "cpu")


def package_of(version: ModelVersion, results: Sequence[Result], source: FileSet | None) -> FileSet:
    """Return a package of these results, which have a target each, and of the `source` as the CPU's variant."""
    parts = {result.target: portable_set_of(result) for result in results}
    own: dict[str, Any] = {
        "format": 1,
        "is_folder": version.bundle is not None,
        **version.model_dump(include=set(Credits.model_fields), exclude_none=True),
        "variants": [
            {"index": f"{each.target}/{parts[each.target].index}", "compatibility": each.compatibility}
            for each in results
        ],
        "source": None,
    }
    if source:
        parts[SOURCE_FOLDER] = source
        files = [file.model_dump(exclude={"url"}) for file in source.files]
        own["source"] = {"folder": SOURCE_FOLDER, "files": files}
    about = {"package_name": version.name, "package_version": version.version, package.METADATA: {"epcache": own}}
    manifest = package.manifest(package.in_order(_variants(results, source)), about)
    return _joined(parts).with_contents({package.MANIFEST: manifest})


def genai_entry(config: bytes, folder: str) -> bytes:
    """Return a variant's configuration for the package's top, from where onnxruntime-genai opens just that variant.

    No published build of onnxruntime-genai, up to 0.18, can choose a variant itself.
    """

    def moved(section: dict[str, Any]) -> dict[str, Any]:
        paths = {name: value for name, value in section.items() if name.endswith("filename") and value}
        return section | {name: f"{folder}/{path}" for name, path in paths.items()}

    document = json.loads(config, object_hook=moved)
    document["model"]["tokenizer_dir"] = posixpath.join(folder, document["model"].get("tokenizer_dir", "")).rstrip("/")
    return (json.dumps(document, indent=4, ensure_ascii=False) + "\n").encode()


def _variants(results: Sequence[Result], source: FileSet | None) -> Iterator[Variant]:
    """Yield a component for each model, or one for the whole folder, which is what onnxruntime-genai demands."""
    cpu = PurePosixPath(SOURCE_FOLDER)
    if any(file.name == GENAI_CONFIG for file in results[0].files):
        yield from (Variant.of(each, _COMPONENT, PurePosixPath(each.target), None) for each in results)
        yield from [Variant(_COMPONENT, SOURCE_FOLDER, cpu, None, *_CPU)] if source else []
        return
    sources = {}
    for result in results:
        made_from = {graph.model: path for path, routing in result.routings().items() for graph in routing.graphs}
        for path, artifact in result.artifacts().items():
            component = posixpath.splitext(path)[0]
            sources[component] = made_from.get(path, path)
            yield Variant.of(artifact, component, PurePosixPath(result.target), path)
    present = {file.name for file in source.files} if source else set()
    yield from (Variant(name, SOURCE_FOLDER, cpu, path, *_CPU) for name, path in sources.items() if path in present)


def _joined(parts: Mapping[str, FileSet]) -> FileSet:
    """Return one result of all the folders, so that they are replaced together, and a dropped target's goes."""
    files = [
        file.model_copy(update={"name": f"{folder}/{file.name}"}) for folder in parts for file in parts[folder].files
    ]
    contents = {f"{folder}/{name}": each for folder in parts for name, each in parts[folder].contents.items()}
    return FileSet("package", files, contents=contents)
