"""Valid models that onnx-ir cannot read, or that a vendor gets wrong. Each model holds several kinds of fault."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from support import models, stock
from support.models import WIDTH, constant, model, node, value, weight
from support.servers import refused

INT64, DOUBLE, ML = TensorProto.INT64, TensorProto.DOUBLE, "ai.onnx.ml"


def left_on_cpu(answer):
    return {each["operator"]: each["reason"] for each in answer["report"]["cpu_operators"]}


def test_what_openvino_computes_wrongly_stays_on_the_cpu(server, tmp_path):
    nodes = [
        node("Mul", ["ids", "prime"], ["hash"]),
        node("Mod", ["hash", "buckets"], ["bucket"]),
        node("Gather", ["table", "bucket"], ["y"]),
        node("Div", ["ids", "buckets"], ["quotient"]),
        node("Add", ["times", "buckets"], ["later"]),
        node("Sub", ["seconds", "epoch"], ["elapsed"]),
        node("Resize", ["image", "", "scales"], ["small"], mode="linear", antialias=1),
        node("GRU", ["steps", "w", "r", "", "lengths"], ["", "state"], hidden_size=4),
        node("Relu", ["nothing"], ["still_nothing"]),
    ]
    constants = [constant("prime", 1_000_003), constant("buckets", WIDTH - 1), constant("epoch", 1.7e9, np.float64)]
    constants += [constant("scales", [1, 1, 0.5, 0.5], np.float32), weight("table")]
    constants += [weight("w", 1, 12, 3), weight("r", 1, 12, 4)]
    feed = {
        "ids": np.array([123_456_789, 987_654_321]),
        "times": np.array([1_700_000_000_000, 5]),
        "seconds": np.array([1.7e9 + 1.25]),
        "image": models.array(1, 1, 8, 8),
        "steps": models.array(5, 2, 3),
        "lengths": np.array([5, 3], np.int32),
        "nothing": np.zeros((0, 3), np.float32),
    }
    inputs = [
        value(name, ("time", 2, 3) if name == "steps" else each.shape, helper.np_dtype_to_tensor_dtype(each.dtype))
        for name, each in feed.items()
    ]
    outputs = [value("quotient", [2], INT64), value("later", [2], INT64), value("elapsed", [1], DOUBLE)]
    outputs += [value(name, None) for name in ("still_nothing", "y", "small", "state")]
    source = model(nodes, constants, inputs, outputs)

    answer = server.compile(source, memory_budget="1GiB")  # proven as on AMD, piece by piece
    assert answer["report"]["proof"]["verified"] == "outputs"
    assert set(left_on_cpu(answer)) == {"Mul", "Mod", "Div", "Add", "Sub", "Resize", "GRU", "Relu"}
    assert all(left_on_cpu(answer).values())
    (seen,) = stock.run([stock.Case(server.save(answer, tmp_path / "result"), feed)])
    expected = stock.reference(source, feed)
    for found, wanted in zip(seen["values"][:4], expected, strict=False):
        np.testing.assert_array_equal(found, wanted, strict=True)
    stock.assert_close(seen["values"][4:], expected[4:])


def test_no_other_route_compiles_a_known_fault(server):
    inputs, outputs = [value("x", [2], INT64)], [value("y", [2], INT64)]
    response = server.post(model([node("Mod", ["x", "n"], ["y"])], [constant("n", 61)], inputs, outputs))
    refused(response, "nothing_compiled", "Mod", "divides integers")
    assert "Fix its shapes" not in response.text


def test_unusual_spellings_and_own_metadata(server, tmp_path):
    function = helper.make_function(
        "own", "F", ["a"], ["b"], [node("Tanh", ["a"], ["b"])], [helper.make_opsetid("", 14)]
    )
    nodes = [
        node("MatMul", ["x", "w"], ["h"]),
        node("F", ["h"], ["y"], domain="own"),
        node("Constant", [], ["words"], value_strings=["é".encode(), "語".encode()]),
        node("LabelEncoder", ["words"], ["codes"], domain=ML, keys_strings=["語", "é"], values_floats=[2.0, 3.0]),
    ]
    outputs = [value("y"), value("codes", [2])]
    source = model(nodes, [weight("w")], outputs=outputs, domains=["own", ML], functions=[function])
    source.opset_import[0].domain, source.opset_import[2].version = "ai.onnx", 2
    helper.set_model_props(source, {"external_dependencies": "tokenizer.json"})
    result = server.save(server.compile(source), tmp_path / "result")
    (seen,) = stock.assert_runs_like(source, models.feed(), result)
    assert seen["metadata"]["external_dependencies"] == "tokenizer.json"


def test_a_map_output_is_kept_and_proven(server, tmp_path):
    scores = helper.make_map_type_proto(INT64, helper.make_tensor_type_proto(TensorProto.FLOAT, []))
    outputs = [helper.make_value_info("y", helper.make_sequence_type_proto(scores))]
    nodes = [node("MatMul", ["x", "w"], ["h"]), node("ZipMap", ["h"], ["y"], domain=ML, classlabels_int64s=[4, 7])]
    answer = server.compile(model(nodes, [weight("w", WIDTH, 2)], outputs=outputs, domains=[ML]))
    assert (list(left_on_cpu(answer)), answer["report"]["proof"]["verified"]) == ([f"{ML}.ZipMap"], "outputs")
    assert list(onnx.load(server.save(answer, tmp_path / "result")).graph.output) == outputs


def test_narrow_types_and_a_training_dropout_load(server):
    nodes = [
        node("DequantizeLinear", ["x", "half"], ["wide"]),
        node("MatMul", ["wide", "w"], ["h"]),
        node("Dropout", ["h", "half", "training"], ["dropped"]),
        node("Tanh", ["dropped"], ["t"]),
        node("Cast", ["t"], ["y"], to=TensorProto.BFLOAT16),
    ]
    constants = [constant("half", 0.5, np.float32), constant("training", True, bool), weight("w")]
    inputs, outputs = [value("x", kind=TensorProto.INT4)], [value("y", kind=TensorProto.BFLOAT16)]
    answer = server.compile(model(nodes, constants, inputs, outputs, opset=21))
    assert "int4" in left_on_cpu(answer)["DequantizeLinear"]
    proof = answer["report"]["proof"]
    assert proof["verified"] == "load"
    assert "NumPy lacks" in proof["reason"]


def test_both_branches_of_a_merged_decoder_are_compiled(server, tmp_path):
    nothing = node("Constant", [], ["unchanged"], value=constant("empty", np.zeros((0, 1, WIDTH)), np.float32))
    step = [node("MatMul", ["x", "w"], ["stepped"]), nothing]
    start = [node("Sigmoid", ["x"], ["started"]), node("MatMul", ["memory", "w"], ["projected"])]
    tokens, memory = ("batch", "new", WIDTH), ("batch", "heard", WIDTH)
    branches = {
        "then_branch": helper.make_graph(
            step, "step", [], [value("stepped", tokens), value("unchanged", (0, 1, WIDTH))]
        ),
        "else_branch": helper.make_graph(start, "start", [], [value("started", tokens), value("projected", memory)]),
    }
    inputs = [value("x", tokens), value("memory", memory), value("cached", [1], TensorProto.BOOL)]
    outputs = [value("y", tokens), value("present", [None] * 3)]
    source = model([node("If", ["cached"], ["y", "present"], **branches)], [weight("w")], inputs, outputs)
    answer = server.compile(source, require="outputs")
    assert not {"MatMul", "Sigmoid"} & left_on_cpu(answer).keys()
    assert "only chooses an empty result" in str(answer["report"]["cpu_operators"])
    result, feed = (
        server.save(answer, tmp_path / "result"),
        {"x": models.array(2, 3, WIDTH), "memory": models.array(2, 5, WIDTH)},
    )
    feeds = [feed | {"cached": np.array([flag])} for flag in (False, True)]
    for facts, feed in zip(stock.run([stock.Case(result, each) for each in feeds]), feeds, strict=True):
        for found, wanted in zip(facts["values"], stock.reference(source, feed), strict=True):
            np.testing.assert_allclose(found, wanted, atol=1e-5, strict=True)


def test_the_blob_itself_says_not_to_round_activations(server, tmp_path):
    """On a CPU with VNNI, OpenVINO would otherwise be about 1% off here."""
    packed = constant("packed", np.random.default_rng(5).integers(0, 256, (64, 8, 16)), np.uint8)
    how = {"domain": "com.microsoft", "K": 256, "N": 64, "bits": 4, "block_size": 32}
    nodes, shapes = [node("MatMulNBits", ["x", "packed", "scales"], ["y"], **how)], [(1, "new", 256), (1, "new", 64)]
    source = model(
        nodes, [packed, weight("scales", 64 * 8)], [value("x", shapes[0])], [value("y", shapes[1])], [how["domain"]]
    )
    answer = server.compile(source, target="openvino-cpu", allow_cpu=False)
    result, feed = server.save(answer, tmp_path / "result"), {"x": models.array(1, 5, 256)}
    stock.assert_runs_like(source, feed, result, isa=None)


def test_qnn_takes_subgraphs_that_read_constants_and_a_stale_output_shape(server, tmp_path):
    pytest.importorskip("onnxruntime_qnn", reason="needs the qnn extra")
    shape, flag = (2, WIDTH), TensorProto.BOOL

    def branch(operator, operand):
        return helper.make_graph([node(operator, ["h", operand], [operator])], operator, [], [value(operator, shape)])

    body = helper.make_graph(
        [node("Identity", ["go"], ["again"]), node("MatMul", ["s", "w"], ["m"]), node("Add", ["m", "bias"], ["next"])],
        "body",
        [value("turn", [], INT64), value("go", [], flag), value("s", shape)],
        [value("again", [], flag), value("next", shape)],
    )
    nodes = [
        node("MatMul", ["x", "w"], ["h"]),
        node("If", ["c"], ["chosen"], then_branch=branch("MatMul", "w"), else_branch=branch("Add", "bias")),
        node("Loop", ["turns", "true", "chosen"], ["looped"], body=body),
        node("Tanh", ["h"], ["y"]),
    ]
    constants = [weight("w"), weight("bias", WIDTH), constant("turns", 2), constant("true", True, bool)]
    source = model(nodes, constants, [value("x"), value("c", [], flag)], [value("y", (1, WIDTH)), value("looped")])
    query = {"target": "qnn-htp-v73", "dim": "batch=2"}
    server.compile(source, verify="load", **query)
    answer = server.compile(source, **query)  # proven from the stored files, which have several hard links
    assert (answer["cache"], answer["report"]["proof"]["verified"]) == ("hit", "outputs")
    result = server.save(answer, tmp_path / "result")
    feeds = [models.feed() | {"c": np.array(choice)} for choice in (True, False)]
    seen = stock.run([stock.Case(result, feed) for feed in feeds], stock.QNN, options=answer["provider_options"])
    for facts, feed in zip(seen, feeds, strict=True):
        stock.assert_close(facts["values"], stock.reference(source, feed), tolerance=0.05)


def voice():
    """As in a real one, a first draw decides how long the sound is, and a second one is part of it."""
    nodes = [
        node("Split", ["scales"], ["noise_scale", "pace", "pace_noise_scale"], num_outputs=3),
        node("Gather", ["table", "input"], ["phonemes"]),
        node("MatMul", ["phonemes", "timing"], ["logarithms"]),
        node("RandomNormalLike", ["logarithms"], ["pace_draw"]),
        node("Mul", ["pace_draw", "pace_noise_scale"], ["pace_noise"]),
        node("Add", ["logarithms", "pace_noise"], ["noisy"]),
        node("Exp", ["noisy"], ["usual"]),
        node("Mul", ["usual", "pace"], ["paced"]),
        node("Ceil", ["paced"], ["durations"]),
        node("CumSum", ["durations", "one"], ["ends"]),
        node("ReduceMax", ["ends"], ["length"], keepdims=0),
        node("Range", ["start", "length", "step"], ["times"]),
        node("Less", ["times", "ends"], ["is_before"]),
        node("Cast", ["is_before"], ["shares"], to=TensorProto.FLOAT),
        node("Transpose", ["shares"], ["path"], perm=[0, 2, 1]),
        node("MatMul", ["path", "phonemes"], ["frames"]),
        node("RandomNormalLike", ["frames"], ["draw"]),
        node("Mul", ["draw", "noise_scale"], ["noise"]),
        node("Add", ["frames", "noise"], ["latent"]),
        node("MatMul", ["latent", "w"], ["y"]),
    ]
    constants = [weight("table", 64, WIDTH), weight("timing", WIDTH, 1), weight("w"), constant("one", 1)]
    constants += [constant("start", 0, np.float32), constant("step", 1, np.float32)]
    inputs = [value("input", (1, "phonemes"), INT64), value("scales", [3])]
    return model(nodes, constants, inputs, [value("y", (1, "time", WIDTH))])


def test_a_voice_is_compared_on_samples_with_its_noise_on(server):
    samples = models.npz(input=[[1, 0, 20, 0, 59, 0, 24, 0, 27, 0, 2]], scales=[0.667, 1, 0.8])
    answer = server.compile(None, files={"model": voice().SerializeToString(), "samples": ("word.npz", samples)})
    proof, left = answer["report"]["proof"], answer["report"]["cpu_operators"]
    assert proof["verified"] == "outputs"
    assert "the sample inputs 'word.npz'" in [case["description"] for case in proof["cases"]]
    assert any("given the source's random numbers" in note for note in proof["notes"])
    assert [(each["operator"], each["count"]) for each in left] == [("RandomNormalLike", 2)]
