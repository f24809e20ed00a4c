"""What a name means to one machine, and the little that a `device` token may have."""

from urllib.parse import parse_qs, unquote, urlsplit

from epcache.domain.rollouts import is_moved
from epcache.store.namespace.cache import Cache
from epcache.store.namespace.releases import Alias
from epcache_base.problems import Problem
from epcache_client.protocol.models import ModelVersion
from epcache_client.protocol.names import LATEST, is_digest, split_reference


def side_of(alias: Alias, machine: str | None) -> str:
    """Return the version that an alias gives this machine."""
    if alias.candidate and alias.terms and is_moved(machine, alias.name, alias.candidate, alias.terms.percent):
        return alias.candidate
    return alias.version


def reference_for(cache: Cache, reference: str | None, machine: str | None, *, is_device: bool) -> str | None:
    """Return `NAME:VERSION` for an alias, and anything else as it is. A device may name only what is released."""
    if reference and not is_digest(reference):
        name, tag = split_reference(reference)
        aliases = [each for each in cache.releases.aliases(name) if not (is_device and each.alias == LATEST)]
        if alias := next((each for each in aliases if each.alias == tag), None):
            return f"{name}:{side_of(alias, machine)}"
        if any(tag in (each.version, each.candidate) for each in aliases):
            return reference
    if is_device:
        what = repr(reference) if reference else "a folder"
        detail = f"A device token gets only what an alias other than {LATEST!r} points to, such as NAME:prod"
        raise Problem("forbidden", f"{detail}. It has asked for {what}.")
    return reference


def version_for(cache: Cache, reference: str, machine: str | None, *, is_device: bool) -> ModelVersion:
    """Return the version that a name stands for. A device sees its files only if it may have them."""
    version = cache.models.get(reference_for(cache, reference, machine, is_device=is_device) or reference)
    return version.model_copy(update={"files": []}) if is_device and not version.device_source else version


def require_served(cache: Cache, key: str, form: str = "separate") -> None:
    """Raise `forbidden` unless a device may download this artifact or bundle. A quantised model counts as source."""
    if form == "quantised" or not cache.releases.serves(key):
        raise Problem("forbidden", "A device token downloads only the compiled files that an alias points to.")


def require_source(cache: Cache, reference: str) -> None:
    """Raise `forbidden` unless a device may download this version's source."""
    version_for(cache, reference, None, is_device=True).require_files()


def require_address(cache: Cache, url: str) -> None:
    """Raise `forbidden` unless a device may download the file at `url`."""
    path, _, query = url.partition("?")
    match unquote(path).split("/"):
        case ["", "v1", "sources", _]:
            require_source(cache, parse_qs(urlsplit(f"?{query}").query).get("model", [""])[0])
        case ["", "v1", "artifacts" | "bundles", key, form, *_] if is_digest(key):
            require_served(cache, key, form)
        case _:
            raise Problem("forbidden", "A device token downloads only what an alias points to.")


def source_in_bundle(reference: str) -> Problem:
    """Return the refusal of a bundle that would give a device the source, which its version does not allow."""
    detail = f"{reference} has buckets, which come with its source, and gives devices no source."
    return Problem("forbidden", f"{detail} To allow that, repeat its push with --device-source added.")
