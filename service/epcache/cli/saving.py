"""Write an answer's files into a folder."""

from collections.abc import Collection
from pathlib import Path

from ep_context.files import temporary_name, write_chunks
from epcache.cli.backend import Backend
from epcache.cli.terminal import Show, counted
from epcache.problems import Problem
from epcache.wire import Answer


def check_destination(path: Path, originals: Collection[Path]) -> None:
    """Before the compile, which may be long."""
    if path.resolve() in originals:
        raise Problem("invalid_request", f"The result would replace its own source, {path}. Choose another -o or name.")
    existing = next(folder for folder in path.absolute().parents if folder.exists())
    if path.is_dir() or not existing.is_dir():
        raise Problem(
            "invalid_request", f"{path} cannot be written: {path if path.is_dir() else existing} is in the way."
        )


def save(backend: Backend, answer: Answer, folder: Path, show: Show) -> None:
    """Each file appears whole and checked, and the model last, so a failure leaves an earlier result usable."""
    folder.mkdir(parents=True, exist_ok=True)
    for file in reversed(answer.files):
        if Path(file.name).name != file.name or file.name == "..":
            raise Problem("unsafe_path", f"The answer names a file {file.name!r}, which is outside the folder.")
        with temporary_name(folder) as partial:
            chunks = counted(backend.download(answer, file), show, f"saving {file.name}", file.size)
            if write_chunks(partial, chunks) != file.sha256:
                detail = f"{file.name} does not have the digest that it should. Compile it again with --force."
                raise Problem("digest_mismatch", detail)
            partial.replace(folder / file.name)
