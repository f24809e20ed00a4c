import contextlib
from pathlib import Path

from support import models
from support.servers import Server, on_small_disk, refused


def fill(file, leaving):
    with contextlib.suppress(OSError), file.open("ab", buffering=0) as stream:
        while stream.write(bytes(1 << 16)):
            pass
    with file.open("r+b") as stream:
        stream.truncate(file.stat().st_size - leaving)


def test_a_full_disk_is_a_507_and_passes_when_there_is_room(tmp_path):
    (data := tmp_path / "data").mkdir()
    with Server(tmp_path, launcher=on_small_disk(data, "40m")) as server:
        filler = Path(f"/proc/{server.process.pid}/root{data}/filler")
        cached, large = models.dense(), models.dense(width=1024)
        answer = server.compile(cached, verify="load")

        for room in (6 << 20, 11 << 20):  # for the source; then also for its blob, but only once
            filler.unlink(missing_ok=True)
            fill(filler, leaving=room)
            assert "job" in refused(server.post(large), "disk_full", status=507)
        fill(filler, leaving=0)
        refused(server.post(large), "disk_full", status=507)
        server.save(answer, tmp_path / "while full")

        filler.unlink()
        assert server.compile(large)["cache"] == "miss"
