"""OCI registries. A version is a manifest, tags are its aliases, and results go back under tags of their own."""

import contextlib
import functools
import hashlib
import json
import re
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from pydantic import AliasChoices, AliasPath, AwareDatetime, BaseModel, Field

from epcache.app.snapshots import downloads_of
from epcache.config.hooks import RegistryHook
from epcache.config.settings import Settings
from epcache.domain.oci import COMPILED, FILE, INDEX, MANIFEST, TITLE, facts_of
from epcache.hooks import names
from epcache.hooks.records import RegistryEvent, RegistryVersion, ReportedResult, Text
from epcache.hooks.registry import CompiledVersion, NothingToImportError, Registry, RemoteFile, parse
from epcache.hooks.remote import RemoteClient, quoted
from epcache.hooks.signatures import check_secret
from epcache.store.namespace import reader
from epcache.store.namespace.cache import Cache
from epcache_base.problems import Problem

_NOTICE = "DISPROVED.txt"
_UNPACK = "io.deis.oras.content.unpack"
MANIFESTS = (MANIFEST, "application/vnd.docker.distribution.manifest.v2+json")
INDEXES = (INDEX, "application/vnd.docker.distribution.manifest.list.v2+json")
_TOKEN_SECONDS = 30  # a token lasts at least 60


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
        if manifest.config and manifest.config.media_type == COMPILED:
            raise NothingToImportError("This is a compiled model that epcache pushed.")
        if not any(TITLE in layer.annotations for layer in manifest.layers or []):
            raise NothingToImportError(
                "This is an image or an index, not named files. Push the model with `oras push`."
            )
        digest = hashlib.sha256(body).hexdigest()
        return RegistryVersion(id=f"sha256-{digest}", place=f"sha256:{digest}")

    def files(self, version: RegistryVersion, settings: Settings) -> dict[str, RemoteFile]:
        """Return the manifest's named layers. A layer's own `urls` are never used."""
        return {
            layer.annotations[TITLE]: RemoteFile(
                functools.partial(self._repository.blob, layer.digest),
                layer.digest.removeprefix("sha256:") if layer.digest.startswith("sha256:") else None,
                layer.annotations.get(_UNPACK) == "true",
            )
            for layer in self.remote.parse(_Manifest, self._repository.manifest(version.place)).layers or []
            if TITLE in layer.annotations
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
            self._tag(reported, [{"mediaType": "text/plain", **notice, "annotations": {TITLE: _NOTICE}}])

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
        files = downloads_of(cache, reported.result)
        layers: list[dict[str, Any]] = []
        for name, download in files.items():
            content = functools.partial(reader.read, cache, download, range(download.size))
            pushed = self._repository.put_blob(download.etag, download.size, content)
            layers.append({"mediaType": FILE, **pushed, "annotations": {TITLE: name}})
        self._tag(reported, layers)

    def _tag(self, reported: ReportedResult, layers: list[dict[str, Any]]) -> None:
        config = {"mediaType": COMPILED, **self._push_bytes(_config_of(reported))}
        manifest = {"schemaVersion": 2, "mediaType": MANIFEST, "config": config, "layers": layers}
        self._repository.put_manifest(_tag_of(reported), _json(manifest))

    def _push_bytes(self, content: bytes) -> dict[str, str | int]:
        digest = hashlib.sha256(content).hexdigest()
        return self._repository.put_blob(digest, len(content), lambda: contextlib.nullcontext(iter([content])))


def _tag_of(reported: ReportedResult) -> str:
    tag = "-".join(filter(None, (reported.event.tag, reported.result.target, reported.label)))
    return tag if len(tag) <= 128 else names.renamed(tag)


def _config_of(reported: ReportedResult) -> bytes:
    return _json(facts_of(reported.result) | {"source": reported.version.place})


def _json(document: Mapping[str, Any]) -> bytes:
    return json.dumps(document, sort_keys=True).encode()


class _Grant(BaseModel):
    token: str = Field(validation_alias=AliasChoices("token", "access_token"), pattern="^[!-~]+$")


class OciRepository:
    def __init__(self, remote: RemoteClient, name: str) -> None:
        self._remote = remote
        self._name = name
        self._credentials = remote.authorization
        self._renew_at = 0.0

    def manifest(self, reference: str) -> bytes:
        """Return the manifest that a tag or digest refers to."""
        accept = {"Accept": ", ".join((*MANIFESTS, *INDEXES))}
        return self._remote.read(self._address(f"manifests/{reference}"), headers=accept)

    def blob(self, digest: str) -> Iterator[bytes]:
        """Stream the blob with this digest."""
        return self._remote.chunks(self._address(f"blobs/{digest}"))

    def put_manifest(self, tag: str, body: bytes) -> None:
        """Upload a manifest under `tag`."""
        self._remote.call("PUT", self._address(f"manifests/{tag}"), content=body, headers={"Content-Type": MANIFEST})

    def delete_manifest(self, digest: str) -> None:
        """Delete a manifest with all its tags, if the registry and the credentials allow that."""
        address = self._address(f"manifests/{digest}")
        self._renew_at = 0.0
        try:
            self._log_in("pull,push,delete")
            self._remote.call("DELETE", address, allow=[404])
        except Problem as problem:
            if problem.code != "upstream_refused":
                raise

    def put_blob(
        self, sha256: str, size: int, content: Callable[[], contextlib.AbstractContextManager[Iterator[bytes]]]
    ) -> dict[str, str | int]:
        """Upload a blob unless the registry has it, and return its descriptor's digest and size."""
        digest = f"sha256:{sha256}"
        if self._remote.call("HEAD", self._address(f"blobs/{digest}"), allow=[404]).status_code == 404:
            started = self._remote.call("POST", self._address("blobs/uploads") + "/")
            location = started.url.join(started.headers.get("location", "")).copy_add_param("digest", digest)
            headers = {"Content-Type": "application/octet-stream", "Content-Length": str(size)}
            with content() as chunks:
                self._remote.call("PUT", str(location), content=chunks, headers=headers)
        return {"digest": digest, "size": size}

    def _address(self, path: str) -> str:
        """Log in if that is due, and return the URL of `path`. A streamed body cannot be sent again after a 401."""
        if time.monotonic() >= self._renew_at:
            self._log_in()
            self._renew_at = time.monotonic() + _TOKEN_SECONDS
        return f"{self._remote.url}/v2/{quoted(f'{self._name}/{path}').replace('%3A', ':')}"

    def _log_in(self, actions: str = "pull,push") -> None:
        remote = self._remote
        remote.authorization = self._credentials if (self._credentials or "").startswith("Bearer ") else None
        challenge = remote.call("GET", f"{remote.url}/v2/", allow=[401]).headers.get("www-authenticate", "")
        remote.authorization = self._credentials
        fields = dict(re.findall(r'(\w+)="([^"]*)"', challenge))
        if challenge.lower().startswith("bearer ") and "realm" in fields:
            query = {"service": fields.get("service", ""), "scope": f"repository:{self._name}:{actions}"}
            remote.authorization = f"Bearer {remote.get(_Grant, fields['realm'], params=query).token}"
