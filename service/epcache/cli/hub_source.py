"""Download a model that is named as `hf://OWNER/REPO/PATH[@REVISION]`, or a folder: a whole repository, or `PATH/`."""

import contextlib
import os
import posixpath
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from ep_context import tensors
from epcache.uploads.weights import external_tensors
from epcache_base.paths import relative_path
from epcache_base.problems import Code, Problem
from epcache_client.protocol.layout import is_junk, is_model, matches
from epcache_client.terminal import Show

# The Hub's own tools put the revision after the repository.
_ADDRESS = re.compile(r"hf://(?P<repo>[^/@]+/[^/@]+)(?:@(?P<early>[^/]+))?/(?P<path>[^@]+)(?:@(?P<late>.+))?")
_FOLDER = re.compile(r"hf://(?P<repo>[^/@]+/[^/@]+)(?:@(?P<early>[^/]+))?(?:/(?P<path>[^@]+/)?(?:@(?P<late>.+))?)?")


def is_folder(url: str) -> bool:
    """Return whether an address is of a whole repository, or ends in a slash."""
    return bool(_FOLDER.fullmatch(url))


def fetch_folder(url: str, omit: Sequence[str], show: Show) -> Path:
    """Download the files of a folder that are not omitted into huggingface_hub's cache, and return its path."""
    address = _FOLDER.fullmatch(url)
    if not address or (address["early"] and address["late"]):
        raise Problem("invalid_request", f"{url!r} is not hf://OWNER/REPO, with @REVISION after it if need be.")
    repository, revision = address["repo"], address["early"] or address["late"]
    prefix = f"{relative_path(address['path'])}/" if address["path"] else ""
    _quieten()
    from huggingface_hub import HfApi

    show(f"listing {repository}")
    with _as_problems(repository, prefix or "/", revision or "main"):
        commit = HfApi().model_info(repository, revision=revision)
    inside = [
        each.rfilename.removeprefix(prefix) for each in commit.siblings or [] if each.rfilename.startswith(prefix)
    ]
    paths = [path for path in inside if not (matches(path, omit) or is_junk(path))]
    if not any(map(is_model, paths)):  # before gigabytes are downloaded for nothing
        raise Problem("no_model", f"{url} has no .onnx file. Export the model to ONNX first.")
    for path in paths:
        file = _download(repository, prefix + relative_path(path), commit.sha, show)
    return file.parents[paths[-1].count("/")]


def fetch(url: str, show: Show) -> Path:
    """Download a model and the weight files that it names into huggingface_hub's cache, and return its path."""
    address = _ADDRESS.fullmatch(url)
    if not address or (address["early"] and address["late"]):
        raise Problem("invalid_request", f"{url!r} is not hf://OWNER/REPO/PATH, with @REVISION after it if need be.")
    repository, path = address["repo"], relative_path(address["path"])
    model = _download(repository, path, address["early"] or address["late"], show)
    # The cache has a folder for each commit. Asking for that commit keeps a moving branch from mixing two.
    commit = model.parents[path.count("/")].name
    for location in sorted({relative_path(tensors.location_of(each)) for each in external_tensors(model)}):
        try:
            _download(repository, posixpath.join(posixpath.dirname(path), location), commit, show)
        except Problem as problem:
            if problem.code == "not_found":
                raise Problem("missing_weights", f"The model keeps weights in {location!r}. {problem.detail}") from None
            raise
    return model


def _quieten() -> None:
    # The library reads these as it is imported.
    os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_PROGRESS_BARS="1")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")


def _download(repository: str, path: str, revision: str | None, show: Show) -> Path:
    _quieten()
    from huggingface_hub import hf_hub_download

    show(f"downloading {path}")
    with _as_problems(repository, path, revision or "main"):
        return Path(hf_hub_download(repository, path, revision=revision))


@contextlib.contextmanager
def _as_problems(repository: str, path: str, revision: str) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except errors.HFValidationError as error:
        raise Problem("invalid_request", str(error)) from None
    except errors.GatedRepoError:
        raise Problem("forbidden", f"{repository} is gated. Accept its terms on the Hub, and set HF_TOKEN.") from None
    except errors.RepositoryNotFoundError:
        raise Problem("not_found", f"The Hub has no model {repository}. If it is private, set HF_TOKEN.") from None
    except errors.RevisionNotFoundError:
        raise Problem("not_found", f"{repository} has no branch, tag or commit {revision!r}.") from None
    except errors.RemoteEntryNotFoundError:
        raise Problem("not_found", f"{repository} has no file {path!r} at {revision}.") from None
    except errors.HfHubHTTPError as error:
        status = error.response.status_code
        code: Code = "not_found" if status == 404 else "forbidden"
        if status >= 500 or status == 429:
            code = "unavailable"
        detail = f"The Hub answered {status} for {path!r} of {repository}. Check the name and HF_TOKEN, or try again."
        raise Problem(code, detail) from None
    except Exception as error:
        if isinstance(error, OSError) and error.errno:  # this machine's disk
            raise
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        detail = f"{path!r} of {repository} cannot be downloaded: {cause}. Check the network and HF_ENDPOINT."
        raise Problem("unavailable", detail) from None
