"""OpenVINO's hardware: the x86 instruction sets, and the target for each device that the plugin lists."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from ep_context.compile.backends.openvino import PROVIDER
from ep_context.compile.messages import Precision, Target


class InstructionSet(NamedTuple):
    """One that the CPU's blobs are tied to. A blob loads on its own set only."""

    limit: str
    """The value of ONEDNN_MAX_CPU_ISA that makes a higher CPU act as this one."""
    reported_as: str
    extends: tuple[str, ...]
    adds: tuple[Precision, ...] = ()


_BOOST = "Intel DL Boost"
_INT8 = "8-bit integer support"

INSTRUCTION_SETS = {
    "sse41": InstructionSet("SSE41", "Intel SSE4.1", (), ("f32",)),
    "avx": InstructionSet("AVX", "Intel AVX", ("sse41",)),
    "avx2": InstructionSet("AVX2", "Intel AVX2", ("avx",)),
    "avx2-vnni": InstructionSet("AVX2_VNNI", f"Intel AVX2 with {_BOOST}", ("avx2",)),
    "avx2-vnni2": InstructionSet(
        "AVX2_VNNI_2", f"Intel AVX2 with {_BOOST}, float16 and bfloat16 support", ("avx2-vnni",), ("bf16", "f16")
    ),
    "avx512": InstructionSet(
        "AVX512_CORE", "Intel AVX-512 with AVX512BW, AVX512VL, and AVX512DQ extensions", ("avx2",)
    ),
    "avx512-vnni": InstructionSet("AVX512_CORE_VNNI", f"Intel AVX-512 with {_BOOST}", ("avx512",)),
    "avx512-bf16": InstructionSet(
        "AVX512_CORE_BF16", f"Intel AVX-512 with {_BOOST} and bfloat16 support", ("avx512-vnni",), ("bf16",)
    ),
    "avx512-fp16": InstructionSet("AVX512_CORE_FP16", "Intel AVX 10.1", ("avx512-bf16", "avx2-vnni"), ("f16",)),
    "amx": InstructionSet(
        "AVX512_CORE_AMX", f"Intel AVX10.1 and Intel AMX with bfloat16 and {_INT8}", ("avx512-fp16",)
    ),
    "amx-fp16": InstructionSet(
        "AVX512_CORE_AMX_FP16", f"Intel AVX10.1 and Intel AMX with bfloat16, float16 and {_INT8}", ("amx",)
    ),
}


PROCESSORS = {
    "4000": "Intel Core Ultra 200V (Lunar Lake)",
    "5010": "Intel Core Ultra Series 3 (Panther Lake)",
    "5020": "Intel Core Series 3 (Wildcat Lake)",
    "6010": "Intel Nova Lake",
}
"""The NPUs that the plugin compiles for without having one (its `ov_factory.h`), by their platforms."""

VIRTUAL_REGISTRATION = f"{PROVIDER}.virtual"
"""Under a name with this ending, the plugin lists those NPUs, and no real device."""

DEVICE_KEYS = ("npu_platform", "ov_device")
"""The metadata that tells the plugin's devices apart."""

DEVICE_FACT = re.compile("ARCH|DRIVER|COMPILER")
"""The metadata that a real device's blob depends on. A GPU has no entry for its driver."""


def at_or_below(name: str) -> set[str]:
    """Return an instruction set and all that it extends."""
    return {name}.union(*map(at_or_below, INSTRUCTION_SETS[name].extends))


def _precisions(name: str) -> list[Precision]:
    """Return the precisions that an instruction set computes in, the default first."""
    found = {precision for lower in at_or_below(name) for precision in INSTRUCTION_SETS[lower].adds}
    order: tuple[Precision, ...] = ("f32", "bf16", "f16")
    return [precision for precision in order if precision in found]


def name_of(reported: str) -> str:
    """Return the name in a target of the set that OpenVINO calls `reported`. One that is not known gets a new one."""
    known = (name for name, each in INSTRUCTION_SETS.items() if each.reported_as == reported)
    return next(known, re.sub(r"[^a-z0-9]+", "-", reported.lower().removeprefix("intel ")).strip("-"))


def _base_target(name: str, kind: str, versions: Mapping[str, str]) -> Target:
    """Return what all of OpenVINO's targets have in common."""
    return {
        "name": name,
        "provider": PROVIDER,
        "device": kind,
        "fingerprint": {**versions, "device": kind},
        "routes": ["provider"],
        "plugin": None,
        "options": {},
        "allowed_options": {},
        "environment": {},
        "precisions": ["f32"],
        "static_shapes": False,
        "shares_weights": False,
        "embeds_partitions": True,
        "prover": None,
    }


def cpu_target(name: str, reported: str, versions: Mapping[str, str]) -> Target:
    """Return the target for the instruction set that has this name here, and that OpenVINO calls `reported`."""
    target = _base_target(f"openvino-cpu-{name}", "cpu", versions)
    target["fingerprint"]["isa"] = reported
    target["precisions"] = _precisions(name) if name in INSTRUCTION_SETS else ["f32", "bf16", "f16"]
    return target


def accelerator(kind: str, device_id: str, metadata: Mapping[str, str], versions: Mapping[str, str]) -> Target:
    """Return the target for a GPU or an NPU, which may be a virtual one."""
    platform = metadata.get("npu_platform")
    target = _base_target(f"openvino-{kind}" + (f"-{platform}" if platform else ""), kind, versions)
    facts = {key: value for key, value in metadata.items() if DEVICE_FACT.search(key) or key == "npu_platform"}
    target["fingerprint"] |= {"device_id": device_id, **facts}
    target["precisions"] = ["f16"] if kind == "npu" else ["f32", "f16"]
    target["static_shapes"] = kind == "npu"
    target["prover"] = None if platform else "provider"
    target["hardware"] = PROCESSORS.get(platform or "") or metadata.get("FULL_DEVICE_NAME", "")
    return target
