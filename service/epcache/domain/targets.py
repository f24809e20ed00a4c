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
from epcache_client.spec import BuildSpec
from epcache_client.wire import Build, TargetInfo, TargetList

_QNN_SOC = re.compile(r"qnn-soc-([1-9][0-9]{0,3})")


@dataclass(frozen=True)
class Plan:
    """A build, with its target resolved."""

    build: Build
    recipe: Recipe

    @property
    def fingerprint(self) -> dict[str, str]:
        return self.recipe["target"]["fingerprint"]

    def resolved_spec(self, *without: str) -> dict[str, Any]:
        """Return the whole build specification, but for the fields in `without`, with names replaced by their meaning.

        A field that has its default is left out, so that a new option changes no existing key.
        """
        resolved = {"toolchain": self.fingerprint, "precision": self.recipe["precision"]}
        spec = self.build.values_of(BuildSpec) | resolved
        return {name: value for name, value in spec.items() if name not in without}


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

    def resolve(self, options: BuildSpec) -> Recipe:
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
    """Return the plans, by position, in the groups that are compiled together."""
    groups: list[dict[int, Plan]] = []
    for position, plan in plans.items():
        can_share = share_weights and plan.recipe["target"]["shares_weights"]
        alike = (group for group in groups if _compile_alike(plan, next(iter(group.values()))))
        if can_share and (group := next(alike, None)):
            group[position] = plan
        else:
            groups.append({position: plan})
    return groups


def _compile_alike(plan: Plan, other: Plan) -> bool:
    of_one_model = ("dims", "shapes", "cpu")
    same_toolchain = plan.build.toolchain == other.build.toolchain
    return same_toolchain and plan.resolved_spec(*of_one_model) == other.resolved_spec(*of_one_model)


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
