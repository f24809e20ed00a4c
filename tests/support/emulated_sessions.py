"""Sessions that live in an emulated process, for an application that is too slow to emulate whole.

OpenVINO's plugin needs an Intel CPU, and importing PyTorch under qemu takes minutes.
"""

import functools
import socket
import subprocess
import sys
from multiprocessing.connection import Connection
from pathlib import Path
from types import SimpleNamespace

import onnxruntime as ort

import epcache_client
from epcache_base.plugins import _TINY_MODEL
from epcache_client.sessions.runtime import CPU


class Emulator:
    def __init__(self, launcher):
        ours, theirs = socket.socketpair()
        with theirs:
            subprocess.Popen([*launcher, "-P", __file__, str(theirs.fileno())], pass_fds=[theirs.fileno()])
        self._connection = Connection(ours.detach())

    def open_model(self, model):
        path = str(Path(model).resolve())
        methods = ("run", "get_inputs", "get_outputs", "get_providers", "get_provider_options")
        calls = {method: functools.partial(self._call, path, method) for method in methods}
        # optimum makes an I/O binding for every session, and uses it only on CUDA.
        unused = ort.InferenceSession(_TINY_MODEL, providers=[CPU])
        return SimpleNamespace(**calls, _model_path=path, _sess=unused._sess)

    def _call(self, path, method, *arguments):
        self._connection.send((path, method, arguments))
        return self._connection.recv()


def serve(connection):
    session_of = functools.cache(epcache_client.open_model)
    while True:
        try:
            path, method, arguments = connection.recv()
        except EOFError:
            return
        result = getattr(session_of(path), method)(*arguments)
        if method in ("get_inputs", "get_outputs"):
            result = [SimpleNamespace(name=each.name, shape=each.shape, type=each.type) for each in result]
        connection.send(result)


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])))
