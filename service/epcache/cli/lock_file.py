"""A matrix's lock file: the keys and digests that it gave, so that the same bytes can be fetched again."""

from pathlib import Path
from typing import Literal

from pydantic import ValidationError

from epcache.cli.matrix_file import MatrixBuild
from epcache.cli.parameters import AnyClient
from epcache.domain.results import result_for
from epcache_base.files import write_chunks
from epcache_base.problems import Problem, invalid, listing
from epcache_client.http.client import Client
from epcache_client.local.scratch_files import remove_leftovers, scratch_folder
from epcache_client.protocol.builds import Build, Digest, Result
from epcache_client.protocol.spec import OpenModel

_WAY_OUT = "Run the matrix without --locked, which builds it anew and rewrites the lock file."


class LockedBuild(OpenModel):
    build: str
    target: str
    """As the matrix file names it."""
    options: dict[str, object]
    source: Digest
    """A digest of the digests of the model's files, samples and calibration data."""
    kind: Literal["artifact", "bundle"]
    key: Digest
    files: dict[str, Digest]
    """By name. An artifact's model is the first."""


class LockFile(OpenModel):
    """Users keep it, so a field may be added but never changed or dropped."""

    epcache_lock: Literal[1]
    builds: list[LockedBuild]


def lock_beside(matrix: Path) -> Path:
    """Return where a matrix file's lock is kept, unless the user says otherwise."""
    return matrix.with_name(matrix.name.removesuffix(".toml") + ".lock")


def locked_build(entry: MatrixBuild, source: str, result: Result) -> LockedBuild:
    """Return what the lock file says of one build."""
    return LockedBuild(
        build=entry.build,
        target=entry.options.target,
        options=entry.settings(),
        source=source,
        kind=result.kind,
        key=result.key,
        files={file.name: file.sha256 for file in result.files},
    )


def write_lock(path: Path, builds: list[LockedBuild]) -> None:
    """Write a lock file, unless it is so already. Raises OSError, also where another tool's file has that name."""
    text = LockFile(epcache_lock=1, builds=builds).model_dump_json(indent=2).encode() + b"\n"
    before = path.read_bytes() if path.exists() else b""
    if before.strip() and b"epcache_lock" not in before:
        raise FileExistsError(f"{path} is not a lock file of epcache's")
    if before != text:
        remove_leftovers(path.parent)
        with scratch_folder(path.parent) as scratch:
            write_chunks(scratch / "file", [text])
            (scratch / "file").replace(path)


def read_lock(path: Path, entries: list[MatrixBuild]) -> list[LockedBuild]:
    """Return what the lock file says of each entry. Raises `invalid_lock` unless it is of just these entries."""
    try:
        lock = LockFile.model_validate_json(path.read_text("utf-8-sig"))
    except FileNotFoundError:
        raise Problem("invalid_lock", f"There is no lock file {path}. Run the matrix without --locked first.") from None
    except UnicodeDecodeError:
        raise Problem("invalid_lock", f"{path} is not UTF-8. Restore it as epcache wrote it.") from None
    except ValidationError as error:
        raise invalid(error.errors(), f"lock file {path}", "invalid_lock") from None
    locked = {(each.build, each.target): each for each in lock.builds}
    wanted = {(each.build, each.options.target): each.settings() for each in entries}
    differences = {
        "new": wanted.keys() - locked.keys(),
        "gone": locked.keys() - wanted.keys(),
        "with other options": {name for name in wanted.keys() & locked.keys() if wanted[name] != locked[name].options},
    }
    if any(differences.values()):
        described = {how: [f"{build} for {target}" for build, target in sorted(n)] for how, n in differences.items()}
        causes = "; ".join(f"{how}: {listing(names)}" for how, names in described.items() if names)
        raise Problem("invalid_lock", f"The matrix has changed since {path} was written ({causes}). {_WAY_OUT}")
    return [locked[name] for name in wanted]


def require_same_source(locked: LockedBuild, source: str) -> None:
    """Raise `invalid_lock` if the model's files are no longer those that were compiled."""
    if source != locked.source:
        raise Problem("invalid_lock", f"The files of {locked.build!r} have changed since they were locked. {_WAY_OUT}")


def fetch_locked(client: AnyClient, entry: MatrixBuild, locked: LockedBuild) -> Result:
    """Return the cached result that has exactly the locked files, and never compile. Raises `lock_unmet`."""
    subject = f"The locked files of {locked.build!r} for {locked.target} cannot be had"
    if isinstance(client, Client):  # no request names the source, whose weight files lie beside it.
        client._remember([entry.model.parent if entry.model.is_file() else entry.model])
    found: Result
    try:
        if locked.kind == "bundle":
            found = client.bundle(locked.key)
        else:
            manifest = client.manifest(locked.key)
            build = Build(model=locked.source, name=entry.options.name, embed=entry.options.embed)
            found = result_for(manifest, build, manifest.report.proof, "hit")
    except Problem as problem:
        if problem.code not in ("not_found", "disproved"):
            raise
        cause = "they were shown to be wrong" if problem.code == "disproved" else "this cache does not have them"
        advice = "" if problem.code == "disproved" else " Pin what a release is made of, so that it is never evicted."
        raise Problem("lock_unmet", f"{subject}: {cause}.{advice} {_WAY_OUT}", key=locked.key) from None
    if {file.name: file.sha256 for file in found.files} != locked.files:
        detail = f"{subject}: the model has been compiled again since, which gave other bytes. {_WAY_OUT}"
        raise Problem("lock_unmet", detail, key=locked.key)
    return found
