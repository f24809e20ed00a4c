"""A download copies what the machine has, and whatever goes wrong, it ends with the right file."""

import contextlib
import json
import types

import httpx
import pytest

from epcache_client import Client, ResolveRequest
from epcache_client.http.deltas import download
from epcache_client.http.deltas.ranges import route_of
from epcache_client.local.scratch_files import resumable_name
from epcache_client.protocol import chunks as wire
from epcache_client.sidecar.model_list import ModelEntry
from epcache_client.sidecar.updater import ModelUpdater
from support import disproofs, models
from support.meddling import Meddler
from support.relatives import SIZE, edited, noise, pushed
from support.servers import AVX2, epcache_json, refused, sha256

LITTLE = SIZE // 10
QUICK = {"target": AVX2, "verify": "load"}


@pytest.fixture
def way(server):
    with contextlib.closing(Meddler(server.url)) as meddler:
        yield meddler


@pytest.fixture(scope="module")
def wanted(server, tmp_path_factory):
    data = noise()
    with Client(server.url) as client:
        version = pushed(client, data, tmp_path_factory.mktemp("wanted"))
    return types.SimpleNamespace(data=data, version=version, file=version.files[0])


@pytest.fixture
def save(way, wanted, tmp_path):
    """Saves the wanted file beside a relative that the server has never seen."""
    models.saved(edited(wanted.data), tmp_path / "relative.onnx")

    def run(**arguments):
        with Client(way.url, **arguments) as client:
            assert client.save(wanted.version, tmp_path).read_bytes() == wanted.data

    return run


@pytest.fixture(scope="module")
def compiled(server, tmp_path_factory):
    """A model with a weight file, as `deltas:1`, and its artifact."""
    folder = tmp_path_factory.mktemp("compiled")
    graph, data = models.split(models.dense(layers=6, width=512))
    models.saved(data, folder / "weights.bin")
    with Client(server.url) as client:
        client.push(path := models.saved(graph, folder / "m.onnx"), "deltas:1", verify="load")
        return types.SimpleNamespace(path=path, result=client.compile(path, **QUICK))


def problem(status, code, **extra):
    document = json.dumps({"code": code, "detail": "Not now.", **extra})
    return lambda *_: httpx.Response(status, content=document, headers={"content-type": "application/problem+json"})


def altered(change):
    return lambda _, response: httpx.Response(200, content=change(response.content))


def cut_in_half(_, response):
    half = response.content[: (len(response.content) + 1) // 2]
    return httpx.Response(200, content=half, headers={"content-length": response.headers["content-length"]})


def swapped(index):
    """An index whose every chunk is found, but which is of another file."""
    first, second, *rest = wire.decode_index(index, SIZE)
    return wire.encode_index([second, first, *rest])


def test_only_what_is_new_moves_in_three_requests(save, way):
    save()
    assert [each.url.path.rpartition("/")[2] for each, _ in way.passed] == ["sample", "index", "ranges"]
    assert way.moved < LITTLE


def test_with_nothing_to_reuse_no_index_is_asked_for(save, way, tmp_path):
    (tmp_path / "relative.onnx").unlink()
    save()
    assert len(way.passed) == 1
    (tmp_path / "model.onnx").unlink()
    models.saved(noise(), tmp_path / "stranger.onnx")
    save()
    assert (len(way.asked("/sample")), way.asked("/index"), len(way.passed)) == (1, [], 3)


@pytest.mark.parametrize(
    ("word", "rule"),
    [
        pytest.param("/chunks/", problem(404, "not_found"), id="an older server"),
        pytest.param("/sample", lambda *_: httpx.Response(200, html="<p>Log in"), id="a page for a sample"),
        pytest.param("/index", problem(429, "rate_limited", retry_after=600), id="a rate limit"),
        pytest.param("/index", altered(lambda index: index[:-40]), id="a short index"),
        pytest.param("/index", altered(lambda index: index + bytes(SIZE // 8)), id="an endless index"),
        pytest.param("/index", altered(swapped), id="a wrong index"),
        pytest.param("/ranges", lambda *_: httpx.Response(405), id="a proxy that takes no POST"),
        pytest.param("/ranges", lambda *_: httpx.Response(502), id="a proxy that always fails"),
        pytest.param("/ranges", altered(lambda body: bytes(len(body))), id="wrong ranges"),
    ],
)
def test_trouble_ends_in_one_plain_download(save, way, word, rule):
    way.rules[word] = rule
    save()
    assert (bool(way.asked(word)), len(way.asked("/sources/"))) == (True, 1)


def test_an_index_that_is_still_being_made_is_waited_for_but_not_for_ever(save, way, wanted, tmp_path, monkeypatch):
    monkeypatch.setattr(download, "_POLL_SECONDS", 0.01)
    way.rules["/index"] = lambda _, response: response if way.asked("/index") else httpx.Response(202)
    save()
    assert (len(way.asked("/index")), way.moved < LITTLE) == (2, True)

    (tmp_path / "model.onnx").unlink()
    monkeypatch.setattr(download, "_INDEX_SECONDS", 0.1)
    way.rules["/index"] = lambda *_: httpx.Response(202)
    save()
    assert len(way.asked("/sources/")) == 1


def test_ranges_that_are_cut_off_are_resumed(save, way):
    way.rules["/ranges"] = lambda *pair: pair[1] if len(way.asked("/ranges")) > 3 else cut_in_half(*pair)
    save(patience=0)
    assert (len(way.asked("/ranges")), way.asked("/sources/"), way.moved < LITTLE) == (5, [], True)


def test_a_download_that_an_earlier_process_began_is_resumed(save, way, wanted, tmp_path):
    models.saved(wanted.data[: SIZE // 4], tmp_path / resumable_name(wanted.file.sha256))
    save()
    (request,) = way.asked("/ranges")
    assert (json.loads(request.content)["ranges"][0][0] >= SIZE // 4, way.moved < LITTLE) == (True, True)


@pytest.mark.parametrize("fate", ["rewritten", "deleted"])
def test_a_seed_that_changes_half_way_costs_only_the_rest(save, way, tmp_path, fate):
    def change(_, response):
        seed = tmp_path / "relative.onnx"
        seed.unlink() if fate == "deleted" else seed.write_bytes(bytes(seed.stat().st_size))
        return response

    way.rules["/ranges"] = change
    save()
    (request,) = way.asked("/sources/")
    assert request.headers["range"].startswith("bytes=")


@pytest.mark.parametrize("store", ["sound", "expiring", "ignoring Range", "refusing"])
def test_ranges_come_from_a_presigned_address_while_that_works(save, way, wanted, store):
    def address(request, response):
        signed = httpx.Response(200, json={"url": f"{way.url}/bucket/{len(way.passed)}"})
        return response if request.url.params.get("redirect") == "false" else signed

    def bucket(request, _):
        if store == "refusing" or (store == "expiring" and len(way.asked(request.url.path)) == 2):
            return httpx.Response(403)
        if store == "ignoring Range":
            return httpx.Response(200, content=wanted.data[: LITTLE // 4])
        first, last = map(int, request.headers["range"].removeprefix("bytes=").split("-"))
        described = {"content-range": f"bytes {first}-{last}/{SIZE}"}
        return httpx.Response(206, content=wanted.data[first : last + 1], headers=described)

    def anonymous(request, _):
        """The shared server has no tokens."""
        assert request.headers.pop("authorization") == "Bearer secret"
        return way.forward(request)

    way.rules = {"/chunks/": anonymous, "/ranges": address, "/bucket/": bucket}
    save(token="secret")
    through_server = [each for each in way.asked("/ranges") if "redirect" in each.url.params]
    assert (len(through_server), way.moved < LITTLE) == (store in ("ignoring Range", "refusing"), True)
    assert {"authorization" in each.headers for each in way.asked("/bucket/")} == {False}
    assert store != "expiring" or len(way.asked("/ranges")) > 1


@pytest.mark.parametrize(
    ("ranges", "code"),
    [
        ([], "invalid_request"),
        ([[5, 5]], "invalid_request"),
        ([[-1, 5]], "invalid_request"),
        ([[0, 9], [8, 12]], "invalid_request"),
        ([[n, n + 1] for n in range(wire.MAX_RANGES + 1)], "invalid_request"),
        ([[0, SIZE + 1]], "bad_range"),
    ],
)
def test_wrong_ranges_are_refused(server, wanted, ranges, code):
    refused(server.http.post(route_of(wanted.file, "ranges"), json={"ranges": ranges}), code)


@pytest.mark.parametrize(
    "url", ["", "/v1/uploads/{}", "/v1/sources/{}?model=none", "/v1/artifacts/%00/separate/a", "//["]
)
def test_a_digest_alone_gets_nothing(server, wanted, url):
    file = wanted.file.model_copy(update={"url": url.format(wanted.file.sha256)})
    refused(server.http.get(route_of(file, "sample")), "not_found")


@pytest.mark.parametrize("embed", [False, True])
def test_a_client_copies_from_the_source_and_from_what_it_has_saved(compiled, way, tmp_path, embed):
    with Client(way.url) as client:
        client.save(client.compile(compiled.path, embed=embed, **QUICK), tmp_path / "first")
    assert way.moved < LITTLE
    with Client(way.url) as client:
        for name, form in (("second", embed), ("third", not embed)):
            client.save(client.resolve(ResolveRequest(model="deltas", embed=form, **QUICK)), tmp_path / name)
    assert SIZE < way.moved < SIZE + 2 * LITTLE


def test_the_command_copies_from_the_source_the_output_and_a_folder(compiled, way, tmp_path):
    flags = ("--target", AVX2, "--verify", "load", "--server", way.url, "-o")
    epcache_json("compile", compiled.path, *flags, tmp_path / "out")
    (file,) = epcache_json("pull", "deltas", "--embed", *flags, tmp_path / "out")["files"]
    assert sha256((tmp_path / "out" / file["name"]).read_bytes()) == file["sha256"]
    models.saved(noise(), compiled.path.with_name("vocabulary.bin"))
    epcache_json("compile", compiled.path.parent, *flags, tmp_path / "bundle")
    assert (len(way.asked("/index")), way.moved < 2 * LITTLE) == (4, True)


@pytest.mark.usefixtures("compiled")
def test_a_sidecar_copies_from_the_version_in_place(way, tmp_path):
    for embed in (False, True):
        entry = ModelEntry(model="deltas", target=AVX2, embed=embed)
        ModelUpdater(tmp_path, "deltas", entry, None, lambda: None, strict=True, has_own_runtime=False).update(
            lambda: Client(way.url)
        )
    assert (tmp_path / "deltas" / "model.onnx").stat().st_size > SIZE
    assert SIZE < way.moved < SIZE + LITTLE


def test_describing_is_no_use_and_a_disproved_artifact_is_not_described(compiled, server):
    def figures():
        with Client(server.url) as client:
            used_at = {each.key: each.used_at for each in client.artifacts()}[compiled.result.key]
        return used_at, [line for line in server.http.get("/metrics").text.splitlines() if "lookups_total" in line]

    with disproofs.cache_in(server.data) as cache, cache.store.database.write() as connection:
        connection.exec_driver_sql("UPDATE artifacts SET used_at = used_at - 9 WHERE key = ?", (compiled.result.key,))
    before, routes = figures(), [route_of(compiled.result.files[1], what) for what in ("sample", "index")]
    assert [server.http.get(route).status_code for route in routes] == [200, 200]
    assert figures() == before
    disproofs.disprove(server.data, {"key": compiled.result.key})
    for route in routes:
        refused(server.http.get(route), "disproved")
    server.http.delete(compiled.result.manifest)
    refused(server.http.get(routes[1]), "not_found")
