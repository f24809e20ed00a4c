"""The x86 instruction sets that OpenVINO's CPU blobs are tied to. A blob loads on its own set only."""

import re
from typing import NamedTuple

from ep_context.compile.messages import Precision


class InstructionSet(NamedTuple):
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


def at_or_below(name: str) -> set[str]:
    """Return an instruction set and all that it extends."""
    return {name}.union(*map(at_or_below, INSTRUCTION_SETS[name].extends))


def precisions(name: str) -> list[Precision]:
    """Return the precisions that an instruction set computes in, the default first."""
    found = {precision for lower in at_or_below(name) for precision in INSTRUCTION_SETS[lower].adds}
    order: tuple[Precision, ...] = ("f32", "bf16", "f16")
    return [precision for precision in order if precision in found]


def name_of(reported: str) -> str:
    """Return the name in a target of the set that OpenVINO calls `reported`. One that is not known gets a new one."""
    known = (name for name, each in INSTRUCTION_SETS.items() if each.reported_as == reported)
    return next(known, re.sub(r"[^a-z0-9]+", "-", reported.lower().removeprefix("intel ")).strip("-"))
