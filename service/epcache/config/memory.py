"""How much memory this process may have."""

import contextlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from epcache_base.memory import total_memory

_CGROUPS = Path("/sys/fs/cgroup")


def memory_limit(membership: Path = Path("/proc/self/cgroup"), cgroups: Path = _CGROUPS) -> int:
    """Return the machine's memory, or the lowest limit of this process's cgroup and those above it."""
    limits = [total_memory()]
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
