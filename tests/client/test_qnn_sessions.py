"""`session` with QNN's real plugin in its emulator: from its package, registered by the application, and declared."""

import json
import shutil

import onnx
import onnxruntime_qnn
import pytest

import epcache_client
from support import models, stock
from support.application import Application

FEED = models.feed()
LIBRARY = onnxruntime_qnn.get_library_path()
V73 = {"soc_model": "43", "htp_arch": "73"}
NO_PACKAGES = "sys.modules['onnxruntime_qnn'] = sys.modules['onnxruntime_ep_openvino'] = None"


def register(name):
    return f"{NO_PACKAGES}; import epcache_client as c; c.register_provider({name!r}, {LIBRARY!r})"


def outcome(facts, source):
    stock.assert_close(facts["values"], stock.reference(source, FEED), 1e-2)
    return facts["origin"], facts["problem"]


def test_a_target_with_and_without_a_server(server, tmp_path):
    source = models.with_cpu_only_operator()
    path, place = models.saved(source, tmp_path / "m.onnx"), {"target": "qnn-htp-v73", "cache_dir": tmp_path}
    with Application([]) as app:
        assert outcome(app.session(path, FEED, **place), source) == ("source", "nothing_compiled")
        fixed = [{"dims": {"batch": 2}}] * 2 + [{"shapes": {"x": [2, models.WIDTH]}}]
        seen = [app.session(path, FEED, **place, **each) for each in [*fixed, fixed[0] | {"server": server.url}]]
    origins = ("source", "cache", "source", "server")
    assert [outcome(each, source) for each in seen] == [(origin, None) for origin in origins]
    assert {each["provider"] for each in seen} == {stock.QNN}


def test_a_plugin_with_no_package_writes_what_a_stock_runtime_runs(tmp_path):
    source = models.dense(batch=2)
    # QNN takes no weight that is computed, so this needs the optimiser.
    source.graph.node.insert(0, models.node("Neg", ["w0"], ["negated"]))
    source.graph.node[1].input[1] = "negated"
    path, place = models.saved(source, tmp_path / "m.onnx"), {"target": "qnn-htp-v73", "cache_dir": tmp_path / "cache"}
    with Application([]) as app:
        seen = [app.session(path, FEED, first=register(stock.QNN), **place) for _ in range(2)]
    assert [outcome(each, source) for each in seen] == [("source", None), ("cache", None)]
    (entry,) = tmp_path.glob("cache/v1/entries/*")
    model = shutil.move(entry, tmp_path / "elsewhere") / "model_ctx.onnx"
    assert [node.op_type for node in onnx.load(model).graph.node] == ["EPContext"]
    options = {"backend_path": onnxruntime_qnn.get_qnn_htp_path(), **V73}
    stock.assert_runs_like(source, FEED, model, tolerance=1e-2, provider=stock.QNN, options=options)


def test_a_declared_provider_compiles_here_and_gets_a_servers_artifact(start_server, tmp_path):
    """The plugin takes the name that it is registered under, and `QNN` is not its built-in one."""
    options = {"backend_path": "libQnnHtp.so", **V73}
    declared = {"provider": "QNN", "library": LIBRARY, "options": options, "precision": "f16", "runs_on": "emulator"}
    server, source = start_server(targets={"own": declared}), models.dense(batch=2)
    path, cache = models.saved(source, tmp_path / "m.onnx"), tmp_path / "cache"
    here = {"options": V73, "tolerance": 0.01, "cache_dir": cache}
    with Application([]) as app:
        seen = [app.session(path, FEED, first=register("QNN"), **here) for _ in range(2)]
        seen.append(app.session(path, FEED, server=server.url, cache_dir=cache))
    assert [outcome(each, source) for each in seen] == [("source", None), ("cache", None), ("server", None)]
    assert ({each["provider"] for each in seen}, seen[2]["target"]) == ({"QNN"}, "own")
    (machine,) = filter(None, (json.loads(each.read_text()).get("machine") for each in cache.glob("v1/notes/*")))
    assert machine["devices"][0]["details"]["compatibility"].startswith("v2:6:")


def test_a_library_that_does_not_load(tmp_path):
    with pytest.raises(epcache_client.Problem, match=r"absent\.so does not load") as raised:
        epcache_client.register_provider("Absent", tmp_path / "absent.so")
    assert raised.value.code == "target_unavailable"
