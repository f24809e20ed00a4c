"""The slim client on Windows and on arm64, against a real server. Processes are costly there, and so shared."""

import contextlib
import json
import re
import tomllib
from types import SimpleNamespace

import httpx
import numpy as np
import pytest

from epcache_client import Client, Problem, ResolveRequest
from support import models, stock
from support.agents import Agent, new_token
from support.folders import tree
from support.platforms import ROOT, Arm64, Windows
from support.proxy import Proxy
from support.servers import AVX2, eventually, ok, sha256
from support.sidecars import record
from support.tls import relaying, with_tls

QUICK = ("--target", AVX2, "--verify", "load")


@pytest.fixture(scope="module")
def windows(tmp_path_factory):
    with Windows(tmp_path_factory.mktemp("windows")) as platform:
        yield with_applications(platform)


@pytest.fixture(scope="module")
def arm64(tmp_path_factory):
    with Arm64(tmp_path_factory.mktemp("arm64")) as platform:
        yield with_applications(platform)


def with_applications(platform):
    platform.slim, platform.full = platform.start(runtime=False), platform.start(runtime=True)
    return platform


@pytest.fixture(params=["windows", "arm64"])
def platform(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="module")
def named(server, tmp_path_factory):
    """Two versions of `platforms/one`. The first has a weight file in a folder."""
    folder, sources = tmp_path_factory.mktemp("named"), [models.dense(), models.dense()]
    graph, data = models.split(sources[0], "sub/é.bin")
    models.saved(data, folder / "first" / "sub" / "é.bin")
    paths = [models.saved(graph, folder / "first" / "m.onnx"), models.saved(sources[1], folder / "second" / "m.onnx")]
    with Client(server.url) as client:
        for number, path in enumerate(paths, 1):
            client.push(path, f"platforms/one:{number}", verify="load")
        yield SimpleNamespace(client=client, paths=paths, sources=sources, at=("--server", server.url))


def succeeds(application, *arguments, **variables):
    status, answer = application.command(*arguments, "--json", **variables)
    assert status == 0, str(answer)
    return answer


def assert_has(folder, answer):
    assert {file["name"]: sha256((folder / file["name"]).read_bytes()) for file in answer["files"]} == {
        file["name"]: file["sha256"] for file in answer["files"]
    }


@pytest.mark.parametrize("name", ["slim", "windows", "arm64"])
def test_the_platforms_have_the_locked_versions(name):
    locked = {each["name"]: each["version"] for each in tomllib.loads((ROOT / "uv.lock").read_text())["package"]}
    pins = dict(re.findall("(.+)==(.+)", (ROOT / "tests" / "platforms" / f"{name}.txt").read_text()))
    assert pins and pins.items() <= locked.items()


def test_compile_and_pull_need_no_runtime(platform, named, tmp_path):
    slim = platform.slim
    assert slim.importable("httpx", "onnxruntime", "numpy", "typer", "fastapi", "rich", "epcache") == ["httpx"]
    built = succeeds(slim, "compile", named.paths[0], *QUICK, *named.at, "-o", tmp_path / "built")
    assert_has(tmp_path / "built", built)
    pull = ("pull", "platforms/one:1", *named.at, "-o", tmp_path / "模型")
    status, printed = slim.command(*pull, *QUICK, "--name", "m_ctx")
    assert (status, built["key"] in printed) == (0, True)
    pulled = tree(tmp_path / "模型")
    index = json.loads(pulled.pop("m_ctx.epcache.json"))
    assert (index["version"], index["verified"], pulled.pop(index["self_test"])[:2]) == (
        "platforms/one:1",
        "load",
        b"PK",
    )
    assert pulled == tree(tmp_path / "built")
    status, problem = slim.command(*pull, "--json")
    assert (status, problem["code"], "--target" in problem["detail"]) == (1, "target_unavailable", True)


def test_windows_replaces_the_file_that_it_copies_from(windows, named, server, tmp_path):
    path = models.saved(models.dense(layers=5, width=512), tmp_path / "m.onnx")
    named.client.push(path, "platforms/large:1")
    named.client.save(named.client.compile(path, target=AVX2, verify="load", embed=True), out := tmp_path / "out")
    with contextlib.closing(Proxy(server.url)) as proxy:
        pull = ("pull", "platforms/large", *QUICK, "--embed", "--name", "m_ctx", "--dim", "batch=1")
        assert_has(out, succeeds(windows.slim, *pull, "--server", proxy.url, "-o", out))
    assert proxy.passed["down"] < path.stat().st_size / 10


def test_a_server_cannot_make_it_write_elsewhere(platform, named, server, tmp_path):
    for names in (["D:w.bin"], ["m.onnx:stream"], ["sub/NUL.txt"], ["w.bin", "W.bin"], ["w.bin."]):
        assert platform.slim.save(names, tmp_path, server.url) == "unsafe_path"
    assert tree(tmp_path) == {}


def test_a_lock_keeps_out_other_processes_and_ends_with_its_own(platform, tmp_path):
    holder = platform.start(runtime=False)
    assert holder.lock(tmp_path / "lock")
    assert not platform.slim.lock(tmp_path / "lock")
    holder.release()
    assert platform.slim.lock(tmp_path / "lock")
    assert not holder.lock(tmp_path / "lock")
    platform.slim.release()
    assert holder.lock(tmp_path / "lock")
    holder.close()
    assert platform.slim.lock(tmp_path / "lock", 240)
    platform.slim.release()


def test_the_cache_notices_a_rewrite_that_keeps_the_size_and_the_date(platform, tmp_path):
    slim = platform.slim
    entry = slim.cached(tmp_path, "some bytes", 100)
    (file,) = tmp_path.rglob("w.bin")
    before = slim.stamp(file)
    assert slim.is_whole(tmp_path, entry) and slim.stamp(file) == before
    slim.rewrite_in_secret(file)
    assert slim.stamp(file)[:2] == before[:2]
    assert not slim.is_whole(tmp_path, entry)


def test_a_session_starts_again_with_no_server(platform, named, server, tmp_path):
    is_native = platform.name == "windows" and stock.IS_INTEL
    how = {"target": AVX2, "cache_dir": tmp_path, "timeout": None}
    with relaying(server.url, lambda connection: connection) as port:
        how["server"] = f"http://127.0.0.1:{port}"
        first = platform.full.session("platforms/one:1", models.feed()["x"].tolist(), **how)
    second = platform.full.session("platforms/one:1", models.feed()["x"].tolist(), **how)
    assert (first["origin"], second["origin"]) == (("server", "cache") if is_native else ("cpu", "cpu"))
    assert first["threads"] == ["MainThread"]  # so a helper process fetched it
    for facts in (first, second):
        values = [np.array(each, np.float32) for each in facts["values"]]
        stock.assert_close(values, stock.reference(named.sources[0], models.feed()))


def test_windows_describes_itself(windows):
    machine = windows.full.machine()
    assert (machine["platform"], list(machine["providers"])) == ("windows-amd64", [stock.OPENVINO])
    cpus = ["AVX2" in each["isa"].upper() for each in machine["devices"]]
    assert cpus == [True] * stock.IS_INTEL


def test_a_package_is_exported_on_windows_and_opens_in_windows_mls_runtime(windows, named, tmp_path):
    """Its catalogue's library does not load under Wine, which must cost nothing but its providers."""
    out, application = tmp_path / "é out", windows.start(runtime="windows_ml")
    succeeds(windows.slim, "export", "platforms/one:1", "--target", AVX2, "-o", out, *named.at)
    assert application.machine()["onnxruntime"] == "1.23.5"
    facts = application.session(out, models.feed()["x"].tolist(), cache_dir=tmp_path / "cache")
    assert facts["origin"] == ("package" if stock.IS_INTEL else "cpu")
    values = [np.array(each, np.float32) for each in facts["values"]]
    stock.assert_close(values, stock.reference(named.sources[0], models.feed()))


def test_a_snapdragon_lists_its_npu(arm64):
    machine = arm64.full.machine()
    assert (machine["platform"], list(machine["providers"])) == ("linux-aarch64", [stock.QNN])
    assert [(each["provider"], each["device"]) for each in machine["devices"]] == [(stock.QNN, "npu")]


def test_pull_with_no_target_asks_for_what_the_plugins_find(platform, named, tmp_path):
    _, answer = platform.full.command("pull", "platforms/one:1", *named.at, "-o", tmp_path, "--json")
    try:
        expected = named.client.resolve(ResolveRequest(model="platforms/one:1", machine=platform.full.machine()))
    except Problem as problem:
        assert (answer["code"], answer["detail"]) == ("no_fit", problem.detail)
    else:
        assert answer["key"] == expected.key
        assert_has(tmp_path, answer)


def test_the_sidecar_follows_an_alias(platform, named, tmp_path):
    named.client.point("platforms/one:prod", "1")
    folder, sidecar = tmp_path / "one", platform.start(runtime=False)
    flags = ("--port", "0", "--interval", "0.5", "-o", tmp_path)
    sidecar.run_command("sidecar", "platforms/one:prod", *QUICK, *named.at, *flags)
    url = eventually(lambda: re.search(r'sidecar is at ([^"]+)"', platform.log()), "it listens")[1]
    eventually((tmp_path / ".ready").exists, "the first version is in place")
    assert_has(folder, first := record(folder))
    platform.slim.hold_open(blob := folder / first["files"][1]["name"])
    named.client.point("platforms/one:prod", "2")
    eventually(lambda: '"version": "platforms/one:2"' in platform.log(), "it follows")
    assert httpx.get(f"{url}/readyz", trust_env=False).json()["ready"]
    sidecar.close()
    platform.slim.release()
    assert record(folder)["version"] == "platforms/one:2"
    assert_has(folder, record(folder))
    assert blob.exists()
    assert folder.is_symlink() == (platform.name == "arm64")


def test_on_windows_a_model_that_is_open_stays_whole_until_it_is_closed(windows, named, tmp_path):
    slim, folder = windows.slim, tmp_path / "one"
    once = ("sidecar", "--once", "platforms/one:held", *QUICK, *named.at, "-o", tmp_path)
    named.client.point("platforms/one:held", "1")
    succeeds(slim, *once)
    before = tree(folder)
    named.client.point("platforms/one:held", "2")
    slim.hold_open(folder / "model.onnx")
    state = succeeds(slim, *once)["models"]["one"]
    assert state["ready"] and "model.onnx is open in another program" in state["problem"]["detail"]
    assert tree(folder) == before
    slim.release()
    assert succeeds(slim, *once)["models"]["one"]["placed"]["version"] == "platforms/one:2"
    assert_has(folder, record(folder))

    slim.hold_open(blob := folder / record(folder)["files"][1]["name"])
    assert not slim.withdraw(tmp_path, "one")
    assert tree(folder).keys() == {".sidecar", blob.name}
    slim.release()
    assert_has(folder, succeeds(slim, *once)["models"]["one"]["placed"])
    (folder / "model.onnx").write_bytes(b"damage")
    assert_has(folder, succeeds(slim, *once)["models"]["one"]["placed"])
    models.saved(b"mine", tmp_path / "other" / "one" / "notes.txt")
    status, problem = slim.command(*once, "-o", tmp_path / "other", "--json")
    assert (status, "not the sidecar's" in problem["detail"]) == (3, True)
    assert tree(tmp_path / "other" / "one") == {"notes.txt": b"mine"}


@pytest.mark.parametrize("command", [("compile",), ("sidecar", "--once")], ids=lambda command: command[0])
def test_on_windows_a_folder_is_replaced_whole_or_not_at_all(windows, named, tmp_path, command):
    source, out = tmp_path / "speech", tmp_path / "out" / "speech"
    models.saved(named.sources[1], source / "m.onnx")
    for name in ("same.txt", "a.txt", "z.txt", "gone/old.txt"):
        models.saved(b"old", source / name)
    arguments = (*command, source, *QUICK, *named.at, "-o", out if command == ("compile",) else out.parent)
    succeeds(windows.slim, *arguments)
    before = tree(out)
    (source / "same.txt").rename(source / "SAME.txt")
    (source / "gone" / "old.txt").unlink()
    for name in ("a.txt", "z.txt"):
        models.saved(b"new", source / name)
    for name in ("a.txt", "z.txt"):
        windows.slim.hold_open(out / name)
        assert f"{name} is open in another program" in json.dumps(windows.slim.command(*arguments, "--json"))
        windows.slim.release()
        assert tree(out) == before
    succeeds(windows.slim, *arguments)
    texts = {name.lower(): content for name, content in tree(out).items() if name.endswith(".txt")}
    assert texts == {"same.txt": b"old", "a.txt": b"new", "z.txt": b"new"}


def test_on_windows_a_download_that_another_process_has_open_still_arrives(windows, named, tmp_path):
    pull = ("pull", "platforms/one:1", *QUICK, *named.at, "-o")
    blob = succeeds(windows.slim, *pull, tmp_path / "first")["files"][1]
    windows.full.hold_open(models.saved(b"", tmp_path / "out" / f".{sha256(blob['sha256'].encode())}.partial"))
    assert_has(tmp_path / "out", succeeds(windows.slim, *pull, tmp_path / "out"))
    windows.full.release()


def test_on_windows_a_killed_commands_folder_is_removed_and_a_running_ones_is_not(windows, named, tmp_path):
    pull, other = ("pull", "platforms/one:1", *QUICK, *named.at, "-o", tmp_path), windows.start(runtime=False)
    other.begin_saving(tmp_path)
    (scratch,) = tmp_path.iterdir()
    succeeds(windows.slim, *pull)
    assert (list(tmp_path.glob(".*.partial")), len(list(scratch.iterdir()))) == ([scratch], 3)
    other.close()
    # Wine's server frees a dead process's locks and files a moment later.
    eventually(lambda: succeeds(windows.slim, *pull) and not scratch.exists(), "it is removed", 30)


def test_on_windows_the_systems_certificates_count(windows, named, server, tmp_path):
    (tmp_path / "other").mkdir()
    with_tls(tmp_path / "other")
    with relaying(server.url, with_tls(tmp_path)) as port:
        pull = ("pull", "platforms/one:1", *QUICK, "--server", f"https://localhost:{port}", "-o", tmp_path / "out")
        assert "is not trusted" in windows.slim.command(*pull, "--json")[1]["detail"]
        succeeds(windows.slim, *pull, SSL_CERT_FILE=tmp_path / "ca.pem")
        windows.slim.trust(tmp_path / "ca.pem")
        later = windows.start(runtime=False)  # Wine reads the roots once in a process
        succeeds(later, *pull)
        assert later.command(*pull, SSL_CERT_FILE=tmp_path / "other" / "ca.pem")[0] == 3


def test_an_agent_under_wine_compiles_for_intels_npu(windows, start_server, tmp_path):
    server, flags = start_server(open=True), ("--target", "openvino-npu-*", "--memory", "2GiB")
    with Agent(tmp_path / "windows", server.url, new_token(server.data), *flags, platform=windows) as agent:
        agent.ready()
        workers = ok(server.http.get("/v1/workers"))["workers"]
        assert [each["platform"] for each in workers if each["kind"] == "agent"] == ["windows-amd64"]
        answer = server.compile(models.with_cpu_only_operator(batch=2), target="openvino-npu-4000")
        assert (answer["report"]["partitions"], answer["report"]["proof"]["verified"]) == (2, "none")
        assert (answer["platform"], "npu=4000" in answer["compatibility"]) == ("windows-amd64", True)
        server.save(answer, tmp_path / "result")
        eventually(lambda: not agent.files(), "the agent deletes the task's files")
        agent.process.kill()
