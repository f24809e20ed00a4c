"""Where an agent keeps the files of its task, and that it keeps none for longer."""

import contextlib
import os
import shutil
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path

from epcache_base.files import sha256_of
from epcache_base.paths import require_portable
from epcache_base.problems import Problem
from epcache_client.local.locks import locked
from epcache_client.local.scratch_files import move
from epcache_client.protocol.builds import File

_PREFIX, _LOCK_SUFFIX = "agent-", ".lock"


@contextlib.contextmanager
def own_folder(parent: Path) -> Iterator[Path]:
    """Yield a new, private folder in `parent`, and delete it afterwards. So are those that killed agents left."""
    parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    for left in parent.glob(f"{_PREFIX}{'[0-9a-f]' * 12}"):
        with contextlib.suppress(OSError), _holding(left):
            pass
    with _holding(parent / f"{_PREFIX}{os.urandom(6).hex()}") as folder:
        folder.mkdir(mode=0o700)
        yield folder


@contextlib.contextmanager
def _holding(folder: Path) -> Iterator[Path]:
    lock = folder.with_suffix(_LOCK_SUFFIX)
    with contextlib.ExitStack() as stack:
        stack.enter_context(locked(lock, 0))
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)
            stack.close()
            lock.unlink(missing_ok=True)


class TaskFiles:
    """Lays out one call's files at a time. Others are moved aside, since ONNX refuses some files with hard links."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.inputs, self.outputs, self.temporary, self._aside = (root / name for name in ("in", "out", "tmp", "aside"))
        self._places: dict[str, Path] = {}
        """Where the file with each digest lies."""
        self._laid_out: dict[str, str] = {}
        """The digest of each file in `inputs`, by name."""
        self._lasting: set[str] = set()
        for folder in (self.inputs, self.outputs, self.temporary, self._aside):
            folder.mkdir(parents=True, exist_ok=True)

    def lay_out(self, files: Sequence[File], lasting: Collection[str], download: Callable[[File, Path], None]) -> None:
        """Put just these files into `inputs`, and empty `outputs`. The `lasting` digests stay for the whole task."""
        require_portable(file.name for file in files)
        if any(Path(file.name).name != file.name for file in files):
            raise Problem("unsafe_path", "The server names a file with a folder.")
        wanted = {file.name: file.sha256 for file in files}
        self._lasting.update(lasting)
        in_place = {name for name, digest in self._laid_out.items() if wanted.get(name) == digest}
        for digest, path in list(self._places.items()):
            if path.parent == self.inputs and path.name in in_place:
                continue
            del self._places[digest]
            if digest in self._lasting or digest in wanted.values():
                move(path, self._aside / digest)
                self._places[digest] = self._aside / digest
        staying = {*self._places.values(), *(self.inputs / name for name in in_place)}
        for folder in (self.inputs, self.outputs, self._aside):
            for path in set(folder.iterdir()) - staying:
                path.unlink()
        self._laid_out = {name: wanted[name] for name in in_place}
        for file in (each for each in files if each.name not in in_place):
            self._put(file, download)

    def take_outputs(self) -> dict[str, str]:
        """Return the digest of each file in `outputs`, by name. A later call that names one of them finds it here."""
        found = {path.name: sha256_of(path) for path in sorted(self.outputs.iterdir()) if path.is_file()}
        for name, digest in found.items():
            self._places.setdefault(digest, self.outputs / name)
        return found

    def delete(self) -> None:
        """Delete every file. No process may have one open."""
        shutil.rmtree(self.root, ignore_errors=True)

    def _put(self, file: File, download: Callable[[File, Path], None]) -> None:
        path, known = self.inputs / file.name, self._places.get(file.sha256)
        if known is None:
            download(file, self.inputs)
        elif known.parent == self.inputs:
            shutil.copyfile(known, path)
        else:
            move(known, path)
        self._places[file.sha256], self._laid_out[file.name] = path, file.sha256
