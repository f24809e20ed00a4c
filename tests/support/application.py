"""An application that uses the client, in a process of its own: a line of arguments in, a line of facts out."""

import contextlib
import functools
import gc
import json
import logging
import os
import subprocess
import sys
import uuid
import weakref

import numpy as np


class Application:
    """On Intel's AVX2, as far as OpenVINO's plugin can tell, unless `launcher` is given."""

    def __init__(self, launcher=None, python=sys.executable, **variables):
        from . import stock

        launcher = stock.on_intel() if launcher is None else launcher
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        # Freed memory is overwritten, so that a call that makes a plugin read it crashes every time.
        environment = os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2", "MALLOC_PERTURB_": "165"} | variables
        self._mark = environment["TEST_APPLICATION"] = uuid.uuid4().hex
        self.process = subprocess.Popen([*launcher, python, "-P", __file__], env=environment, **pipes)

    def helpers(self):
        """The helper processes that this application started, and that still run."""
        import psutil

        from .servers import processes_named

        found = []
        for each in processes_named("python"):
            with contextlib.suppress(psutil.Error):
                is_helper = "epcache_client's helper" in " ".join(each.cmdline())
                if is_helper and each.environ().get("TEST_APPLICATION") == self._mark:
                    found.append(each)
        return found

    def ask(self, model, feed, **arguments):
        self.process.stdin.write(json.dumps([str(model), feed["x"].tolist(), arguments], default=str) + "\n")
        self.process.stdin.flush()

    def facts(self):
        lines = (line for line in self.process.stdout if line.startswith("FACTS "))
        facts = json.loads(next(lines, "FACTS null").removeprefix("FACTS "))
        assert not (facts and facts.pop("outlives_its_user", False)), facts
        values = map(np.array, facts.get("values", [])) if facts else []
        return facts and facts | {"values": [a.astype(np.float32) if a.dtype.kind == "f" else a for a in values]}

    def session(self, model, feed, **arguments):
        self.ask(model, feed, **arguments)
        return self.facts()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.communicate()


def add_entries(entries, options):
    """A list of values gives one to each call, until it is used up."""
    for key, value in entries.items():
        if value:
            options.add_session_config_entry(key, value.pop(0) if isinstance(value, list) else value)


def main():
    import epcache_client

    def use(model, x, arguments):
        owner = []
        if arguments.pop("owned", False):
            arguments = arguments | {"configure": lambda _: owner}  # as a method of the session's owner does
        owner.append(session := epcache_client.session(model, **arguments))
        facts = session.epcache._asdict() | {"problem": session.epcache.problem and session.epcache.problem.code}
        facts |= {"provider": session.get_providers()[0], "opened": list(opened)}
        facts["detail"] = session.epcache.problem and session.epcache.problem.detail
        dtype = np.int64 if session.get_inputs()[0].type == "tensor(int64)" else np.float32
        facts["values"] = [each.tolist() for each in session.run(None, {"x": np.array(x, dtype)})]
        return facts, weakref.ref(session)

    def find_folder(model, arguments):
        folder = epcache_client.bundle(model, **arguments)
        problem = folder.epcache.problem
        return folder.epcache._asdict() | {"problem": problem and problem.code, "path": str(folder)}

    # A session left to the collector keeps its memory, and hangs a forked child that collects it.
    gc.disable()
    records, opened = [], []
    handler = logging.Handler()
    handler.emit = lambda record: records.append(record.getMessage())
    logging.getLogger("epcache_client").addHandler(handler)
    sys.addaudithook(lambda event, arguments: event in ("open", "socket.connect") and opened.append(str(arguments)))
    for line in sys.stdin:
        model, x, arguments = json.loads(line)
        records.clear()
        opened.clear()
        exec(arguments.pop("first", ""), {"os": os, "sys": sys})
        if arguments.pop("crash", False):
            import onnxruntime

            onnxruntime.InferenceSession = lambda *_, **__: os._exit(1)
        if entries := arguments.pop("entries", None):
            arguments["configure"] = functools.partial(add_entries, entries)
        try:
            if arguments.pop("is_bundle", False):
                facts = find_folder(model, arguments)
            else:
                facts, dropped = use(model, x, arguments)
                facts["outlives_its_user"] = dropped() is not None
        except epcache_client.Problem as problem:
            facts = {"raised": problem.code, "detail": problem.detail}
        except (TypeError, KeyboardInterrupt) as error:
            facts = {"raised": type(error).__name__, "detail": str(error)}
        imported = sorted({"httpx", "pydantic"} & sys.modules.keys())
        print("\nFACTS", json.dumps(facts | {"log": records, "imported": imported}), flush=True)


if __name__ == "__main__":
    main()
