"""Print targets, models and the fleet for a person. It loads onnx, so a command imports it only when it runs."""

from ep_context.compile.hosts import is_agents
from ep_context.inspection import ModelInfo
from epcache_client.protocol.fleet import Coverage, FleetStatus, MachineKind
from epcache_client.protocol.listings import TargetList
from epcache_client.terminal import say, size, table


def show_targets(found: TargetList) -> None:
    """Print the targets, and why the others are unavailable."""
    rows = [("TARGET", "PRECISION", "ROUTE", "PROVEN BY", "ALIAS", "HARDWARE")]
    for each in found.targets:
        aliases = ", ".join(alias for alias, name in found.aliases.items() if name == each.name)
        prover = each.proven_by or "nothing"
        routes = "agent" if is_agents(each.fingerprint) else ", ".join(each.routes)
        rows.append((each.name, ", ".join(each.precisions), routes, prover, aliases, each.hardware))
    table(rows)
    for each in found.targets:
        if each.stands_for:
            say(f"\n{each.name} stands for:")
            table(list(each.stands_for.items()), "  ")
    if found.unavailable:
        say("\nUnavailable here:")
        table(list(found.unavailable.items()), "  ")


def show_model(info: ModelInfo) -> None:
    """Print what `inspect_model` found."""
    rows = [("input", f"{name}: {kind}") for name, kind in info["inputs"].items()]
    rows += [("output", f"{name}: {kind}") for name, kind in info["outputs"].items()]
    for node in info["context_nodes"]:
        place = "embedded" if node["embedded"] else f"in {node['blob_file']}"
        blob = f"{node['blob_file']} is missing" if node["blob_file"] else "in another node's blob"
        if node["blob_size"]:
            blob = f"{size(node['blob_size'])} {place}"
        rows.append(("EPContext", f"{node['name']}: {node['provider']} {node['sdk_version']}, {blob}"))
    if not info["context_nodes"]:
        rows.append(("EPContext", "none: the model is not compiled"))
    rows += [("other nodes", f"{count} {operator}") for operator, count in info["other_nodes"].items()]
    rows += [("compatibility", f"{provider}: {text}") for provider, text in info["compatibility"].items()]
    table(rows + [("metadata", f"{key}: {value}") for key, value in info["metadata"].items()])


def show_fleet(found: FleetStatus) -> None:
    """Print who runs what, how the rollouts stand, and who has no artifact."""
    if not found.rows:
        say("No machine has reported.")
    else:
        rows = [("MACHINES", "ASK FOR", "RUN", "ORIGIN", "TARGET", "PROBLEM", "SELF-TESTS", "LOAD", "KIND")]
        for each in found.rows:
            problem = (each.problem or "") + f" in {each.failed_version}" * bool(each.failed_version)
            load = "" if each.load_seconds is None else f"{each.load_seconds:.2f} s"
            runs = (each.model, each.version or "nothing", each.origin, each.target or "", problem)
            rows.append((f"{each.machines:,}", *runs, f"{each.self_tests_passed:,}", load, _kind_text(each)))
        table(rows)
    for rollout in found.rollouts:
        moving = (
            f"{rollout.alias} moves {rollout.percent}% of its machines from {rollout.previous} to {rollout.version}"
        )
        say(f"\n{moving}. It has failed on {rollout.failures:,} of the {rollout.machines:,} that tried it.")
    if found.gaps:
        say("\nWithout an artifact:")
        table(coverage_rows(found.gaps), "  ")


def coverage_rows(kinds: list[Coverage]) -> list[tuple[str, ...]]:
    """Return a table of what each kind of machine gets."""
    rows: list[tuple[str, ...]] = [("MACHINES", "VERSION", "KIND", "STATE")]
    for each in kinds:
        state = ": ".join(filter(None, [each.state.replace("_", " "), each.detail or each.target]))
        rows.append((f"{each.machines:,}", each.version, _kind_text(each), state))
    return rows


def _kind_text(kind: MachineKind) -> str:
    plugins = [f"{provider.removesuffix('ExecutionProvider')} {version}" for provider, version in kind.plugins.items()]
    options = [f"{name} {value}" for name, value in kind.options.items()]
    runtime = kind.onnxruntime and f"onnxruntime {kind.onnxruntime}"
    return ", ".join(filter(None, [kind.hardware, kind.platform, runtime, *plugins, *options]))
