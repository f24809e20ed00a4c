"""An application that forks while the client's thread is at a given point, as a pre-forking server may."""

import json
import os
import signal
import sys
import threading
import time

import epcache_client
from epcache_client import forks


def during(function, model, arguments):
    """Forks when the thread first calls `function`. The child then wants the artifact."""
    there, opened, needed, parent = threading.Event(), threading.Event(), threading.Lock(), os.getpid()
    unguarded_imports = []

    def in_the_fetch():
        return threading.current_thread().name == "epcache" and os.getpid() == parent

    def on_call(frame, event, _):
        name = f"{frame.f_globals.get('__name__')}.{frame.f_code.co_name}"
        if event == "call" and name == function and in_the_fetch() and not there.is_set():
            # It stands for the library's own locks, which are held too briefly to be met on purpose.
            with needed:
                there.set()
                opened.wait()
                time.sleep(0.3)
            sys.setprofile(None)

    def on_import(event, details):
        if event == "import" and in_the_fetch() and threading.get_ident() not in forks._working:
            unguarded_imports.append(details[0])

    threading.setprofile(on_call)
    sys.addaudithook(on_import)
    epcache_client.session(model, wait=False, **arguments)
    threading.setprofile(None)
    assert there.wait(240)
    opened.set()
    if not (child := os.fork()):
        signal.alarm(240)
        assert not needed.locked(), f"forked inside {function}"
        epcache_client.session(model, strict=True, **arguments)
        os._exit(0)
    return {"status": os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), "unguarded_imports": unguarded_imports}


def when_told(model, arguments):
    """Forks at the end of its input, with the thread's wait still going on."""
    forks._FORK_SECONDS = None
    epcache_client.session(model, wait=False, **arguments)
    sys.stdin.read()
    signal.alarm(60)
    if not (child := os.fork()):
        os._exit(0)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    return {"status": status, "fetching": "epcache" in [each.name for each in threading.enumerate()]}


if __name__ == "__main__":
    facts = globals()[sys.argv[1]](*sys.argv[2:-1], json.loads(sys.argv[-1]))
    print("\nFACTS", json.dumps(facts), flush=True)
    os._exit(0)
