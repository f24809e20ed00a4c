import io
import random
import tarfile

import pytest

from support import models
from support.servers import ok, refused, sha256

SOURCE = models.with_cpu_only_operator()


@pytest.fixture(scope="module", params=["separate", "embedded"])
def answer(server, request):
    return server.compile(SOURCE, embed=request.param == "embedded", name="é 'x' 100%; #.onnx", verify="load")


def test_any_range_of_any_download(server, answer):
    rng = random.Random(1)
    for url in [answer["tar"], *(file["url"] for file in answer["files"])]:
        whole = server.http.get(url).content
        size = len(whole)
        assert server.http.head(url).headers["content-length"] == str(size)
        cases = [("0-0", 0, 1), ("-7", size - 7, size), (f"{size - 1}-", size - 1, size), (f"5-{size * 2}", 5, size)]
        for _ in range(20):
            first, last = sorted(rng.sample(range(size), 2))
            cases.append((f"{first}-{last}", first, last + 1))
        for asked, start, end in cases:
            response = server.http.get(url, headers={"Range": f"bytes={asked}"})
            assert (response.status_code, response.content) == (206, whole[start:end])
            assert response.headers["content-range"] == f"bytes {start}-{end - 1}/{size}"
        refused(server.http.get(url, headers={"Range": f"bytes={size}-"}), "bad_range", status=416)


def test_the_etag_is_the_digest_and_guards_a_resumed_download(server, answer):
    file = answer["files"][-1]
    etag = server.http.get(file["url"]).headers["etag"]
    assert etag == f'"{file["sha256"]}"'
    for headers, status in [
        ({"If-None-Match": f'"other", {etag}'}, 304),
        ({"If-None-Match": '"other"'}, 200),
        ({"If-Range": etag, "Range": "bytes=1-"}, 206),
        ({"If-Range": '"other"', "Range": "bytes=1-"}, 200),
    ]:
        assert server.http.get(file["url"], headers=headers).status_code == status


def test_the_tar_holds_exactly_the_files(server, answer):
    with tarfile.open(fileobj=io.BytesIO(server.http.get(answer["tar"]).content)) as archive:
        found = {entry.name: sha256(archive.extractfile(entry).read()) for entry in archive}
    assert found == {file["name"]: file["sha256"] for file in answer["files"]}


def test_the_manifest_says_what_was_built(server, answer):
    manifest = server.manifest(answer)
    assert (manifest["key"], manifest["route"], manifest["precision"]) == (answer["key"], "native", "f32")
    assert manifest["fingerprint"]["isa"] == "Intel AVX2"
    refused(server.http.get(f"{answer['manifest']}/separate/other.bin"), "not_found", manifest["files"][1]["name"])


def test_the_openapi_page_describes_every_route_and_needs_no_other_host(server):
    specification = ok(server.http.get("/openapi.json"))
    operations = [operation for path in specification["paths"].values() for operation in path.values()]
    assert len({operation["operationId"] for operation in operations}) == len(operations)
    for operation in operations:
        assert operation["description"]
        assert "application/problem+json" in operation["responses"]["4XX"]["content"]
        assert "422" not in operation["responses"]
    assert "multipart/form-data" in specification["paths"]["/v1/compile"]["post"]["requestBody"]["content"]
    page = server.http.get("/docs").text
    assert "swagger" in page
    assert "://" not in page
