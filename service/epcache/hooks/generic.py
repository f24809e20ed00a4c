"""An in-house registry: a signed delivery lists the files, which lie under the configured address."""

import functools
from collections.abc import Mapping

from pydantic import Field

from epcache.domain.errors import Problem
from epcache.domain.keys import digest_of
from epcache.hooks import signing
from epcache.hooks.registry import Event, Registry, RemoteFile, Text, Version, parse
from epcache.hooks.remote import quoted
from epcache_client.spec import StrictModel
from epcache_client.wire import Digest


class _Delivery(StrictModel):
    name: Text
    version: Text
    files: dict[Text, Digest] = Field(min_length=1)
    folder: Text | None = None
    aliases: list[Text] = Field([], max_length=64)
    time: float | None = Field(None, allow_inf_nan=False)


class Generic(Registry):
    @staticmethod
    def events(secret: str, headers: Mapping[str, str], body: bytes) -> list[Event]:
        delivery, signed_at = signing.OWN.verify(secret, headers, body)
        said = parse(_Delivery, body)
        folder = said.folder or f"{said.name}/{said.version}"
        for path in said.files:
            quoted(f"{folder}/{path}")
        rest = said.model_dump(include={"version", "files", "aliases"})
        time = signed_at if said.time is None else said.time
        if time > signed_at + signing.WINDOW_SECONDS:  # no later delivery could move its aliases
            raise Problem("invalid_request", "The delivery's time is in the future. Give it in seconds since 1970.")
        return [Event(id=delivery, model=said.name, folder=folder, time=time, **rest)]

    def find(self) -> Version:
        return Version(id=self.event.version or "", place=digest_of(self.event.files))

    def files(self, version: Version, limit: int) -> dict[str, RemoteFile]:
        folder = f"{self.remote.url}/{quoted(self.event.folder or '')}"
        return {
            path: RemoteFile(functools.partial(self.remote.chunks, f"{folder}/{quoted(path)}"), digest)
            for path, digest in self.event.files.items()
        }

    def aliases(self, version: Version) -> list[str]:
        """There is nobody to ask, so the events' times decide between them."""
        return self.event.aliases
