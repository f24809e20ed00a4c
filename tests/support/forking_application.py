"""An application that forks while a fetch is stuck, as a pre-forking server may. It fails by its exit status."""

import json
import os
import signal
import sys
import threading

import epcache_client
from epcache_client.sessions.artifact_loader import ArtifactLoader


def main(scenario, model, silent_url, arguments):
    signal.alarm(300)
    if scenario == "ignoring_children":
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    stuck = arguments | {"server": silent_url}
    if scenario == "waiting":
        stuck |= {"strict": True, "timeout": None}
        threading.Thread(target=epcache_client.session, args=[model], kwargs=stuck, daemon=True).start()
    else:
        kept = epcache_client.session(model, wait=False, **stuck)
        assert (kept.epcache.problem.code, threading.active_count()) == ("not_waited_for", 1)
    print("started", flush=True)
    sys.stdin.readline()  # the helper has connected

    if not os.fork():
        signal.alarm(240)
        if scenario != "waiting":  # QNN's emulator runs nothing in the child of a process that has a session of it
            ArtifactLoader._self_test = lambda *_: []
        print(epcache_client.session(model, strict=True, **arguments).epcache.origin, flush=True)
        os._exit(0)
    reaped = []
    try:
        while True:
            reaped.append(os.wait()[1])
    except ChildProcessError:
        assert reaped == ([] if scenario == "ignoring_children" else [0])
    assert not {"httpx", "pydantic"} & sys.modules.keys()


if __name__ == "__main__":
    main(*sys.argv[1:4], json.loads(sys.argv[4]))
