"""Landlock's three system calls, which have the same numbers on every architecture. See landlock(7)."""

import os
import stat
import struct
from collections.abc import Iterable
from pathlib import Path

from epcache_base.sandbox.syscalls import call

OLDEST_ABI = 2
"""Of Linux 5.19. The first forbids every link from one folder into another, and steps make those."""

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_ASK_VERSION = _RULE_PATH_BENEATH = 1

_EXECUTE, _WRITE_FILE, _READ_FILE, _READ_DIR, _REMOVE_DIR, _REMOVE_FILE = (1 << bit for bit in range(6))
_MAKE_DIR, _MAKE_REG, _MAKE_SOCK, _MAKE_SYM = 1 << 7, 1 << 8, 1 << 9, 1 << 12
_REFER, _TRUNCATE, _IOCTL_DEV, _RESOLVE_UNIX = (1 << bit for bit in range(13, 17))
_OF_A_FILE = _EXECUTE | _WRITE_FILE | _READ_FILE | _TRUNCATE | _IOCTL_DEV | _RESOLVE_UNIX
_LAST_RIGHT_BY_ABI = {2: _REFER, 3: _TRUNCATE, 5: _IOCTL_DEV, 9: _RESOLVE_UNIX}
_SCOPES_ABI, _ABSTRACT_SOCKETS_AND_SIGNALS = 6, 0b11

LIST = _READ_DIR
READ = _EXECUTE | _READ_FILE | _READ_DIR
OVERWRITE = _WRITE_FILE | _TRUNCATE
_CHANGE = READ | OVERWRITE | _REMOVE_DIR | _REMOVE_FILE | _MAKE_DIR | _MAKE_REG
WRITE = _CHANGE | _REFER | _IOCTL_DEV | _RESOLVE_UNIX
PRIVATE = _CHANGE | _MAKE_SOCK | _MAKE_SYM
"""Without the right to move things out, so that a link cannot get into a folder that may be written."""

GAPS = {
    3: "empty other files",
    6: "send signals to other processes",
    9: "reach local sockets, if it runs Wine or has a device",
}
"""What a confined process can still do, by the first version that forbids it."""


def abi() -> int:
    """Return the kernel's version of Landlock. Raises OSError if it has none, or has it switched off."""
    return call("syscall", _CREATE_RULESET, None, 0, _ASK_VERSION)


def restrict(rules: Iterable[tuple[Path, int]]) -> None:
    """Leave this thread only these rights, each for all that is beneath its path. Absent paths are skipped."""
    version = abi()
    handled = max(right for since, right in _LAST_RIGHT_BY_ABI.items() if since <= version) * 2 - 1
    attributes = struct.pack("QQQ", handled, 0, _ABSTRACT_SOCKETS_AND_SIGNALS if version >= _SCOPES_ABI else 0)
    ruleset = call("syscall", _CREATE_RULESET, attributes, len(attributes), 0)
    try:
        for path, rights in rules:
            _allow(ruleset, path, rights & handled)
        call("syscall", _RESTRICT_SELF, ruleset, 0)
    finally:
        os.close(ruleset)


def _allow(ruleset: int, path: Path, rights: int) -> None:
    try:
        descriptor = os.open(path, os.O_PATH)
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return
    try:
        if not stat.S_ISDIR(os.fstat(descriptor).st_mode):
            rights &= _OF_A_FILE
        call("syscall", _ADD_RULE, ruleset, _RULE_PATH_BENEATH, struct.pack("=Qi", rights, descriptor), 0)
    finally:
        os.close(descriptor)
