"""The parts of an agent that need no server."""

import hashlib
import subprocess
import sys

import numpy as np
import pytest

from epcache_base.problems import Problem
from epcache_base.value_files import load_values, save_values
from epcache_client.agent.task_files import TaskFiles, own_folder
from epcache_client.protocol.builds import File
from support.servers import EPCACHE, environment


def test_every_kind_of_value_crosses_unchanged(tmp_path):
    values = {
        "layout": np.arange(6, dtype=np.float16).reshape(2, 3).T,
        "a/b é": np.array(True),
        "empty": np.zeros((0, 3), np.uint64),
        "words": np.array([["a\0", ""], ["é", "b"]], object),
        "sequence": [np.ones(2), np.array([np.nan])],
        "classes": [{1: 0.5, 2: float("inf")}],
        "optional": None,
    }
    save_values(tmp_path / "v.npz", values)
    assert repr(load_values(tmp_path / "v.npz")) == repr(values)


def test_a_task_fetches_weights_once_and_keeps_nothing_else(tmp_path):
    files, fetched, contents = TaskFiles(tmp_path), [], {}

    def lay_out(lasting=(), **named):
        contents.update({hashlib.sha256(each).hexdigest(): each for each in named.values()})
        digests = {content: digest for digest, content in contents.items()}

        def download(file, folder):
            fetched.append(contents[file.sha256])
            (folder / file.name).write_bytes(contents[file.sha256])

        listed = [File(name=name, size=len(each), sha256=digests[each], url="") for name, each in named.items()]
        files.lay_out(listed, [digests[each] for each in lasting], download)
        assert {path.name: path.read_bytes() for path in files.inputs.iterdir()} == named
        return sorted(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())

    lay_out([b"w"], model=b"1", w0=b"w", w1=b"w")
    (files.outputs / "blob").write_bytes(b"blob")
    files.take_outputs()
    assert lay_out(model=b"2", bin=b"blob") == [b"2", b"blob", b"w"]
    assert lay_out(model=b"3", w1=b"w") == [b"3", b"w"]
    assert fetched == [b"1", b"w", b"2", b"3"]
    for name in ("../a", "a/b", "NUL"):
        with pytest.raises(Problem, match=r"folder|Windows"):
            lay_out(**{name: b"x"})


def test_an_agent_removes_only_what_dead_ones_left(tmp_path):
    for name in ("agent-0123456789ab", "agent-notes"):
        (tmp_path / name).mkdir()
    with own_folder(tmp_path) as first, own_folder(tmp_path) as second:
        assert {path for path in tmp_path.iterdir() if path.is_dir()} == {first, second, tmp_path / "agent-notes"}
    assert [path.name for path in tmp_path.iterdir()] == ["agent-notes"]


@pytest.mark.parametrize(
    ("flags", "token", "named"),
    [
        ([], "", "--scope agent"),
        (["--memory", "lots"], "t", "memory"),
        (["--timeout", "nan"], "t", "timeout"),
        (["--name", "a\nb"], "t", "printable"),
        (["--provider", "Acme"], "t", "NAME=LIBRARY"),
        (["--provider", "Acme=absent.so"], "t", "absent.so, is not a file"),
        (["--provider", f"Acme={sys.executable}"], "t", "does not load"),
    ],
)
def test_bad_flags_are_named(tmp_path, flags, token, named):
    command = [f"{EPCACHE}-client", "agent", "--server", "127.0.0.1:9", "--work-dir", tmp_path, *flags]
    done = subprocess.run(command, env=environment(token=token), capture_output=True, text=True, check=False)
    assert (done.returncode, named in done.stderr, "Traceback" in done.stderr) == (1, True, False), done.stderr
