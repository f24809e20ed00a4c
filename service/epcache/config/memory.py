"""How much memory this process may have."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_CGROUPS = Path("/sys/fs/cgroup")


def memory_limit(membership: Path = Path("/proc/self/cgroup"), cgroups: Path = _CGROUPS) -> int:
    """Return the machine's memory, or the lowest limit of this process's cgroup and those above it."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    with contextlib.suppress(OSError):  # a system without cgroups
        for file in _limit_files(membership.read_text(), cgroups):
            with contextlib.suppress(OSError, ValueError):  # no such group here, or "max"
                limits.append(int(file.read_text()))
    return min(limits)


def _limit_files(membership: str, cgroups: Path) -> Iterator[Path]:
    for line in membership.splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        name = "memory.limit_in_bytes" if controllers else "memory.max"  # of version 1, or 2
        # A container may be told the host's path for its group, and see that group as the root.
        group = PurePosixPath(path.lstrip("/"))
        yield from (cgroups / controllers / each / name for each in (group, *group.parents))
