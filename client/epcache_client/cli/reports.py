"""Print a result for a person to read."""

from epcache_client.protocol.builds import CompileResult, Result
from epcache_client.protocol.bundles import BundleResult
from epcache_client.protocol.proof_gaps import proof_warnings, share_warnings
from epcache_client.protocol.reports import (
    Conversation,
    CpuOperator,
    DeviceRun,
    Exchange,
    Latency,
    Proof,
    ProofCase,
    Quantisation,
    ReferenceComparison,
    Repair,
    Report,
)
from epcache_client.protocol.spec import Verify
from epcache_client.terminal import percentage, say, size, table

_CACHE = {"miss": "Compiled", "joined": "Compiled by another request", "hit": "Found in the cache"}
_ACTIONS = {"kept_on_cpu": "kept on the CPU", "rewritten": "rewritten into other operators"}
_PROVERS = {"provider": "the provider on this hardware", "emulator": "an emulator"}
_NOISE = 1.1
"""Two latencies within this factor count as the same."""
_OUTPUTS_SHOWN = 4
_OPERATORS_SHOWN = 6


def warn_of(result: Result, require: Verify | None) -> None:
    """Print a warning for each model that runs mostly on the CPU, is not proven, or has failed."""
    for warning in (*share_warnings(result), *proof_warnings(result, require)):
        say(f"epcache: warning: {warning}", error=True)


def show_result(result: Result, path: str) -> None:
    """Print a result that was saved as the model or the folder `path`."""
    if isinstance(result, BundleResult):
        _show_bundle(result, path)
    else:
        _show_artifact(next(iter(result.artifacts().values())), path)


def _show_bundle(bundle: BundleResult, folder: str) -> None:
    """Print the report of each model that was compiled just now, and then a line for every model."""
    for path, result in bundle.models.items():
        if result.cache != "hit":
            _show_artifact(result, f"{folder}/{path}")
    total = size(sum(file.size for file in bundle.files))
    say(f"Wrote {folder} for {bundle.target} ({bundle.cache}): {len(bundle.files)} files, {total}.")
    rows = [("bundle", bundle.key)]
    for path, result in bundle.models.items():
        report = result.report
        graph = f"partitions: {report.partitions}, nodes on the CPU: {report.nodes_on_cpu}"
        share = f", with {text} on the target" if (text := describe_share(report)) else ""
        rows.append(
            (
                path,
                f"{_CACHE.get(result.cache, result.cache).lower()}{share}; verified: {report.proof.verified}; {graph}",
            )
        )
    rows += [(path, "carried over, as it was not chosen") for path in bundle.excluded]
    rows += [(path, f"carried over, as it failed ({each.code})") for path, each in bundle.failed.items()]
    table(rows, "  ")


def _show_artifact(result: CompileResult, model_path: str) -> None:
    """Print a result: how much is compiled, its files, which were saved beside `model_path`, its proof and costs."""
    say(f"{_CACHE.get(result.cache, 'Found')} for {result.target} ({result.cache}). {result.miss_reason or ''}".strip())
    report, folder = result.report, model_path.removesuffix(result.model)
    rows = [("compiled", share)] if (share := describe_share(report)) else []
    rows += [("wrote", f"{folder}{file.name} ({size(file.size)})") for file in result.files]
    rows += [("key", result.key), ("proof", _proof(report.proof))]
    rows += [("device", _device(report.proof.device))] if report.proof.device else []
    rows += [("tried", _case(case)) for case in report.proof.cases]
    if report.proof.node_kinds:
        rows.append(("tried", f"{report.proof.node_kinds} kinds of node, each alone"))
    rows += [("note", each) for each in report.proof.notes]
    rows += [("left out", each) for each in report.proof.left_out]
    rows += [("reference", line) for line in _reference(report.reference)] if report.reference else []
    rows += _quantisation(report.quantisation) if report.quantisation else []
    rows += [("chat", line) for line in _conversation(report.conversation)] if report.conversation else []
    rows += [("repaired", line) for line in _repairs(report.repairs)]
    rows.append(("graph", f"partitions: {report.partitions}, nodes left on the CPU: {report.nodes_on_cpu}"))
    rows += [("cut to fit", report.cut_to_fit)] if report.cut_to_fit else []
    rows += [("on the CPU", line) for line in _causes(report.cpu_operators)]
    rows += [("preparation", change) for change in _changes(report)]
    rows += [(each.name, f"{each.seconds:.2f} s, peak heap {size(each.peak_heap_bytes)}") for each in report.phases]
    loaded, compiled = report.startup.with_artifact_seconds, report.startup.without_artifact_seconds
    with_artifact = "not measured" if loaded is None else f"{loaded:.2f} s"
    rows.append(("start-up", f"{with_artifact} with the artifact, {compiled:.2f} s without"))
    if report.latency:
        rows += zip(("latency", "timed"), describe_latency(report.latency), strict=True)
    elif report.no_latency:
        rows.append(("latency", f"not measured: {report.no_latency}"))
    table(rows, "  ")


def describe_share(report: Report) -> str | None:
    """Return how much is compiled; None for an artifact of a release that did not record it."""
    return None if report.compute_share is None else f"{percentage(report.compute_share)} of the arithmetic"


def _causes(left: list[CpuOperator]) -> list[str]:
    """Describe the nodes on the CPU, with one line for each cause."""
    groups: dict[str | None, list[CpuOperator]] = {}
    for each in left:
        groups.setdefault(each.reason, []).append(each)
    lines = []
    for reason, group in groups.items():
        nodes = ", ".join(f"{each.count} {each.operator}" for each in group[:_OPERATORS_SHOWN])
        others = sum(each.count for each in group[_OPERATORS_SHOWN:])
        lines.append(nodes + (f" and {others} more" if others else "") + (f": {reason}" if reason else ""))
    return lines


def describe_latency(latency: Latency) -> tuple[str, str]:
    """Return what was found, and how."""
    ours, theirs = latency.artifact_seconds, latency.cpu_provider_seconds
    verdict = "about the same, so compiling gains no speed here"
    if theirs > ours * _NOISE:
        verdict = f"{theirs / ours:.1f} times as fast"
    elif ours > theirs * _NOISE:
        verdict = f"{ours / theirs:.1f} times as slow, so compiling gains no speed here"
    unpacked = "" if latency.cpu_prepacked else " (slower than it can be: there was no memory to prepack weights)"
    runtime = "the provider" if latency.by == "provider" else f"the {latency.by} runtime"
    return (
        f"{_milliseconds(ours)} with the artifact, {_milliseconds(theirs)} on the CPU provider{unpacked}: {verdict}",
        f"through {runtime} on {latency.machine}; medians of {latency.runs} runs or more; {_case(latency.case)}",
    )


def _milliseconds(seconds: float) -> str:
    return f"{seconds * 1000:,.0f} ms" if seconds >= 0.1 else f"{seconds * 1000:.3g} ms"


def _case(case: ProofCase) -> str:
    inputs = "; ".join(f"{name} {values}" for name, values in case.inputs.items())
    return f"{case.description}: {inputs}" if inputs else case.description


def _conversation(chat: Conversation) -> list[str]:
    def figures(exchanges: list[Exchange]) -> str:
        worst, same = max(each.error for each in exchanges), sum(each.same_token for each in exchanges)
        return f"scores within {worst:.2g} of the source's, and its token {same} times in {len(exchanges)}"

    def prompts(exchanges: list[Exchange]) -> str:
        return ", ".join(dict.fromkeys(each.description for each in exchanges))

    lines = [f"compiled: {figures(chat.compiled)}, after {prompts(chat.compiled)}"] if chat.compiled else []
    if rest := chat.on_cpu[len(chat.compiled) :]:
        lines.append(f"only with the layers on the CPU, as {chat.stopped}: {figures(rest)}, after {prompts(rest)}")
    return lines


def _quantisation(done: Quantisation) -> list[tuple[str, str]]:
    def widths(shares: dict[str, float]) -> str:
        names = {width: f"{width} bits" if width.isdecimal() else width for width in shares}
        return ", ".join(f"{percentage(share)} in {names[width]}" for width, share in shares.items() if share)

    figures = [f"error {done.error:.2g} of at most {done.max_error:g}"]
    figures += [f"cosine {done.cosine:.4f}"] if done.cosine is not None else []
    figures += [f"{percentage(done.top_agreement)} of top answers agree"] if done.top_agreement is not None else []
    where = f"the result, on {done.compiled_inputs} of {done.held_out_inputs} held-out inputs"
    if not done.compiled.keys() & done.judged:
        where = f"the quantised model on the CPU provider, on {done.held_out_inputs} held-out inputs"
    sizes = f"{size(done.float_bytes)} to {size(done.quantised_bytes)}"
    rows = [
        ("quantised", f"{done.scheme} on {done.calibration_inputs} inputs, from {sizes}"),
        ("agreement", f"{', '.join(figures)} ({where}, against the float model)"),
        *(
            (kind, widths(each))
            for kind, each in (("activations", done.activation_bits), ("weights", done.weight_bits))
        ),
    ]
    for each in done.raised[:_OPERATORS_SHOWN]:
        width = "16 bits" if each.to == "16" else each.to
        rows.append(("raised", f"the {each.kind} of {each.operator} {each.node!r} to {width}: {each.reason}"))
    if done.raised_count > _OPERATORS_SHOWN:
        rows.append(("raised", f"{done.raised_count - _OPERATORS_SHOWN} more; --json has the most harmful"))
    floats = ", ".join(f"{count} {operator}" for operator, count in done.float_operators.items())
    return [row for row in (*rows, ("left float", floats)) if row[1]]


def _reference(found: ReferenceComparison) -> list[str]:
    """Describe the outputs that quantising cost most, and what was not compared."""
    lines, inputs = [], "sample" if found.samples else "generated"
    worst_first = sorted(found.outputs.items(), key=lambda pair: -pair[1].quantising)
    for name, errors in worst_first[:_OUTPUTS_SHOWN]:
        compiled = "the artifact was not run"
        if errors.total is not None:
            compiled = f"compiling {errors.compiling:.2g}, both together {errors.total:.2g}"
        lines.append(f"error of {name} on {inputs} inputs: quantising {errors.quantising:.2g}, {compiled}")
    if len(worst_first) > _OUTPUTS_SHOWN:
        lines.append(f"{len(worst_first) - _OUTPUTS_SHOWN} more outputs lost no more by quantising; --json has them")
    if worst_first and not found.samples:
        lines.append("the model was not calibrated for generated inputs; real ones (--samples) give its true cost")
    return [*lines, *(f"left out: {each}" for each in found.left_out)] or ["no output could be compared"]


def _proof(proof: Proof) -> str:
    if proof.by is None:
        return f"none: {proof.reason}"
    claim = "loads"
    if proof.errors:
        inputs = "sample" if proof.samples else "held-out" if proof.held_out else "generated"
        worst = max(proof.errors, key=proof.errors.__getitem__)
        expected = f", expected {proof.expected_errors[worst]:.2g}" if worst in proof.expected_errors else ""
        figures = f"error {proof.errors[worst]:.2g}{expected}, tolerance {proof.tolerance:.3g}"
        claim = f"outputs match on {inputs} inputs ({figures})"
    prover = _PROVERS.get(proof.by, f"the {proof.by} runtime")
    if proof.agent:
        prover = f"{'an emulator' if proof.by == 'emulator' else 'the provider'} on the agent {proof.agent.name!r}"
    return f"{claim}, by {prover}" + (f"; {proof.reason}" if proof.reason else "")


def _device(run: DeviceRun) -> str:
    loads = f"; loads in {_milliseconds(run.load_seconds)}" if run.load_seconds is not None else ""
    runs = f"; one inference takes {_milliseconds(run.inference_seconds)}" if run.inference_seconds is not None else ""
    return f"{run.name}, {run.platform}{loads}{runs}"


def _repairs(repairs: list[Repair]) -> list[str]:
    """Describe the repairs, with one line for all nodes of an operator that were treated alike."""
    groups: dict[tuple[str, str], list[Repair]] = {}
    for repair in repairs:
        groups.setdefault((repair.operator, repair.action), []).append(repair)
    return [
        f"{first.operator} {first.node!r}{f' and {len(more)} more' if more else ''}, "
        f"{_ACTIONS.get(first.action, first.action)}. When it is compiled, {first.error}"
        for first, *more in groups.values()
    ]


def _changes(report: Report) -> list[str]:
    changes = dict(report.preparation)
    lines = [f"nodes: {changes.pop('nodes_before')} before, {changes.pop('nodes_after')} after"]
    if padding := changes.pop("padding", None):
        pads = ", ".join(
            f"{name} with {each['pad']}" for name, each in padding["inputs"].items() if each["pad"] is not None
        )
        lines.append(f"padding: {pads}; it keeps the source's outputs at {len(padding['proven_at'])} smaller sizes")
    if pipeline := changes.pop("pipeline", None):
        lines.append(
            f"pipeline: a window of {pipeline['window']} tokens, and a context of {pipeline['context_length']}"
        )
    for name, value in changes.items():
        if isinstance(value, dict):
            value = [f"{input_name} {shape}" for input_name, shape in value.items()]
        if value:
            lines.append(f"{name.replace('_', ' ')}: {', '.join(value) if isinstance(value, list) else value}")
    return lines
