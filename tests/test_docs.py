"""The manual's examples run, and its tables are whole."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import typer

from epcache.cli.app import app
from epcache.config.settings import Settings
from epcache_base.problems import MEANINGS
from support import models, stock
from support.folders import Folder, tree, untarred
from support.infrastructure import program
from support.servers import AVX2, EPCACHE

ROOT = Path(__file__).parents[1]


def examples(page, language, start="", end=None):
    """The blocks of code between two headings."""
    text = (ROOT / page).read_text()
    return re.findall(rf"```{language}\n(.*?)```", text[text.index(start) : end and text.index(end)], re.S)


def shell(script, server, folder):
    environment = {"PATH": f"{Path(EPCACHE).parent}:{os.environ['PATH']}", "EPCACHE_DATA_DIR": str(server.data)}
    command = ["sh", "-ec", script.replace("http://127.0.0.1:8000", server.url)]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_readme_and_the_library_page(server, tmp_path):
    (tmp_path / "minilm.onnx").symlink_to(models.minilm())
    *_, with_command, with_curl = examples("README.md", "sh")
    shell(with_command.split("\n", 1)[1] + with_curl, server, tmp_path)
    printed = subprocess.check_output([sys.executable, "-c", *examples("README.md", "python")], cwd=tmp_path)
    assert b"(1, 4, 384)" in printed.splitlines()
    assert (
        untarred((tmp_path / "result.tar").read_bytes())["model_ctx.onnx"] == (tmp_path / "model_ctx.onnx").read_bytes()
    )

    assert "Wrote apart/model.onnx" in shell(
        *examples("docs/reference/command.md", "sh", "## The library"), server, tmp_path
    )
    subprocess.run(
        [sys.executable, "-c", *examples("docs/reference/command.md", "python", "## The library")],
        cwd=tmp_path,
        check=True,
    )
    assert (tmp_path / "built.onnx").stat().st_size > 1_000_000


def test_the_tutorial(start_server, tmp_path):
    for name in ("model.onnx", "tuned.onnx"):
        source = models.dense(batch="batch_size")
        source.graph.input.append(models.value("mask", ["sequence_length"]))
        models.saved(source, tmp_path / name)
    _, tokens, release, _, alias, _, update = examples("docs/guides/tutorial.md", "sh")
    (application,) = examples("docs/guides/tutorial.md", "python")
    start = f"EPCACHE_TOKEN=$LAPTOP_TOKEN EPCACHE_CACHE_DIR=cache python <<'END'\n{application}END\n"
    reported = "until epcache fleet | grep minilm >/dev/null; do sleep 0.2; done\n"
    printed = shell(tokens + release + alias + start + start + reported + update, start_server(), tmp_path)
    assert re.findall("^(server|cache) (.*)", printed, re.M) == [("server", "minilm:1"), ("cache", "minilm:1")]
    assert "minilm:2" in printed


def test_the_common_errors_are_errors():
    named = re.findall(r"^\| `(\w+)`", (ROOT / "docs/guides/errors.md").read_text(), re.M)
    assert named
    assert set(named) <= MEANINGS.keys()


def test_the_build_farm_page(server, tmp_path):
    models.saved(models.dense(batch="batch_size"), tmp_path / "model.onnx")
    with_command, with_curl, *_ = examples("docs/guides/build-farm.md", "sh")
    assert '"cache":"miss"' in shell(with_curl, server, tmp_path)
    assert "(hit)" in shell(with_command, server, tmp_path)


def test_the_client_and_sidecar_pages(server, tmp_path):
    models.saved(models.dense(batch="batch_size"), tmp_path / "model.onnx")
    page, sidecar = "docs/guides/client.md", "## The sidecar"
    (tmp_path / "models.toml").write_text(*examples(page, "toml", sidecar))
    on_avx2 = f"export ONEDNN_MAX_CPU_ISA=AVX2 EPCACHE_CACHE_DIR={tmp_path}/cache\n"
    assert '"version":"minilm:3"' in shell("".join(examples(page, "sh", end=sidecar)), server, tmp_path)
    assert '"version": "minilm:3"' in shell(on_avx2 + "".join(examples(page, "sh", sidecar)), server, tmp_path)
    printed = shell(f"{on_avx2}python <<'END'\n{''.join(examples(page, 'python', end=sidecar))}END", server, tmp_path)
    assert printed.split()[:2] == ["server" if stock.IS_INTEL else "cpu", "out/model_ctx.onnx"]
    assert (tmp_path / "models" / "own" / "model.onnx").exists()


def test_the_bundles_page(server, tmp_path):
    Folder().saved(tmp_path / "speech")
    on_avx2 = f"export ONEDNN_MAX_CPU_ISA=AVX2 EPCACHE_CACHE_DIR={tmp_path}/cache EPCACHE_SERVER={server.url}\n"
    printed = shell(on_avx2 + "".join(examples("docs/guides/bundles.md", "sh")), server, tmp_path)
    assert re.findall(r"decoder.onnx +(compiled|found)", printed) == ["compiled", "found"]
    assert printed.count("encoder.onnx, onnx/decoder.onnx") >= 2
    assert "epcache.json" in untarred((tmp_path / "bundle.tar").read_bytes())
    script = "".join(examples("docs/guides/bundles.md", "python"))
    printed = shell(f"{on_avx2}python <<'END'\n{script}END", server, tmp_path)
    assert printed == ("server True\n" if stock.IS_INTEL else "source False\n")


def test_the_applications_page(server, tmp_path):
    models.saved(models.dense(batch="batch_size"), tmp_path / "model.onnx")
    tools = f"export PATH=$PATH:{Path(program('oras', 'conda-forge')).parent} HOME={tmp_path} ONEDNN_MAX_CPU_ISA=AVX2\n"
    script = "".join(examples("docs/guides/applications.md", "sh")).replace(
        "127.0.0.1:8000/", server.url[len("http://") :] + "/"
    )
    (application,) = examples("docs/guides/applications.md", "python")
    printed = shell(f"{tools}{script}\npython <<'END'\n{application}END", server, tmp_path)
    assert '"target":"qnn-soc-60"' in printed
    assert printed.endswith(f"package {AVX2}\n" if stock.IS_INTEL else "cpu None\n")
    (snapshot,) = tmp_path.glob(".cache/huggingface/hub/models--encoder/snapshots/*")
    assert tree(snapshot) == tree(tmp_path / "pulled") == tree(tmp_path / "package" / "qnn-htp-v73")


def test_every_setting_is_documented():
    text = (ROOT / "docs/reference/server.md").read_text()
    assert [name for name in Settings.model_fields if f"`{name}`" not in text] == []


@pytest.mark.parametrize("page", sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*/*.md")]), ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        headings = re.findall(rb"^#+ (.*)", (page.parent / (file or page.name)).read_bytes(), re.M)
        assert anchor.encode() in [b"", *(each.lower().replace(b" ", b"-").replace(b"'", b"") for each in headings)]
    named = re.findall(
        r"`((?:service|ep_context|client|tests|benchmarks|deploy|docker|examples)/\w[\w./-]*)`", page.read_text()
    )
    assert [path for path in named if not (ROOT / path).exists()] == []


def test_the_command_page_lists_every_command_and_each_explains_itself():
    def leaves(command):
        yield command
        for inner in getattr(command, "commands", {}).values():
            yield from leaves(inner)

    root, page = typer.main.get_command(app), (ROOT / "docs/reference/command.md").read_text()
    assert [name for name in root.commands if f"`{name}`" not in page] == []
    assert [each.name for each in leaves(root) if not each.help] == []
    assert [(each.name, given.name) for each in leaves(root) for given in each.params if not given.help] == []


def test_completion_in_bash(tmp_path):
    script = """eval "$(epcache --show-completion; :)"
    for line in 'epcache comp' 'epcache model p' 'epcache compile --emb'; do
      COMP_WORDS=($line); COMP_CWORD=$((${#COMP_WORDS[@]} - 1)); _epcache_completion epcache; echo "${COMPREPLY[@]}"
    done"""
    path = {"PATH": f"{Path(EPCACHE).parent}:{os.environ['PATH']}"}
    assert subprocess.check_output(["bash", "-c", script], env=path, text=True).split() == [
        "compile",
        "push",
        "--embed",
    ]
