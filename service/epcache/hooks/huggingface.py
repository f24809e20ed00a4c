"""The Hugging Face Hub. A version is a commit, and branches and tags are its aliases."""

import functools
import re
from collections.abc import Mapping
from urllib.parse import quote

from huggingface_hub import hf_hub_url
from huggingface_hub.errors import HFValidationError
from pydantic import AliasPath, BaseModel, Field

from epcache.config.settings import Settings
from epcache.hooks.records import RegistryEvent, RegistryVersion, Text
from epcache.hooks.registry import NothingToImportError, Registry, RemoteFile, parse
from epcache.hooks.remote import quoted
from epcache.hooks.signatures import check_secret
from epcache_base.problems import Problem
from epcache_client.protocol.builds import Digest

# Not refs/pr/: anyone can open a pull request.
_BRANCH_OR_TAG = re.compile("refs/(?:heads|tags)/(.+)")


class _Ref(BaseModel):
    ref: Text
    old: str | None = Field(None, alias="oldSha")
    new: str | None = Field(None, alias="newSha")


class _HubPayload(BaseModel):
    scope: str = Field(validation_alias=AliasPath("event", "scope"))
    repo_type: str = Field(validation_alias=AliasPath("repo", "type"))
    model: Text = Field(validation_alias=AliasPath("repo", "name"))
    refs: list[_Ref] | None = Field(None, alias="updatedRefs")


class _Sibling(BaseModel):
    rfilename: str
    sha256: Digest | None = Field(None, validation_alias=AliasPath("lfs", "sha256"))


class _Commit(BaseModel):
    sha: str = Field(pattern="^[0-9a-f]{40,64}$")
    siblings: list[_Sibling] = []


class HubRegistry(Registry):
    """huggingface_hub gives the addresses. Its own client would follow a redirect to any origin."""

    @staticmethod
    def events(secret: str, headers: Mapping[str, str], body: bytes) -> list[RegistryEvent]:
        """Check the secret, and return an event for each branch or tag of a model that was created or moved."""
        check_secret(secret, headers.get("x-webhook-secret", ""), "X-Webhook-Secret")
        payload = parse(_HubPayload, body)
        if payload.repo_type != "model" or payload.scope != "repo.content":
            return []
        events = []
        for ref in payload.refs or []:
            branch_or_tag = _BRANCH_OR_TAG.fullmatch(ref.ref)
            if ref.new and branch_or_tag:
                # A delivery has no id, and a forced push can repeat an earlier move.
                move = f"{payload.model} {ref.ref} {ref.old} {ref.new}"
                events.append(RegistryEvent(id=move, may_recur=True, model=payload.model, tag=branch_or_tag[1]))
        return events

    def find(self) -> RegistryVersion:
        """Return the commit that the event's branch or tag points to now."""
        try:
            commit = self._commit(self.event.tag or "").sha
        except Problem as problem:
            if problem.code == "not_found":
                raise NothingToImportError(
                    f"The Hub has no {self.event.tag!r} there, or the token cannot see it."
                ) from None
            raise
        return RegistryVersion(id=commit, place=commit)

    def files(self, version: RegistryVersion, settings: Settings) -> dict[str, RemoteFile]:
        """Return the commit's files. The Hub gives a SHA-256 only for those in Git LFS."""
        return {
            file.rfilename: RemoteFile(
                functools.partial(self.remote.chunks, self._address(file.rfilename, version.id)), file.sha256
            )
            for file in self._commit(version.id, blobs="true").siblings
        }

    def _commit(self, revision: str, **query: str) -> _Commit:
        path = f"api/models/{quoted(self.event.model)}/revision/{quote(revision, safe='')}"
        return self.remote.get(_Commit, f"{self.remote.url}/{path}", params=query)

    def _address(self, path: str, commit: str) -> str:
        quoted(path)  # refuses one that leaves the repository
        try:
            return hf_hub_url(self.event.model, path, revision=commit, endpoint=self.remote.url)
        except HFValidationError as error:
            raise Problem("invalid_request", str(error)) from None
