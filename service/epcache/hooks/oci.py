"""OCI registries. A version is a manifest, tags are its aliases, and results go back under tags of their own."""

import contextlib
import functools
import hashlib
import json
from collections.abc import Mapping
from typing import Any

from pydantic import AliasChoices, AliasPath, AwareDatetime, BaseModel, Field

from epcache.app.bundles import Bundler
from epcache.config.hooks import RegistryHook
from epcache.config.settings import Settings
from epcache.domain.downloads import blob_download, file_download
from epcache.hooks import names
from epcache.hooks.oci_repository import INDEXES, MANIFEST, MANIFESTS, OciRepository
from epcache.hooks.records import RegistryEvent, RegistryVersion, ReportedResult, Text
from epcache.hooks.registry import CompiledVersion, NothingToImportError, Registry, RemoteFile, parse
from epcache.hooks.signatures import check_secret
from epcache.store.namespace import reader
from epcache.store.namespace.cache import Cache
from epcache_base.problems import Problem
from epcache_client.protocol.bundles import BundleResult

_COMPILED = "application/vnd.epcache.context.v1+json"
_NOTICE = "DISPROVED.txt"
_TITLE, _UNPACK = "org.opencontainers.image.title", "io.deis.oras.content.unpack"


class _Notification(BaseModel):
    id: str
    action: str
    timestamp: AwareDatetime
    media_type: str = Field("", validation_alias=AliasPath("target", "mediaType"))
    repository: Text = Field(validation_alias=AliasPath("target", "repository"))
    tag: Text | None = Field(None, validation_alias=AliasPath("target", "tag"))


class _Resource(BaseModel):
    digest: str = ""
    tag: str = Field("", pattern=r"^[\w.:-]{0,128}$")


class _Push(BaseModel):
    resources: list[_Resource]
    model: Text = Field(validation_alias=AliasPath("repository", "repo_full_name"))


class _Envelope(BaseModel):
    events: list[_Notification] = []
    type: str = ""


class _HarborPayload(BaseModel):
    time: AwareDatetime = Field(validation_alias=AliasChoices("occur_at", "time"))
    push: _Push = Field(validation_alias=AliasChoices("event_data", "data"))


class _Descriptor(BaseModel):
    media_type: str = Field("", alias="mediaType")
    digest: str = Field("", pattern="^[a-z0-9]+:[0-9a-f]+$")
    annotations: dict[str, str] = {}


class _Manifest(BaseModel):
    config: _Descriptor | None = None
    layers: list[_Descriptor] | None = None


class OciRegistry(Registry):
    def __init__(self, hook: RegistryHook, event: RegistryEvent) -> None:
        super().__init__(hook, event)
        self._repository = OciRepository(self.remote, event.model)

    @staticmethod
    def events(secret: str, headers: Mapping[str, str], body: bytes) -> list[RegistryEvent]:
        """Check the secret, and return an event for each tagged push in Distribution's or Harbor's format."""
        given = headers.get("authorization", "")
        check_secret(secret.removeprefix("Bearer "), given.removeprefix("Bearer "), "Authorization")
        envelope = parse(_Envelope, body)
        if envelope.type in ("PUSH_ARTIFACT", "harbor.artifact.pushed"):
            harbor = parse(_HarborPayload, body)
            model, time = harbor.push.model, harbor.time.timestamp()
            # Harbor gives the digest as the tag of a push that has none.
            tagged = [each for each in harbor.push.resources if each.tag and ":" not in each.tag]
            return [RegistryEvent(id=f"{model} {each} {time}", model=model, tag=each.tag, time=time) for each in tagged]
        return [
            RegistryEvent(id=each.id, model=each.repository, tag=each.tag, time=each.timestamp.timestamp())
            for each in envelope.events
            if each.action == "push" and each.tag and each.media_type in (*MANIFESTS, *INDEXES)
        ]

    def find(self) -> RegistryVersion:
        """Return the manifest that the tag points to now, unless it is an image, an index or a result."""
        try:
            body = self._repository.manifest(self.event.tag or "")
        except Problem as problem:
            if problem.code == "not_found":
                raise NothingToImportError(f"The registry has no tag {self.event.tag!r} there any more.") from None
            raise
        manifest = self.remote.parse(_Manifest, body)
        if manifest.config and manifest.config.media_type == _COMPILED:
            raise NothingToImportError("This is a compiled model that epcache pushed.")
        if not any(_TITLE in layer.annotations for layer in manifest.layers or []):
            raise NothingToImportError(
                "This is an image or an index, not named files. Push the model with `oras push`."
            )
        digest = hashlib.sha256(body).hexdigest()
        return RegistryVersion(id=f"sha256-{digest}", place=f"sha256:{digest}")

    def files(self, version: RegistryVersion, settings: Settings) -> dict[str, RemoteFile]:
        """Return the manifest's named layers. A layer's own `urls` are never used."""
        return {
            layer.annotations[_TITLE]: RemoteFile(
                functools.partial(self._repository.blob, layer.digest),
                layer.digest.removeprefix("sha256:") if layer.digest.startswith("sha256:") else None,
                layer.annotations.get(_UNPACK) == "true",
            )
            for layer in self.remote.parse(_Manifest, self._repository.manifest(version.place)).layers or []
            if _TITLE in layer.annotations
        }

    def report_success(self, version: RegistryVersion, compiled: CompiledVersion) -> None:
        """Push each result as `TAG-TARGET` or `TAG-TARGET-VARIANT`."""
        if not compiled.aliases:  # the tag has moved on
            return
        for label, result in compiled.builds:
            self._push(compiled.cache, ReportedResult(event=self.event, version=version, label=label, result=result))

    def place_of(self, reported: ReportedResult, compiled: CompiledVersion) -> str | None:
        """Return the result's repository and tag."""
        return f"{self.event.model}:{_tag_of(reported)}" if compiled.aliases else None

    def is_ours(self, reported: ReportedResult) -> bool:
        """Return whether the tag has this key's result or its notice, or is gone because it was withdrawn."""
        if (body := self._tagged(reported)) is None:
            return reported.is_withdrawn
        config = self.remote.parse(_Manifest, body).config
        return bool(config and config.digest == f"sha256:{hashlib.sha256(_config_of(reported)).hexdigest()}")

    def withdraw(self, reported: ReportedResult, problem: Problem) -> None:
        """Delete the result's manifest. If the registry does not allow that, point the tag to a notice."""
        if body := self._tagged(reported):
            self._repository.delete_manifest(f"sha256:{hashlib.sha256(body).hexdigest()}")
        if self._tagged(reported):
            notice = self._push_bytes(f"{problem.detail}\n".encode())
            self._tag(reported, [{"mediaType": "text/plain", **notice, "annotations": {_TITLE: _NOTICE}}])

    def restore(self, reported: ReportedResult, cache: Cache, *, is_last: bool) -> None:
        """Push the result under its tag again."""
        self._push(cache, reported)

    def _tagged(self, reported: ReportedResult) -> bytes | None:
        try:
            return self._repository.manifest(_tag_of(reported))
        except Problem as problem:
            if problem.code == "not_found":
                return None
            raise

    def _push(self, cache: Cache, reported: ReportedResult) -> None:
        """Push each file as a named layer, and then the manifest. The same result gives the same digest."""
        result = reported.result
        if isinstance(result, BundleResult):
            files = Bundler(cache).downloads(result)
        else:
            stored = cache.servable(result.key)
            files = {file.name: file_download(stored, file.name, embed=False) for file in result.files}
            if result.self_test and stored.self_test:
                files[result.self_test.name] = blob_download(stored.self_test)
        layers: list[dict[str, Any]] = []
        for name, download in files.items():
            content = functools.partial(reader.read, cache, download, range(download.size))
            pushed = self._repository.put_blob(download.etag, download.size, content)
            layers.append({"mediaType": "application/octet-stream", **pushed, "annotations": {_TITLE: name}})
        self._tag(reported, layers)

    def _tag(self, reported: ReportedResult, layers: list[dict[str, Any]]) -> None:
        config = {"mediaType": _COMPILED, **self._push_bytes(_config_of(reported))}
        manifest = {"schemaVersion": 2, "mediaType": MANIFEST, "config": config, "layers": layers}
        self._repository.put_manifest(_tag_of(reported), _json(manifest))

    def _push_bytes(self, content: bytes) -> dict[str, str | int]:
        digest = hashlib.sha256(content).hexdigest()
        return self._repository.put_blob(digest, len(content), lambda: contextlib.nullcontext(iter([content])))


def _tag_of(reported: ReportedResult) -> str:
    tag = "-".join(filter(None, (reported.event.tag, reported.result.target, reported.label)))
    return tag if len(tag) <= 128 else names.renamed(tag)


def _config_of(reported: ReportedResult) -> bytes:
    facts = {"key", "model", "target", "platform", "provider", "device", "provider_options", "compatibility"}
    return _json(reported.result.model_dump(include=facts) | {"source": reported.version.place})


def _json(document: Mapping[str, Any]) -> bytes:
    return json.dumps(document, sort_keys=True).encode()
