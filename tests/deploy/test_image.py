import shutil
import signal
import subprocess
import sys
import zipfile
from pathlib import PurePosixPath

import uv

from epcache.config.settings import Settings

from .containers import ROOT, image, instructions
from .users import assert_compiles, assert_locked, documented


def test_what_earlier_releases_promised():
    built = image()
    assert (built["USER"], built["VOLUME"], built["ENTRYPOINT"]) == ("10001", "/data", '["epcache"]')
    assert int(built["EXPOSE"]) == Settings().port == 8000


def test_the_files_that_are_copied_make_a_whole_wheel(tmp_path):
    rules = (ROOT / ".dockerignore").read_text().splitlines()
    let_in = [PurePosixPath(rule[1:]) for rule in rules if rule.startswith("!")]
    for words in (rest.split() for keyword, rest in instructions() if keyword == "COPY" and "--from" not in rest):
        for source in words[:-1]:
            found = [path for path in let_in if path.is_relative_to(source)]
            assert found, f".dockerignore keeps {source} out"
            for path in found:
                (copy := tmp_path / path).parent.mkdir(exist_ok=True)
                (shutil.copytree if (ROOT / path).is_dir() else shutil.copy)(ROOT / path, copy)
    build = [
        uv.find_uv_bin(),
        "build",
        "--quiet",
        "--wheel",
        "--all-packages",
        "--no-python-downloads",
        "--python",
        sys.executable,
    ]
    subprocess.run(build, cwd=tmp_path, check=True)
    names = set()
    for path in tmp_path.glob("dist/*.whl"):
        with zipfile.ZipFile(path) as wheel:
            names.update(wheel.namelist())
    assert {"epcache/console/index.html", "ep_context/graph.py", "epcache_client/http/client.py"} <= names
    assert "epcache_base/sandbox/landlock.py" in names
    assert any(name.endswith("/licenses/LICENSE") for name in names)


def test_the_default_command_needs_a_token_and_then_compiles(machine, tmp_path):
    server = machine.container()
    assert "Make a token first" in server.run(status=1).stderr
    arguments = documented("docker run --rm", "epcache:/data epcache ")
    token = machine.container(arguments=arguments, mounts={"/data": server.local("/data")}).run().stdout.strip()
    server.start().wait_until(lambda: server.answers("/readyz"))
    assert server.passes()
    assert_locked(server.url)
    assert_compiles(server.url, token, tmp_path)

    server.process.send_signal(signal.SIGSTOP)
    try:
        assert not server.passes()
    finally:
        server.process.send_signal(signal.SIGCONT)
    assert server.stop() == 0
