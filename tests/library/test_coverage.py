"""What a result says is compiled, why the rest is not, and when it is refused."""

import onnx
import pytest
from onnx import TensorProto, helper, shape_inference

from ep_context.compile.backends.interface import Backend, CompiledPiece, RejectedError
from ep_context.compile.backends.plugin.log import complaints
from ep_context.compile.backends.qnn.provider import listed_reasons
from ep_context.compile.graph.cutter import Cutter
from ep_context.compile.messages import ARTIFACT_FOLDER, ARTIFACT_MODEL, NO_CUTS, PREPARED_MODEL
from ep_context.compile.partition import step as build
from ep_context.compile.partition.artifact import finish
from ep_context.compile.partition.origins import Origins, coverage_of
from ep_context.forms import BLOB
from ep_context.graph import ContextNode
from ep_context.payload import Payload
from epcache_base.problems import ModelError
from support import models
from support.catalogs import npu
from support.models import constant, node, value, weight

WIDE = (4, 128)


class Vendor(Backend):
    """Rejects a piece with an operator that it lacks, and hands one back whole if it has an operator in `disliked`."""

    explains_each_node = True
    opener = None
    lacking, disliked, needs_integers = ("If", "Softplus"), (), False

    def compile(self, piece, name, *, last=False):
        operators = {each.op_type for each in piece.graph.node}
        if lacking := operators.intersection(self.lacking):
            raise RejectedError("no", lacking=lacking)
        if operators.intersection(self.disliked) or (self.needs_integers and "QuantizeLinear" not in operators):
            return CompiledPiece(piece.graph.node, [], {}, {})
        (self.folder / name).write_text(name)
        inputs, outputs = ([each.name for each in values] for values in (piece.graph.input, piece.graph.output))
        return CompiledPiece([ContextNode(name, inputs, outputs, {BLOB: Payload(self.folder / name)})], [], {}, {})

    def why_handed_back(self, piece):
        return {each.output[0]: f"{each.output[0]!r} is odd" for each in piece.graph.node}

    def link(self, contexts):
        return {}


@pytest.fixture
def built(tmp_path):
    def run(source, cpu=(), wrong=(), **traits):
        onnx.save(shape_inference.infer_shapes(source), tmp_path / PREPARED_MODEL)
        backend = type("Stub", (Vendor,), traits)({"target": npu(), "options": {}}, tmp_path)
        repairs = [
            {"node": name, "output": name, "operator": "", "error": f"it is {n} off", "action": "kept_on_cpu"}
            for n, name in enumerate(wrong, 1)
        ]
        plan = {"key": "", "cpu": list(cpu), "repairs": repairs}
        return finish(build._compile_alone(plan, backend, NO_CUTS), backend, plan)

    return run


def layers(first, last, count=3):
    names = [first, *(f"{last}{n}" for n in range(1, count)), last]
    return [node("MatMul", [names[n], "w"], [names[n + 1]]) for n in range(count)]


def model_of(nodes, inputs=(), weights=(), shape=WIDE):
    return models.model(nodes, [weight("w", 128, 128), *weights], [value("x", shape), *inputs], [value("y", shape)])


def branching(test, chooser, count=3, shape=WIDE):
    """A network inside an If. `test` is the nodes that make `flag` from the input `chooser`."""
    sides = {
        side: helper.make_graph(layers("positive", side, count), side, [], [value(side, shape)])
        for side in ("then_branch", "else_branch")
    }
    nodes = [node("Relu", ["x"], ["positive"]), *test, node("If", ["flag"], ["y"], **sides)]
    return model_of(nodes, [chooser], [constant("usual", 16000)], shape)


BY_RATE = [node("Equal", ["rate", "usual"], ["flag"])], value("rate", (), TensorProto.INT64)


def refusal(built, source, **how):
    with pytest.raises(ModelError) as caught:
        built(source, **how)
    assert caught.value.code == "nothing_compiled"
    return caught.value.detail


def test_the_share_is_of_arithmetic_and_not_of_nodes(built):
    source = model_of([*layers("x", "a"), node("Softplus", ["a"], ["y"])])
    assert built(source)["compute_share"] == pytest.approx(3 * 128 / (3 * 128 + 1))
    assert built(model_of(layers("x", "y")))["compute_share"] == 1


@pytest.mark.parametrize(
    ("test", "chooser", "advice"),
    [
        (*BY_RATE, "--fix rate=16000;"),
        ([node("Cast", ["r"], ["rate"], to=TensorProto.INT64), *BY_RATE[0]], value("r", (1,)), "--fix r=16000;"),
        ([], value("flag", (1,), TensorProto.BOOL), "--fix flag=true;"),
        ([node("ReduceMax", ["all"], ["rate"], keepdims=0), *BY_RATE[0]], value("all", (9,), TensorProto.INT64), None),
    ],
)
def test_a_network_in_a_branch_is_refused_with_the_way_out(built, test, chooser, advice):
    detail = refusal(built, branching(test, chooser, shape=("n", 16, 128)))
    assert "Less than 1%" in detail
    assert "If, MatMul (" in detail
    assert advice in detail if advice else "--fix" not in detail
    assert not any(word in detail for word in ("shape", "uantise", "samples", "(cpu)"))


def test_an_operator_or_two_are_never_refused_and_neither_is_the_users_own_choice(built):
    assert built(branching(*BY_RATE, count=2))["compute_share"] < 0.01
    result = built(branching(*BY_RATE), cpu=["y"])
    assert result["compute_share"] < 0.01
    assert [tuple(each.values()) for each in result["cpu_operators"]] == [
        ("If", 1, "the request keeps it there"),
        ("MatMul", 6, "the request keeps it there"),
    ]


@pytest.mark.parametrize(
    ("shape", "how", "ways"),
    [
        (WIDE, {"disliked": ["MatMul"]}, "Choose another target"),
        (("n", 128), {"disliked": ["MatMul"]}, "Fix the shapes (dim, shape); or choose another target"),
        (("n", 128), {"lacking": ["MatMul"]}, "Choose another target"),
        (WIDE, {"needs_integers": True}, "Quantise the model, as this target takes no other; or choose another target"),
        (WIDE, {"cpu": ["y"]}, "Keep fewer nodes on the CPU (cpu)"),
        (WIDE, {"wrong": ["y"]}, "give real inputs (samples) or ranges (range); or choose another target"),
    ],
)
def test_a_refusal_advises_only_what_can_help(built, shape, how, ways):
    detail = refusal(built, model_of(layers("x", "y", 1), shape=shape), **how)
    assert detail.endswith(f"{ways}; or run the source as it is.")
    assert detail.count("; or ") == ways.count("; or ") + 1


def test_one_operator_has_an_entry_for_each_cause(built):
    nodes = [*layers("x", "a", 5), node("Softplus", ["a"], ["b"]), node("Tanh", ["b"], ["c"])]
    source = model_of([*nodes, node("Neg", ["w"], ["minus"]), node("MatMul", ["c", "minus"], ["y"])])
    left = built(source, cpu=["a1"], wrong=["a2", "a3"], disliked=["Tanh"])["cpu_operators"]
    assert [tuple(each.values()) for each in left] == [
        ("Neg", 1, "'c' is odd; likewise for 1 more"),
        ("Tanh", 1, "'c' is odd; likewise for 1 more"),
        ("MatMul", 1, "'c' is odd; likewise for 1 more"),
        ("MatMul", 2, "when 'a2' is compiled, it is 1 off; likewise for 1 more"),
        ("MatMul", 1, "the request keeps it there"),
        ("Softplus", 1, "QNN has no Softplus"),
    ]


def context(inputs, outputs):
    return node("EPContext", inputs, outputs, domain="com.microsoft")


@pytest.mark.parametrize(
    ("nodes", "layers_compiled"),
    [
        ([context(["x"], ["y1"]), *layers("y1", "p/y2", 1), *layers("p/y2", "y", 1)], 1),
        ([context(["x"], ["y1"]), node("Fused", ["y1", "w"], ["y"])], 1),
        ([context(["x"], ["flat"]), node("MatMul", ["flat", "w"], ["y"])], 2),
        ([context(["x"], ["flat"]), node("Reshape", ["flat", "w"], ["y"])], 3),
        ([context(["x"], ["flat"]), node("Gemm", ["flat", "w"], ["out"]), context(["out"], ["y"])], 2),
    ],
)
def test_nodes_that_come_back_renamed_or_fused(nodes, layers_compiled):
    compiled = model_of(nodes)
    compiled.graph.value_info.extend(value(name, WIDE) for name in ("flat", "out"))
    origins = Origins(Cutter(model_of(layers("x", "y"))), compiled, ["p"])
    assert coverage_of(origins).share == pytest.approx(layers_compiled / 3)


def masked(count):
    """The mask's Exp is to stay on the CPU, between two nodes that do next to nothing."""
    mask = [node("Neg", ["mask"], ["m1"]), node("Exp", ["m1"], ["m2"]), node("Neg", ["m2"], ["m3"])]
    nodes = [*mask, *layers("x", "a", count), node("Add", ["a", "m3"], ["b"]), *layers("b", "y", 1)]
    return model_of(nodes, [value("mask", (1,))])


@pytest.mark.parametrize(
    ("source", "cpu", "partitions", "on_cpu"),
    [
        (masked(3), "m1", 1, 1),
        (masked(3), "m2", 1, 2),
        (masked(1), "m2", 2, 1),
        (masked(3), "a2", 2, 1),
        (model_of([*layers("x", "a"), node("Exp", ["a"], ["b"]), node("Identity", ["b"], ["y"])]), "b", 1, 2),
    ],
)
def test_next_to_no_arithmetic_gets_no_partition_of_its_own(built, source, cpu, partitions, on_cpu):
    result = built(source, cpu=[cpu])
    assert (result["partitions"], sum(each["count"] for each in result["cpu_operators"])) == (partitions, on_cpu)


def test_a_node_that_runs_first_still_comes_after_a_constant_that_is_refused(built, tmp_path):
    nodes = [
        node("Softplus", ["w"], ["soft"]),
        node("MatMul", ["x", "soft"], ["a"]),
        node("MatMul", ["a", "soft"], ["y"]),
    ]
    built(model_of(nodes), cpu=["a"])
    result = onnx.load(tmp_path / ARTIFACT_FOLDER / ARTIFACT_MODEL, load_external_data=False)
    assert [each.op_type for each in result.graph.node] == ["Softplus", "MatMul", "EPContext"]


QNN_LOG = """\
[V:onnxruntime:, a.cc:1 F] Validation FAILED for 2 nodes in OrtNodeUnit (Det) :
\tOperator type: DequantizeLinear Node name: epcache_node_0_ Node index: 0
\tOperator type: Det Node name: epcache_node_1_ Node index: 1
\tREASON : Operators of type `Det` are not supported by QNN EP.Det node `epcache_node_1_` will not be assigned.

[V:onnxruntime:, a.cc:1 F] Qnn_OpConfig node name: epcache_node_2_
 name=x dataType=QNN_DATATYPE_FLOAT_64 rank=2 dimensions=(3 3 )
 node_params:
 name=axes dataType=QNN_DATATYPE_UINT_32 rank=1
[W:onnxruntime:, a.cc:1 F] QNN.backendValidateOpConfig() failed for node `n` of type `Sum` with error code 31
[V:onnxruntime:, a.cc:1 F] Validation FAILED for 1 nodes in OrtNodeUnit (Gemm) :
\tOperator type: Gemm Node name: epcache_node_2_/MatMulAddFusion Node index: 7
\tREASON : Failed to add node.

[V:onnxruntime:, a.cc:1 F] Validation PASSED for 1 nodes in OrtNodeUnit (Relu) :
\tOperator type: Relu Node name: epcache_node_3_ Node index: 3
"""


def test_qnns_log_has_a_reason_for_each_node():
    lacking = "Operators of type `Det` are not supported by QNN EP"
    invalid = "Sum on FLOAT_64 of rank 2 fails the NPU's validation with error 31"
    assert listed_reasons(QNN_LOG, []) == {0: lacking, 1: lacking, 2: invalid}


def test_another_providers_complaint_is_about_the_node_that_it_names_or_about_all():
    start = "[W:onnxruntime:, a.cc:1 F] "
    assert complaints(f"{start}hello\n{start}node 'epcache_node_1_' is not supported.", 3) == {
        1: "node is not supported"
    }
    assert complaints(f"{start}Setup failed", 2) == {0: "Setup failed", 1: "Setup failed"}
