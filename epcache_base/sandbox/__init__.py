"""Confine a process for good, with nothing but what Linux offers to any user.

A worker or an agent says in a `Policy` what one of its children needs. What every child needs is added here, since only
the child's own interpreter knows where it lies.
"""

import os
import platform
import site
import sys
from collections.abc import Iterator
from pathlib import Path

from epcache_base.sandbox import devices, landlock, syscalls
from epcache_base.sandbox.policy import Policy

# Landlock itself keeps a process out of the memory, environment and open files of others in /proc.
_SYSTEM = (
    *("/usr", "/bin", "/lib", "/lib64", "/nix/store", "/proc", "/sys", "/dev/random", "/dev/urandom"),
    *("/etc/ld.so.cache", "/etc/localtime", "/etc/nsswitch.conf", "/etc/passwd"),
)
_SINKS = ("/dev/null", "/dev/zero")
_OWN_THREADS = Path("/proc/self/task")
_PACKAGE = Path(__file__).parents[1]


def obstacle() -> str | None:
    """Return why this process cannot be confined; None if it can."""
    if sys.platform != "linux" or platform.machine() not in syscalls.ARCHITECTURES:
        return f"the sandbox is not made for {platform.system()} on {platform.machine()}"
    try:
        if landlock.abi() < landlock.OLDEST_ABI:
            return "this kernel's Landlock is too old; it takes Linux 5.19"
    except OSError as error:
        return f"Landlock is not in this kernel, is switched off, or is forbidden to this container ({error.strerror})"
    return None


def describe_confinement() -> str:
    """Return the words for how far this kernel confines a process. There must be no `obstacle`."""
    version = landlock.abi()
    gaps = "; ".join(gap for closed_in, gap in landlock.GAPS.items() if version < closed_in)
    return f"confined by Landlock {version}" + (f", under which one can still {gaps}" if gaps else "")


def confine(policy: Policy) -> None:
    """Restrict this process, which must have one thread, and all that it starts. Raises OSError without Landlock."""
    secrets = [Path(each).resolve() for each in policy["secret"]]
    readable = (Path(each).resolve() for each in (*_SYSTEM, *devices.SOFTWARE, *_python_folders(), *policy["read"]))
    device_files = devices.files_of(policy["devices"])
    rules = [rule for path in readable for rule in _read_rules(path, secrets)]
    rules += [(Path(each), landlock.WRITE) for each in (*_SINKS, *policy["write"], *map(str, device_files))]
    rules += [(Path(each), landlock.PRIVATE) for each in policy["private"]]
    if policy["devices"]:
        # Qualcomm's plugin finds its NPU by listing /dev, and NVIDIA's driver fails unless it can name its threads.
        rules += [(Path("/dev"), landlock.LIST), (_OWN_THREADS, landlock.OVERWRITE)]
        # A rule is for an inode, and /proc makes a new one once it has dropped a folder that nothing holds open.
        os.open(_OWN_THREADS, os.O_PATH)
    syscalls.give_up_privileges()
    landlock.restrict(rules)
    syscalls.forbid_sockets(but_local=bool(device_files or policy["private"]))


def _python_folders() -> list[str]:
    # The root of a checkout is on the search path, but people keep their settings and models there.
    checkout = _PACKAGE.parent if (_PACKAGE.parent / "pyproject.toml").exists() else None
    searched = [each for each in sys.path if each and Path(each) != checkout]
    libraries = filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep))
    packages = [str(_PACKAGE), *searched, *_linked_packages()]
    return [sys.prefix, sys.base_prefix, *packages, *filter(os.path.isabs, libraries)]


def _linked_packages() -> Iterator[str]:
    """Yield where the packages really lie, if the environment is made of symbolic links, as uv's and Spack's can be."""
    for folder in filter(os.path.isdir, site.getsitepackages()):
        for entry in list(os.scandir(folder)):
            if entry.is_symlink():
                yield entry.path
            elif entry.name.endswith(".dist-info") and (metadata := Path(entry, "METADATA")).is_symlink():
                yield str(metadata.resolve().parents[1])  # each file is a link into the unpacked wheel


def _read_rules(path: Path, secrets: list[Path]) -> Iterator[tuple[Path, int]]:
    """Yield the rules for reading `path`. Landlock only allows, so a folder with a secret is allowed entry by entry."""
    if path in secrets:
        return
    if not any(secret.is_relative_to(path) for secret in secrets):
        yield path, landlock.READ
    elif os.access(path, os.R_OK) and path.is_dir():
        yield path, landlock.LIST
        for entry in path.iterdir():
            if not entry.is_symlink():
                yield from _read_rules(entry, secrets)
