"""The data flow that a manifest records."""

import random

from ep_context.compile.graph.cutter import Cutter
from ep_context.compile.partition.report import flow_of
from support import models
from support.models import node, value


def context(inputs, outputs):
    return node("EPContext", inputs, outputs, domain="com.microsoft")


def test_a_partition_has_the_operators_between_its_inputs_and_its_outputs():
    scaled = node("Neg", ["w"], ["scaled"])
    inner = [node("MatMul", ["x", "scaled"], ["a"]), node("Relu", ["a"], ["b"]), node("Relu", ["b"], ["c"])]
    on_cpu = [node("Softplus", ["c"], ["d"]), node("Add", ["d", "scaled"], ["e"])]
    source = models.model([scaled, *inner, *on_cpu, node("Mul", ["e", "x"], ["y"])], [models.weight("w")])
    compiled = models.model([scaled, context(["x"], ["c"]), *on_cpu, context(["e", "x"], ["y"])], [models.weight("w")])

    parts = flow_of(Cutter(source), compiled, {"b", "d"})["parts"]

    assert [list(part.values()) for part in parts] == [
        ["partition", {"Relu": 2, "MatMul": 1}, [], [], ["x"], [], ["b"]],
        ["cpu", {"Softplus": 1, "Add": 1}, ["d", "e"], [0], [], [], ["d"]],
        ["partition", {"Mul": 1}, [], [1], ["x"], ["y"], []],
    ]


def test_in_any_graph_the_arrows_are_the_real_ones_and_lead_forwards():
    rng = random.Random(1)
    for _ in range(200):
        names, nodes = ["x"], []
        for number in range(rng.randrange(1, 12)):
            inputs = rng.sample(names, min(len(names), rng.randrange(1, 3)))
            nodes.append(node(f"Op{number}", inputs, [f"v{number}"]))
            names.append(f"v{number}")
        compiled = [context(each.input, each.output) if rng.random() < 0.4 else each for each in nodes]
        outputs = [value(name) for name in names[1:]]
        parts = flow_of(Cutter(models.model(nodes, outputs=outputs)), models.model(compiled, outputs=outputs), ())[
            "parts"
        ]

        place = {f"v{operator[2:]}": position for position, part in enumerate(parts) for operator in part["operators"]}
        real = {(place[name], place[each.output[0]]) for each in nodes for name in each.input if name != "x"}
        drawn = {(earlier, position) for position, part in enumerate(parts) for earlier in part["reads"]}
        assert drawn == {(earlier, later) for earlier, later in real if earlier != later}
        assert all(earlier < later for earlier, later in drawn)


def test_a_graph_of_many_parts_is_cut_short():
    chain = models.model(
        [context(["x" if not n else f"v{n - 1}"], [f"v{n}"]) for n in range(100)], outputs=[value("v99")]
    )
    flow = flow_of(Cutter(chain), chain, ())
    assert (len(flow["parts"]), flow["parts_left_out"]) == (64, 36)
