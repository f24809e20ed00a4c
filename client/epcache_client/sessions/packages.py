"""What lies in a folder that `export` wrote, or that `pull` or another tool has downloaded."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from epcache_base.digests import digest_of
from epcache_base.files import sha256_of
from epcache_base.paths import relative_path
from epcache_base.problems import Problem
from epcache_client.local.cache import LocalCache
from epcache_client.local.stamps import stamp_of
from epcache_client.protocol.layout import INDEX_FILE, SOURCE_NAME
from epcache_client.protocol.package import MANIFEST, METADATA
from epcache_client.protocol.verification import least_of
from epcache_client.sessions.records import CachedArtifact

_FORMAT = 1
_DAMAGE = (OSError, ValueError, LookupError, TypeError, AttributeError)


class Contents(NamedTuple):
    folder: Path
    digests: Mapping[str, str]
    """By path."""


class Package(NamedTuple):
    folder: Path
    version: str | None
    is_folder: bool | None
    """None for a pulled folder that may be either: a model with buckets, or a folder of just that."""
    variants: list[CachedArtifact]
    source: str | None
    """Its entry."""
    entries: Mapping[str, Contents]
    unreadable: Sequence[str] = ()
    """Why each of its other variants is not among the `variants`. An installer may leave some out."""


class _Intact(NamedTuple):
    stamps: Mapping[str, list[int]]


class PackageCache(LocalCache):
    """The local cache for the records, with a package's folders as its entries. They are never written."""

    def __init__(self, cache: LocalCache, package: Package) -> None:
        super().__init__(cache.folder, cache.max_bytes)
        self._entries = package.entries

    def folder_of(self, entry: str) -> Path:
        """Return a variant's folder."""
        return self._entries[entry].folder

    def is_whole(self, entry: str, *, rehash: bool = False) -> bool:
        """Return whether a variant has no `damage`."""
        return self.damage(entry, rehash=rehash) is None

    def damage(self, entry: str, *, rehash: bool = False) -> str | None:
        """Return which file is missing or wrong. One is hashed with `rehash`, or if it has changed since its check."""
        folder, digests = self._entries[entry]
        key, stamps = ["package", str(folder), entry], {}
        known = (not rehash and self.read(key, _Intact)) or _Intact({})
        for name, digest in digests.items():
            try:
                stamps[name] = stamp_of(folder / name)
                if stamps[name] != known.stamps.get(name) and sha256_of(folder / name) != digest:
                    return f"{folder / name} is not the file that was saved there"
            except OSError as error:
                return f"{folder / name} cannot be read ({error.strerror})"
        if stamps != known.stamps:
            self.write(key, _Intact(stamps))
        return None


def read_package(folder: Path, *, index_names: str) -> Package | None:
    """Return an export, or a folder that has just one index of these names; None for any other folder.

    Raises `invalid_bundle`.
    """
    folder = folder.resolve()  # once, since a link to it may be switched to another version
    indexes = list(folder.glob(index_names))
    try:
        return _exported(folder) or (_pulled(folder, indexes[0]) if len(indexes) == 1 else None)
    except _DAMAGE as error:
        detail = f"{folder} cannot be read as a compiled folder or a package ({error!r}). Save it again."
        raise Problem("invalid_bundle", detail) from None


def _exported(folder: Path) -> Package | None:
    content = (folder / MANIFEST).read_bytes() if (folder / MANIFEST).is_file() else b""
    if b'"package_version"' not in content or b'"epcache"' not in content:  # a source may have another tool's
        return None
    manifest = json.loads(content)
    if (own := manifest[METADATA]["epcache"])["format"] > _FORMAT:
        raise Problem("invalid_bundle", f"A newer epcache has written {folder}. Upgrade this client.")
    version = f"{manifest['package_name']}:{manifest['package_version']}"
    variants, entries, source, unreadable = [], {}, None, []
    for each in own["variants"]:
        try:
            record, contents = _variant(folder / relative_path(each["index"]))
        except _DAMAGE as error:
            unreadable.append(f"{each['index']} cannot be read ({error}).")
            continue
        entries[record.entry] = contents
        variants.append(record._replace(version=version, compatibility=each["compatibility"]))
    if own["source"]:
        contents = _contents(folder / relative_path(own["source"]["folder"]), own["source"])
        entries[source := digest_of(contents.digests)] = contents
    return Package(folder, version, own["is_folder"], variants, source, entries, unreadable)


def _pulled(folder: Path, file: Path) -> Package | None:
    if not (index := json.loads(file.read_bytes()))["key"]:  # a sidecar has put a source there
        return None
    record, contents = _variant(file)
    is_folder = None if SOURCE_NAME in index.get("models", ()) else "models" in index
    return Package(folder, record.version, is_folder, [record], None, {record.entry: contents})


def _variant(file: Path) -> tuple[CachedArtifact, Contents]:
    index = json.loads(file.read_bytes())
    contents = _contents(file.parent, index)
    facts = {name: index[name] for name in ("provider", "device", "provider_options", "key", "target")}
    record = CachedArtifact(
        digest_of([index["key"], contents.digests]), INDEX_FILE, **facts, version=index.get("version")
    )
    if "models" not in index:
        model = relative_path(index["files"][0]["name"])
        proofs = {model: least_of([index.get("verified")])}
        return record._replace(model=model, self_test=index.get("self_test"), proofs=proofs), contents
    models = {path: each for path, each in index["models"].items() if each}
    tested = [each for each in models.values() if each.get("self_test")]
    tests = [[each["files"], each["self_test"], each["provider_options"]] for each in tested]
    proofs = {path: least_of([each.get("verified")]) for path, each in models.items()}
    return record._replace(self_tests=tests, proofs=proofs), contents


def _contents(folder: Path, listed: Mapping[str, Any]) -> Contents:
    return Contents(folder, {relative_path(each["name"]): each["sha256"] for each in listed["files"]})
