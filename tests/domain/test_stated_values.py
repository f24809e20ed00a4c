"""`ranges` and `fix` as they are typed, and where several places give them. And the lines that tell of progress."""

import pytest

from epcache.config.hooks import Rule
from epcache.domain.bundle_layout import Outline
from epcache_base.problems import Problem
from epcache_client.protocol.flags import flags_of, read_flags
from epcache_client.protocol.spec import BuildSpec, validated
from epcache_client.terminal import counted, line_by_line


def typed(**flags):
    return validated(BuildSpec, read_flags(flags_of(BuildSpec), {name: [text] for name, text in flags.items()}))


@pytest.mark.parametrize(
    ("flags", "stored"),
    [
        ({"range": "x:0=-1.5:-1e-3"}, '{"ranges":{"x:0":[-1.5,-0.001]}}'),
        ({"range": "a=b=0:255.0"}, '{"ranges":{"a=b":[0,255]}}'),
        ({"fix": "seed=18446744073709551615"}, '{"fix":{"seed":18446744073709551615}}'),
        ({"fix": "seed=-9007199254740993.0"}, '{"fix":{"seed":-9007199254740993}}'),
        ({"fix": "cached=False"}, '{"fix":{"cached":0}}'),
        ({"fix": f"large={10**30}"}, '{"fix":{"large":1e+30}}'),
    ],
)
def test_a_number_has_one_exact_form(flags, stored):
    assert typed(**flags).model_dump_json(exclude_defaults=True).replace("1e30", "1e+30") == stored
    assert BuildSpec.model_validate_json(stored) == typed(**flags)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"range": "x=1"}, "LOW:HIGH"),
        ({"range": "x=1:2:3"}, "LOW:HIGH"),
        ({"range": "x=:2"}, "not a finite number"),
        ({"range": "x=2:1"}, "above its highest"),
        ({"range": "x=0:inf"}, "not a finite number"),
        ({"fix": "x=nan"}, "not a finite number"),
        ({"fix": "x=1e999999999"}, "not a finite number"),
        ({"fix": "x=[1,2]"}, "not a finite number"),
        ({"fix": "x"}, "NAME=VALUE"),
        ({"fix": "x=3", "range": "x=0:1"}, "outside its range"),
    ],
)
def test_what_is_no_number_or_no_range_is_refused(flags, words):
    with pytest.raises(Problem, match=words):
        typed(**flags)


def test_a_variant_adds_to_its_rule():
    rule = Rule(match="vad", fix={"rate": 16000, "on": True}, variants={"phone": {"fix": {"rate": 8000}}})
    assert [options.fix for _, options in rule.builds()] == [{"rate": 8000, "on": 1}]


def test_an_outline_of_an_earlier_release_is_read_again_only_for_an_input_that_it_lacks():
    earlier = Outline(inputs=["x"])
    assert earlier.answers(BuildSpec(ranges={"a*:x": [0, 1]}))
    assert not earlier.answers(BuildSpec(fix={"heat": 1}))
    assert Outline(inputs=["x"], optional_inputs=[]).answers(BuildSpec(fix={"heat": 1}))


def test_redirected_progress_has_a_line_for_each_step_and_none_for_its_counts(capsys):
    show = line_by_line(patience=0)
    list(zip(*(counted([bytes(1 << 19)] * 4, show, f"saving {name}", 1 << 21) for name in "ab"), strict=True))
    for phase in ("looking in the cache", "compile", "compile", "prove", "compile"):
        show(phase)
    assert capsys.readouterr() == ("", "saving a\nsaving b\ncompile\nprove\ncompile\n")
