"""What Landlock does not cover: root's capabilities, and sockets of every kind."""

import ctypes
import errno
import os
import platform
import socket
import struct
from typing import Any

_PR_SET_SECCOMP, _PR_SET_NO_NEW_PRIVS, _SECCOMP_MODE_FILTER = 22, 38, 2
_CAPABILITY_VERSION_3, _CAP_DAC_OVERRIDE = 0x20080522, 1 << 1

ARCHITECTURES = {"x86_64": (0xC000003E, 41), "aarch64": (0xC00000B7, 198)}
"""What the kernel calls each in a filter, and its number for socket(2)."""
_IO_URING_SETUP, _FIRST_X32_CALL = 425, 0x40000000
_LOAD, _IF_EQUAL, _IF_AT_LEAST, _RETURN = 0x20, 0x15, 0x35, 0x06
_NUMBER, _ARCHITECTURE, _FIRST_ARGUMENT = 0, 4, 16
_ALLOW, _REFUSE = 0x7FFF0000, 0x00050000 | errno.EACCES


def call(function: str, *arguments: Any) -> int:
    """Call a function of the C library that returns -1 for an error. Raises OSError."""
    libc = ctypes.CDLL(None, use_errno=True)  # not at import, which must work on Windows too
    result: int = getattr(libc, function)(*(ctypes.c_long(a) if isinstance(a, int) else a for a in arguments))
    if result == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def give_up_privileges() -> None:
    """Drop root's capabilities, some of which open other processes in spite of Landlock, and never gain any again."""
    header = ctypes.create_string_buffer(struct.pack("Ii", _CAPABILITY_VERSION_3, 0))
    held = (ctypes.c_uint32 * 6)()
    call("capget", header, held)
    # Root may run from another user's folder. Landlock decides which files it gets.
    kept = held[0] & _CAP_DAC_OVERRIDE
    call("capset", header, (ctypes.c_uint32 * 6)(kept, kept))
    call("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)


def forbid_sockets(*, but_local: bool) -> None:
    """Have seccomp refuse new sockets. Landlock knows only TCP and UDP, and those only in recent kernels."""
    architecture, socket_call = ARCHITECTURES[platform.machine()]
    # An instruction is its kind, how many others it skips if true and if false, and its operand.
    program = [
        (_LOAD, 0, 0, _ARCHITECTURE),
        (_IF_EQUAL, 0, 7, architecture),
        (_LOAD, 0, 0, _NUMBER),
        (_IF_AT_LEAST, 5, 0, _FIRST_X32_CALL),
        (_IF_EQUAL, 4, 0, _IO_URING_SETUP),  # a ring can make sockets too
        (_IF_EQUAL, 0, 2, socket_call),
        (_LOAD, 0, 0, _FIRST_ARGUMENT),
        (_IF_EQUAL, 0 if but_local else 1, 1, socket.AF_UNIX),
        (_RETURN, 0, 0, _ALLOW),
        (_RETURN, 0, 0, _REFUSE),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in program))
    call("prctl", _PR_SET_SECCOMP, _SECCOMP_MODE_FILTER, struct.pack("HP", len(program), ctypes.addressof(code)), 0, 0)
