"""A new pass is a function and an entry in the list, and a new option is a field. Nothing else names either."""

from types import SimpleNamespace

import onnx
import pytest

from ep_context.compile.messages import PREPARED_MODEL
from ep_context.compile.passes import step
from ep_context.compile.passes.transforms.flat_graph import flatten
from epcache.build.prepared_model import PreparedModel
from epcache.domain import keys
from epcache.domain.preparations import preparation_key
from epcache_client.protocol.builds import Build
from epcache_client.protocol.spec import BuildSpec
from support import models
from support.catalogs import MODEL, TARGETS


class BuildWithActivation(Build):
    activation: str = "Tanh"


def swap_activations(draft):
    nodes = [node for node in draft.ir.graph if node.op_type == "Tanh" != draft.options["activation"]]
    for node in nodes:
        node.op_type = draft.options["activation"]
    return {"activations_swapped": len(nodes)}


@pytest.fixture
def prepared(tmp_path_factory):
    """Prepares one model as a worker does, but in this process."""
    source = models.dense(2)
    contents = SimpleNamespace(are_linked=True, fetch=lambda _, path: models.saved(source, path))
    steps = SimpleNamespace(settings=SimpleNamespace(max_graph_size=1 << 20, max_tensor_size=1 << 20), phases=[])
    unshared = SimpleNamespace(prepare=lambda _build, request, _steps: step.run(request))

    def of(build):
        folder = tmp_path_factory.mktemp("job") / "model"
        return PreparedModel.prepare(TARGETS.plan(build), folder, steps, contents, unshared)

    return of


def keys_of(model):
    artifact_keys = keys.artifact_keys([model.plan], [model.prepared["digest"]])
    return [*keys.request_keys([model.plan]), *artifact_keys]


def operators_of(model):
    return {node.op_type for node in onnx.load(model.folder / PREPARED_MODEL, load_external_data=False).graph.node}


@pytest.mark.parametrize("position", [step.PASSES.index(flatten) + 1, len(step.PASSES)], ids=["early", "last"])
def test_a_new_option_reaches_its_pass_and_every_key_and_the_pass_reaches_the_report(monkeypatch, prepared, position):
    earlier_keys = keys_of(prepared(Build(model=MODEL)))
    monkeypatch.setitem(BuildSpec.model_fields, "activation", BuildWithActivation.model_fields["activation"])
    monkeypatch.setattr(step, "PASSES", [*step.PASSES[:position], swap_activations, *step.PASSES[position:]])

    plain, swapped = (prepared(BuildWithActivation(model=MODEL, **each)) for each in ({}, {"activation": "Relu"}))

    assert [operators_of(each) for each in (plain, swapped)] == [{"MatMul", "Tanh"}, {"MatMul", "Relu"}]
    assert [each.prepared["changes"]["activations_swapped"] for each in (plain, swapped)] == [0, 2]
    assert keys_of(plain) == earlier_keys
    assert set(keys_of(swapped)).isdisjoint(earlier_keys)
    assert preparation_key(plain.plan.build) != preparation_key(swapped.plan.build)


def test_a_pass_cannot_read_an_option_in_which_builds_that_share_a_preparation_may_differ(monkeypatch, prepared):
    monkeypatch.setattr(step, "PASSES", [lambda draft: draft.options["precision"]])
    with pytest.raises(KeyError, match="precision"):
        prepared(Build(model=MODEL, precision="bf16"))
