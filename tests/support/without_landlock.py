"""`python without_landlock.py COMMAND...` runs a command as on a kernel that has no Landlock."""

import ctypes
import errno
import os
import struct
import sys

LAUNCHER = [sys.executable, "-P", __file__]

if __name__ == "__main__":
    # A seccomp filter: load the call's number, fail landlock_create_ruleset, and allow the rest.
    program = [(0x20, 0, 0, 0), (0x15, 0, 1, 444), (0x06, 0, 0, 0x50000 | errno.ENOSYS), (0x06, 0, 0, 0x7FFF0000)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in program))
    prctl = ctypes.CDLL(None).prctl
    assert prctl(38, 1, 0, 0, 0) == prctl(22, 2, struct.pack("HP", len(program), ctypes.addressof(code)), 0, 0) == 0
    os.execvp(sys.argv[1], sys.argv[1:])
