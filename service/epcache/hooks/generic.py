"""An in-house registry: a signed delivery lists the files, which lie under the configured address."""

import functools
from collections.abc import Mapping

from pydantic import Field

from epcache.config.settings import Settings
from epcache.hooks import signatures
from epcache.hooks.records import RegistryEvent, RegistryVersion, Text
from epcache.hooks.registry import Registry, RemoteFile, parse
from epcache.hooks.remote import quoted
from epcache_base.digests import digest_of
from epcache_base.problems import Problem
from epcache_client.protocol.builds import Digest
from epcache_client.protocol.spec import StrictModel


class _GenericPayload(StrictModel):
    name: Text
    version: Text
    files: dict[Text, Digest] = Field(min_length=1)
    folder: Text | None = None
    aliases: list[Text] = Field([], max_length=64)
    time: float | None = Field(None, allow_inf_nan=False)


class GenericRegistry(Registry):
    @staticmethod
    def events(secret: str, headers: Mapping[str, str], body: bytes) -> list[RegistryEvent]:
        """Verify the signature, and return the one version that the body describes."""
        delivery, signed_at = signatures.STANDARD_SCHEME.verify(secret, headers, body)
        payload = parse(_GenericPayload, body)
        folder = payload.folder or f"{payload.name}/{payload.version}"
        for path in payload.files:  # refuses one that leaves the folder
            quoted(f"{folder}/{path}")
        rest = payload.model_dump(include={"version", "files", "aliases"})
        time = signed_at if payload.time is None else payload.time
        if time > signed_at + signatures.WINDOW_SECONDS:  # no later delivery could move its aliases
            raise Problem("invalid_request", "The delivery's time is in the future. Give it in seconds since 1970.")
        return [RegistryEvent(id=delivery, model=payload.name, folder=folder, time=time, **rest)]

    def find(self) -> RegistryVersion:
        """Return the event's version, whose place is a digest of its list of files."""
        return RegistryVersion(id=self.event.version or "", place=digest_of(self.event.files))

    def files(self, version: RegistryVersion, settings: Settings) -> dict[str, RemoteFile]:
        """Return the files that the event lists, each with its SHA-256."""
        folder = f"{self.remote.url}/{quoted(self.event.folder or '')}"
        return {
            path: RemoteFile(functools.partial(self.remote.chunks, f"{folder}/{quoted(path)}"), digest)
            for path, digest in self.event.files.items()
        }

    def aliases(self, version: RegistryVersion) -> list[str]:
        """Return the event's aliases. The registry cannot be asked, so the events' times decide between them."""
        return self.event.aliases
