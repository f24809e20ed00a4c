"""An application that forks when the client's thread first calls a given function, as a pre-forking server may."""

import gc
import json
import logging
import os
import signal
import sys
import threading
import time

import epcache_client
from epcache_client import forks

LOCKING_MODULES = ("importlib", "_frozen_importlib", "logging", "pydantic", "socket", "sqlite3")
there, unguarded = threading.Event(), set()


def fetch_until(function, stop, model, arguments):
    """Starts a fetch whose thread calls `stop` on entering `function`. `stop` sets `there`."""

    def on_call(frame, event, _):
        if event == "call":
            name = f"{frame.f_globals.get('__name__')}.{frame.f_code.co_name}"
            if name.startswith(LOCKING_MODULES) and threading.get_ident() not in forks._working:
                unguarded.add(name)
            if name == function and not there.is_set():
                stop()

    threading.setprofile(on_call)
    epcache_client.session(model, wait=False, **arguments)
    assert there.wait(240)
    threading.setprofile(None)


def status_of_a_child(work):
    signal.alarm(300)
    if not (child := os.fork()):
        signal.alarm(240)
        work()
        os._exit(0)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def at_work(function, model, arguments):
    # It stands for the libraries' own locks, which are held too briefly to be met on purpose.
    needed, forking = threading.Lock(), threading.Event()

    def stop():
        with needed:
            there.set()
            forking.wait()
            time.sleep(0.3)

    def work():
        assert not needed.locked(), f"forked inside {function}"
        epcache_client.session(model, strict=True, **arguments)

    fetch_until(function, stop, model, arguments)
    forking.set()
    return {"status": status_of_a_child(work), "unguarded": sorted(unguarded.copy())}


def stalled(function, model, arguments):
    def stop():
        there.set()
        threading.Event().wait()

    forks._FORK_SECONDS = None
    fetch_until(function, stop, model, arguments)
    return {"status": status_of_a_child(lambda: None)}


if __name__ == "__main__":
    gc.disable()  # or a finalizer could run at any point, and count as unguarded
    logging.basicConfig(level=logging.DEBUG, filename=os.devnull)
    facts = globals()[sys.argv[1]](*sys.argv[2:-1], json.loads(sys.argv[-1]))
    print("\nFACTS", json.dumps(facts), flush=True)
    os._exit(0)
