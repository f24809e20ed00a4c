"""A fleet as it is often set up: behind PgBouncer, and with a store that has another address outside."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

import epcache_client
from epcache_client.protocol.builds import File
from support import models, relatives
from support.infrastructure import PgBouncer, Site
from support.servers import eventually, ok, refused, sha256


@pytest.fixture(scope="module")
def site(postgres, s3, tmp_path_factory):
    folder = tmp_path_factory.mktemp("pooled")
    with contextlib.closing(PgBouncer(postgres, folder)) as pooler, Site(folder, pooler, s3) as made:
        made.outside = made.proxy(s3.url)
        made.api = made.server(jobs=1, redirect_downloads=True, public_store_endpoint=made.outside.url)
        made.answer = made.api.compile(models.dense(), verify="load")
        yield made


def test_many_writes_pass_through_pgbouncer(site):
    with ThreadPoolExecutor(8) as pool:
        answers = pool.map(lambda n: site.api.http.post("/v1/uploads", content=b"%d" % n), range(16))
        assert [each.status_code for each in answers] == [201] * 16
    assert "prepared statement" not in site.api.log.read_text()


def test_a_presigned_address_is_at_the_public_endpoint(site):
    file = site.answer["files"][1]
    address = site.api.http.get(file["url"]).headers["location"]
    assert address.startswith(f"{site.outside.url}/")
    assert sha256(httpx.get(address, trust_env=False).content) == file["sha256"]


@pytest.mark.parametrize("fault", ["none", "unreachable", "refused", "cut"])
def test_the_client_downloads_through_the_server_if_the_store_fails_it(site, fault, monkeypatch):
    def served():
        return float(site.api.http.get("/metrics").text.partition("\nepcache_served_bytes_total ")[2].split()[0])

    def with_expired_signature(transport, request, send=httpx.HTTPTransport.handle_request):
        if "X-Amz-Date" in request.url.params:
            request.url = request.url.copy_set_param("X-Amz-Date", "20200101T000000Z")
        return send(transport, request)

    file, before = File(**site.answer["files"][1]), served()
    if fault == "refused":
        monkeypatch.setattr(httpx.HTTPTransport, "handle_request", with_expired_signature)
    if fault == "cut":
        site.outside.faults = {"down": (site.outside.passed["down"] + file.size // 2, "cut")}
    outage = site.outside.outage() if fault == "unreachable" else contextlib.nullcontext()
    with outage, epcache_client.Client(site.api.url, patience=0) as client:
        assert sha256(b"".join(client.download(file))) == file.sha256
    assert (served() > before) == (fault != "none")


def test_frozen_servers_are_a_503_and_lose_no_job(site, postgres):
    api, url = site.api, f"{site.answer['files'][1]['url']}?redirect=false"
    job = api.submit(models.dense(), verify="load")
    with site.s3.frozen(), ThreadPoolExecutor(100) as pool:
        hanging = [pool.submit(api.http.get, url) for _ in range(60)]
        refused(api.http.get("/readyz"), "unavailable", "object store", status=503)
        ok(api.http.get("/v1/jobs"))
        assert "epcache_queued_jobs" in api.http.get("/metrics").text
        with postgres.frozen():
            hanging += [pool.submit(api.http.get, path) for path in ["/readyz", *["/v1/jobs"] * 30]]
            ok(api.http.get("/healthz"))
            for each in hanging:
                refused(each.result(), "unavailable", status=503)
    eventually(lambda: api.http.get("/readyz").is_success, "it is ready again", 30)
    assert api.finished(job)["status"] == "succeeded"


@pytest.mark.parametrize("is_reachable", [True, False])
def test_what_is_new_comes_by_range_from_the_store_or_else_through_the_server(site, is_reachable, tmp_path):
    data = relatives.noise()
    with epcache_client.Client(site.api.url) as client:
        version = relatives.pushed(client, data, tmp_path)
    models.saved(relatives.edited(data), tmp_path / "earlier")
    way, before = site.proxy(site.api.url), site.outside.passed["down"]
    with contextlib.nullcontext() if is_reachable else site.outside.outage(), epcache_client.Client(way.url) as client:
        assert client.save(version, tmp_path).read_bytes() == data
    from_store = site.outside.passed["down"] - before
    assert (from_store > 0, from_store + way.passed["down"] < len(data) / 10) == (is_reachable, True)
