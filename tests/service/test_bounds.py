"""Memory and disk are shared out by what jobs and uploads really take."""

import errno
import shutil
import types

import numpy as np
import onnx
import psutil
import pytest

from epcache.config.hooks import Rule
from epcache.config.settings import Settings, memory_limit
from epcache.hooks.downloads import download_source
from epcache.hooks.registry import RemoteFile
from epcache.store.blobs import disk_space
from epcache.uploads.bodies import Part
from epcache.uploads.selection import select_source
from epcache.uploads.spool import Spools
from epcache_base.memory import heap_of
from support import expanding, models
from support.servers import eventually, refused

MIB = 1 << 20


def test_a_model_past_the_limit_on_tensors_is_a_413(server):
    refused(server.post(expanding.filled(64 << 30)), "too_large", "'fill'", "max_tensor_size", status=413)


def test_worker_memory_holds_for_what_no_shape_tells(start_server):
    server = start_server(worker_memory="640MiB", proof_timeout=60)
    refused(server.post(expanding.holding(1024 * MIB)), "out_of_memory", "640 MiB", "worker_memory")

    def large_step():
        return next(
            (each for each in psutil.Process(server.process.pid).children() if heap_of(each.pid) > 350 * MIB), 0
        )

    jobs = [server.submit(expanding.holding(360 * MIB))]
    first = eventually(large_step, "the first job holds its memory")
    first.suspend()
    jobs.append(server.submit(expanding.holding(361 * MIB)))
    eventually(lambda: not first.is_running(), "it makes room")
    # The second would keep its memory for a minute, and the first starts again only after it.
    server.http.post(f"{jobs[1]['url']}/cancel")
    eventually(lambda: "starts again alone" in server.http.get(f"{jobs[0]['url']}/log").text, "it starts again")
    server.http.post(f"{jobs[0]['url']}/cancel")
    assert [server.finished(job)["status"] for job in jobs] == ["cancelled"] * 2


@pytest.mark.parametrize(
    ("membership", "files", "limit"),
    [
        ("0::/", {"memory.max": "1000"}, 1000),
        ("0::/system.slice/epcache.service", {"system.slice/epcache.service/memory.max": "1000"}, 1000),
        ("0::/a/b", {"a/b/memory.max": "max", "a/memory.max": "1000", "c/memory.max": "1"}, 1000),
        ("5:cpu:/c\n4:memory:/a\n0::/", {"memory/a/memory.limit_in_bytes": "1000\n"}, 1000),
        ("4:memory:/docker/of:the:host", {"memory/memory.limit_in_bytes": "1000"}, 1000),
        ("4:memory:/", {"memory/memory.limit_in_bytes": "9223372036854771712"}, None),
    ],
)
def test_the_limit_of_the_own_cgroup(tmp_path, membership, files, limit):
    for name, content in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    assert memory_limit(tmp_path / "membership", tmp_path) == (limit or psutil.virtual_memory().total)


def test_room_that_is_promised_is_not_promised_again(tmp_path, monkeypatch):
    def usage(_):
        return types.SimpleNamespace(free=11 * MIB - sum(each.stat().st_size for each in tmp_path.glob("*/*")))

    monkeypatch.setattr(shutil, "disk_usage", usage)
    monkeypatch.setattr(disk_space, "_promised", {})
    first, second = tmp_path / "first", tmp_path / "second"
    for folder in (first, second):
        folder.mkdir()
    disk_space.reserve(first, 6 * MIB)
    (first / "half").write_bytes(bytes(3 * MIB))
    disk_space.reserve(second, 4 * MIB)  # what is written does not count twice
    with pytest.raises(OSError, match="no room") as raised:
        disk_space.reserve(second, 5 * MIB)
    assert raised.value.errno == errno.ENOSPC
    disk_space.reserve(second, 5 * MIB, while_waiting=lambda: disk_space.release(first))
    with pytest.raises(OSError, match="no room"):  # no waiting would help
        disk_space.reserve(second, 8 * MIB, while_waiting=pytest.fail)
    monkeypatch.setattr(disk_space, "_MAX_WAIT_SECONDS", 0)
    disk_space.reserve(first, 6 * MIB)
    with pytest.raises(OSError, match="no room"):
        disk_space.reserve(second, 5 * MIB, while_waiting=lambda: None)


def test_a_sender_cannot_keep_the_disk_by_declaring_a_length(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: types.SimpleNamespace(free=10_000 * MIB))
    monkeypatch.setattr(disk_space, "_promised", {})
    for name in ("first", "second"):
        Spools(tmp_path / name).expect(9_000 * MIB)
    with pytest.raises(OSError, match="no room"):
        Spools(tmp_path / "third").expect(10_000 * MIB)


@pytest.mark.parametrize("pack", [models.zipped, lambda files: models.tar(files, "w:gz")], ids=["zip", "tar.gz"])
@pytest.mark.parametrize("way", ["upload", "hook"])
def test_of_an_archive_that_expands_only_what_the_model_needs_is_unpacked(tmp_path, pack, way):
    large = bytes(20 * MIB)
    source = expanding.reducing([], [onnx.numpy_helper.from_array(np.zeros(5 * MIB, np.float32), "large")])
    model, weights = models.split(source, "./sub/w.bin")
    files = {"a/unused.bin": large, "a/sub/w.bin": weights, "a/m.onnx": model, "a/notes": b"small"}
    files |= {"a/test_data_set_0/input_0.pb": large, "a/unused.npz": large}
    with Spools.within(tmp_path) as spools:
        if way == "upload":
            found = select_source([Part("", "", spools.copy([pack(files)]))], spools, Settings(), None, None)
        else:
            version = {"model.zip": RemoteFile(lambda: iter([pack(files)]))}
            found = download_source(version, Rule(match="*", samples="a/test_data_set_0"), spools, Settings())
    assert found.files.keys() - {"notes"} == {"sub/w.bin"}
    assert [path.removeprefix("a/") for path in found.samples] == ["test_data_set_0/input_0.pb"]
    assert sum(each.stat().st_size for each in tmp_path.iterdir()) < 41 * MIB
