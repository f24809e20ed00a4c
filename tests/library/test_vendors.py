"""A vendor is one folder: nothing else names it, and the serving process can ask it without loading its libraries."""

import ast
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from ep_context.compile.backends import VENDORS, traits_of, vendor_for
from epcache.steps import launchers
from support.catalogs import cpu, declared, npu, plan

ROOT = Path(__file__).parents[2]
BACKENDS = "ep_context/compile/backends/"
# Each folder's name, and the other words that give its vendor away.
WORDS = [*(vendor.folder for vendor in VENDORS), r"intel\b|onednn|pymongo", r"qualcomm|snapdragon|hexagon|\bhtp"]
VENDOR = re.compile("|".join(WORDS), re.IGNORECASE)

LEFT_OUT = (BACKENDS, "service/epcache/config/settings.py")  # the setting `openvino_route` is released
RELEASED = {
    "ep_context/compile/messages.py": ['"emulator", "openvino"]'],  # a proof's `by`
    "ep_context/formats.py": ["perhaps OpenVINO IR"],  # a file format, in a refusal
    "service/epcache/cli/app.py": ["'qnn-*'"],  # this and the next are examples in the command's help
    "service/epcache/cli/toolchain_commands.py": ["onnxruntime-ep-openvino==", "The matching `openvino`"],
}


def test_no_file_outside_the_backends_names_a_vendor():
    found = []
    for path in [*ROOT.glob("ep_context/**/*.py"), *ROOT.glob("service/epcache/**/*.py")]:
        name, text = path.relative_to(ROOT).as_posix(), path.read_text()
        for released in RELEASED.get(name, []):
            assert released in text, f"{name} no longer needs its exception"
            text = text.replace(released, "")
        if not name.startswith(LEFT_OUT):
            found += [f"{name}: {line.strip()}" for line in text.splitlines() if VENDOR.search(line)]
    assert not found


def test_asking_the_vendors_loads_only_the_standard_library():
    script = (
        "import sys; before = set(sys.modules); import ep_context.compile.backends\n"
        "print({name.partition('.')[0] for name in sys.modules.keys() - before} - sys.stdlib_module_names)"
    )
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert ast.literal_eval(printed) == {"ep_context", "epcache_base"}


@pytest.mark.parametrize("vendor", VENDORS, ids=lambda vendor: vendor.folder)
def test_a_vendor_names_modules_that_exist(vendor):
    """A launcher passes over a module that it cannot import, so a wrong name would only make steps slow."""
    modules = ["targets", *vendor.route_imports, *(name for each in vendor.route_imports.values() for name in each)]
    assert vendor_for(vendor.provider) is vendor
    assert vendor.title and vendor.packages.plugin
    assert [name for name in modules if not (ROOT / BACKENDS / vendor.folder / f"{name}.py").is_file()] == []


@pytest.mark.parametrize(
    ("target", "route", "has_own_launcher"),
    [(cpu(), "native", True), (cpu(), "provider", False), (npu(), "provider", False), (declared(), "provider", False)],
)
def test_only_a_route_without_onnx_runtime_has_a_launcher_and_a_prover_of_its_own(target, route, has_own_launcher):
    assert (launchers.compile_kind(target, route) != "runtime") == has_own_launcher
    assert traits_of(target).route_provers.get(route) == ("openvino" if has_own_launcher else None)


def test_openvino_is_imported_before_a_load_is_timed():
    script = """import json, sys
from ep_context.compile.backends import backend_for
backend = backend_for(json.loads(sys.argv[1]), "provider", None)
print("openvino" in sys.modules, backend.opener("openvino", None) and "openvino" in sys.modules)"""
    assert subprocess.check_output([sys.executable, "-c", script, json.dumps(plan().recipe)]) == b"False True\n"
