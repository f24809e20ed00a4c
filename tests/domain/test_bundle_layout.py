"""What a request for a folder means, and what its failures come to."""

import pytest

from epcache.domain.bundle_layout import Outline, plan_bundle
from epcache.domain.bundle_results import failures_in, require_usable
from epcache.domain.keys import request_keys
from epcache_base.problems import Problem
from epcache_client.protocol.bundles import BundleRequest
from epcache_client.protocol.layout import matches, split_scope
from support.catalogs import TARGETS
from support.catalogs import plan as plan_alone

ENCODER, DECODER, WEIGHTS, TOKENIZER, OTHER = (letter * 64 for letter in "abcde")
FOLDER = {"encoder.onnx": ENCODER, "onnx/decoder.onnx": DECODER, "onnx/data/w.bin": WEIGHTS, "vocab.txt": TOKENIZER}
OUTLINES = {
    ENCODER: Outline(inputs=["audio", "x:0"], dims=["batch", "frames"]),
    DECODER: Outline(inputs=["tokens"], dims=["batch", "past + 1"], weights=["data\\w.bin"]),
    OTHER: Outline(error=("invalid_model", "It is cut short.")),
}


def plan(**fields):
    return plan_bundle(BundleRequest(**{"folder": FOLDER} | fields), OUTLINES, TARGETS)


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("decoder.onnx", True),
        ("dec*", True),
        ("onnx", True),
        ("onnx/", True),
        ("./onnx/decoder.onnx", True),
        ("onnx\\decoder.onnx", True),
        ("*/decoder.onnx", True),
        ("./decoder.onnx", False),
        ("decoder", False),
        ("Decoder.onnx", False),
    ],
)
def test_a_pattern_fits_a_name_a_path_or_a_folder(pattern, expected):
    assert matches("onnx/decoder.onnx", [pattern]) == expected


def test_names_with_brackets_and_colons_stay_names():
    assert matches("model [1].onnx", ["model [1].onnx"])
    assert [split_scope(each) for each in ("x:0", "onnx::Add_1", "a.onnx:x:0", "dec*:n")] == [
        (None, "x:0"),
        (None, "onnx::Add_1"),
        ("a.onnx", "x:0"),
        ("dec*", "n"),
    ]


def test_each_model_gets_only_its_own_and_has_the_key_that_it_would_have_alone():
    found = plan(
        dims={"batch": 1, "frames": 30, "decoder.onnx:batch": 4, "past + 1": 9},
        shapes={"x:0": [2]},
        cpu=["Tanh", "enc*:/a/Add"],
        samples={"encoder.onnx:s.npz": OTHER},
    )
    encoder, decoder = found.batch.builds
    assert (encoder.dims, encoder.shapes, encoder.files) == ({"batch": 1, "frames": 30}, {"x:0": [2]}, {})
    assert (encoder.cpu, encoder.samples, encoder.name) == (["/a/Add", "Tanh"], {"s.npz": OTHER}, "encoder.onnx")
    assert (decoder.cpu, decoder.samples, decoder.shapes) == (["Tanh"], {}, {})
    alone = plan_alone(model=DECODER, files={"data/w.bin": WEIGHTS}, dims={"batch": 4, "past + 1": 9}, cpu="Tanh")
    assert [found.layout.models["onnx/decoder.onnx"].request_key] == request_keys([alone])


@pytest.mark.parametrize(
    ("changed", "affected"),
    [("vocab.txt", []), ("onnx/data/w.bin", ["onnx/decoder.onnx"])],
)
def test_a_changed_file_changes_the_bundles_key_and_only_its_own_models(changed, affected):
    before, after = plan(), plan(folder=FOLDER | {changed: "f" * 64})
    assert before.key != after.key
    assert [path for path, each in after.layout.models.items() if each != before.layout.models[path]] == affected


def test_the_key_covers_all_that_changes_the_folder():
    changes = [{}, {"embed": True}, {"keep_failed": True}, {"exclude": "enc*"}, {"omit": "*.txt"}, {"tolerance": 1}]
    changes += [{"dims": {"batch": 1}}, {"target": "qnn-htp-v73"}, {"target": "qnn-htp-v73", "share_weights": True}]
    assert len({plan(**each).key for each in changes}) == len(changes)
    # The default target cannot share weights, and a version's defaults are for every target.
    assert {plan(**each).key for each in ({"force": True}, {"include": "*"}, {"share_weights": True})} == {plan().key}


def test_weights_are_carried_over_only_for_a_model_that_stays_its_source():
    layout = plan(folder=FOLDER | {"onnx/twin.onnx": DECODER}).layout
    assert list(layout.carried(layout.chosen)) == ["vocab.txt"]
    assert set(layout.carried(["encoder.onnx", "onnx/decoder.onnx"])) == {
        "vocab.txt",
        "onnx/twin.onnx",
        "onnx/data/w.bin",
    }


def test_a_model_that_cannot_be_read_may_have_any_dimension():
    assert len(plan(folder=FOLDER | {"cut.onnx": OTHER}, dims={"length": 1}).batch.builds) == 3


@pytest.mark.parametrize(
    ("fields", "code", "named"),
    [
        ({"dims": {"bach": 1}}, "unknown_dimension", "'batch', 'frames', 'past + 1'"),
        ({"dims": {"dec*:frames": 1}}, "unknown_dimension", "No model that 'dec*' fits"),
        ({"dims": {"decoder:batch": 1}}, "unknown_dimension", "end their pattern in .onnx or *"),
        ({"shapes": {"token": [1]}}, "unknown_input", "'tokens'"),
        ({"dims": {"*:batch": 1, "dec*:batch": 2}}, "invalid_request", "Two patterns"),
        ({"dims": {"vision.onnx:batch": 1}}, "no_model", "'vision.onnx' fits none"),
        ({"cpu": "vision.onnx:Add"}, "no_model", "'vision.onnx' fits none"),
        ({"include": "vision*"}, "no_model", "'encoder.onnx', 'onnx/decoder.onnx'"),
        ({"exclude": "*"}, "no_model", "leave none"),
        ({"omit": "*.onnx"}, "no_model", "'vocab.txt'"),
        ({"folder": FOLDER | {"onnx": TOKENIZER}}, "invalid_bundle", "'onnx' would be both"),
        ({"folder": FOLDER | {"./": TOKENIZER}}, "invalid_bundle", "both a file and a folder"),
        ({"folder": FOLDER | {"epcache.json/a": TOKENIZER}}, "invalid_bundle", "both a file and a folder"),
        ({"folder": FOLDER | {"epcache.json": TOKENIZER}}, "already_compiled", "made from"),
        ({"folder": FOLDER | {"../up": TOKENIZER}}, "unsafe_path", "'../up'"),
        ({"folder": {f"{n}.onnx": ENCODER for n in range(257)}}, "too_large", "257 models"),
    ],
)
def test_a_mistake_is_refused_with_its_cause(fields, code, named):
    with pytest.raises(Problem) as raised:
        plan(**fields)
    assert (raised.value.code, named in raised.value.detail) == (code, True), raised.value.detail


def job_problem(*codes):
    failures = [
        {"build": n, "target": "t", "name": "m.onnx", **Problem(code, f"It is {code}.").document()}
        for n, code in enumerate(codes)
        if code
    ]
    return Problem("matrix_failed", "", failures=failures)


@pytest.mark.parametrize(
    ("problem", "keep_failed", "code", "named"),
    [
        (job_problem(None, "invalid_model"), False, "bundle_failed", "'onnx/decoder.onnx': It is invalid_model."),
        (job_problem(None, "invalid_model"), True, None, None),
        (job_problem("load_failed", "load_failed"), True, "bundle_failed", "'encoder.onnx', 'onnx/decoder.onnx': It"),
        (job_problem(None, "timeout"), True, "timeout", "onnx/decoder.onnx: It is timeout."),
        (Problem("cancelled", "It was cancelled."), True, "cancelled", "It was cancelled."),
    ],
)
def test_only_a_lasting_failure_of_some_models_can_be_carried_over(problem, keep_failed, code, named):
    layout = plan(keep_failed=keep_failed).layout
    try:
        require_usable(failures := failures_in(problem, layout), layout)
    except Problem as raised:
        assert (raised.code, named in raised.detail) == (code, True), raised.detail
    else:
        assert (code, list(failures)) == (None, ["onnx/decoder.onnx"])
