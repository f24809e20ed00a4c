"""Which targets this machine builds, and what a build means for one of them."""

import copy
import re
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ep_context.compilers.options import OPENVINO
from ep_context.steps.messages import QNN_ANY_SOC, Probed, Recipe, Target
from epcache.jobs.child import Steps
from epcache.jobs.progress import Progress
from epcache.problems import Problem, listing
from epcache.settings import Settings
from epcache.store.store import Store
from epcache.toolchains import Toolchain, Toolchains
from epcache.wire import DEFAULT_TARGET, DEFAULT_TOOLCHAIN, Build, Options, TargetInfo, TargetList

_QNN_SOC = re.compile(r"qnn-soc-([1-9][0-9]{0,3})")


@dataclass(frozen=True)
class Plan:
    """A build, with its target resolved."""

    build: Build
    recipe: Recipe
    toolchain: Toolchain
    platform: str


class Targets:
    """Asks each toolchain once, in a child, since only the vendors' libraries know."""

    def __init__(self, settings: Settings, store: Store) -> None:
        self._settings = settings
        self._store = store
        self._toolchains = Toolchains(settings.data_dir)
        self._probed: dict[tuple[str, float, str | None], Probed] = {}
        self._probing = threading.RLock()

    def describe(self, toolchain_name: str) -> TargetList:
        toolchain = self._toolchains.get(toolchain_name)
        built_in = self._probe(toolchain, None)
        targets = {target["name"]: target for target in built_in["targets"]}
        unavailable = dict(built_in["unavailable"])
        for name in self._settings.targets:
            declared = self._probe(toolchain, name)
            targets.pop(name, None)
            unavailable.pop(name, None)
            targets |= {target["name"]: target for target in declared["targets"]}
            unavailable |= declared["unavailable"]
        return TargetList(
            platform=built_in["platform"],
            toolchain=toolchain.name,
            toolchains=self._toolchains.names(),
            aliases=built_in["aliases"] | self._settings.aliases,
            targets=[TargetInfo.model_validate(_public(target)) for target in targets.values()],
            unavailable=unavailable,
        )

    def plan(self, build: Build) -> Plan:
        return Plan(build, *self.resolve(build))

    def resolve(self, options: Options) -> tuple[Recipe, Toolchain, str]:
        """Raises if the target cannot do what is asked. It needs no model, so it can refuse before an upload."""
        toolchain = self._toolchains.get(options.toolchain)
        name = self._settings.aliases.get(options.target, options.target)
        probed = self._probe(toolchain, name if name in self._settings.targets else None)
        target = self._find(probed["aliases"].get(name, name), probed, toolchain)
        precision = options.precision or target["precisions"][0]
        if precision not in target["precisions"]:
            offered = listing(target["precisions"])
            raise Problem("unsupported_precision", f"{target['name']} computes in {offered}, not {precision!r}.")
        _check_provider_options(options.options, target)
        if options.memory_budget and "native" not in target["routes"]:
            raise Problem(
                "cannot_partition",
                f"A memory_budget needs the graph cut into partitions, which only the native route to OpenVINO's "
                f"CPU targets can do, and {target['name']} is built by its provider here. Leave the budget out.",
            )
        return {"target": target, "precision": precision, "options": options.options}, toolchain, probed["platform"]

    def _find(self, name: str, probed: Probed, toolchain: Toolchain) -> Target:
        targets = {target["name"]: target for target in probed["targets"]}
        if name in targets and name != QNN_ANY_SOC:
            return targets[name]
        soc = _QNN_SOC.fullmatch(name)
        if soc and QNN_ANY_SOC in targets:
            target = copy.deepcopy(targets[QNN_ANY_SOC])
            target["name"] = name
            target["options"]["soc_model"] = target["fingerprint"]["soc_model"] = soc[1]
            return target
        if reason := probed["unavailable"].get(QNN_ANY_SOC if soc else name):
            raise Problem("target_unavailable", f"The target {name!r} cannot be built here: {reason}.")
        known = self.describe(toolchain.name)
        valid = [*known.aliases, *(each.name for each in known.targets)]
        hint = f" In {QNN_ANY_SOC}, N is Qualcomm's number for the SoC." * (QNN_ANY_SOC in valid)
        raise Problem("unknown_target", f"There is no target {name!r}. Choose from {listing(valid)}.{hint}")

    def _probe(self, toolchain: Toolchain, declared: str | None) -> Probed:
        key = (toolchain.name, toolchain.created_at, declared)
        if key not in self._probed:
            with self._probing:
                if key not in self._probed:
                    self._probed[key] = self._run_probe(toolchain, declared)
        return self._probed[key]

    def _run_probe(self, toolchain: Toolchain, declared: str | None) -> Probed:
        settings = self._settings
        request = {
            "declared": declared and (declared, settings.targets[declared].model_dump()),
            "instruction_set": "" if toolchain.name == DEFAULT_TOOLCHAIN else self._instruction_set(),
        }
        try:
            with self._store.scratch() as folder:
                steps = Steps(settings, toolchain, folder, Progress(), settings.compile_memory)
                probed: Probed = steps.run("probe", request)
        except Problem as problem:
            cause = f"{problem.detail.split('. ')[0]}: {problem.extra.get('log', '').strip()[-300:]}"
            if declared is None:
                raise Problem("unavailable", f"The toolchain {toolchain.name!r} does not work. {cause}") from None
            return {"targets": [], "unavailable": {declared: cause}, "aliases": {}, "platform": ""}
        for target in list(probed["targets"]):
            if settings.emulator and target["prover"] == "provider":
                target["prover"] = "emulator"
            if target["provider"] == OPENVINO and target["device"] == "cpu" and settings.openvino_route != "auto":
                target["routes"] = [route for route in target["routes"] if route == settings.openvino_route]
            if not target["routes"]:
                probed["targets"].remove(target)
                reason = f"openvino_route is {settings.openvino_route!r}, and that route does not run on this machine"
                probed["unavailable"][target["name"]] = reason
        return probed

    def _instruction_set(self) -> str:
        probed = self._probe(self._toolchains.get(DEFAULT_TOOLCHAIN), None)
        own = probed["aliases"].get(DEFAULT_TARGET)
        return next((target["fingerprint"]["isa"] for target in probed["targets"] if target["name"] == own), "")


def groups_of(plans: Sequence[Plan], share_weights: bool) -> list[list[int]]:
    """Which plans, by position, are compiled together."""
    groups: dict[object, list[int]] = {}
    for position, plan in enumerate(plans):
        shares = share_weights and plan.recipe["target"]["shares_weights"]
        recipe = plan.recipe
        together = (
            plan.toolchain.name,
            recipe["target"]["name"],
            recipe["precision"],
            *sorted(recipe["options"].items()),
        )
        groups.setdefault(together if shares else position, []).append(position)
    if share_weights and not any(plan.recipe["target"]["shares_weights"] for plan in plans):
        raise Problem("cannot_share", "None of these targets can share weights; QNN's can. Leave share_weights out.")
    return list(groups.values())


def _check_provider_options(options: dict[str, str], target: Target) -> None:
    allowed = target["allowed_options"]
    for name, value in options.items():
        if name not in allowed:
            detail = f"A request may not set the option {name!r} of {target['name']}. Allowed: {listing(allowed)}."
            raise Problem("option_not_allowed", detail)
        if not re.fullmatch(allowed[name], value):
            raise Problem("option_not_allowed", f"The option {name!r} must match {allowed[name]}; {value!r} does not.")


def _public(target: Target) -> dict[str, Any]:
    return {**target, "allowed_options": list(target["allowed_options"]), "proven_by": target["prover"]}
