"""MLflow's model registry, through its REST API."""

import functools
import posixpath
from collections.abc import Mapping
from urllib.parse import urlsplit

import httpx
from pydantic import AliasPath, BaseModel, Field

from epcache.config.hooks import RegistryHook
from epcache.config.settings import Settings
from epcache.hooks.bucket_files import bucket_files
from epcache.hooks.records import RegistryEvent, RegistryVersion, ReportedResult, Text
from epcache.hooks.registry import CompiledVersion, NothingToImportError, Registry, RemoteFile, parse
from epcache.hooks.remote import Document, quoted
from epcache.hooks.signatures import SignatureScheme
from epcache.store.namespace.cache import Cache
from epcache_base.problems import Problem
from epcache_client.protocol.builds import CompileResult
from epcache_client.protocol.bundles import BundleResult

_SCHEME = SignatureScheme("x-mlflow-delivery-id", "x-mlflow-timestamp", "x-mlflow-signature")
_ARTIFACTS = "/api/2.0/mlflow-artifacts/artifacts"
_MAX_TAG = 4000


class _Header(BaseModel):
    entity: str
    action: str
    workspace: Text | None = None


class _Subject(BaseModel):
    name: Text = Field(validation_alias=AliasPath("data", "name"))
    version: Text = Field(validation_alias=AliasPath("data", "version"))
    alias: Text | None = Field(None, validation_alias=AliasPath("data", "alias"))


class _Tag(BaseModel):
    key: str


class _ModelVersion(BaseModel):
    version: Text
    aliases: list[Text] = []
    tags: list[_Tag] = []
    creation_timestamp: int = 0


class _VersionResponse(BaseModel):
    model_version: _ModelVersion


class _Location(BaseModel):
    artifact_uri: str


class _Run(BaseModel):
    artifact_uri: str = Field(validation_alias=AliasPath("run", "info", "artifact_uri"))


class _ListedFile(BaseModel):
    path: str
    is_dir: bool = False


class _Listing(BaseModel):
    files: list[_ListedFile] = []


class MLflowRegistry(Registry):
    counts_versions = True

    def __init__(self, hook: RegistryHook, event: RegistryEvent) -> None:
        super().__init__(hook, event)
        self._prefixes = hook.artifact_prefixes
        host = httpx.URL(hook.url).netloc.decode()
        advice = f"MLflow does not answer to the name {host}. Add that to its --allowed-hosts."
        self.remote.advice_on_403 = {b"Invalid Host header": advice}

    @staticmethod
    def events(secret: str, headers: Mapping[str, str], body: bytes) -> list[RegistryEvent]:
        """Verify the signature, and return the event if it is a new version or alias."""
        delivery, _ = _SCHEME.verify(secret, headers, body)
        header = parse(_Header, body)
        # Tags are not among these, so those that epcache sets start nothing.
        if header.action != "created" or header.entity not in ("model_version", "model_version_alias"):
            return []
        if header.workspace not in (None, "default"):  # every call would reach the default one's model of that name
            detail = f"The workspace {header.workspace!r} is not supported. Use the default one."
            raise Problem("invalid_request", detail)
        subject = parse(_Subject, body)
        return [RegistryEvent(id=delivery, model=subject.name, version=subject.version, tag=subject.alias)]

    def find(self) -> RegistryVersion:
        """Return the event's version, unless its alias has moved on since."""
        event = self.event
        found = self._version(event.version or "")
        if event.tag and event.tag not in found.aliases:
            raise NothingToImportError(f"The alias {event.tag!r} has left version {found.version} since.")
        uri = self._get(_Location, "model-versions/get-download-uri", name=event.model, version=found.version)
        # A model that was deleted and made again counts its versions from 1.
        return RegistryVersion(id=found.version, place=f"{found.creation_timestamp} {uri.artifact_uri}")

    def files(self, version: RegistryVersion, settings: Settings) -> dict[str, RemoteFile]:
        """List the version's artifacts, in a bucket or on the MLflow server. Raises `too_large`."""
        uri = version.place.partition(" ")[2]
        if uri.startswith("runs:/"):
            run, _, path = uri.removeprefix("runs:/").lstrip("/").partition("/")
            uri = posixpath.join(self._get(_Run, "runs/get", run_id=run).artifact_uri, path)
        if uri.startswith("s3://"):
            return bucket_files(uri, self._prefixes, settings)
        return self._served_files(self._path_on_server(uri), settings.max_upload_files)

    def _served_files(self, root: str, limit: int) -> dict[str, RemoteFile]:
        paths: list[str] = []
        folders = [""]
        for folder in folders:
            query = {"path": f"{root}/{folder}".rstrip("/")}
            for entry in self.remote.get(_Listing, self.remote.url + _ARTIFACTS, params=query).files:
                found = folders if entry.is_dir else paths
                found.append(posixpath.join(folder, posixpath.basename(entry.path)))
            if len(paths) + len(folders) > limit:
                raise Problem("too_large", f"The version has more than {limit:,} files (max_upload_files).")
        # If the root is itself a file, its listing is empty.
        places = {path: f"{root}/{path}" for path in paths} or {posixpath.basename(root): root}
        return {
            path: RemoteFile(functools.partial(self.remote.chunks, f"{self.remote.url}{_ARTIFACTS}/{quoted(place)}"))
            for path, place in places.items()
        }

    def aliases(self, version: RegistryVersion) -> list[str]:
        """Return the aliases that MLflow has on the version now."""
        return self._version(version.id).aliases

    def report_success(self, version: RegistryVersion, compiled: CompiledVersion) -> None:
        """Tag the version with its name in epcache and the address of each result."""
        for label, result in compiled.builds:
            self._set_address(version, label, result, compiled.cache)
        self._change_tag("POST", "set-tag", version, "model", value=compiled.name)
        self._set_succeeded(version)  # last, so that whoever waits for it finds the others

    def place_of(self, reported: ReportedResult, compiled: CompiledVersion) -> str | None:
        """Return the version and the tag that has the result's address."""
        return f"{self.event.model}:{reported.version.id} epcache.{_tag_of(reported.label, reported.result)}"

    def is_ours(self, reported: ReportedResult) -> bool:
        """Return whether the version is still there, and is not another of the same number."""
        try:
            found = self._version(reported.version.id)
        except Problem as problem:
            if problem.code == "not_found":
                return False
            raise
        return reported.version.place.startswith(f"{found.creation_timestamp} ")

    def withdraw(self, reported: ReportedResult, problem: Problem) -> None:
        """Tag the version as failed, and take the result's address away."""
        self.report_failure(reported.version, problem)
        self._delete_tag(reported.version, _tag_of(reported.label, reported.result))

    def restore(self, reported: ReportedResult, cache: Cache, *, is_last: bool) -> None:
        """Tag the version with the result's address again."""
        self._set_address(reported.version, reported.label, reported.result, cache)
        if is_last:
            self._set_succeeded(reported.version)

    def report_failure(self, version: RegistryVersion, problem: Problem) -> None:
        """Tag the version with the problem's code and detail."""
        self._change_tag("POST", "set-tag", version, "error", value=f"{problem.code}: {problem.detail}"[:_MAX_TAG])
        self._change_tag("POST", "set-tag", version, "status", value="failed")

    def _set_address(
        self, version: RegistryVersion, label: str, result: CompileResult | BundleResult, cache: Cache
    ) -> None:
        address = (cache.settings.public_url or "") + result.tar
        self._change_tag("POST", "set-tag", version, _tag_of(label, result), value=address)

    def _set_succeeded(self, version: RegistryVersion) -> None:
        self._delete_tag(version, "error")
        self._change_tag("POST", "set-tag", version, "status", value="succeeded")

    def _delete_tag(self, version: RegistryVersion, key: str) -> None:
        if _Tag(key=f"epcache.{key}") in self._version(version.id).tags:
            self._change_tag("DELETE", "delete-tag", version, key)

    def _path_on_server(self, uri: str) -> str:
        """Return the artifact path in `uri`. Whoever registers a version chooses it, so other servers are refused."""
        proxied = f"{self.remote.url}{_ARTIFACTS}/"
        if uri.startswith(proxied):
            return uri.removeprefix(proxied).strip("/")
        if uri.startswith("mlflow-artifacts:"):
            return urlsplit(uri).path.strip("/")
        raise Problem(
            "forbidden_origin",
            f"The version's files are at a {uri.partition(':')[0][:20]!r} address, not on the MLflow server or in S3. "
            "Run MLflow with --serve-artifacts, and log the model through it.",
        )

    def _version(self, number: str) -> _ModelVersion:
        return self._get(_VersionResponse, "model-versions/get", name=self.event.model, version=number).model_version

    def _get(self, kind: type[Document], route: str, **query: str) -> Document:
        return self.remote.get(kind, f"{self.remote.url}/api/2.0/mlflow/{route}", params=query)

    def _change_tag(self, method: str, route: str, version: RegistryVersion, key: str, **fields: str) -> None:
        body = {"name": self.event.model, "version": version.id, "key": f"epcache.{key}", **fields}
        self.remote.call(method, f"{self.remote.url}/api/2.0/mlflow/model-versions/{route}", json=body)


def _tag_of(label: str, result: CompileResult | BundleResult) -> str:
    return f"artifact.{result.target}.{label}".rstrip(".")
