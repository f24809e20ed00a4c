"""MLflow's model registry, through its REST API."""

import functools
import posixpath
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit

from pydantic import BaseModel

from epcache.domain.errors import Problem
from epcache.hooks.registry import CompiledVersion, Event, NoWorkError, Registry, RemoteFile, Text, Version, parse
from epcache.hooks.remote import Document, quoted
from epcache.hooks.signing import Scheme

_SCHEME = Scheme("x-mlflow-delivery-id", "x-mlflow-timestamp", "x-mlflow-signature")
_ARTIFACTS = "/api/2.0/mlflow-artifacts/artifacts"
_MAX_TAG = 4000


class _Header(BaseModel):
    entity: str
    action: str
    workspace: Text | None = None


class _Subject(BaseModel):
    name: Text
    version: Text
    alias: Text | None = None


class _Delivery(BaseModel):
    data: _Subject


class _Tag(BaseModel):
    key: str


class _ModelVersion(BaseModel):
    version: Text
    aliases: list[Text] = []
    tags: list[_Tag] = []
    creation_timestamp: int = 0


class _Found(BaseModel):
    model_version: _ModelVersion


class _Location(BaseModel):
    artifact_uri: str


class _RunInfo(BaseModel):
    info: _Location


class _Run(BaseModel):
    run: _RunInfo


class _Entry(BaseModel):
    path: str
    is_dir: bool = False


class _Listing(BaseModel):
    files: list[_Entry] = []


class MLflow(Registry):
    counts_versions = True

    @staticmethod
    def events(secret: str, headers: Mapping[str, str], body: bytes) -> list[Event]:
        delivery, _ = _SCHEME.verify(secret, headers, body)
        header = parse(_Header, body)
        # Tags are not among these, so those that `report` sets start nothing.
        if header.action != "created" or header.entity not in ("model_version", "model_version_alias"):
            return []
        if header.workspace not in (None, "default"):  # every call would reach the default one's model of that name
            raise Problem(
                "invalid_request", f"The workspace {header.workspace!r} is not supported. Use the default one."
            )
        subject = parse(_Delivery, body).data
        return [Event(id=delivery, model=subject.name, version=subject.version, tag=subject.alias)]

    def find(self) -> Version:
        event = self.event
        found = self._version(event.version or "")
        if event.tag and event.tag not in found.aliases:
            raise NoWorkError(f"The alias {event.tag!r} has left version {found.version} since.")
        uri = self._get(_Location, "model-versions/get-download-uri", name=event.model, version=found.version)
        # A model that was deleted and made again counts its versions from 1.
        return Version(id=found.version, place=f"{found.creation_timestamp} {uri.artifact_uri}")

    def files(self, version: Version, limit: int) -> dict[str, RemoteFile]:
        root = self._path_on_server(version.place.partition(" ")[2])
        paths: list[str] = []
        folders = [""]
        for folder in folders:
            query = {"path": f"{root}/{folder}".rstrip("/")}
            for entry in self.remote.get(_Listing, self.remote.url + _ARTIFACTS, params=query).files:
                (folders if entry.is_dir else paths).append(posixpath.join(folder, posixpath.basename(entry.path)))
            if len(paths) + len(folders) > limit:
                raise Problem("too_large", f"The version has more than {limit:,} files (max_upload_files).")
        # A file lists as empty.
        places = {path: f"{root}/{path}" for path in paths} or {posixpath.basename(root): root}
        return {
            path: RemoteFile(functools.partial(self.remote.chunks, f"{self.remote.url}{_ARTIFACTS}/{quoted(place)}"))
            for path, place in places.items()
        }

    def aliases(self, version: Version) -> list[str]:
        return self._version(version.id).aliases

    def report(self, version: Version, outcome: CompiledVersion | Problem) -> None:
        subject = {"name": self.event.model, "version": version.id}
        if isinstance(outcome, Problem):
            tags = {"error": f"{outcome.code}: {outcome.detail}"[:_MAX_TAG], "status": "failed"}
        else:
            base = outcome.cache.settings.public_url or ""
            tags = {f"artifact.{each.target}.{label}".rstrip("."): base + each.tar for label, each in outcome.builds}
            tags |= {"model": outcome.name, "status": "succeeded"}
            if _Tag(key="epcache.error") in self._version(version.id).tags:
                self._call("DELETE", "model-versions/delete-tag", subject | {"key": "epcache.error"})
        # The status is last, so that whoever waits for it finds the others.
        for key, value in tags.items():
            self._call("POST", "model-versions/set-tag", subject | {"key": f"epcache.{key}", "value": value})

    def _path_on_server(self, uri: str) -> str:
        """Whoever registers a version chooses its address, so only a path on the configured server is taken from it."""
        if uri.startswith("runs:/"):
            run, _, path = uri.removeprefix("runs:/").lstrip("/").partition("/")
            uri = posixpath.join(self._get(_Run, "runs/get", run_id=run).run.info.artifact_uri, path)
        proxied = f"{self.remote.url}{_ARTIFACTS}/"
        if uri.startswith(proxied):
            return uri.removeprefix(proxied).strip("/")
        if uri.startswith("mlflow-artifacts:"):
            return urlsplit(uri).path.strip("/")
        raise Problem(
            "forbidden_origin",
            f"The version's files are at a {uri.partition(':')[0][:20]!r} address, not on the MLflow server. Run "
            "MLflow with --serve-artifacts, and log the model through it.",
        )

    def _version(self, number: str) -> _ModelVersion:
        return self._get(_Found, "model-versions/get", name=self.event.model, version=number).model_version

    def _get(self, kind: type[Document], route: str, **query: str) -> Document:
        return self.remote.get(kind, f"{self.remote.url}/api/2.0/mlflow/{route}", params=query)

    def _call(self, method: str, route: str, body: dict[str, Any]) -> None:
        self.remote.call(method, f"{self.remote.url}/api/2.0/mlflow/{route}", json=body)
