"""When a latency is given, how it is taken, and what the command says of it."""

import dataclasses
import subprocess
import sys

import pytest

from epcache.build.measurements import latency_obstacle
from epcache_base.plugins import is_emulated
from epcache_base.timing import median_time
from epcache_client.cli.reports import describe_latency
from epcache_client.protocol.reports import Latency
from support import stock
from support.catalogs import plan


def planned(target=None, **options):
    usual = plan(**options)
    return dataclasses.replace(usual, recipe=usual.recipe | {"target": usual.target | (target or {})})


@pytest.mark.parametrize(
    ("build", "machine", "reason"),
    [
        (planned(), {}, None),
        (planned(), {"nodes_on_cpu": 3}, None),
        (planned({"prover": "openvino"}), {}, None),
        (planned({"prover": "openvino"}), {"nodes_on_cpu": 3}, "unoptimised"),
        (planned({"prover": "openvino"}), {"emulated": True}, "emulator"),
        (planned({"prover": "emulator"}), {}, "emulator"),
        (planned({"prover": None}), {}, "no device"),
        (planned({"environment": {"ONEDNN_MAX_CPU_ISA": "AVX2"}}), {}, "imitates"),
        (planned(), {"variables": ["ONEDNN_MAX_CPU_ISA"]}, "imitates"),
        (planned(memory_budget="1GiB"), {}, "budget"),
    ],
)
def test_only_a_real_run_is_timed(build, machine, reason):
    found = latency_obstacle(build, **{"nodes_on_cpu": 0, "emulated": False, "variables": ["PATH"]} | machine)
    assert reason in found if reason else found is None


def test_a_process_notices_qemu_that_no_setting_names():
    script = "from epcache_base.plugins import is_emulated; print(is_emulated())"
    assert subprocess.check_output([*stock.emulator(), sys.executable, "-c", script], text=True) == "True\n"
    assert not is_emulated()


def timed(durations, seconds):
    """Returns the outcome and the time that it took, by a clock that only the runs move."""
    remaining, now = iter(durations), [0.0]

    def run():
        now[0] += next(remaining)

    return median_time(run, seconds, lambda: now[0]), now[0]


def test_the_first_run_is_left_out_and_an_outlier_does_not_count():
    assert timed([9, 1, 2, 1, 3, 20], 100)[0] == (2, 5)


def test_timing_is_bounded():
    assert timed([0.001] * 1000, 100)[0].runs == 50
    assert timed([1] * 1000, 400) == ((1, 9), 10)
    assert timed([21] * 1000, 100) == ((21, 3), 84)
    assert timed([30] * 1000, 100) == (None, 60)


@pytest.mark.parametrize(
    ("cpu_seconds", "prepacked", "said"),
    [
        (0.025, True, "10 ms with the artifact, 25 ms on the CPU provider: 2.5 times as fast"),
        (0.0105, True, "about the same, so compiling gains no speed"),
        (0.005, True, "2.0 times as slow, so compiling gains no speed"),
        (0.025, False, "no memory to prepack"),
    ],
)
def test_the_command_says_when_there_is_no_gain(cpu_seconds, prepacked, said):
    case = {"description": "fixed sizes", "inputs": {"x": "float[1,8]"}}
    times = {"artifact_seconds": 0.01, "cpu_provider_seconds": cpu_seconds, "runs": 7}
    found, how = describe_latency(Latency(**times, by="openvino", cpu_prepacked=prepacked, case=case, machine="Zen"))
    assert said in found
    assert how == "through the openvino runtime on Zen; medians of 7 runs or more; fixed sizes: x float[1,8]"
