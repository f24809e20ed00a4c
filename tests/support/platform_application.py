"""Runs on another platform with only the slim client: a call of one of these functions in, its value out."""

import contextlib
import ctypes
import functools
import importlib.util
import io
import json
import os
import ssl
import sys
import threading
import traceback
from pathlib import Path

import epcache_client

held = contextlib.ExitStack()


def importable(*names):
    return [name for name in names if importlib.util.find_spec(name)]


def command(*arguments, **variables):
    """The exit status of `epcache-client`, and what it printed into a pipe of Windows' code page."""
    from epcache_client.cli.main import main

    sys.argv[1:], status = arguments, 0
    output = io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True)
    os.environ.update(variables)
    try:
        with contextlib.redirect_stdout(output):
            main()
    except SystemExit as end:
        status = end.code
    finally:
        for name in variables:
            del os.environ[name]
    printed = output.buffer.getvalue().decode("cp1252")
    return status, json.loads(printed) if "--json" in arguments else printed


def run_command(*arguments):
    """Replies, and then is that command until it is killed."""
    from epcache_client.cli.main import main

    sys.argv[1:] = arguments
    reply(value=None)
    main()


@functools.cache
def machine():
    return epcache_client.this_machine().model_dump()


def session(model, x, **arguments):
    import numpy as np

    opened = epcache_client.session(model, **arguments)
    values = opened.run(None, {"x": np.array(x, np.float32)})
    threads = [each.name for each in threading.enumerate()]
    return {"origin": opened.epcache.origin, "values": [each.tolist() for each in values], "threads": threads}


def cached(folder, content, max_bytes):
    """Puts a file into a local cache, and returns its entry."""
    import hashlib

    from epcache_client.local.cache import LocalCache

    files = {"w.bin": (hashlib.sha256(content.encode()).hexdigest(), len(content))}
    return LocalCache(Path(folder), max_bytes).add(files, lambda own: (own / "w.bin").write_text(content))


def is_whole(folder, entry):
    from epcache_client.local.cache import LocalCache

    return LocalCache(Path(folder), 1 << 20).is_whole(entry)


def rewrite_in_secret(path):
    """Changes a file's bytes, and sets back every time that a program can."""
    before, content = Path(path).stat(), Path(path).read_bytes()
    with Path(path).open("r+b") as file:
        file.write(content[::-1])
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def stamp(path):
    from epcache_client.local.stamps import stamp_of

    return stamp_of(path)


def lock(path, seconds=0):
    """Whether it was taken. It is held until `release`."""
    from epcache_client.local.locks import locked

    with contextlib.suppress(TimeoutError):
        held.enter_context(locked(Path(path), seconds))
        return True
    return False


def begin_saving(folder):
    """Holds a scratch folder with an open file in it, as a command does while it saves."""
    from epcache_client.local.scratch_files import scratch_folder

    held.enter_context((held.enter_context(scratch_folder(Path(folder))) / "file").open("wb"))


def hold_open(path):
    held.enter_context(Path(path).open("rb"))  # noqa: SIM115


def release():
    held.close()


def save(names, folder, server):
    """Saves a version whose server gives its files these names. Returns the problem's code."""
    with epcache_client.Client(server) as client:
        version = client.model("platforms/one:1")
        version.files = [version.files[0].model_copy(update={"name": name}) for name in names]
        try:
            client.save(version, folder)
        except epcache_client.Problem as problem:
            return problem.code
    return None


def withdraw(root, name):
    """Clears a sidecar's folder, as a disproof does. Returns whether the model is still in place."""
    from epcache_client.sidecar.folders import PlainFolder

    folder = PlainFolder(Path(root), name)
    folder.clear()
    return bool(folder.current())


def trust(certificate):
    """Adds a CA to the user's trusted roots of the Wine prefix."""
    crypt32, encoded = ctypes.WinDLL("crypt32"), ssl.PEM_cert_to_DER_cert(Path(certificate).read_text())
    crypt32.CertOpenSystemStoreW.restype = ctypes.c_void_p
    store = ctypes.c_void_p(crypt32.CertOpenSystemStoreW(None, "ROOT"))
    assert crypt32.CertAddEncodedCertificateToStore(store, 1, encoded, len(encoded), 4, None)
    crypt32.CertCloseStore(store, 0)


def reply(**fields):
    print("\nREPLY", json.dumps(fields), flush=True)


if __name__ == "__main__":
    for line in sys.stdin:
        function, arguments, keywords = json.loads(line)
        try:
            reply(value=globals()[function](*arguments, **keywords))
        except Exception:
            reply(error=traceback.format_exc())
