"""One repository of an OCI registry: the few calls of the distribution API that a hook needs."""

import contextlib
import re
import time
from collections.abc import Callable, Iterator

from pydantic import AliasChoices, BaseModel, Field

from epcache.hooks.remote import RemoteClient, quoted
from epcache_base.problems import Problem

MANIFEST = "application/vnd.oci.image.manifest.v1+json"
MANIFESTS = (MANIFEST, "application/vnd.docker.distribution.manifest.v2+json")
INDEXES = ("application/vnd.oci.image.index.v1+json", "application/vnd.docker.distribution.manifest.list.v2+json")
_TOKEN_SECONDS = 30  # a token lasts at least 60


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
