"""What a build means for the target that it names."""

import copy
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ep_context.compile.messages import QNN_ANY_SOC, Probed, Recipe, Target
from epcache.domain.budget import Budget
from epcache.domain.catalog import Catalog
from epcache.domain.errors import Problem, listing
from epcache_client.wire import Build, Options, TargetInfo, TargetList

_QNN_SOC = re.compile(r"qnn-soc-([1-9][0-9]{0,3})")


@dataclass(frozen=True)
class Plan:
    """A build, with its target resolved."""

    build: Build
    recipe: Recipe


class Targets:
    def __init__(self, catalog: Catalog, aliases: Mapping[str, str]) -> None:
        self.catalog = catalog
        self._aliases = aliases

    def describe(self, toolchain: str) -> TargetList:
        offer = self.catalog.offer(toolchain)
        return TargetList(
            toolchain=toolchain,
            toolchains=self.catalog.toolchains(),
            aliases={**offer["aliases"], **self._aliases},
            targets=[TargetInfo.model_validate(_public(target)) for target in offer["targets"]],
            unavailable=offer["unavailable"],
        )

    def plan(self, build: Build) -> Plan:
        """The plan's build names the concrete target, and so means the same to every worker."""
        recipe = self.resolve(build)
        return Plan(build.model_copy(update={"target": recipe["target"]["name"]}), recipe)

    def resolve(self, options: Options) -> Recipe:
        """Raises if the target cannot do what is asked. It needs no model, so it can refuse before an upload."""
        name = self._aliases.get(options.target, options.target)
        offer = self.catalog.offer(options.toolchain, name)
        target = self._find(offer["aliases"].get(name, name), offer, options.toolchain)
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
        if options.memory_budget:
            Budget(options.memory_budget).require_room()
        return {"target": target, "precision": precision, "options": options.options}

    def _find(self, name: str, offer: Probed, toolchain: str) -> Target:
        target = next((each for each in offer["targets"] if each["name"] == listed_name(name)), None)
        if target and (soc := _QNN_SOC.fullmatch(name)):
            target = copy.deepcopy(target)
            target["name"] = name
            target["options"]["soc_model"] = target["fingerprint"]["soc_model"] = soc[1]
        if target and name != QNN_ANY_SOC:
            return target
        if reason := offer["unavailable"].get(listed_name(name)):
            raise Problem("target_unavailable", f"The target {name!r} cannot be built here: {reason}.")
        known = self.describe(toolchain)
        valid = [*known.aliases, *(each.name for each in known.targets)]
        hint = f" In {QNN_ANY_SOC}, N is Qualcomm's number for the SoC." * (QNN_ANY_SOC in valid)
        raise Problem("unknown_target", f"There is no target {name!r}. Choose from {listing(valid)}.{hint}")


def listed_name(target: str) -> str:
    return QNN_ANY_SOC if _QNN_SOC.fullmatch(target) else target


def groups_of(plans: Mapping[int, Plan], share_weights: bool) -> list[dict[int, Plan]]:
    """Which plans, by position, are compiled together."""
    groups: dict[object, dict[int, Plan]] = {}
    for position, plan in plans.items():
        recipe = plan.recipe
        together = (plan.build.toolchain, plan.build.target, recipe["precision"], *sorted(recipe["options"].items()))
        shares = share_weights and recipe["target"]["shares_weights"]
        groups.setdefault(together if shares else position, {})[position] = plan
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
