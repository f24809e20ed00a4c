"""What saving replaces and removes, and what a reader finds meanwhile, in a folder and in a bucket."""

import contextlib
import errno
import itertools
import json
import os
import secrets
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from epcache.cli.output_bucket import OutputBucket
from epcache.config.settings import Settings
from epcache_base.problems import Problem
from epcache_client.local.saving.file_sets import FileSet
from epcache_client.local.saving.folder import Folder
from epcache_client.local.saving.updates import save_results
from epcache_client.protocol.layout import is_blob
from epcache_client.terminal import silent
from support import models
from support.folders import tree
from support.infrastructure import BUCKET
from support.saved_results import blob, compiled, indexed, save
from support.servers import sha256

ONE, TWO = compiled(b"1"), compiled(b"2")
OLD = indexed(ONE | compiled(b"3", "sub/d.onnx") | {"same.txt": b"s", "config.json": b"1", "gone/old.txt": b"1"})
NEW = indexed(TWO | compiled(b"4", "sub/d.onnx") | {"same.txt": b"s", "config.json": b"2", "new/new.txt": b"2"})


class InFolder:
    def __init__(self, root):
        self.root = root

    def open(self):
        return Folder(self.root)

    def put(self, files):
        for name, content in files.items():
            models.saved(content, self.root / name)

    def files(self):
        return {name: content for name, content in tree(self.root).items() if ".partial" not in name}


class InBucket:
    def __init__(self, s3):
        self.s3, self.prefix = s3, secrets.token_hex(6)

    def open(self):
        return OutputBucket(f"s3://{BUCKET}/{self.prefix}", Settings())

    def put(self, files):
        for name, content in files.items():
            self.s3.client.put_object(Bucket=BUCKET, Key=f"{self.prefix}/{name}", Body=content)

    def objects(self):
        return {name: self.s3.read(f"{self.prefix}/{name}") for name in self.s3.objects(self.prefix)}

    def files(self):
        return {name: content for name, content in self.objects().items() if ".epcache-saved" not in name}


@pytest.fixture(autouse=True)
def no_waiting(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)
    monkeypatch.setattr("epcache_client.local.saving.folder.GRACE_SECONDS", 0)


@pytest.fixture
def folder(tmp_path):
    return InFolder(tmp_path / "a" / "out")


@pytest.fixture
def bucket(s3, monkeypatch):
    for name, value in s3.variables.items():
        monkeypatch.setenv(name, value)
    return InBucket(s3)


@pytest.fixture(params=["folder", "bucket"])
def place(request):
    return request.getfixturevalue(request.param)


def update(place, files):
    """Twice, since a bucket keeps the earlier version's blobs until the next save."""
    fetched = save(place.open(), files)
    assert save(place.open(), files) == []
    return fetched


def is_version(found, version):
    """Blobs that no model names yet, or any longer, are no part of what a reader gets."""
    return version.items() <= found.items() and all(map(is_blob, found.keys() - version.keys()))


def test_a_version_replaces_the_last_and_leaves_the_users_files(place):
    save(place.open(), OLD)
    place.put(mine := {"notes.txt": b"mine", "gone/old.txt": b"edited"})
    assert set(update(place, NEW)) == NEW.keys() - {"same.txt"}
    assert place.files() == NEW | mine


@pytest.mark.parametrize("files", [ONE, indexed(ONE)], ids=["model", "bundle"])
def test_a_file_that_was_there_or_is_edited_is_not_replaced(place, files):
    place.put({"m.onnx": b"the source"})
    with pytest.raises(Problem, match="did not write"):
        save(place.open(), files)
    assert place.files() == {"m.onnx": b"the source"}

    place.open().remove("m.onnx")
    save(place.open(), files)
    place.put(edited := {"m.onnx": ONE["m.onnx"] + b"edited"})
    with pytest.raises(Problem, match="was edited"):
        save(place.open(), files)
    assert place.files() == files | edited


def test_an_identical_file_that_was_there_stays_the_users(place):
    place.put(mine := {"LICENSE": b"MIT", blob(b"1"): b"1"})
    update(place, indexed(ONE | mine))
    with pytest.raises(Problem, match="LICENSE"):
        save(place.open(), indexed(ONE | {"LICENSE": b"GPL"}))
    update(place, indexed(TWO))
    assert place.files() == indexed(TWO) | mine


@pytest.mark.parametrize("how", ["saved", "copied"])
def test_a_blob_stays_for_as_long_as_another_model_needs_it(place, how):
    other = compiled(b"1", "other.onnx")
    save(place.open(), indexed(ONE))
    save(place.open(), other) if how == "saved" else place.put(other)
    update(place, indexed(TWO))
    assert place.files() == indexed(TWO) | other

    update(place, other := compiled(b"3", "other.onnx"))
    update(place, indexed(TWO))
    assert place.files() == indexed(TWO) | other


@pytest.mark.parametrize(("old", "new"), [(ONE, TWO), (OLD, NEW)], ids=["model", "bundle"])
def test_what_an_earlier_release_saved_is_updated(place, old, new):
    place.put(old)
    update(place, new)
    assert place.files() == new
    place.put(old)  # it goes on saving there, and knows nothing of the record
    update(place, old)
    assert place.files() == old


def test_a_file_that_an_earlier_release_may_have_adopted_is_never_removed(folder):
    folder.put(old := indexed(ONE | {"LICENSE": b"MIT", "config.json": b"1", "own.txt": b"1"}))
    for name in ("LICENSE", "config.json"):
        os.utime(folder.root / name, (0, 0))
    update(folder, old)
    update(folder, new := indexed(TWO | {"config.json": b"2"}))
    assert folder.files() == new | {"LICENSE": b"MIT"}
    update(folder, indexed(TWO))
    assert folder.files() == indexed(TWO) | {"LICENSE": b"MIT"}


@pytest.mark.parametrize("is_new", [True, False])
def test_a_failed_download_changes_nothing(place, tmp_path, is_new):
    if not is_new:
        save(place.open(), OLD)
    everything = place.objects if isinstance(place, InBucket) else lambda: (sorted(tmp_path.rglob("*")), place.files())
    before = everything()
    with pytest.raises(Problem, match="wrong digest"):
        save(place.open(), NEW, fails="m.onnx")
    assert everything() == before


def test_one_result_does_not_replace_a_part_of_another(folder):
    save(folder.open(), indexed(ONE))
    with pytest.raises(Problem, match="another result"):
        save(folder.open(), TWO)
    assert folder.files() == indexed(ONE)


def test_a_source_stays_even_if_epcache_wrote_it(folder):
    save(folder.open(), indexed(carried := {"sub/m.onnx": b"carried over"}))
    save(folder.open(), indexed(ONE), sources=[folder.root / "sub" / "m.onnx"])
    assert folder.files() == indexed(ONE) | carried


def test_a_damaged_blob_and_a_damaged_record_are_mended(folder):
    save(folder.open(), ONE)
    folder.put({blob(b"1"): b"damaged", ".epcache-saved/m.onnx.json": b"{"})
    assert (update(folder, ONE), folder.files()) == ([blob(b"1")], ONE)


@pytest.mark.parametrize("there", ["sub", "sub/m.onnx/x"])
def test_a_file_and_a_folder_do_not_replace_each_other(folder, there):
    folder.put({there: b"mine"})
    with pytest.raises(Problem, match="in the way"):
        save(folder.open(), indexed({"sub/m.onnx": b"1"}))
    assert folder.files() == {there: b"mine"}


def test_neither_a_record_nor_a_server_can_claim_other_files(folder):
    outside = models.saved(b"mine", folder.root.parent / "mine")
    claims = {name: [sha256(b"mine")] for name in ("../mine", str(outside))}
    folder.put({".epcache-saved/m.onnx.json": json.dumps({"written": claims}).encode()})
    save(folder.open(), ONE)
    assert outside.exists()
    with pytest.raises(Problem, match="own records"):
        save(folder.open(), indexed({".epcache-saved/bundle.json": b"{}"}))


def test_a_file_that_appears_during_the_download_is_not_replaced(folder):
    def fetch(file, _):
        folder.put({"m.onnx": b"mine"})
        yield ONE[file.name]

    result = FileSet("m.onnx", FileSet("").with_contents(ONE).files)
    with pytest.raises(Problem, match="did not write"):
        save_results([result], folder.open(), fetch, silent)
    assert folder.files() == {"m.onnx": b"mine"}


def test_further_files_come_and_go_with_their_model(place):
    further = {"m.test/set_0/input_0.pb": b"same", "m.test/set_0/output_0.pb": b"same"}
    result = FileSet("m.onnx").with_contents(ONE).with_downloads(FileSet("").with_contents(further).files)
    save_results([result], place.open(), lambda file, _: iter([further[file.name]]), silent)
    assert place.files() == ONE | further
    update(place, TWO)
    assert (place.files(), place.open().exists("m.test")) == (TWO, False)


def test_the_results_of_a_matrix_share_a_blob_and_are_refused_together(place):
    def save_matrix(content):
        results = [FileSet(name, folder="npu").with_contents(compiled(content, name)) for name in ("a.onnx", "b.onnx")]
        save_results(results, place.open(), None, silent)

    for content in (b"1", b"2", b"2"):
        save_matrix(content)
    assert place.files() == compiled(b"2", "npu/a.onnx") | compiled(b"2", "npu/b.onnx")
    place.put({"npu/b.onnx": b"mine"})
    with pytest.raises(Problem, match="did not write"):
        save_matrix(b"3")
    assert place.files() == compiled(b"2", "npu/a.onnx") | {"npu/b.onnx": b"mine"}


def test_saves_into_one_folder_at_once_leave_each_result_whole(folder):
    versions = [OLD, NEW, compiled(b"1", "other.onnx"), compiled(b"2", "third.onnx")]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda files: save(folder.open(), files), versions * 3))
    assert folder.files() in [bundle | versions[2] | versions[3] for bundle in (OLD, NEW)]


@contextlib.contextmanager
def before_each(owner, names, action):
    """Calls `action` before each call of the named functions, except those that it makes itself."""
    is_acting = False

    def preceded(function):
        def call(*arguments, **keywords):
            nonlocal is_acting
            if not is_acting:
                is_acting = True
                action()
                is_acting = False
            return function(*arguments, **keywords)

        return call

    with pytest.MonkeyPatch.context() as patch:
        for name in names:
            patch.setattr(owner, name, preceded(getattr(owner, name)))
        yield


def signal_at(step):
    steps = itertools.count()

    def action():
        if next(steps) == step:
            raise KeyboardInterrupt

    return action


def fail(*_, **__):
    raise OSError(errno.EPERM, "Operation not permitted")


@pytest.mark.parametrize(("is_recorded", "lacks"), [(True, None), (False, "link"), (True, "symlink")])
def test_a_kill_at_any_step_leaves_one_version_and_the_next_save_mends_it(
    folder, tmp_path, monkeypatch, is_recorded, lacks
):
    save(folder.open(), OLD) if is_recorded else folder.put(OLD)
    killed = []

    def kill():
        killed.append(InFolder(shutil.copytree(folder.root, tmp_path / str(len(killed)), symlinks=True)))

    if lacks:
        monkeypatch.setattr(os, lacks, fail)
    with before_each(os, ["replace", "rename", "rmdir"], kill):
        save(folder.open(), NEW)
    assert {is_version(each.files(), NEW) for each in killed} == {False, True}
    for number, each in enumerate(killed):
        found = each.files()
        if lacks == "symlink" and "epcache.json" not in found:
            plain = {(name, content) for name, content in found.items() if not is_blob(name)}
            assert plain <= OLD.items() or plain <= NEW.items()
        else:
            assert is_version(found, OLD) or is_version(found, NEW)
        save(each.open(), wanted := (OLD, NEW)[(number + is_recorded) % 2])
        assert each.files() == wanted
        assert not [*filter(os.path.islink, each.root.rglob("*")), *each.root.glob(".epcache-saved/switch")]


def test_a_signal_at_any_step_leaves_plain_files_of_one_version(folder):
    for step in range(100):
        save(folder.open(), OLD)
        assert folder.files() == OLD
        with contextlib.suppress(KeyboardInterrupt), before_each(os, ["replace"], signal_at(step)):
            save(folder.open(), NEW)
            break
        assert is_version(folder.files(), OLD) or is_version(folder.files(), NEW)
        assert not any(map(os.path.islink, folder.root.rglob("*")))
    assert (step > 5, folder.files()) == (True, NEW)


def test_a_reader_of_a_bucket_finds_one_version_at_any_step_and_a_rollback_mends_it(bucket):
    save(bucket.open(), OLD)
    killed = []
    with before_each(OutputBucket, ["upload", "copy", "delete"], lambda: killed.append(bucket.objects())):
        save(bucket.open(), NEW)
    assert is_version(bucket.files(), NEW) and blob(b"1") in bucket.files()
    for objects in killed:
        found = {name: content for name, content in objects.items() if not name.startswith(".")}
        plain = {(name, content) for name, content in found.items() if not is_blob(name)}
        assert plain <= OLD.items() or plain <= NEW.items()
        if "epcache.json" not in found:
            moved = json.loads(objects[".epcache-saved/bundle.switch"])
            found = {name: objects[at] for name, at in ({name: name for name in found} | moved).items() if at}
        assert is_version(found, OLD) or is_version(found, NEW)

    unfinished = [objects for objects in killed if "epcache.json" not in objects]
    for objects in (unfinished[0], unfinished[-1]):
        (copy := InBucket(bucket.s3)).put(objects)
        update(copy, OLD)
        assert copy.files() == OLD
        assert copy.objects().keys() - OLD.keys() == {".epcache-saved/bundle.json"}


def test_a_signal_lets_a_switch_in_a_bucket_finish(bucket, monkeypatch):
    save(bucket.open(), OLD)
    with pytest.raises(KeyboardInterrupt), before_each(OutputBucket, ["copy"], signal_at(1)):
        save(bucket.open(), NEW)
    assert is_version(bucket.files(), NEW)
    monkeypatch.setattr("epcache.cli.output_bucket._MAX_COPY_BYTES", 0)
    update(bucket, OLD)
    assert bucket.files() == OLD


def test_credentials_that_cannot_look_are_no_outage(bucket, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    with pytest.raises(Problem, match="must list, read, write and delete"):
        save(bucket.open(), ONE)
