"""The Hugging Face Hub. A version is a commit, and branches and tags are its aliases."""

import functools
import re
from collections.abc import Mapping
from urllib.parse import quote

from huggingface_hub import hf_hub_url
from huggingface_hub.errors import HFValidationError
from pydantic import BaseModel, Field

from epcache.domain.errors import Problem
from epcache.hooks.registry import Event, NoWorkError, Registry, RemoteFile, Text, Version, parse
from epcache.hooks.remote import quoted
from epcache.hooks.signing import check_secret
from epcache_client.wire import Digest

# Not refs/pr/: anyone can open a pull request.
_BRANCH_OR_TAG = re.compile("refs/(?:heads|tags)/(.+)")


class _Kind(BaseModel):
    scope: str


class _Repository(BaseModel):
    type: str
    name: Text


class _Ref(BaseModel):
    ref: Text
    old: str | None = Field(None, alias="oldSha")
    new: str | None = Field(None, alias="newSha")


class _Delivery(BaseModel):
    event: _Kind
    repo: _Repository
    refs: list[_Ref] | None = Field(None, alias="updatedRefs")


class _Large(BaseModel):
    sha256: Digest


class _File(BaseModel):
    rfilename: str
    lfs: _Large | None = None


class _Commit(BaseModel):
    sha: str = Field(pattern="^[0-9a-f]{40,64}$")
    siblings: list[_File] = []


class Hub(Registry):
    """huggingface_hub gives the addresses. Its own client would follow a redirect to any origin."""

    @staticmethod
    def events(secret: str, headers: Mapping[str, str], body: bytes) -> list[Event]:
        check_secret(secret, headers.get("x-webhook-secret", ""), "X-Webhook-Secret")
        said = parse(_Delivery, body)
        if said.repo.type != "model" or said.event.scope != "repo.content":
            return []
        # A delivery has no id, and a forced push can repeat an earlier move.
        return [
            Event(id=f"{said.repo.name} {ref.ref} {ref.old} {ref.new}", may_recur=True, model=said.repo.name, tag=at[1])
            for ref in said.refs or []
            if ref.new and (at := _BRANCH_OR_TAG.fullmatch(ref.ref))
        ]

    def find(self) -> Version:
        try:
            commit = self._commit(self.event.tag or "").sha
        except Problem as problem:
            if problem.code == "not_found":
                raise NoWorkError(f"The Hub has no {self.event.tag!r} there, or the token cannot see it.") from None
            raise
        return Version(id=commit, place=commit)

    def files(self, version: Version, limit: int) -> dict[str, RemoteFile]:
        return {
            file.rfilename: RemoteFile(
                functools.partial(self.remote.chunks, self._address(file.rfilename, version.id)),
                file.lfs.sha256 if file.lfs else None,
            )
            for file in self._commit(version.id, blobs="true").siblings
        }

    def _commit(self, revision: str, **query: str) -> _Commit:
        path = f"api/models/{quoted(self.event.model)}/revision/{quote(revision, safe='')}"
        return self.remote.get(_Commit, f"{self.remote.url}/{path}", params=query)

    def _address(self, path: str, commit: str) -> str:
        quoted(path)
        try:
            return hf_hub_url(self.event.model, path, revision=commit, endpoint=self.remote.url)
        except HFValidationError as error:
            raise Problem("invalid_request", str(error)) from None
