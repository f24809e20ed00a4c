"""Describe repairs, and carry them out on a prepared model."""

import onnx

from ep_context.compile.backends.interface import Backend
from ep_context.compile.graph.editing import EMPTY_CHOICE, node_id, node_label
from ep_context.compile.graph.randomness import has_generator
from ep_context.compile.messages import ModelPlan, Repair
from ep_context.compile.passes.rewrites import rewrite_nodes
from ep_context.walk import operator_name

_DRAWS = "it draws random numbers, which a vendor may draw from another distribution"


def repair_for(node: onnx.NodeProto, error: str, *, rewritten: bool) -> Repair:
    """Return the record that `node` is rewritten, or else kept on the CPU, because of `error`."""
    return {
        "node": node_label(node),
        "output": node_id(node),
        "operator": operator_name(node),
        "error": error,
        "action": "rewritten" if rewritten else "kept_on_cpu",
    }


def apply_plan(model: onnx.ModelProto, plan: ModelPlan, backend: Backend) -> dict[str, str]:
    """Rewrite nodes of `model` in place. Returns why each node that must stay on the CPU does, by its id."""
    on_cpu = dict.fromkeys(plan["cpu"], "the request keeps it there")
    for repair in plan["repairs"]:
        if repair["action"] == "kept_on_cpu":
            on_cpu[repair["output"]] = f"when {repair['node']!r} is compiled, {repair['error']}"
    rewrite_nodes(model, {repair["output"] for repair in plan["repairs"]} - on_cpu.keys())
    known = {node_id(model.graph.node[index]): reason for index, reason in backend.known_faults(model).items()}
    choices = (node for node in model.graph.node if node.name.endswith(EMPTY_CHOICE))
    known |= dict.fromkeys(map(node_id, choices), "it only chooses an empty result, which the plugin cannot return")
    known |= dict.fromkeys((node_id(node) for node in model.graph.node if has_generator(node)), _DRAWS)
    return known | on_cpu
