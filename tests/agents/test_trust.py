"""What an agent's token can reach. The tests play the agent themselves."""

import contextlib

import httpx
import onnx
import pytest
from onnx import helper

from support import models
from support.agents import new_token
from support.catalogs import announcement
from support.servers import eventually, ok, refused, sha256

V73 = "qnn-htp-v73"


class Player(httpx.Client):
    def __init__(self, server, namespace):
        headers = {"Authorization": f"Bearer {new_token(server.data, namespace=namespace)}"}
        super().__init__(base_url=server.url, headers=headers, trust_env=False, timeout=60)
        self.url = f"/v1/agents/{ok(self.post('/v1/agents', json=announcement()), 201)['id']}"

    def next_call(self):
        call = eventually(lambda: ok(self.post(f"{self.url}/poll", json={}))["call"], "the agent gets a call")
        return call, f"{self.url}/calls/{call['id']}"

    def answer(self, url, **files):
        for content in files.values():
            ok(self.put(f"{url}/files/{sha256(content)}", content=content), 201)
        return self.put(f"{url}/answer", json={"outcome": "done", "files": {n: sha256(c) for n, c in files.items()}})


@pytest.fixture
def player(server, namespace):
    with contextlib.closing(Player(server, namespace)) as client:
        yield client


def test_only_the_scope_agent_is_one_and_it_is_nothing_else(server, player):
    refused(server.http.post("/v1/agents", json=announcement()), "forbidden", "'agent'")
    refused(httpx.post(f"{server.url}/v1/agents", json=announcement(), trust_env=False), "forbidden", "'agent'")
    paths = ok(player.get("/openapi.json"))["paths"]
    guarded = [
        (method, path)
        for path, methods in paths.items()
        for method, operation in methods.items()
        if "security" in operation and not path.startswith("/v1/agents")
    ]
    assert len(guarded) > 40
    for method, path in guarded:
        url = path.replace("{", "").replace("}", "")
        assert player.request(method, url, json={}).status_code == 403, (method, path)


def test_an_agent_reaches_its_own_call_and_nothing_else(server, namespace, player):
    secret = b"the weights of another model"
    ok(server.http.put(f"/v1/uploads/{sha256(secret)}", content=secret), 201)
    job = server.submit(models.dense(batch=1), target=V73, verify="load")
    call, url = player.next_call()
    assert [sha256(player.get(file["url"]).content) for file in call["files"]] == [f["sha256"] for f in call["files"]]
    refused(player.get(f"{url}/files/{sha256(secret)}"), "not_found")
    claim = {"outcome": "done", "files": {"a.bin": sha256(secret)}}
    assert refused(player.put(f"{url}/answer", json=claim), "missing_uploads")["missing"] == [sha256(secret)]
    ok(player.put(f"{url}/files/{sha256(b'x')}", content=b"x"), 201)
    refused(player.post(f"{url}/files/{sha256(secret)}", json={"parts": [sha256(secret)]}), "missing_uploads")
    refused(player.post(f"{url}/files/{sha256(secret)}", json={"parts": [sha256(b"x")]}), "digest_mismatch")
    refused(player.put(f"{url}/answer", json={"outcome": "done", "files": {"../a": sha256(b"x")}}), "invalid_request")

    for where in (namespace, "elsewhere"):
        with contextlib.closing(Player(server, where)) as other:
            other.delete(other.url)
            refused(other.get(call["files"][0]["url"]), "not_found")
            refused(other.put(f"{url}/files/{sha256(b'x')}", content=b"x"), "not_found")
            refused(other.put(f"{url}/answer", json={"outcome": "crashed"}), "not_found")
            refused(other.post(f"{player.url}/poll", json={}), "not_found")
            refused(other.delete(player.url), "not_found")
    anonymous = httpx.get(f"{server.url}/v1/targets", trust_env=False)
    assert V73 not in [each["name"] for each in ok(anonymous)["targets"]]

    assert player.put(f"{url}/answer", json={"outcome": "out_of_time", "detail": "1 s"}).status_code == 204
    refused(player.put(f"{url}/answer", json={"outcome": "done"}), "not_found")
    refused(player.get(call["files"][0]["url"]), "not_found")
    assert server.finished(job)["problem"]["code"] == "timeout"


def naming(path, where):
    """A compiled model that wants a file of the worker's put into the artifact."""
    context = {"domain": "com.microsoft", "source": "QNN", "partition_name": "p"}
    blob = {"embed_mode": 0, "ep_cache_context": str(path) if where == "blob" else "a.bin"}
    nodes, weights = [models.node("EPContext", ["x"], ["h"], **context, **blob)], []
    if where == "nested":
        inner = models.node("EPContext", ["x"], ["z"], **context, embed_mode=0, ep_cache_context=str(path))
        body = helper.make_graph([inner], "body", [], [models.value("z")])
        nodes.append(models.node("If", ["h"], ["y"], then_branch=body, else_branch=body))
    if where == "weights":
        weights = [onnx.TensorProto(name="w", data_type=2, dims=[4], data_location=onnx.TensorProto.EXTERNAL)]
        weights[0].external_data.add(key="location", value=str(path))
    return models.model(nodes, weights, domains=["com.microsoft"]).SerializeToString()


@pytest.mark.parametrize("where", ["blob", "nested", "weights"])
def test_an_answer_cannot_name_a_file_of_the_workers(server, player, tmp_path, where):
    (private := tmp_path / "private").write_text("credentials")
    job = server.submit(models.dense(batch=1), target=V73, verify="load")
    call, url = player.next_call()
    files = {call["compilation"]["output"]: naming(private, where), "a.bin": b"blob"}
    assert player.answer(url, **files).status_code == 204
    problem = server.finished(job)["problem"]
    assert (problem["code"], "outside its folder" in problem["detail"]) == ("compile_failed", True), problem


def test_a_task_that_loses_three_agents_fails(server, player):
    job = server.submit(models.dense(batch=1), target=V73, verify="load")
    for _ in range(3):
        player.put(f"{player.next_call()[1]}/answer", json={"outcome": "unable", "detail": "No space left on device"})
    problem = server.finished(job)["problem"]
    assert problem["code"] == "no_worker"
    assert "No space left on device. The job has lost its agent or worker 3 times" in problem["detail"]
