"""An application that forks while the client's thread is at a given point, as a pre-forking server may."""

import json
import os
import signal
import sys
import threading
import time

import epcache_client
from epcache_client import background


def main(event, word, model, arguments):
    arguments, there, parent = json.loads(arguments), threading.Event(), os.getpid()
    late_imports = []

    def watch(name, details):
        if threading.current_thread().name != "epcache" or os.getpid() != parent:
            return
        if name == "import" and any(errand.asking.is_set() for errand in background._unfinished):
            late_imports.append(details[0])
        if name == event and word in str(details[0]) and not there.is_set():
            there.set()
            opened.wait()
            time.sleep(0.5)

    opened = threading.Event()
    sys.addaudithook(watch)
    epcache_client.session(model, wait=False, **arguments)
    assert there.wait(120)
    opened.set()
    if not (child := os.fork()):
        signal.alarm(90)
        epcache_client.session(model, strict=True, **arguments)
        os._exit(0)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    print("\nFACTS", json.dumps({"status": status, "late_imports": late_imports}))


if __name__ == "__main__":
    main(*sys.argv[1:])
