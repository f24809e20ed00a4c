"""A real nginx before a real server: with the file in deploy/nginx, and with nginx's own defaults."""

import contextlib
import re
import ssl
import subprocess
from types import SimpleNamespace

import httpx
import pytest

from epcache_client import Client, Problem
from support import models
from support.browser import button, downloaded, launched, visit
from support.folders import tree, untarred
from support.infrastructure import free_ports, program
from support.servers import AVX2, Server, epcache_json, eventually, ok, refused, sha256
from support.tls import with_tls

from .containers import ROOT

MAIN = """
daemon off; master_process off; pid nginx.pid; events {{}}
http {{
    access_log off;
    client_body_temp_path t; proxy_temp_path t; fastcgi_temp_path t; uwsgi_temp_path t; scgi_temp_path t;
    {shipped}
    server {{
        listen 127.0.0.1:{plain};
        location /stock/ {{ proxy_pass {url}/; }}
        location /tokenless/ {{ proxy_pass {tokenless}/; }}
        location /down/ {{ proxy_pass http://unix:{folder}/none:/; }}
        location /login/ {{ auth_basic staff; auth_basic_user_file /dev/null; proxy_pass {url}/; }}
        location /denied/ {{ deny all; }}
        location /moved/ {{ return 301 https://127.0.0.1:{tls}/epcache/?state=hidden; }}
        location /busy/ {{ add_header Retry-After 7 always; return 429; }}
        location / {{ return 404; }}
    }}
}}
"""
NAME = "a #1 %20é"


@pytest.fixture(scope="module")
def open_server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("server"), open=True) as running:
        yield running


@pytest.fixture(scope="module")
def front(open_server, server, tmp_path_factory):
    """Only `named` and `/tokenless` lead to the server that is not open."""
    folder, (tls, named, plain) = tmp_path_factory.mktemp("nginx"), free_ports(3)
    with_tls(folder)
    shipped = (ROOT / "deploy/nginx/epcache.conf").read_text()
    shipped = shipped.replace("/etc/ssl/epcache", str(folder)).replace("fullchain.pem", "ca.pem")
    assert shipped.count("listen ") == shipped.count("listen 443 ") == 1
    by_address = shipped.replace("listen 443", f"listen 127.0.0.1:{tls}").replace("epcache.example.com", "127.0.0.1")
    by_name = shipped.replace("listen 443", f"listen 127.0.0.1:{named}")
    upstream = "http://127.0.0.1:8000"
    shipped = by_address.replace(upstream, open_server.url) + by_name.replace(upstream, server.url)
    (folder / "nginx.conf").write_text(
        MAIN.format(shipped=shipped, plain=plain, tls=tls, url=open_server.url, tokenless=server.url, folder=folder)
    )
    command = [program("nginx", "Debian's package of that name"), "-p", folder, "-c", "nginx.conf", "-e", "log"]
    url, trust = f"https://127.0.0.1:{tls}/epcache", ssl.create_default_context(cafile=folder / "ca.pem")
    with subprocess.Popen(command) as nginx, httpx.Client(base_url=url, verify=trust, trust_env=False) as http:

        def answers():
            assert nginx.poll() is None, (folder / "log").read_text()
            with contextlib.suppress(httpx.TransportError):
                return http.get("/readyz").is_success

        try:
            http.timeout = 240
            eventually(answers, "nginx starts")
            others = {"named": f"https://127.0.0.1:{named}/epcache", "plain": f"http://127.0.0.1:{plain}"}
            yield SimpleNamespace(url=url, http=http, ca=str(folder / "ca.pem"), **others)
        finally:
            nginx.kill()


@pytest.fixture(scope="module")
def compiled(front, tmp_path_factory):
    """The command has uploaded 4 MB, followed the job's events, and downloaded the result."""
    folder = tmp_path_factory.mktemp("compiled")
    source = models.saved(models.dense(1, width=1024), folder / "m.onnx")
    assert source.stat().st_size > 4_000_000
    flags = ("--target", AVX2, "--verify", "load", "--name", NAME, "--server", front.url, "-o", folder / "out")
    answer = epcache_json("compile", source, *flags, SSL_CERT_FILE=front.ca)
    return SimpleNamespace(answer=answer, files=tree(folder / "out"), source=source)


def test_the_command_and_the_results_addresses_work_under_a_path(front, compiled):
    answer = compiled.answer
    assert (answer["cache"], answer["model"]) == ("miss", f"{NAME}.onnx")
    assert {name: sha256(data) for name, data in compiled.files.items()} == {
        file["name"]: file["sha256"] for file in answer["files"]
    }
    assert untarred(front.http.get(front.url + answer["tar"]).content) == compiled.files
    blob = answer["files"][1]
    assert front.http.get(blob["url"], headers={"Range": "bytes=5-"}).content == compiled.files[blob["name"]][5:]


def test_a_location_keeps_the_path(front):
    accepted = front.http.post("/v1/compile", params={"wait": False}, content=models.dense().SerializeToString())
    job = ok(accepted, 202)
    front.http.post(f"{job['url']}/cancel")
    assert accepted.url.join(accepted.headers["location"]) == front.url + job["url"]
    for asked, meant in (("", "/"), ("/v1/jobs/", "/v1/jobs"), ("/docs/", "/docs")):
        answer = front.http.get(front.url + asked, follow_redirects=True)
        assert (answer.status_code, answer.url) == (200, front.url + meant)


def test_a_refusal_during_an_upload_arrives_as_it_is(front):
    refused(front.http.post("/v1/compile", params={"target": "none"}, content=bytes(32 << 20)), "unknown_target")


def test_a_server_with_no_tokens_is_not_opened_by_a_proxy(front):
    refused(front.http.get(f"{front.plain}/tokenless/v1/jobs"), "forbidden_origin", "epcache token create")
    refused(front.http.get(f"{front.named}/v1/jobs", headers={"Host": "localhost"}), "forbidden_origin", "example.com")


def test_the_console_and_the_api_page_work_under_a_path(front, compiled, tmp_path):
    where = f"artifacts/{compiled.answer['key']}"
    with launched("chromium") as browser, visit(browser, front, where, ignore_https_errors=True) as page:
        assert compiled.answer["files"][1]["name"] in untarred(downloaded(page, "Download", tmp_path).read_bytes())
        page.get_by_role("link", name="API", exact=True).click()
        page.locator('[data-path="/healthz"]').click()
        button(page, "Try it out").click()
        with page.expect_response(re.compile("healthz")) as tried:
            button(page, "Execute").click()
        assert (tried.value.url, tried.value.status) == (f"{front.url}/healthz", 200)


def test_nginxs_own_limit_on_a_body_is_named(front, tmp_path):
    source = models.saved(models.dense(1, width=1024), tmp_path / "m.onnx")
    with Client(f"{front.plain}/stock") as client, pytest.raises(Problem, match="client_max_body_size") as raised:
        client.compile(source, target=AVX2)
    assert (raised.value.code, f"{source.stat().st_size:,} bytes" in raised.value.detail) == ("too_large", True)


@pytest.mark.parametrize(
    ("address", "code", "said"),
    [
        ("{plain}/down", "unavailable", "cannot reach epcache"),
        ("{plain}/busy", "unavailable", "limits the rate"),
        ("{plain}/login", "not_epcache", "a login of its own"),
        ("{plain}/denied", "not_epcache", "firewall"),
        ("{plain}/moved", "not_epcache", r"points to https://[\d.:]+/epcache/\. "),
        ("{plain}/other", "not_epcache", "with its path"),
        ("http{tls}", "not_epcache", "with https://"),
        ("https{no_tls}", "unavailable", "with http://"),
    ],
)
def test_a_proxys_own_answer_is_explained(front, address, code, said):
    url = address.format(
        plain=front.plain, tls=front.url.removeprefix("https"), no_tls=front.plain.removeprefix("http")
    )
    with Client(url, patience=0) as client, pytest.raises(Problem, match=said) as raised:
        client.targets()
    assert (raised.value.code, raised.value.extra.get("retry_after")) == (code, 7 if "busy" in url else None)
