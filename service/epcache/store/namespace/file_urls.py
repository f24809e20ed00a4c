"""Find the file that a download's URL names, without counting that as a use."""

from urllib.parse import parse_qs, unquote, urlsplit

from pydantic import ValidationError

from epcache.domain.bundle_results import BundleContents
from epcache.domain.downloads import Download, blob_download, file_download
from epcache.domain.results import disproved
from epcache.store.namespace.cache import Cache
from epcache_base.problems import Problem
from epcache_client.protocol.manifest import Manifest

_OF_KEY = "WHERE namespace = :namespace AND key = :key"


def file_at(cache: Cache, url: str, sha256: str) -> Download:
    """Return the stored file at `url`, as its own route would. Raises `disproved`, and `not_found` for another digest.

    A digest alone would not do: a token that may read may not read every upload.
    """
    try:
        found = _find(cache, url)
    except (ValidationError, ValueError):
        found = None
    if not (found and found.etag == sha256):
        raise Problem("not_found", f"No stored file with this digest is at {url!r}. Give a `url` from a result.")
    return found


def _find(cache: Cache, url: str) -> Download | None:
    parts, database = urlsplit(url), cache.store.database
    match unquote(parts.path).split("/") if "\0" not in unquote(url) else []:
        case ["", "v1", "artifacts", key, "separate" | "embedded" as form, name]:
            if row := database.row(f"SELECT manifest FROM artifacts {_OF_KEY}", namespace=cache.namespace, key=key):
                manifest = Manifest.model_validate_json(row[0])
                if manifest.disproved:
                    raise disproved(key, manifest.disproofs[-1])
                return file_download(manifest, name, form == "embedded")
        case ["", "v1", "bundles", key, "files", *path]:
            row = database.row(f"SELECT contents FROM bundles {_OF_KEY}", namespace=cache.namespace, key=key)
            files = BundleContents.model_validate_json(row[0]).files if row and row[0] else []
            return next((blob_download(file) for file in files if file.name == "/".join(path)), None)
        case ["", "v1", "sources", digest]:
            sources = cache.models.get(parse_qs(parts.query).get("model", [""])[0]).files
            return next((blob_download(file) for file in sources if file.sha256 == digest), None)
    return None
