"""A host is one module: the library names none elsewhere, and the service only where it starts or relays to one."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from ep_context.compile import hosts
from support.catalogs import cpu, npu

ROOT = Path(__file__).parents[2]
IN_THE_LIBRARY = re.compile(r"wine|agent", re.IGNORECASE)
ADVICE = "start an agent or a worker on such a CPU"
# The service has agents as users too, so there it is the library's hosts that are looked for.
IN_THE_SERVICE = re.compile(r"\bwine\.|hosts\.|\bagent_calls\b|\bis_agents\b|\bAGENTS_MARK\b|windows_folder")
KNOWING = {
    "steps/catalog.py": "probes a toolchain for Windows",
    "steps/child.py": "clears a step's last call",
    "steps/confinement.py": "lets a step start Wine",
    "steps/installer.py": "makes a toolchain for Windows",
    "steps/relay.py": "passes calls on",
    "steps/toolchains.py": "names that platform",
    "domain/agents.py": "chooses a task's agents",
    "domain/budget.py": "reserves no compiler's memory for an agent's build",
    "domain/scheduling.py": "lets any worker drive an agent",
    "queue/attempt.py": "finds an agent's toolchain again",
    "cli/listings.py": "marks an agent's targets",
}


def test_no_file_of_the_library_names_a_host_outside_their_folder():
    paths = [path for path in ROOT.glob("ep_context/**/*.py") if path.parent.name != "hosts"]
    lines = [f"{path.name}: {line.strip()}" for path in paths for line in path.read_text().splitlines()]
    assert [line for line in lines if IN_THE_LIBRARY.search(line.partition(": ")[2].replace(ADVICE, ""))] == []


def test_the_service_names_a_host_only_where_it_must():
    service = ROOT / "service" / "epcache"
    found = {path.relative_to(service).as_posix() for path in service.rglob("*.py") if _names_a_host(path)}
    assert found <= KNOWING.keys()


def _names_a_host(path):
    return IN_THE_SERVICE.search(re.sub(r"(?<!compile\.)hosts\.", "", path.read_text()))


@pytest.mark.parametrize(
    ("target", "name"),
    [
        (cpu(), "here"),
        (npu() | {"plugin": {"library": "x"}}, "here"),
        (npu() | {"plugin": {"library": "x", "windows_folder": "npu"}}, "wine"),
        (npu() | {"fingerprint": hosts.AGENTS_MARK}, "agent"),
    ],
)
def test_a_target_says_where_it_compiles_and_a_request_where_it_runs(target, name):
    assert type(hosts.compiling_host(target)).__module__ == f"{hosts.__name__}.{name}"
    request = {"recipe": {"target": target}}
    running = [type(hosts.running_host(request | each)).__name__ for each in ({}, {"host": hosts.AGENT})]
    assert running == ["Here", "OnAgent"]


def test_what_the_service_imports_of_the_hosts_loads_no_runtime():
    script = "import sys; from ep_context.compile.hosts import agent_calls, wine; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert {"numpy", "onnx", "onnxruntime"}.isdisjoint(loaded)
