"""`cpu` and `require`, in every way that a build can be specified."""

import contextlib
import json
import types
from pathlib import Path

import pytest

from epcache_client import Client, Problem, ResolveRequest, session
from support import models, registries, stock
from support.servers import AVX2, EPCACHE, epcache, epcache_json, ok, refused, run_program

SLIM = Path(EPCACHE).with_name("epcache-client")
NAMES = ["Tanh", "the, last"]
FLAGS = ("--cpu", NAMES[1], "--cpu", NAMES[0])


@pytest.fixture(scope="module")
def kept(server, tmp_path_factory):
    """A model that was compiled with `NAMES` on the CPU."""
    source = models.dense(3)
    source.graph.node[2].name = NAMES[1]
    path = models.saved(source, tmp_path_factory.mktemp("kept") / "kept.onnx")
    return types.SimpleNamespace(source=source, path=path, key=server.compile(path, cpu=NAMES)["key"])


@pytest.fixture(scope="module")
def noisy(server, tmp_path_factory):
    """The path of a compiled model whose output cannot be compared."""
    path = models.saved(models.unrepeatable(), tmp_path_factory.mktemp("noisy") / "noisy.onnx")
    assert server.compile(path)["report"]["proof"]["verified"] == "load"
    return path


@pytest.fixture
def run(server, tmp_path):
    """Runs a command on the server. Returns what it printed as JSON, and its warnings."""

    def command(program, *arguments, status=0):
        done = run_program(program, *arguments, "-o", tmp_path / "out", "--server", server.url, "--json", status=status)
        return json.loads(done.stdout), "".join(each for each in done.stderr.splitlines() if "warning" in each)

    return command


def listed(folder, table, model, lines):
    """A matrix or a sidecar's list, with one entry."""
    target = f'targets = ["{AVX2}"]' if table == "builds" else f'target = "{AVX2}"'
    return models.saved(f"[{table}.m]\nmodel = '{model}'\n{target}\n{lines}".encode(), folder / f"{table}.toml")


def test_cpu_is_in_the_key_and_require_is_not(server, kept):
    assert server.compile(kept.path)["key"] != kept.key
    again = server.compile(kept.path, cpu=[*reversed(NAMES), NAMES[1]], require="outputs")
    assert (again["key"], again["cache"]) == (kept.key, "hit")
    refused(server.post(kept.path, cpu=""), "invalid_request", "cpu")
    refused(server.post(kept.path, require="all"), "invalid_request", "require")


@pytest.mark.parametrize("program", [EPCACHE, SLIM], ids=["epcache", "slim"])
@pytest.mark.parametrize("command", ["compile", "pull"])
def test_a_command_passes_both_on_or_warns(run, kept, noisy, program, command):
    result, said = run(program, command, kept.path, "--target", AVX2, *FLAGS)
    assert (result["key"], said) == (kept.key, "")

    arguments = (program, command, noisy, "--target", AVX2)
    _, said = run(*arguments)
    assert [word for word in ("warning", "random numbers", "--samples", "--require") if word not in said] == []
    assert run(*arguments, "--require", "load")[1] == ""
    problem, _ = run(*arguments, "--require", "outputs", status=1)
    assert (problem["code"], problem["verified"]) == ("unproven", "load")


def test_a_matrix(run, kept, noisy, tmp_path):
    results, said = run(EPCACHE, "matrix", listed(tmp_path, "builds", kept.path, f"cpu = {NAMES}"))
    assert (results["results"][0]["key"], said) == (kept.key, "")
    assert f"warning: m.onnx for {AVX2}" in run(EPCACHE, "matrix", listed(tmp_path, "builds", noisy, ""))[1]
    problem, _ = run(EPCACHE, "matrix", listed(tmp_path, "builds", noisy, 'require = "outputs"'), status=1)
    assert problem["code"] == "unproven"


def test_a_sidecar(run, kept, noisy, tmp_path):
    once = (EPCACHE, "sidecar", "--once")
    models_file = listed(tmp_path, "models", kept.path, f"cpu = {NAMES}")
    status, _ = run(*once, "--models", models_file, kept.path, "--target", AVX2, *FLAGS)
    assert [each["placed"]["key"] for each in status["models"].values()] == [kept.key] * 2
    assert run(*once, noisy, "--target", AVX2, "--require", "outputs", status=1)[0]["code"] == "unproven"
    assert not (tmp_path / "out" / "noisy").exists()
    assert "random numbers" in run(*once, noisy, "--target", AVX2)[1]


def test_a_versions_defaults_hold_for_whoever_asks(server, kept, noisy):
    pushed = epcache_json("model", "push", kept.path, "kept:1", "--cpu", NAMES[0], server=server.url)
    assert pushed["defaults"]["cpu"] == NAMES[:1]
    epcache("model", "push", noisy, "noisy:1", "--require", "outputs", server=server.url)
    with Client(server.url) as client:
        assert client.resolve(ResolveRequest(model="kept:1", target=AVX2, cpu=NAMES[1:])).key == kept.key
        assert client.compile(kept.path, target=AVX2, cpu=NAMES, require="outputs").key == kept.key
        with pytest.raises(Problem, match="requires a proof of outputs"):
            client.resolve(ResolveRequest(model="noisy:1", target=AVX2))
        for lesser in ({"require": "load"}, {"verify": "load"}):
            assert (
                client.resolve(ResolveRequest(model="noisy:1", target=AVX2, **lesser)).report.proof.verified == "load"
            )


def test_loading_alone_is_warned_of_and_a_machine_may_require_more(server, run, tmp_path):
    epcache(
        "model", "push", models.saved(models.dense(), tmp_path / "m.onnx"), "lax:1", "--verify=load", server=server.url
    )
    assert "verify=load" in run(EPCACHE, "pull", "lax:1", "--target", AVX2)[1]
    result, said = run(EPCACHE, "pull", "lax:1", "--target", AVX2, "--require", "outputs")
    assert (result["report"]["proof"]["verified"], said) == ("outputs", "")


def test_a_session_that_gets_no_artifact_keeps_to_the_cpu(app, server, kept, noisy, tmp_path):
    place = {"server": server.url, "cache_dir": tmp_path}
    assert app.session(kept.path, models.feed(), cpu=NAMES, require="outputs", **place)["key"] == kept.key
    alone = app.session(kept.path, models.feed(), cpu=NAMES[:1], **place | {"server": ""})
    assert app.session(noisy, models.feed(), require="outputs", strict=True, **place)["raised"] == "unproven"
    unproven = app.session(noisy, models.feed(), require="outputs", **place)
    assert app.session(noisy, models.feed(), require="load", **place)["origin"] == "server"
    assert (alone["origin"], unproven["origin"], unproven["problem"]) == ("cpu", "cpu", "unproven")
    stock.assert_close(alone["values"], stock.reference(kept.source, models.feed()))


def test_a_hooks_rule(start_server, kept, noisy):
    with contextlib.closing(registries.Mock()) as registry:
        common = {"targets": [AVX2], "require": "outputs"}
        rules = [{"match": "kept", "cpu": NAMES, **common}, {"match": "noisy", **common}]
        hook = {"kind": "generic", "url": registry.url, "secret": registries.SECRET, "rules": rules}
        server = start_server(hooks={"inhouse": hook})
        ended = {}
        for path, status in ((kept.path, "succeeded"), (noisy, "failed")):
            registry.offer(f"/{path.stem}/1", files := {"model.onnx": path.read_bytes()})
            ended[status] = registries.ended(
                server, status, id=registries.announce(server, path.stem, "1", files)["id"]
            )
    assert ended["failed"]["problem"]["code"] == "unproven"
    assert ok(server.http.get(f"/v1/jobs/{ended['succeeded']['job']}"))["result"]["key"] == kept.key
    defaults = ok(server.http.get("/v1/models/kept:1"))["defaults"]
    assert (defaults["cpu"], defaults["require"]) == (NAMES, "outputs")


def test_requiring_outputs_of_a_proof_of_loading_is_a_contradiction(server, run, kept):
    both = {"verify": "load", "require": "outputs"}
    refused(server.post(kept.path, **both), "invalid_request", "cannot be met")
    for method, route in (("POST", "builds"), ("PUT", "models/both:1"), ("POST", "resolve")):
        body = {"model": "0" * 64, **both} | ({} if method == "PUT" else {"target": AVX2})
        refused(server.http.request(method, f"/v1/{route}", json=body), "invalid_request", "cannot be met")
    for program in (EPCACHE, SLIM):
        problem, _ = run(program, "compile", kept.path, "--verify", "load", "--require", "outputs", status=1)
        assert "cannot be met" in problem["detail"]
    with pytest.raises(Problem, match="cannot be met"):
        session(kept.path, **both)


def test_a_jobs_order_can_be_posted_back(server, tmp_path):
    job = server.finished(server.submit(models.saved(models.dense(), tmp_path / "m.onnx"), verify="load"))
    (again,) = ok(server.http.post("/v1/matrix", json=job["order"]))["results"]
    assert (again["cache"], again["key"]) == ("hit", job["result"]["key"])
