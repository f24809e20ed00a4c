"""Fixed inputs, ranges and defaults, from a request to a stock runtime and to `session`."""

import logging

import numpy as np
import onnxruntime_qnn
import pytest

import epcache_client
from epcache_base.problems import Problem
from support import models, stock
from support.application import Application
from support.models import constant, model, node, value, weight
from support.servers import AVX2, epcache, epcache_json, refused

QNN = "qnn-htp-v73"
FEED, HEAT, GAIN = models.feed(), {"heat": np.array([0.5], np.float32)}, {"a=b:0": np.array(-3, np.float32)}


def tempered(heats=1):
    nodes = [node("MatMul", ["x", "w"], ["m"]), node("Div", ["m", "heat"], ["d"]), node("Mul", ["d", "a=b:0"], ["y"])]
    inputs = [value("x"), value("heat", [heats]), value("a=b:0", ())]
    return model(nodes, [weight("w"), constant("heat", [2], np.float32)], inputs)


@pytest.mark.parametrize("target", [AVX2, QNN])
def test_a_default_can_be_fed_or_left_out_and_a_fixed_input_is_gone(server, tmp_path, target):
    source = tempered("heats")
    answer = server.compile(source, target=target, dim="batch=2", fix="a=b:0=-3", range="x=-9:9", verify="load")
    assert answer["report"]["partitions"] == 1
    path, feeds = server.save(answer, tmp_path / "result"), [FEED, FEED | HEAT]
    feeds += [FEED | {"heat": np.linspace(1, 2, models.WIDTH, dtype=np.float32)}] if target == AVX2 else []
    how = {"provider": stock.QNN, "options": {"backend_path": onnxruntime_qnn.get_qnn_htp_path()}}
    seen = stock.run([stock.Case(path, feed) for feed in feeds], **how if target == QNN else {})
    for facts, feed in zip(seen, feeds, strict=True):
        stock.assert_close(facts["values"], stock.reference(source, feed | GAIN), 1e-2)


def test_a_folder_takes_what_only_some_models_have_and_the_command_names_each_phase(server, tmp_path):
    (tmp_path / "in").mkdir()
    models.saved(tempered(), tmp_path / "in" / "tempered.onnx")
    models.saved(models.dense(), tmp_path / "in" / "plain.onnx")
    arguments = ["compile", tmp_path / "in", "--server", server.url, "--target", AVX2, "--verify", "load", "--json"]
    done = epcache(*arguments, "--fix", "heat=4", "--range", "temp*:a=b:0=-1:1", "-o", tmp_path / "out")
    assert done.stdout.startswith("{")
    assert {"prepare", "compile"} <= {line.split()[0] for line in done.stderr.splitlines()}
    assert b"heat" not in (tmp_path / "out" / "tempered.onnx").read_bytes()
    assert "unknown_input" in epcache(*arguments, "--fix", "cold=1", "-o", tmp_path / "out", status=1).stderr


def test_the_values_of_a_version_are_kept_where_the_machine_gives_no_others(server, tmp_path):
    path, place = models.saved(tempered(), tmp_path / "m.onnx"), ["--server", server.url]
    epcache("model", "push", path, "tempered:1", "--fix", "heat=4", "--fix", "a=b:0=2", "--verify", "load", *place)
    pulled = epcache_json("pull", "tempered:1", "--target", AVX2, "--fix", "heat=5", "-o", tmp_path / "out", *place)
    assert server.manifest(pulled)["origin"]["spec"]["fix"] == {"heat": 5, "a=b:0": 2}


def test_a_request_is_refused_with_the_cause(server):
    refused(server.post(tempered(), range="x=2:1"), "invalid_request", "above its highest")
    refused(server.post(tempered(), target=AVX2, fix="x=1"), "invalid_request", "one element")


def test_a_local_compile_and_its_cached_result_lack_the_fixed_input(tmp_path):
    source = tempered()
    del source.graph.input[1]  # the plugin itself cannot keep a default in what it compiles
    graph, data = models.split(source, "w.bin")
    models.saved(data, tmp_path / "w.bin")
    path = models.saved(graph, tmp_path / "m.onnx")
    how = {"target": QNN, "cache_dir": tmp_path, "dims": {"batch": 2}, "ranges": {"x": [-2, 2]}}
    with Application([]) as app:
        for gain, origin in [(-3, "source"), (-3, "cache"), (5, "source")]:
            facts = app.session(path, FEED, fix={"a=b:0": gain}, **how)
            assert (facts["origin"], facts["problem"]) == (origin, None)
            expected = stock.reference(source, FEED | {"a=b:0": np.array(gain, np.float32)})
            stock.assert_close(facts["values"], expected, 1e-2)


def test_the_source_on_the_cpu_lacks_the_fixed_input_too(tmp_path, caplog):
    caplog.set_level(logging.ERROR)
    source = tempered()
    path = models.saved(source, tmp_path / "m.onnx")
    how = {"target": QNN, "cache_dir": tmp_path, "cpu": ["Div"]}
    session = epcache_client.session(path, fix={"a=b:0": np.float32(-3)}, **how)
    assert (session.epcache.origin, [each.name for each in session.get_inputs()]) == ("cpu", ["x"])
    stock.assert_close(session.run(None, FEED), stock.reference(source, FEED | GAIN))
    with pytest.raises(Problem, match="no input 'cold'"):
        epcache_client.session(path, fix={"cold": 1}, **how)
