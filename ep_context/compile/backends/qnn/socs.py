"""Qualcomm's SoCs that have an NPU which QNN compiles for, and their targets.

Numbers are those of `Qnn_SocModel_t`. Names and float16 are from Qualcomm's AI Hub (`devices_and_chipsets.yaml`), and
VTCM from ExecuTorch (`qc_schema.py`) and LiteRT (`soc_table.cc`). For a chip that they lack, the generation and
float16 are what QNN's own compiler builds for its number.
"""

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from ep_context.compile.backends.qnn import ANY_SOC, PROVIDER
from ep_context.compile.messages import Prover, Target


class Soc(NamedTuple):
    number: int
    parts: str
    """Its part numbers, with spaces between them."""
    name: str
    arch: int
    published_vtcm_mb: int | None
    has_float16: bool

    @property
    def vtcm_mb(self) -> int:
        return self.published_vtcm_mb or least_vtcm_mb(self.arch)

    @property
    def title(self) -> str:
        parts = self.parts.replace(" ", ", ")
        return f"{self.name} ({parts})" if self.name else parts

    @property
    def is_for_laptops(self) -> bool:
        return self.parts.startswith("SC")


SOCS = {
    soc.number: soc
    for soc in (
        # The compiler takes floats for this one, although the chip cannot run them.
        Soc(30, "SM8350", "Snapdragon 888", 68, 4, False),
        Soc(35, "SM7325", "Snapdragon 778G", 68, 2, False),
        Soc(36, "SM8450", "Snapdragon 8 Gen 1", 69, 8, True),
        Soc(37, "SC8280X SC8280XP", "Snapdragon 8cx Gen 3", 68, None, False),
        Soc(39, "SA8295 SA8295P", "", 68, 8, True),
        Soc(41, "SM7450", "Snapdragon 7 Gen 1", 69, None, True),
        Soc(42, "SM8475", "Snapdragon 8+ Gen 1", 69, 8, True),
        Soc(43, "SM8550", "Snapdragon 8 Gen 2", 73, 8, True),
        Soc(45, "SXR1230P", "", 73, 2, False),
        Soc(46, "SSG2115P", "", 73, 2, False),
        Soc(52, "SA8255 SA8255P SA8650P SA8775P", "", 73, 8, True),
        Soc(53, "SXR2230P", "Snapdragon XR2 Gen 2", 69, 8, True),
        Soc(54, "SM7475", "Snapdragon 7+ Gen 2", 69, None, False),
        Soc(57, "SM8650", "Snapdragon 8 Gen 3", 75, 8, True),
        Soc(58, "SSG2125P", "", 73, 2, False),
        Soc(60, "SC8380XP SC8340XP", "Snapdragon X Elite and X Plus", 73, 8, True),
        Soc(64, "SM7550", "Snapdragon 7 Gen 3", 73, None, False),
        Soc(66, "QCS8550", "", 73, None, True),
        Soc(67, "SA8620P SA7255P", "", 75, None, True),
        Soc(68, "SM8635", "Snapdragon 8s Gen 3", 73, None, False),
        Soc(69, "SM8750", "Snapdragon 8 Elite", 79, 8, True),
        Soc(70, "SM7675", "Snapdragon 7+ Gen 3", 73, None, False),
        Soc(72, "SA8797", "", 81, 16, True),
        Soc(75, "SXR2330P", "", 79, 8, True),
        Soc(77, "QCS9100 QCS9075", "Dragonwing IQ-9075", 73, 8, True),
        Soc(78, "QCM6690", "Dragonwing Q-6690", 73, None, False),
        Soc(82, "QCS8300 QCS8275", "Dragonwing IQ-8275", 75, None, True),
        Soc(85, "SM8735", "Snapdragon 8s Gen 4", 73, None, False),
        Soc(86, "SM7750", "Snapdragon 7 Gen 4", 73, None, False),
        Soc(87, "SM8850", "Snapdragon 8 Elite Gen 5", 81, 8, True),
        Soc(88, "SC8480XP", "Snapdragon X2 Elite", 81, None, True),
        Soc(93, "QCM6490 QCS6490", "", 68, 2, False),
        Soc(95, "SAR2230P", "", 81, 4, False),
        Soc(96, "SW6100", "", 81, 4, False),
        Soc(97, "SM8845", "Snapdragon 8 Gen 5", 81, 8, True),
        Soc(103, "SM8975", "Snapdragon 8 Elite Extreme Gen 6", 85, None, True),
        Soc(113, "SM8950", "Snapdragon 8 Elite Gen 6", 85, None, True),
    )
}

# On x86, QNN ignores htp_arch unless soc_model agrees, so each generation is built for its first phone SoC.
GENERATIONS = {SOCS[number].arch: SOCS[number] for number in (30, 36, 43, 57, 69, 87, 103)}

_LAPTOP_NAMES = {
    60: ["x elite", "x plus", "x1e80100", "x1e78100", "x1e84100", "x1p64100", "x1p42100", "x126100"],
    88: ["x2 elite", "x2 elite extreme"],
}

_ALLOWED_OPTIONS = {
    "htp_graph_finalization_optimization_mode": "[0-3]",
    "offload_graph_io_quantization": "[01]",
    "vtcm_mb": "[0-9]{1,2}",
}
_FIRST_OF_THE_NEW_LINE = 73
_NEWEST_NAMED_ARCH = 81  # the provider takes no later htp_arch


def least_vtcm_mb(arch: int | None) -> int:
    """Return the VTCM to count on where no source gives it: the least of any chip of that generation or a later one."""
    return 4 if arch and arch >= 81 else 2


def hardware_options(number: int) -> dict[str, str]:
    """Return the provider options that compile for a SoC, which the table need not have."""
    soc = SOCS.get(number)
    named = {"htp_arch": str(soc.arch)} if soc and soc.arch <= _NEWEST_NAMED_ARCH else {}
    return {"soc_model": str(number), **named, "vtcm_mb": str(soc.vtcm_mb if soc else least_vtcm_mb(None))}


def numbers_for(text: str) -> list[int]:
    """Return the SoCs that `text` can mean: Qualcomm's number, a part number, or the four digits of one."""
    if re.fullmatch("[1-9][0-9]{0,2}", text):
        return [int(text)]
    spellings = ((soc, {each, re.sub("[A-Z]", "", each)}) for soc in SOCS.values() for each in soc.parts.split())
    return sorted({soc.number for soc, spelled in spellings if text.upper() in spelled})


def numbers_named(text: str) -> list[int]:
    """Return the SoCs that a name means, as people write it or as Windows describes the NPU."""
    words = _words(text)
    names = {soc.number: [_words(soc.name)] for soc in SOCS.values() if soc.name} | _LAPTOP_NAMES
    # The longest wins, since "8 Elite Gen 5" holds "8 Elite". A word that goes on with the name makes it another.
    found = [
        (len(name), number)
        for number in names
        for name in names[number]
        if re.search(rf"(^| ){re.escape(name)}( (?!gen|elite|extreme|plus|\+)|$)", words)
    ]
    return [number for length, number in found if length == max(found)[0]]


def _words(name: str) -> str:
    without_marks = re.sub(r"\((r|tm)\)|snapdragon|dragonwing", " ", name.lower())
    return " ".join(re.findall(r"(?:[a-z0-9]+\+?)", re.sub(r"gen(?=[0-9])", "gen ", without_marks)))


def describe(soc: Soc) -> str:
    """Return a SoC's names and what its NPU has, for a listing."""
    vtcm = f"{soc.vtcm_mb} MB VTCM" + ("" if soc.published_vtcm_mb else " assumed")
    return f"{soc.title}: v{soc.arch}, {vtcm}" + ("" if soc.has_float16 else ", quantised models only")


def runs_on(blob_arch: int, device_arch: int) -> bool:
    """Return whether a generation runs a blob: its own, or an older one's from the same side of v73."""
    return blob_arch <= device_arch and (blob_arch >= _FIRST_OF_THE_NEW_LINE) == (device_arch >= _FIRST_OF_THE_NEW_LINE)


def all_targets(versions: Mapping[str, str], backend_path: str, prover: Prover | None) -> Iterator[Target]:
    """Yield a target for each generation, and then the template for any SoC."""
    kinds = [(f"qnn-htp-v{arch}", hardware_options(soc.number), describe(soc)) for arch, soc in GENERATIONS.items()]
    for name, options, hardware in [*kinds, (ANY_SOC, {"soc_model": "N"}, "one SoC, by its number or part number")]:
        yield {
            "name": name,
            "provider": PROVIDER,
            "device": "npu",
            "fingerprint": {**versions, "device": "npu", **options},
            "routes": ["provider"],
            "plugin": None,
            "options": {"backend_path": backend_path, **options},
            "allowed_options": _ALLOWED_OPTIONS,
            "environment": {},
            "precisions": ["f16"],
            "static_shapes": True,
            "shares_weights": True,
            "embeds_partitions": True,
            "prover": prover,
            "hardware": hardware,
        }
