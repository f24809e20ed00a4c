"""Valid models that stock tools fail on. Each kind is compiled, and all are judged in one stock process."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from support import models, stock
from support.models import WIDTH, constant, model, node, value, weight
from support.servers import refused


def weights_in_branches():
    def branch(name):
        nodes = [
            node("Constant", [], [f"{name}c"], value=weight("")),
            node("MatMul", ["x", name], [f"{name}h"]),
            node("MatMul", [f"{name}h", f"{name}c"], [f"{name}y"]),
        ]
        return helper.make_graph(nodes, name, [], [value(f"{name}y")], [weight(name)])

    nodes = [
        node("ReduceSum", ["x"], ["sum"], keepdims=0),
        node("Greater", ["sum", "zero"], ["positive"]),
        node("If", ["positive"], ["y"], then_branch=branch("a"), else_branch=branch("b")),
    ]
    return model(nodes, [constant("zero", 0, np.float32)])


def weights_outside_raw_data():
    typed = helper.make_tensor("b", TensorProto.FLOAT, [WIDTH, WIDTH], models.array(WIDTH, WIDTH).ravel())
    integers = helper.make_tensor("c", TensorProto.INT8, [100, WIDTH], np.arange(100 * WIDTH) % 200 - 100)
    nodes = [
        node("Constant", [], ["a"], value=weight("a")),
        node("MatMul", ["x", "a"], ["h"]),
        node("MatMul", ["h", "b"], ["i"]),
        node("Cast", ["c"], ["floats"], to=TensorProto.FLOAT),
        node("Gemm", ["i", "floats"], ["y"], transB=1),
    ]
    return model(nodes, [typed, integers], outputs=[value("y", ("batch", 100))])


def sparse_weight():
    source = model([node("MatMul", ["x", "w"], ["y"])])
    values, places = weight("w", 300), constant("places", np.arange(300) * 7)
    source.graph.sparse_initializer.append(helper.make_sparse_tensor(values, places, [WIDTH, WIDTH]))
    return source


def initializer_as_input():
    return model([node("MatMul", ["x", "w"], ["y"])], [weight("w")], [value("x"), value("w", (WIDTH, WIDTH))])


def local_function():
    body = [
        node("MatMul", ["a", "b"], ["c"]),
        node("Constant", [], ["k"], value=weight("")),
        node("MatMul", ["c", "k"], ["d"]),
    ]
    function = helper.make_function("own", "Layer", ["a", "b"], ["d"], body, [helper.make_opsetid("", 18)])
    return model([node("Layer", ["x", "w"], ["y"], domain="own")], [weight("w")], domains=["own"], functions=[function])


def equal_constants():
    first = weight("a", 256, WIDTH)
    nodes = [node("Add", ["y0", "y1"], ["y"], doc_string="a secret path")]
    for n, name in enumerate("ab"):
        nodes[-1:-1] = [
            node("Constant", [], [f"s{n}"], value=constant("", [-1, WIDTH])),
            node("Reshape", ["x", f"s{n}"], [f"r{n}"]),
            node("Gemm", [f"r{n}", name], [f"y{n}"], transB=1, alpha=n + 1.0),
        ]
    twin = numpy_helper.from_array(numpy_helper.to_array(first), "b")
    return model(nodes, [first, twin], outputs=[value("y", ("batch", 256))])


def equal_bytes_that_are_not_equal_constants():
    nodes = [
        node("Cast", ["integer"], ["cast"], to=TensorProto.FLOAT),
        node("Div", ["x", "cast"], ["tiny"]),
        node("Mul", ["x", "float"], ["same"]),
        node("MatMul", ["same", "wide"], ["h"]),
        node("MatMul", ["h", "tall"], ["i"]),
        node("Add", ["i", "tiny"], ["y"]),
    ]
    values = models.array(WIDTH, 64)
    shapes = [numpy_helper.from_array(values, "wide"), numpy_helper.from_array(values.reshape(64, WIDTH), "tall")]
    return model(nodes, [constant("integer", [0x3F800000], np.int32), constant("float", [1], np.float32), *shapes])


def cpu_node_with_a_large_weight():
    nodes = [
        node("MatMul", ["x", "a"], ["h"]),
        node("CDist", ["h", "centres"], ["distances"], domain="com.microsoft", metric="sqeuclidean"),
        node("MatMul", ["distances", "b"], ["y"]),
    ]
    return model(nodes, [weight("a"), weight("centres"), weight("b")], domains=["com.microsoft"])


def outputs_that_need_no_computing():
    nodes = [node("MatMul", ["x", "w"], ["y"]), node("Identity", ["y"], ["copy"]), node("Identity", ["x"], ["echo"])]
    outputs = [value("y"), value("copy"), value("echo"), value("table", (WIDTH, WIDTH))]
    return model(nodes, [weight("w"), weight("table")], outputs=outputs)


def unnamed_dimension():
    return models.dense(batch=None)


KINDS = [
    weights_in_branches,
    weights_outside_raw_data,
    sparse_weight,
    initializer_as_input,
    local_function,
    equal_constants,
    equal_bytes_that_are_not_equal_constants,
    cpu_node_with_a_large_weight,
    outputs_that_need_no_computing,
    unnamed_dimension,
    models.with_cpu_only_operator,
]


@pytest.fixture(scope="module")
def compiled(server):
    sources = {kind.__name__: kind() for kind in KINDS}
    with ThreadPoolExecutor(2) as pool:
        return dict(
            zip(sources, zip(sources.values(), pool.map(server.compile, sources.values()), strict=True), strict=True)
        )


@pytest.mark.parametrize("embed", [False, True])
def test_each_matches_its_source_in_the_stock_runtime(server, compiled, tmp_path, embed):
    cases, expected = [], []
    for name, (source, _) in compiled.items():
        answer = server.compile(source, embed=embed)
        assert (answer["cache"], answer["report"]["proof"]["verified"]) == ("hit", "outputs"), name
        result = server.save(answer, tmp_path / name)
        for sign in (1, -1) if name == "weights_in_branches" else (1,):
            feed = {"x": sign * models.feed()["x"]}
            cases.append(stock.Case(result, feed))
            expected.append(stock.reference(source, feed))
    for facts, wanted in zip(stock.run(cases), expected, strict=True):
        stock.assert_close(facts["values"], wanted)


@pytest.mark.parametrize(
    ("name", "operator"),
    [("with_cpu_only_operator", "ai.onnx.ml.LinearRegressor"), ("cpu_node_with_a_large_weight", "com.microsoft.CDist")],
)
def test_what_stays_on_the_cpu_is_reported_and_can_be_refused(server, compiled, name, operator):
    source, answer = compiled[name]
    report = answer["report"]
    assert (report["partitions"], report["nodes_on_cpu"]) == (2, 1)
    assert report["cpu_operators"] == [{"operator": operator, "count": 1, "reason": f"OpenVINO has no {operator}"}]
    refused(server.post(source, allow_cpu=False), "nodes_on_cpu", operator)


@pytest.mark.parametrize("kind", [cpu_node_with_a_large_weight, outputs_that_need_no_computing, weights_in_branches])
def test_openvino_alone_proves_a_stored_result(server, kind):
    """A budget selects the prover that an AMD machine always uses."""
    source = kind()
    server.compile(source, memory_budget="1GiB", verify="load")
    proof = server.compile(source, memory_budget="1GiB")["report"]["proof"]
    assert (proof["by"], list(proof["errors"])) == ("openvino", [output.name for output in source.graph.output])


def test_the_report_says_what_preparation_changed(compiled):
    changes = {name: answer["report"]["preparation"] for name, (_, answer) in compiled.items()}
    assert changes["initializer_as_input"]["inputs_made_constant"] == ["w"]
    assert changes["local_function"]["functions_inlined"] == 1
    assert (changes["equal_constants"]["constants_shared"], changes["equal_constants"]["nodes_merged"]) == (2, 1)
    assert changes["equal_bytes_that_are_not_equal_constants"]["constants_shared"] == 0


def test_equal_weights_are_stored_once_and_doc_strings_not_at_all(server, compiled):
    contents = [server.http.get(file["url"]).content for file in compiled["equal_constants"][1]["files"]]
    assert not any(b"a secret path" in content for content in contents)
    assert len(contents[1]) < 64 * 1024 + 1.5 * 256 * WIDTH * 4


def test_a_whole_shape_fixes_an_unnamed_dimension(server):
    answer = server.compile(unnamed_dimension(), shape=f"x=5x{WIDTH}", verify="load")
    graph = onnx.load_from_string(server.http.get(answer["files"][0]["url"]).content).graph
    assert [dim.dim_value for dim in graph.input[0].type.tensor_type.shape.dim] == [5, WIDTH]


def test_twins_with_weights_in_a_subfolder_share_a_folder_and_a_process(server, tmp_path):
    twins = [models.dense(), models.dense()]
    for number, twin in enumerate(twins):
        graph, data = models.split(twin, "poids/重み.bin")
        answer = server.compile(
            models.zipped({"名 é/Modèle.ONNX": graph, "名 é/poids/重み.bin": data}), name=str(number)
        )
        for file in answer["files"]:
            assert not (tmp_path / file["name"]).exists()
            (tmp_path / file["name"]).write_bytes(server.http.get(file["url"]).content)
    seen = stock.run([stock.Case(tmp_path / f"{number}.onnx", models.feed()) for number in range(2)])
    for facts, twin in zip(seen, twins, strict=True):
        stock.assert_close(facts["values"], stock.reference(twin, models.feed()))
