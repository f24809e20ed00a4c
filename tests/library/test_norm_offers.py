"""A norm that epcache has fused is offered alone only once the vendor has refused it."""

import pytest

from ep_context.compile.backends.interface import Backend, CompiledPiece
from ep_context.compile.messages import NO_CUTS, PREPARED_MODEL
from ep_context.compile.partition import step as build
from ep_context.compile.rewrites.norm_fusion import FUSED_NORM
from ep_context.graph import ContextNode
from support import models
from support.catalogs import npu


class Choosy(Backend):
    """Hands back every piece that has an operator which it lacks."""

    needs_fused_norms = True
    link = opener = None
    lacking, seen = (), None

    def compile(self, piece, name, *, last=False):
        operators = {each.op_type for each in piece.graph.node}
        self.seen.append("offer" if name == "offered" else "fused" if FUSED_NORM in operators else "plain")
        nodes = [ContextNode(name, [], [], {})] if operators.isdisjoint(self.lacking) else piece.graph.node
        return CompiledPiece(nodes, [], {}, {})


@pytest.mark.parametrize(
    ("lacking", "compiled", "is_offered"),
    [([], ["fused"], False), ([FUSED_NORM], ["fused", "plain"], True), ([FUSED_NORM, "Pow"], ["fused"], True)],
)
def test_what_the_vendor_gets(tmp_path, lacking, compiled, is_offered):
    models.saved(models.plain_rms_norm(), tmp_path / PREPARED_MODEL)
    backend = type("Vendor", (Choosy,), {"lacking": lacking, "seen": []})({"target": npu()}, tmp_path)

    build._compile_alone({"key": "", "cpu": [], "repairs": []}, backend, NO_CUTS)

    assert ([each for each in backend.seen if each != "offer"], "offer" in backend.seen) == (compiled, is_offered)
