"""The two distributions, as pip and uv build them. Each file has one owner."""

import email
import re
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest
import uv

ROOT = Path(__file__).parents[2]
VERSION = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
UV = [uv.find_uv_bin(), "--quiet", "--no-python-downloads"]


def contents(wheel):
    """Returns what a wheel installs at the top level, and what it says of the client."""
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
        notes = {Path(name).name: archive.read(name).decode() for name in names if ".dist-info/" in name}
    packages = {name.partition("/")[0] for name in names if ".dist-info/" not in name}
    required = email.message_from_string(notes["METADATA"]).get_all("Requires-Dist")
    client = [each for each in required if each.startswith("epcache-client")]
    return packages, re.findall(r"^(\S+) =", notes["entry_points.txt"], re.M), client


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    folder = tmp_path_factory.mktemp("repository")
    for name in ("client", "ep_context", "epcache_base", "service"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("LICENSE", "README.md", "hatch_build.py", "pyproject.toml"):
        shutil.copy(ROOT / name, folder)
    author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init", "-q"], ["add", "."], [*author, "commit", "-qm", "all"]):
        subprocess.run(["git", *command], cwd=folder, check=True)
    return folder


def test_wheels_from_the_sdists_share_nothing_and_name_no_path(repository, tmp_path):
    build = [*UV, "build", "--all-packages", "--python", sys.executable, "--out-dir", tmp_path]
    subprocess.run(build, cwd=repository, check=True)
    service = contents(tmp_path / f"epcache-{VERSION}-py3-none-any.whl")
    assert service == ({"epcache", "ep_context"}, ["epcache"], [f"epcache-client=={VERSION}"])
    client = contents(tmp_path / f"epcache_client-{VERSION}-py3-none-any.whl")
    assert client == ({"epcache_client", "epcache_base"}, ["epcache-client"], [])


def test_pip_finds_the_client_of_a_checkout_and_of_a_git_url(repository, tmp_path):
    python = tmp_path / "env" / "bin" / "python"
    subprocess.run([*UV, "venv", "--python", sys.executable, tmp_path / "env"], check=True)
    subprocess.run([*UV, "pip", "install", "--python", python, "pip==23.0.1", "hatchling"], check=True)  # Debian 12's

    def wheel_of(requirement):
        shutil.rmtree(out := tmp_path / "wheels", ignore_errors=True)
        flags = ["--quiet", "--no-deps", "--no-build-isolation", "--no-cache-dir", "--wheel-dir", out]
        subprocess.run([python, "-m", "pip", "wheel", *flags, requirement], check=True)
        return contents(*out.iterdir())

    # The second is built after pip has deleted its clone, as it is when the first wheel comes from pip's cache.
    for source in (str(repository), f"git+{repository.as_uri()}"):
        (client,) = wheel_of(source)[2]
        assert wheel_of(client)[0] == {"epcache_client", "epcache_base"}
