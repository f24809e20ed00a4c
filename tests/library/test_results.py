"""The same inputs give the same result for as long as `PIPELINE_VERSION` stays. No vendor's code runs here.

Every constant is exact and nothing folds by rounding, so the digests are the same on every CPU.
"""

import hashlib
import json
import os
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from ep_context.compile.backends.interface import Backend, CompiledPiece, RejectedError
from ep_context.compile.backends.openvino.known_faults import known_faults
from ep_context.compile.messages import QUANTISED_MODEL, SOURCE_MODEL
from ep_context.compile.partition import step as compile_step
from ep_context.compile.passes import step
from ep_context.compile.quantise import step as quantise_step
from ep_context.graph import ContextNode
from epcache.domain.keys import PIPELINE_VERSION
from epcache.domain.preparations import preparation_of
from support import models
from support.calibration import encoder, sentence
from support.catalogs import npu, plan
from support.exact_models import decoder, weight
from support.models import WIDTH, constant, model, node, value

RECORD = Path(__file__).with_name("results.json")
ADVICE = f"""
If the same model and options now give another result, raise PIPELINE_VERSION in service/epcache/domain/keys.py, or
servers would go on serving the old one. Leave it if only this test's models or the version of ONNX Runtime changed.
Then record the digests: RECORD_RESULTS=1 pytest tests/library/{Path(__file__).name}
"""
BOOL, INT64, MICROSOFT, ML = TensorProto.BOOL, TensorProto.INT64, "com.microsoft", "ai.onnx.ml"


def stated_inputs():
    nodes = [node("MatMul", ["x", "w"], ["m"]), node("Div", ["m", "heat"], ["d"]), node("Mul", ["d", "gain"], ["y"])]
    source = model(
        nodes, [weight("w"), constant("heat", [2], "f4")], [value("x"), value("heat", [1]), value("gain", ())]
    )
    source.graph.value_info.append(value("m", (7, WIDTH)))
    return source


def repetitions():
    layer = helper.make_function(
        "own", "Layer", ["a", "b"], ["c"], [node("MatMul", ["a", "b"], ["c"])], [helper.make_opsetid("", 18)]
    )
    nodes = [node("Constant", [], ["twin"], value=weight(""))]
    nodes += [node("Layer", ["x", name], [f"by_{name}"], domain="own") for name in ("w", "twin")]
    return model([*nodes, node("Add", ["by_w", "by_twin"], ["y"])], [weight("w")], domains=["own"], functions=[layer])


def computed_shapes():
    nodes = [node("Shape", ["x"], ["sizes"]), node("Reshape", ["w", "square"], ["table"])]
    nodes += [node("MatMul", ["x", "table"], ["m"]), node("Expand", ["m", "sizes"], ["e"])]
    nodes += [node("RandomUniformLike", ["e"], ["noise"]), node("Add", ["e", "noise"], ["y"])]
    return model(nodes, [weight("w", WIDTH * WIDTH), constant("square", [WIDTH, WIDTH])])


def unknown_rank():
    regressor = node("LinearRegressor", ["m"], ["score"], domain=ML, coefficients=[0.5] * WIDTH)
    nodes = [node("MatMul", ["x", "w"], ["m"]), regressor, node("Relu", ["score"], ["y"])]
    return model(nodes, [weight("w")], outputs=[value("y", None)], domains=[ML])


def empty_result():
    nothing = node("Constant", [], ["none"], value=constant("empty", np.zeros((0, WIDTH)), np.float32))
    branches = {
        "then_branch": helper.make_graph([nothing], "then", [], [value("none", (0, WIDTH))]),
        "else_branch": helper.make_graph([node("Abs", ["x"], ["some"])], "else", [], [value("some")]),
    }
    inputs = [value("x"), value("flag", (), BOOL)]
    return model([node("If", ["flag"], ["y"], **branches)], [], inputs, [value("y", (None, WIDTH))])


def quantised_scalars():
    nodes = [node("DequantizeLinear", ["q", scale], [f"by_{scale}"]) for scale in ("half", "quarter")]
    constants = [constant("q", 255, np.uint8), constant("half", 0.5, "f4"), constant("quarter", 0.25, "f4")]
    return model([*nodes, node("Sum", ["x", "by_half", "by_quarter"], ["y"])], constants)


def refused_and_wrong_nodes():
    nodes = [node("FastGelu", ["x"], ["g"], domain=MICROSOFT), node("Sigmoid", ["g"], ["s"])]
    nodes += [node("Softplus", ["s"], ["p"]), node("Abs", ["p"], ["y"]), node("Mod", ["ids", "n"], ["rest"])]
    inputs, outputs = [value("x"), value("ids", [2], INT64)], [value("y"), value("rest", [2], INT64)]
    return model(nodes, [constant("n", 61)], inputs, outputs, [MICROSOFT])


def layers():
    nodes = [node("MatMul", [f"h{n}", f"w{n}"], [f"h{n + 1}"]) for n in range(4)]
    return model(nodes, [weight(f"w{n}", period=5 + n) for n in range(4)], [value("h0")], [value("h4")])


def padded():
    return layers()


FIXED = {"dims": {"batch": 2}}
CASES = {
    stated_inputs: FIXED | {"fix": {"gain": 3}, "ranges": {"x": [0, 1]}},
    repetitions: {},
    computed_shapes: {"shapes": {"x": [2, WIDTH]}, "static_shapes": True},
    unknown_rank: {},
    empty_result: {},
    quantised_scalars: {},
    refused_and_wrong_nodes: FIXED,
    layers: FIXED | {"cpu": ["h1"]},
    models.plain_rms_norm: FIXED,
    decoder: {"decoder_graph": "prompt", "prompt_window": 4},
    padded: FIXED | {"buckets": {"batch": [2]}},
}


class Vendor(Backend):
    """Takes all but a few operators, and notes each piece that it gets."""

    needs_fused_norms = True
    link = opener = None

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.pieces = []

    def known_faults(self, model):
        return known_faults(model, self.folder)

    def compile(self, piece, name, *, last=False):
        if lacking := {each.op_type for each in piece.graph.node} & {"FastGelu", "LinearRegressor", "Softplus"}:
            raise RejectedError("no", lacking={*lacking, f"{ML}.LinearRegressor"})
        self.pieces.append(digest_of(piece))
        return CompiledPiece([ContextNode(name, [], [], {})], [], {}, {})


def digest_of(made):
    """Leaves out the order of a graph's parts, which ONNX Runtime does not keep from one process to the next."""
    copy = onnx.ModelProto.FromString(made.SerializeToString())
    copy.graph.node.sort(key=lambda each: list(each.output))
    for parts in (copy.graph.initializer, copy.graph.value_info):
        parts.sort(key=lambda each: each.name)
    copy.opset_import.sort(key=lambda each: each.domain)
    return hashlib.sha256(copy.SerializeToString(deterministic=True)).hexdigest()[:16]


def results_of(kind, prepare, folder):
    prepared, vendor = prepare(kind(), folder, **CASES[kind]), Vendor({"target": npu()}, folder)
    repairs = [{"node": "s", "output": "s", "action": "rewritten"}]
    planned = {"key": "", "cpu": prepare.result["cpu"], "repairs": repairs}
    compile_step._compile_alone(planned, vendor, {"partition_bytes": 2 * WIDTH * WIDTH * 4, "weight_room": None})
    padding = prepare.result["changes"].get("padding")
    return ({"padding": json.dumps([padding["inputs"], padding["outputs"]])} if padding else {}) | {
        "key": prepare.result["digest"][:16],
        "source": digest_of(onnx.load(folder / SOURCE_MODEL, load_external_data=False)),
        "prepared": digest_of(prepared),
        "pieces": " ".join(vendor.pieces),
    }


def quantised_results(folder):
    """Calibration rounds differently on each CPU, so this takes two digits of each number, and no corrected bias."""
    random, found = np.random.default_rng(0), {}
    models.saved(encoder(), folder / "upload")
    data = {f"{n}.npz": models.saved(models.npz(**sentence(random)), folder / f"set{n}").name for n in range(8)}
    for scheme in ("w8a16", "w8a8"):
        request = preparation_of(plan().build.model_copy(update={"quantize": scheme}))
        request |= {"folder": str(folder), "model": "upload", "static_shapes": False, "calibration": data}
        quantise_step.run(request | {"max_graph_bytes": 1 << 26, "max_tensor_bytes": 1 << 30, "max_error": 9, "aim": 9})
        made = onnx.load(folder / QUANTISED_MODEL)
        for tensor in made.graph.initializer:
            numbers = numpy_helper.to_array(tensor).ravel() if tensor.data_type != TensorProto.INT32 else []
            tensor.CopyFrom(TensorProto(name=tensor.name, dims=tensor.dims, data_type=tensor.data_type))
            tensor.doc_string = " ".join(f"{number:.2g}" for number in numbers)
        found[scheme] = digest_of(made)
    return found


def test_results_change_only_with_the_version_of_the_pipeline(prepare, tmp_path):
    found = {"PIPELINE_VERSION": PIPELINE_VERSION}
    found |= {kind.__name__: results_of(kind, prepare, tmp_path / kind.__name__) for kind in CASES}
    found["quantised"] = quantised_results(tmp_path / "quantised")
    if os.environ.get("RECORD_RESULTS"):
        RECORD.write_text(json.dumps(found, indent=2) + "\n")
    assert found == json.loads(RECORD.read_text()), ADVICE


@pytest.mark.parametrize("left_out", dict.fromkeys(step.PASSES), ids=lambda each: each.__name__)
def test_the_record_shows_each_pass(monkeypatch, prepare, tmp_path, left_out):
    monkeypatch.setattr(step, "PASSES", [each for each in step.PASSES if each is not left_out])
    recorded = json.loads(RECORD.read_text())

    def is_changed(kind):
        try:
            return results_of(kind, prepare, tmp_path / kind.__name__) != recorded[kind.__name__]
        except Exception:  # what follows cannot do without it
            return True

    assert any(map(is_changed, CASES)), "Add a model to CASES that this pass changes."
