"""What a killed command leaves is removed by the next, and nothing else is."""

import contextlib
import os
import subprocess
import sys
import time

import pytest

from epcache.cli import file_commands
from epcache.cli.lock_file import write_lock
from epcache_base.problems import Problem
from epcache_client.local import scratch_files
from epcache_client.local.saving.file_sets import FileSet
from epcache_client.local.saving.folder import Folder
from epcache_client.local.saving.updates import save_results
from epcache_client.local.scratch_files import remove_leftovers, resumable_name
from epcache_client.protocol.builds import File
from epcache_client.terminal import silent
from support import models
from support.folders import tree
from support.servers import sha256

CONTENT = bytes(range(256)) * 1024
FILE = File(name="w.bin", size=len(CONTENT), sha256=sha256(CONTENT), url="/v1/w")
OTHER = File(name="other.bin", size=1, sha256=sha256(b"x"), url="/v1/other")
# A save that stops half-way.
STUCK = """
import sys
from pathlib import Path
from epcache_client.local.saving.folder import Folder
from epcache_client.local.saving.file_sets import FileSet
from epcache_client.local.saving.updates import save_results
from epcache_client.protocol.builds import File

def fetch(*_):
    yield bytes(range(256)) * 512
    print(flush=True)
    sys.stdin.read()

save_results([FileSet("w.bin", [File.model_validate_json(sys.argv[2])])], Folder(Path(sys.argv[1])), fetch, str)
"""


def save(file, folder, fetch):
    save_results([FileSet(file.name, [file])], Folder(folder), fetch, silent)


def unfinished(folder):
    return {path.name for path in folder.glob(".*.partial")}


def age(*paths):
    for path in paths:
        os.utime(path, (time.time() - 25 * 3600,) * 2, follow_symlinks=False)


def fetch_other(*_):
    yield b"x"


def test_a_running_commands_files_stay_and_a_killed_ones_go_or_are_resumed(tmp_path):
    command = [sys.executable, "-c", STUCK, tmp_path, FILE.model_dump_json()]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as running:
        assert running.stdout.readline()
        before = unfinished(tmp_path)
        assert len(before) == 1
        age(*tmp_path.rglob("*"))
        save(OTHER, tmp_path, fetch_other)
        assert unfinished(tmp_path) == before
        running.kill()
    offsets = []

    def fetch(_, offset):
        offsets.append(offset)
        assert not unfinished(tmp_path) & before - {resumable_name(FILE.sha256)}, "room is made first"
        yield CONTENT[offset:]

    save(FILE, tmp_path, fetch)
    assert offsets == [len(CONTENT) // 2]
    assert (tree(tmp_path).keys(), unfinished(tmp_path)) == ({"other.bin", "w.bin"}, set())


def abandon(folder):
    """A scratch folder whose lock is free, as after a kill."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(scratch_files.shutil, "rmtree", lambda *_, **__: None)
        with scratch_files.scratch_folder(folder) as scratch:
            (scratch / "file").write_bytes(b"half")


def context_model(folder):
    node = models.node("EPContext", ["x"], ["y"], domain="com.microsoft", ep_cache_context=b"blob", embed_mode=1)
    return models.saved(models.model([node]), folder / "m.onnx")


WAYS = {
    "result": lambda out: save(OTHER, out, fetch_other),
    "new folder": lambda out: save(OTHER, out / "a" / "b", fetch_other),
    "lock file": lambda out: write_lock(out / "m.lock", []),
    "embed": lambda out: file_commands.embed(context_model(out), out),
    "extract": lambda out: file_commands.extract(context_model(out), out),
}


@pytest.mark.parametrize("way", WAYS)
def test_every_way_to_save_clears_up(tmp_path, way):
    abandon(tmp_path)
    assert unfinished(tmp_path)
    WAYS[way](tmp_path)
    assert not unfinished(tmp_path)


def test_a_download_waits_a_day_to_be_resumed_unless_its_file_has_arrived(tmp_path):
    partial = models.saved(CONTENT[:9], tmp_path / resumable_name(FILE.sha256))
    save(OTHER, tmp_path, fetch_other)
    assert partial.exists()
    age(partial)
    save(OTHER, tmp_path, fetch_other)
    assert not partial.exists()

    for _ in ("it is resumed", "it is there already"):
        partial.write_bytes(CONTENT[:9])
        save(FILE, tmp_path, lambda _, offset: iter([CONTENT[offset:]]))
        assert not partial.exists()


@pytest.mark.parametrize("error", [KeyboardInterrupt(), Problem("unavailable", "No answer.")])
def test_a_download_that_is_cut_off_waits_to_be_resumed(tmp_path, error):
    def fetch(*_):
        yield CONTENT[:9]
        raise error

    with pytest.raises(type(error)):
        save(FILE, tmp_path, fetch)
    assert tree(tmp_path) == {resumable_name(FILE.sha256): CONTENT[:9]}


def test_what_has_no_lock_goes_only_once_nothing_in_it_was_written_for_a_day(tmp_path):
    file = models.saved(b"x", tmp_path / f".{'a' * 16}.partial")
    inner = models.saved(b"x", tmp_path / f".{'b' * 16}.partial" / "files" / "w.bin")
    age(inner.parent, inner.parent.parent)
    remove_leftovers(tmp_path)
    assert len(unfinished(tmp_path)) == 2
    age(file, inner)
    remove_leftovers(tmp_path)
    assert not unfinished(tmp_path)


def test_a_users_files_stay(tmp_path):
    for name in ("m.partial", ".notes.partial", f"{'a' * 16}.partial", ".mine.partial/.lock", ".mine.partial/.claimed"):
        models.saved(b"", tmp_path / name)
    before = tree(tmp_path)
    (link := tmp_path / f".{'a' * 16}.partial").symlink_to(".mine.partial")
    age(link, *tmp_path.rglob("*"))
    remove_leftovers(tmp_path)
    assert tree(tmp_path) == before


def test_a_folder_of_this_process_stays_also_where_there_are_no_locks(tmp_path, monkeypatch):
    def no_locks(*_):
        raise OSError("no locks available")

    with contextlib.ExitStack() as stack:
        stack.enter_context(scratch_files.scratch_folder(tmp_path))
        with monkeypatch.context() as patch:
            patch.setattr("epcache_client.local.scratch_files.locked", no_locks)
            stack.enter_context(scratch_files.scratch_folder(tmp_path))
        remove_leftovers(tmp_path)
        assert len(unfinished(tmp_path)) == 2
