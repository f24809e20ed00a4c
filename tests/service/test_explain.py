"""A miss names what differs, and `epcache explain` compares two artifacts."""

from support import models
from support.servers import epcache, epcache_json


def test_a_miss_says_what_differs_and_explain_agrees(server):
    # No other test has this width, and so this graph.
    source, retrained, deeper = models.dense(width=53), models.dense(width=53), models.dense(2, width=53)
    first = server.compile(source, dim="batch=1", verify="load", name="explained")
    wider = server.compile(source, dim="batch=2", verify="load")
    second = server.compile(retrained, dim="batch=1", verify="load")
    third = server.compile(deeper, dim="batch=1", verify="load", name="explained")

    nearest = f"The nearest artifact is {first['key']}. What differs:"
    assert [each["miss_reason"] for each in (first, wider, second, third)] == [
        None,
        f"{nearest} shape batch (1 -> 2).",
        f"{nearest} weights.",
        f"{nearest} graph, weights.",
    ]
    assert server.compile(models.dense(width=59), verify="load")["miss_reason"] is None

    found = epcache_json("explain", wider["key"], second["key"], "--server", server.url)
    assert [each["what"] for each in found["differences"]] == ["weights", "shape"]
    assert found["differences"][1] == {"what": "shape", "name": "batch", "first": "2", "second": "1"}
    assert (found["first"], found["unknown"]) == (wider["key"], [])
    printed = epcache("explain", first["key"], wider["key"], "--data-dir", server.data).stdout
    assert [line.split() for line in printed.splitlines()][1:] == [["shape", "batch", "1", "2"]]
    assert "0" * 64 in epcache("explain", first["key"], "0" * 64, "--server", server.url, status=1).stderr
