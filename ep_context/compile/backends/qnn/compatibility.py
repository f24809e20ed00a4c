"""QNN's compatibility strings, as the plugin's `qnn_cache_compatibility_manager.cc` writes and judges them."""

import re

# v1 is BACKEND:SDK:API:BLOB:ARCH:DRIVER, and v2 is v2:BACKEND:SDK:API:ARCH:SOC:VTCM:DRIVER.
_SDK = re.compile(r"(?:v2:)?[0-9]+:([0-9]+\.[0-9]+\.[0-9]+):")
_NO_ARCH = re.compile(r"^(v2(?::[^:]+){3}):0:")
_FIRST_OF_THE_NEW_LINE = 73


def sdk_in(compatibility: str) -> str | None:
    """Return the version of the SDK that wrote a string of either format."""
    found = _SDK.match(compatibility)
    return found[1] if found else None


def with_arch(compatibility: str, arch: int) -> str:
    """Fill in the generation where the plugin left 0, for which a device would refuse the blob."""
    return _NO_ARCH.sub(rf"\1:{arch}:", compatibility)


def is_no_newer(version: str, other: str) -> bool:
    """Compare two versions as the plugin does, by their first two numbers."""
    ours, theirs = ([int(number) for number in re.findall("[0-9]{1,9}", each)[:2]] for each in (version, other))
    return ours <= theirs


def runs_on(blob_arch: int, device_arch: int) -> bool:
    """Return whether a generation runs a blob: its own, or an older one's from the same side of v73."""
    return blob_arch <= device_arch and (blob_arch >= _FIRST_OF_THE_NEW_LINE) == (device_arch >= _FIRST_OF_THE_NEW_LINE)
