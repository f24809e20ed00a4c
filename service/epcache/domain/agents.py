"""What agents add to a namespace's targets, and which of them can do a build's work.

Agents that offer the same targets form a toolchain, so a request finds their targets as it finds any other's.
"""

import fnmatch
import functools
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ep_context.compile.backends import template_for, vendor_for
from ep_context.compile.hosts import AGENT, AGENTS_MARK, HERE, is_agents
from ep_context.compile.messages import Probed, Proved, Prover, Target
from epcache.domain.targets import Catalog, Plan, stands_for
from epcache_base.digests import digest_of
from epcache_base.problems import Problem, listing
from epcache_client.protocol.agents import Announcement
from epcache_client.protocol.builds import Build
from epcache_client.protocol.listings import WorkerInfo
from epcache_client.protocol.models import Device
from epcache_client.protocol.reports import AgentIdentity, DeviceRun

_TOOLCHAIN = re.compile("agent-[0-9a-f]{12}")
_START_ONE = "Start one with `epcache-client agent`"


class Offer(NamedTuple):
    device: int
    """Its position among the agent's devices."""
    target: Target


@dataclass(frozen=True)
class Equipment:
    """What follows from an agent's announcement."""

    announcement: Announcement
    offers: Mapping[str, Offer]
    """By the target's name."""

    @functools.cached_property
    def toolchain(self) -> str:
        return "agent-" + digest_of({name: offer.target for name, offer in self.offers.items()})[:12]

    def name_of(self, device: Device) -> str:
        """Return what people call one of its devices."""
        name = device.details.get("FULL_DEVICE_NAME", "").strip() or self.announcement.cpu
        kind = ", ".join(filter(None, [device.device.upper(), device.isa]))
        return f"{name} ({kind})" if name else kind


class Agent(NamedTuple):
    identity: AgentIdentity
    equipment: Equipment
    silent_seconds: float
    """Since the server last heard from it."""
    is_live: bool
    is_busy: bool


class Role(NamedTuple):
    """An agent with the device by which it does one part of a task."""

    agent: Agent
    device: int
    prover: Prover | None = None
    """If it runs results."""
    run: DeviceRun | None = None
    """If it runs them on a device that matches their target."""


class Crew(NamedTuple):
    """The agents of one task. One may have both roles."""

    compiler: Role | None
    runner: Role | None

    @property
    def host(self) -> str:
        """Where results are run."""
        return AGENT if self.runner else HERE

    @property
    def agents(self) -> list[Agent]:
        return list({role.agent.identity.id: role.agent for role in self if role}.values())


NO_CREW = Crew(None, None)


def equipment_of(announcement: Announcement) -> Equipment:
    """Return the targets that an agent builds. Raises `unknown_target` if it names one that no device of its has."""
    machine, offers = announcement.machine, dict[str, Offer]()
    for position, device in enumerate(announcement.devices):
        for target in vendor_for(device.provider).device_targets(
            device, machine, is_real=position < len(machine.devices)
        ):
            own = {"provider": device.provider, "onnxruntime": machine.onnxruntime, "platform": machine.platform}
            target["fingerprint"] |= own | AGENTS_MARK
            target["shares_weights"] = False  # a group's blob grows in one process and one folder
            if announcement.is_emulated and target["prover"]:
                target["prover"] = "emulator"
            offers.setdefault(target["name"], Offer(position, target))
    if announcement.targets:
        offers = {each.target["name"]: each for wanted in announcement.targets for each in _chosen(offers, wanted)}
    return Equipment(announcement, offers)


def _chosen(offers: Mapping[str, Offer], wanted: str) -> list[Offer]:
    filled_in = [each for name in offers for each in stands_for(name)]
    matching = [name for name in offers if fnmatch.fnmatchcase(name, wanted)]
    matching = matching or [name for name in filled_in if fnmatch.fnmatchcase(name, wanted)] or [wanted]
    if found := [offer for name in matching if (offer := _offer_for(offers, name))]:
        return found
    raise Problem("unknown_target", f"The agent's devices have no target {wanted!r}, only {listing(offers)}.")


def _offer_for(offers: Mapping[str, Offer], name: str) -> Offer | None:
    template = template_for(name)
    if name in offers or not (template and (listed := offers.get(template.name))):
        return offers.get(name)
    return Offer(listed.device, template.fill(listed.target, name))


def info_of(agent: Agent) -> WorkerInfo:
    """Return an agent as the list of workers shows it."""
    equipment, machine = agent.equipment, agent.equipment.announcement.machine
    return WorkerInfo(
        id=agent.identity.id,
        kind="agent",
        host=agent.identity.name,
        jobs=1,
        memory=equipment.announcement.memory,
        running=agent.is_busy,
        draining=False,
        targets={equipment.toolchain: list(equipment.offers)},
        platform=machine.platform,
        devices=[equipment.name_of(device) for device in machine.devices],
        token=agent.identity.token,
    )


class WithAgents:
    """The workers' catalog, followed by the toolchains of one namespace's agents."""

    def __init__(self, workers: Catalog, read_agents: Callable[[], Sequence[Agent]]) -> None:
        """`read_agents` is called at most once, and not for a target that a worker has."""
        self._workers = workers
        self._read_agents = read_agents

    @functools.cached_property
    def _offers(self) -> dict[str, Probed]:
        # A target's name alone means the first toolchain with it, so those that can work now go first.
        agents = sorted(self._read_agents(), key=lambda agent: not agent.is_live)
        targets = {each.equipment.toolchain: each.equipment.offers.values() for each in agents}
        return {
            name: {"targets": [offer.target for offer in offers], "unavailable": {}, "aliases": {}}
            for name, offers in targets.items()
            if offers
        }

    def toolchains(self) -> list[str]:
        """Return the toolchains' names."""
        return [*self._workers.toolchains(), *self._offers]

    def offer(self, toolchain: str, wanted: str | None = None) -> Probed:
        """Return a toolchain's targets."""
        if not _TOOLCHAIN.fullmatch(toolchain) or toolchain in self._workers.toolchains():
            return self._workers.offer(toolchain, wanted)
        if toolchain not in self._offers:
            raise Problem("unknown_toolchain", f"No agent has the toolchain {toolchain!r}, or its token has ended.")
        return self._offers[toolchain]


def needs_agent(plans: Sequence[Plan]) -> bool:
    """Return whether an agent has a part in building this group."""
    return is_agents(plans[0].fingerprint) or any(plan.build.require_device for plan in plans)


def crews_for(plans: Sequence[Plan], agents: Sequence[Agent]) -> list[Crew]:
    """Return each way in which these agents can build a group. Those that need only one agent come first."""
    plan, wants_device = plans[0], any(plan.build.require_device for plan in plans)
    runners = [role for agent in agents if (role := _matching_role(agent, plan))]
    if not is_agents(plan.fingerprint):
        return [Crew(None, runner) for runner in runners]
    crews = []
    for compiler in filter(None, (_compiling_role(agent, plan) for agent in agents)):
        own = [runner for runner in runners if runner.agent is compiler.agent]
        if wants_device:
            crews += [Crew(compiler, runner) for runner in runners]
        else:
            crews.append(Crew(compiler, own[0] if own else compiler if compiler.prover else None))
    return sorted(crews, key=lambda crew: len(crew.agents))


def with_known_toolchain(build: Build, fingerprint: Mapping[str, str], agents: Sequence[Agent]) -> Build:
    """Return an accepted build with a toolchain that still has its target, since a token takes its own with it."""
    offers = {each.equipment.toolchain: _offer_for(each.equipment.offers, build.target) for each in agents}
    able = [name for name, offer in offers.items() if offer and offer.target["fingerprint"] == fingerprint]
    if not able:
        raise Problem("no_worker", f"No agent for {build.target} is left whose token is in force. {_START_ONE}.")
    return build if build.toolchain in able else build.model_copy(update={"toolchain": able[0]})


def require_crew(plans: Sequence[Plan], agents: Sequence[Agent], wait_seconds: float) -> None:
    """Raise unless agents that can build the group are there, or were within `wait_seconds` and may come back."""
    target, known = plans[0].target["name"], crews_for(plans, agents)
    recent = [each for each in agents if each.is_live or each.silent_seconds < wait_seconds]
    if crews_for(plans, [each for each in recent if not _has_come_back(each, agents, target)]):
        return
    if crews := crews_for(plans, recent):
        names = listing(sorted({agent.identity.name for agent in crews[0].agents}))
        raise Problem("workers_changed", f"The agent {names} now has {target} in other versions. Submit the job again.")
    if not known and any(plan.build.require_device for plan in plans):
        cause = f"The request requires a proof on a device, and no agent has one that {target} fits"
        raise Problem("unproven", f"{cause}. {_START_ONE} on such a machine, or leave require_device out.")
    names = listing(sorted({agent.identity.name for crew in known for agent in crew.agents}))
    absence = f"has been heard from in {wait_seconds:g} s (agent_wait). The known ones are {names}"
    raise Problem("no_worker", f"No agent for {target} {absence if known else 'is left'}. {_START_ONE}.")


def device_run(runner: Role, proved: Proved) -> DeviceRun | None:
    """Return the record of a proof on a matching device. An emulator's times say nothing, and are left out."""
    if not runner.run or runner.prover == "emulator":
        return runner.run
    times: dict[str, float] = {"load_seconds": proved["load_seconds"]}
    if isinstance(timing := proved["timing"], dict):
        times |= {"inference_seconds": timing["seconds"], "runs": timing["runs"]}
    return runner.run.model_copy(update=times)


def _has_come_back(agent: Agent, agents: Sequence[Agent], target: str) -> bool:
    """Return whether this is an ended run of a machine that offers the target again."""
    runs = (each for each in agents if each.identity.token == agent.identity.token)
    others = [each for each in runs if each.is_live and each.identity.name == agent.identity.name]
    return not agent.is_live and any(_offer_for(each.equipment.offers, target) for each in others)


def _compiling_role(agent: Agent, plan: Plan) -> Role | None:
    offer = _offer_for(agent.equipment.offers, plan.target["name"])
    if offer and offer.target["fingerprint"] == plan.fingerprint:
        return Role(agent, offer.device, offer.target["prover"])
    return None


def _matching_role(agent: Agent, plan: Plan) -> Role | None:
    """Return the agent's device that is the target's very hardware. A failure on any other would prove nothing."""
    target, announcement = plan.target, agent.equipment.announcement
    vendor, machine = vendor_for(target["provider"]), announcement.machine
    for position, device in enumerate(machine.devices):
        is_same_kind = (device.provider, device.device) == (target["provider"], target["device"])
        match = vendor.match(target, device, machine) if is_same_kind else None
        if not match or match.is_stopgap or not match.options.items() <= plan.recipe["options"].items():
            continue
        if vendor.traits(target).loads_on(machine.platform) and not vendor.differences(target, machine, device):
            versions = {"onnxruntime": machine.onnxruntime, "plugin": machine.providers.get(device.provider, "")}
            run = DeviceRun(name=agent.equipment.name_of(device), platform=machine.platform, versions=versions)
            return Role(agent, position, "emulator" if announcement.is_emulated else "provider", run)
    return None
