"""Tiny inputs that would expand are refused by their shapes alone, in this process."""

import io
import struct
import zipfile

import numpy as np
import pytest
from onnx import TensorProto, helper

from ep_context import tensors
from ep_context.compile.inputs import capture
from ep_context.compile.passes.source import limits
from epcache_base.problems import ModelError
from support import models
from support.expanding import ONE, X, Y, endless_loop, filled, inside_branches, reducing
from support.models import constant, model, node, value

MIB = 1 << 20
LIMIT = 64 * MIB


@pytest.fixture
def prepare(prepare):
    def run(source, **asked):
        prepare(source, max_graph_bytes=LIMIT, max_tensor_bytes=LIMIT, **asked)
        return prepare.result

    return run


def doubling(times):
    names = ["one", *(f"twice{n}" for n in range(1, times)), "large"]
    return reducing([node("Concat", [names[n]] * 2, [names[n + 1]], axis=0) for n in range(times)], [ONE])


def many_filled(count, size):
    fills = [node("Expand", [f"c{n}", "count"], [f"filled{n}"]) for n in range(count)]
    constants = [constant("count", [size // 4]), *(constant(f"c{n}", [n], np.float32) for n in range(count))]
    return reducing([*fills, node("Sum", ["x", *(each.output[0] for each in fills)], ["large"])], constants)


def sparse(size):
    source = reducing([])
    values = constant("large", [1], np.float32)
    source.graph.sparse_initializer.append(helper.make_sparse_tensor(values, constant("at", [0]), [size // 4]))
    return source


def with_functions(bodies):
    """`bodies` maps each function to those that it calls, one after another. The model calls the last."""
    source = model([node(list(bodies)[-1], ["x"], ["y"], domain="own")], [], [X], [Y], ["own"])
    for name, callees in bodies.items():
        calls = [node(each, [f"v{n}"], [f"v{n + 1}"], domain="own") for n, each in enumerate(callees)]
        nodes = [*calls, node("Cos", [f"v{len(calls)}"], ["result"])]
        source.functions.append(helper.make_function("own", name, ["v0"], ["result"], nodes, source.opset_import))
    return source


def function_tree(levels):
    return with_functions({f"F{n}": [f"F{n - 1}"] * 2 if n else [] for n in range(levels)})


def squared(operator):
    nodes = [node("Mul", ["root", "root"], ["count"]), node(operator, ["one", "count"], ["large"])]
    return reducing(nodes, [ONE, constant("root", [1 << 17])])


REFUSED = {
    "filled": (filled(LIMIT + 4), ["ConstantOfShape node 'fill'", f"{LIMIT + 4:,} bytes", "max_tensor_size"]),
    "doubling": (doubling(40), ["Concat node 'large'", f"{4 << 40:,} bytes"]),
    "a size that is computed": (squared("Tile"), ["Tile", f"{4 << 34:,} bytes"]),
    "inside a branch": (inside_branches(filled(1 << 40), 2), ["'fill'", f"{1 << 40:,} bytes"]),
    "many that fit alone": (many_filled(5, LIMIT // 4), ["Expand", f"{5 * LIMIT // 4:,} bytes"]),
    "many that could be folded": (many_filled(65, MIB), ["Expand", f"{65 * MIB:,} bytes"]),
    "sparse": (sparse(1 << 42), ["'large'", f"{1 << 42:,} bytes"]),
    "functions": (function_tree(40), ["own.F39", f"{(1 << 40) - 1:,} nodes"]),
    "nesting": (inside_branches(filled(4), limits.MAX_NESTING + 1), ["nested 17 deep", "at most 16"]),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_is_past_a_limit_is_named_with_its_size(prepare, name):
    source, named = REFUSED[name]
    with pytest.raises(ModelError) as raised:
        prepare(source)
    assert (raised.value.code, [each for each in named if each not in raised.value.detail]) == ("too_large", [])


@pytest.mark.parametrize(
    ("source", "constants", "largest"),
    [
        (filled(LIMIT), LIMIT, LIMIT),
        (many_filled(4, LIMIT // 4), LIMIT, LIMIT // 4),
        (sparse(8 * MIB), 8 * MIB, 8 * MIB),
        (inside_branches(filled(8 * MIB), limits.MAX_NESTING), 8 * MIB, 8 * MIB),
        (function_tree(5), 0, 0),
        (models.dense(2, width=512), 2 * MIB, 0),
    ],
    ids=["filled", "many", "sparse", "nested", "functions", "plain"],
)
def test_what_is_within_the_limits_is_counted_at_its_true_size(prepare, source, constants, largest):
    sizes = prepare(source)["sizes"]
    assert (sizes["constant_bytes"] >> 12 << 12, sizes["largest_value_bytes"] >> 12 << 12) == (constants, largest)


def test_a_huge_dimension(prepare):
    with pytest.raises(ModelError, match=r"input 'x', float\[1000000000000,48\], would take 192,000,000,000,000 bytes"):
        prepare(models.dense(), dims={"batch": 10**12})


def test_functions_that_call_each_other(prepare):
    with pytest.raises(ModelError, match="calls itself"):
        prepare(with_functions({"A": ["B"], "B": ["A"]}))


def test_weights_that_all_name_the_same_bytes(prepare, tmp_path):
    (tmp_path / "bytes").write_bytes(bytes(MIB))
    weights = [TensorProto(name=f"w{n}", data_type=TensorProto.FLOAT, dims=[MIB // 4]) for n in range(66)]
    for each in weights:
        tensors.point_at(each, "w.bin", 0, MIB)
    source = reducing([node("Sum", [each.name for each in weights], ["large"])], weights)
    with pytest.raises(ModelError, match=f"same bytes of a file would add {65 * MIB:,}"):
        prepare(source, files={"w.bin": "bytes"})


def npz(header, header_length=None, stated_size=None):
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        archive.writestr("x.npy", b"\x93NUMPY\2\0" + struct.pack("<I", header_length or len(header)) + header)
        archive.filelist[0].file_size = stated_size or archive.filelist[0].file_size
    return packed.getvalue()


HUGE_ARRAY = repr({"descr": "<f4", "fortran_order": False, "shape": (1 << 40,)}).encode()


@pytest.mark.parametrize(
    ("content", "code", "named"),
    [
        (npz(HUGE_ARRAY), "invalid_samples", f"declares {4 << 40:,} bytes"),
        (npz(b" " * MIB, header_length=(1 << 32) - 1), "invalid_samples", "array header"),
        (npz(HUGE_ARRAY, stated_size=5 << 40), "too_large", f"unpack to {5 << 40:,} bytes"),
    ],
    ids=["array", "header", "entry"],
)
def test_samples_that_claim_more_than_they_hold(prepare, tmp_path, content, code, named):
    (tmp_path / "sent").write_bytes(content)
    with pytest.raises(ModelError, match=named) as raised:
        prepare(filled(4), samples={"s.npz": "sent"})
    assert raised.value.code == code


def test_a_run_for_preparation_gives_up_on_a_loop_that_never_ends(monkeypatch, tmp_path):
    monkeypatch.setattr(capture, "_LOOP_SECONDS", 0.1)
    probe = model(endless_loop("x", "y"), [], [X], [value("y", None)])
    assert capture.run_on_generated_inputs(probe, tmp_path) == []
