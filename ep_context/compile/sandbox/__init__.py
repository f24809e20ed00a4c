"""Confine a process for good, with nothing but what Linux offers to any user. This needs only the standard library.

The service says in a `Policy` what one step needs. What every step needs is added here, since only the toolchain's own
interpreter knows where it lies.
"""

import os
import site
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TypedDict

from ep_context.compile.sandbox import landlock, syscalls

# Landlock itself keeps a step out of the memory, environment and open files of other processes in /proc.
_SYSTEM = (
    *("/usr", "/bin", "/lib", "/lib64", "/nix/store", "/proc", "/sys", "/dev/random", "/dev/urandom"),
    *("/etc/ld.so.cache", "/etc/localtime", "/etc/nsswitch.conf", "/etc/passwd", "/etc/OpenCL"),
)
_SINKS = ("/dev/null", "/dev/zero")
_PACKAGE = Path(__file__).parents[2]


class Policy(TypedDict):
    read: list[str]
    write: list[str]
    """Folders and devices. A step can make only plain files and folders there, so the service can follow its paths."""
    private: list[str]
    """Folders that the service never reads, where a step can make links and sockets too."""
    secret: list[str]
    """What stays unreadable even if it lies in a folder that may be read."""
    local_sockets: bool
    """Wine and the drivers of devices need them."""


def confine(policy: Policy) -> None:
    """Restrict this process, which must have one thread, and all that it starts. Raises OSError without Landlock."""
    secrets = [Path(each).resolve() for each in policy["secret"]]
    readable = (Path(each).resolve() for each in (*_SYSTEM, *_python_folders(), *policy["read"]))
    rules = [rule for path in readable for rule in _read_rules(path, secrets)]
    rules += [(Path(each), landlock.WRITE) for each in (*_SINKS, *policy["write"])]
    rules += [(Path(each), landlock.PRIVATE) for each in policy["private"]]
    syscalls.give_up_privileges()
    landlock.restrict(rules)
    syscalls.forbid_sockets(but_local=policy["local_sockets"])


def _python_folders() -> list[str]:
    # The root of a checkout is on the search path, but people keep their settings and models there.
    is_checkout = (_PACKAGE.parent / "pyproject.toml").exists()
    searched = [each for each in sys.path if each and not (is_checkout and Path(each) == _PACKAGE.parent)]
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
