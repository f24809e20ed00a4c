"""The `hooks` table of the settings."""

import fnmatch
import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, SecretStr, StringConstraints, model_validator

from epcache_base.addresses import with_scheme
from epcache_base.problems import Problem
from epcache_client.local.toml_file import Texts
from epcache_client.protocol.builds import MAX_BUILDS
from epcache_client.protocol.input_data import check_quantising
from epcache_client.protocol.spec import (
    DEFAULT_MODEL_NAME,
    DEFAULT_TARGET,
    BuildSpec,
    BundleOptions,
    Number,
    Options,
    ProofOptions,
    Range,
    Size,
    StrictModel,
)

Namespace = Annotated[str, StringConstraints(pattern="^[a-z0-9][a-z0-9_-]{0,63}$")]
_Label = Annotated[str, StringConstraints(pattern="^[A-Za-z0-9][A-Za-z0-9_-]{0,31}$")]
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]*(/[A-Za-z0-9][A-Za-z0-9._-]*)*")


def _address(url: str) -> str:
    if " " in url or not url.isprintable():
        raise ValueError("the address has a space or an invisible character in it")
    url = with_scheme(url)
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0 or "@" in parts.netloc:
        raise ValueError("give an http or https address, with no user or password in it")
    return url


def _base(url: str) -> str:
    if "?" in url or "#" in url:
        raise ValueError("give an address with no query")
    return _address(url).rstrip("/")


def _origin(url: str) -> str:
    url = _base(url)
    if urlsplit(url).path or "*" in url.replace("://*.", "", 1):
        raise ValueError("an origin has no path, as in https://cdn.example.com or https://*.example.com")
    return url


def _bucket_prefix(url: str) -> str:
    url = url.removesuffix("/")
    if not re.fullmatch(r"s3://[\w.-]+(/[^/*]+)*", url) or {".", ".."} & set(url.split("/")):
        raise ValueError("give s3://BUCKET or s3://BUCKET/FOLDER, with no pattern in it")
    return url


BaseUrl = Annotated[str, AfterValidator(_base)]


class SecretRef(StrictModel):
    """A secret that is read each time it is used, so that it can be rotated, and only a server needs it."""

    env: str | None = None
    file: Path | None = None

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if (self.env is None) == (self.file is None):
            raise ValueError("give either env or file")
        return self


Secret = SecretStr | SecretRef


def read_secret(secret: Secret) -> str:
    """Return a secret's text as it is now. Raises `invalid_settings` if it is unreadable, empty or not one line."""
    if isinstance(secret, SecretStr):
        place, text = "the configuration", secret.get_secret_value()
    elif secret.file:
        place = f"the file {secret.file}"
        try:
            text = secret.file.read_text(encoding="utf-8-sig", errors="replace")
        except OSError as error:
            raise Problem("invalid_settings", f"A hook's secret in {place} cannot be read: {error.strerror}.") from None
    else:
        place, text = f"the variable {secret.env}", os.environ.get(secret.env or "", "")
    text = text.strip()
    if not (text and text.isprintable()):
        raise Problem("invalid_settings", f"A hook's secret in {place} is empty, or is not one line of text. Set it.")
    return text


class Variant(StrictModel):
    dims: dict[str, Size] = {}
    shapes: dict[str, list[Size]] = {}
    ranges: dict[str, Range] = {}
    fix: dict[str, Number] = {}


class Rule(BuildSpec, ProofOptions, BundleOptions):
    """Which of a registry's models are compiled, and how."""

    unsupported_options = {"target": 'write targets = ["NAME"]'}

    match: str = Field(min_length=1)
    tags: list[str] = ["*"]
    name: str = "{name}"
    namespace: Namespace | None = None
    bundle: bool = False
    """Take the version as a folder, and compile every model in it."""
    device_source: bool = False
    model: str | None = None
    samples: str | None = None
    calibration: Texts = []
    """Where among the version's files the real inputs for `quantize` are."""
    targets: list[str] = Field([DEFAULT_TARGET], min_length=1)
    variants: dict[_Label, Variant] = {}

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if not _NAME.fullmatch(self.name.replace("{name}", "x")):
            raise ValueError("name is made of letters, digits, '.', '_', '-', '/' and {name}")
        if "{name}" not in self.name and set(self.match) & set("*?["):
            raise ValueError("match is a pattern, so name needs {name}, or several models would share it")
        if self.bundle and self.model:
            raise ValueError("with bundle = true, choose models by include instead of model")
        if not self.bundle and (of_folders := self.values_of(BundleOptions)):
            raise ValueError(f"{min(of_folders)} needs bundle = true")
        if len(self.targets) * len(self.variants or [""]) > MAX_BUILDS:
            raise ValueError(f"a rule has at most {MAX_BUILDS} builds")
        try:
            check_quantising(dict(self), is_version=True)
        except Problem as problem:
            raise ValueError(problem.detail.rstrip(".")) from None
        self.builds()  # a variant may contradict its rule
        return self

    def matches(self, model: str, tag: str | None) -> bool:
        """Return whether the rule applies to a model. An event with no tag matches any `tags`."""
        tag_matches = tag is None or any(fnmatch.fnmatchcase(tag, pattern) for pattern in self.tags)
        return tag_matches and fnmatch.fnmatchcase(model, self.match)

    def builds(self) -> list[tuple[str, Options]]:
        """Return the options of each variant for each target, with the variant's label."""
        common: dict[str, Any] = self.values_of(BuildSpec, ProofOptions) | {"name": DEFAULT_MODEL_NAME}
        builds = []
        for label, own in (self.variants or {"": Variant()}).items():
            tables: dict[str, Any] = {name: getattr(self, name) | table for name, table in own}
            builds += [(label, Options(**common | tables, target=target)) for target in dict.fromkeys(self.targets)]
        return builds


class RegistryHook(StrictModel):
    kind: Literal["mlflow", "oci", "huggingface", "generic"]
    url: BaseUrl
    secret: Secret
    namespace: Namespace | None = None
    token: Secret | None = None
    username: str | None = Field(None, min_length=1)
    password: Secret | None = None
    origins: list[Annotated[str, AfterValidator(_origin)]] = []
    artifact_prefixes: list[Annotated[str, AfterValidator(_bucket_prefix)]] = []
    rules: list[Rule] = Field(min_length=1)

    @model_validator(mode="after")
    def _one_credential(self) -> Self:
        if (self.username is None) != (self.password is None) or (self.token and self.password):
            raise ValueError("give a token, or a username and a password")
        return self

    @model_validator(mode="after")
    def _prefixes_are_used(self) -> Self:
        if self.artifact_prefixes and self.kind != "mlflow":
            raise ValueError("only an mlflow hook has artifact_prefixes")
        return self

    def rule_for(self, model: str, tag: str | None) -> Rule | None:
        """Return the first rule that matches, if any does."""
        return next((rule for rule in self.rules if rule.matches(model, tag)), None)


Event = Literal["job.ended", "device.failed", "rollout.halted"]


class CallbackHook(StrictModel):
    kind: Literal["callback"]
    url: Annotated[str, AfterValidator(_address)]
    secret: Secret
    namespace: Namespace | None = None
    events: list[Event] = Field(["job.ended"], min_length=1)


Hook = Annotated[RegistryHook | CallbackHook, Field(discriminator="kind")]


def secrets_of(hook: RegistryHook | CallbackHook) -> list[Secret]:
    """Return the hook's secret and credentials."""
    return [value for _, value in hook if isinstance(value, Secret)]
