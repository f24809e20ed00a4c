"""Jobs share their launchers, and may give up while they wait for one."""

import ctypes
import os
import subprocess
import sys

import psutil
import pytest

from epcache.config.settings import Settings
from epcache.steps import child, launchers
from epcache.steps.child import Steps
from epcache.steps.progress import Progress
from epcache.steps.toolchains import Toolchains
from support.catalogs import cpu, npu
from support.servers import eventually

QUICK_PROBE = {"declared": ["absent", {"provider": "Absent", "library": None, "package": "absent_plugin"}]}


@pytest.fixture
def steps_in(tmp_path):
    def make(name, progress, has_budget=False):
        (tmp_path / name).mkdir(exist_ok=True)
        toolchain = Toolchains(tmp_path).get("default")
        return Steps(Settings(), toolchain, tmp_path / name, progress, 1 << 30, has_budget)

    launchers.close_all()  # only one that is still starting keeps a job waiting
    yield make
    launchers.close_all()
    ctypes.CDLL(None).prctl(launchers._PR_SET_CHILD_SUBREAPER, 0, 0, 0, 0)


def test_a_job_with_a_budget_leaves_the_launcher_that_another_waits_for(steps_in):
    neighbours = [steps_in("budgeted", Progress(), has_budget=True)] * 3

    class Interrupted(Progress):
        def check(self):
            if neighbours:
                neighbours.pop().run("probe", QUICK_PROBE)

    assert "absent" in steps_in("waiting", Interrupted()).run("probe", QUICK_PROBE)["unavailable"]


def test_a_step_that_begins_just_as_its_job_gives_up_is_ended(steps_in):
    steps, begun = steps_in("job", Progress()), []
    os.mkfifo(steps.folder / "request.json")  # the step would wait on it for ever

    def give_up():
        def in_folder():
            children = (each for each in psutil.Process().children() if each.name() == "epcache-probe")
            return [each for each in children if each.cwd() == str(steps.folder)]

        begun.extend(eventually(in_folder, "the step has begun"))
        raise InterruptedError

    launcher = launchers.launcher_for(steps.settings, steps.toolchain, "runtime")
    with (steps.folder / "log").open("wb") as log, pytest.raises(InterruptedError):
        launcher.launch({"step": "probe", "folder": str(steps.folder), "environment": {}}, log.fileno(), give_up)
    assert not begun[0].is_running()


def test_a_step_that_ends_before_it_is_sampled_still_has_a_heap(steps_in, monkeypatch):
    monkeypatch.setattr(child, "heap_of", lambda _: 0)  # as for a process that has ended
    (steps := steps_in("quick", Progress())).run("probe", QUICK_PROBE)
    assert steps.phases[0].peak_heap_bytes > 10 << 20


def test_launchers_are_started_ahead_of_need_but_not_under_a_budget(steps_in):
    def imports():
        return sorted(key[-2] for key in launchers._launchers)  # the last module of each

    steps_in("budgeted", Progress(), has_budget=True).warm_for(cpu())
    assert imports() == []
    steps_in("npu", Progress()).warm_for(npu())
    assert imports() == ["passes.step", "verify.screen"]
    steps_in("cpu", Progress()).warm_for(cpu())
    assert imports() == ["backends.openvino.runtime", "passes.step", "verify.screen"]
    launchers.close_all()
    launchers.start_default_launchers(Settings())
    assert imports() == ["backends.openvino.runtime", "passes.step", "verify.screen"]


def test_sympy_is_imported_only_if_a_pass_computes_with_dimensions():
    script = """import ep_context.compile.process.warm_up, ep_context.compile.passes.step, onnx_ir, sys
size = onnx_ir.Shape(["batch"])[0]
print("sympy.core" in sys.modules, (size + size).evaluate({"batch": 3}), "sympy.core" in sys.modules)"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False 6 True\n"
