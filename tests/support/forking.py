"""Runs `epcache` in a process that is forked after its imports, which are most of what a short command costs.

Such a process can also have shorter waits than the product, whose constants are replaced before it starts.
"""

import functools
import gc
import importlib
import json
import os
import select
import signal
import socket
import subprocess
import sys

_SHARED = ("alembic.command", "alembic.config", "httpcore", "psycopg", "epcache.store.blobs.object_store")
_SHARED += ("epcache.store.index.postgres", "sqlalchemy.dialects.postgresql", "sqlalchemy.dialects.sqlite")
# Apart, since a serving process must not have the libraries with which a command reads a model.
_IMPORTS = {
    "service": (*_SHARED, "epcache.cli.processes", "uvloop"),
    "command": (*_SHARED, "epcache.app.local_builds", "epcache.cli.builds"),
}
# A lease is still six heartbeats, and lapses only if its process stalls for five seconds.
FLEET_WAITS = {
    "store.index.locks.LEASE_SECONDS": 6,
    "store.index.locks._BEAT_SECONDS": 1,
    "queue.supervisor._LONG_PAUSE_SECONDS": 4,
    "queue.task_reports._RETRY_SECONDS": 0.5,
    "queue.worker._PRUNE_SECONDS": 1,
    "app.lifecycle._WATCH_SECONDS": 1,
    "app.lifecycle._SWEEP_SECONDS": 1,
}


class Forked:
    """As much of `subprocess.Popen` as the tests use."""

    def __init__(self, arguments, env, waits, stdout, stderr, cwd=None):
        self.args, self.returncode = list(map(str, arguments)), None
        request = json.dumps([self.args, env, waits, os.path.abspath(cwd or ".")]).encode()  # noqa: PTH100
        self._reports, theirs = os.pipe()
        kind = "service" if {"serve", "worker"} & {*self.args[1:2]} else "command"
        socket.send_fds(_parent(kind)[0], [request], [stdout.fileno(), stderr.fileno(), theirs])
        os.close(theirs)
        self.pid = int(os.read(self._reports, 16))

    def poll(self, seconds=0):
        if self.returncode is None:
            ended = select.poll()
            ended.register(self._reports)
            if ended.poll(None if seconds is None else seconds * 1000):
                self.returncode = int(os.read(self._reports, 16))
                os.close(self._reports)
        return self.returncode

    def wait(self, timeout=None):
        if self.poll(timeout) is None:
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


@functools.cache
def _parent(kind):
    """It ends when this process does, and closes the socket."""
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with theirs:
        return ours, subprocess.Popen([sys.executable, "-P", __file__, kind], stdin=theirs)


def _fork_for_each_request():
    """Returns only in a command's own process."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with socket.socket(fileno=os.dup(0)) as requests:
        while True:
            request, files, _, _ = socket.recv_fds(requests, 1 << 17, 3)
            if not request:
                os._exit(0)
            if not os.fork():
                break
            for each in files:
                os.close(each)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    if pid := os.fork():  # this one stays to report how the command ends
        os.write(files[2], b"%16d" % pid)
        os.write(files[2], b"%16d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        os._exit(0)
    files.append(os.open(os.devnull, os.O_RDONLY))
    for source, target in ((files[3], 0), (files[0], 1), (files[1], 2)):
        os.dup2(source, target)
    for each in files:
        os.close(each)
    sys.argv, environment, waits, folder = json.loads(request)
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(folder)
    for path, seconds in waits.items():
        _shorten(path, seconds)


def _shorten(path, seconds):
    """Also in the modules that have imported the constant."""
    place, _, name = path.rpartition(".")
    owner = importlib.import_module(f"epcache.{place}")
    usual = getattr(owner, name)
    others = [] if name.startswith("_") else [each for key, each in sys.modules.items() if key.startswith("epcache.")]
    for module in (owner, *others):
        if vars(module).get(name) == usual:
            setattr(module, name, seconds)


if __name__ == "__main__":
    gc.disable()
    import typer

    from epcache.cli import app as command

    for module in _IMPORTS[sys.argv[1]]:
        importlib.import_module(module)
    typer.main.get_command = functools.cache(typer.main.get_command)
    typer.main.get_command(command.app)
    if sys.argv[1] == "service":  # many servers never compile, and a build starts the launchers that it needs
        sys.modules["epcache.queue.worker"].start_default_launchers = lambda _: None
    gc.freeze()
    gc.enable()
    _fork_for_each_request()
    command.main()
