import contextlib
import json

import pytest

from support import registries
from support.fleets import bearer
from support.infrastructure import Site
from support.servers import epcache


class Store:
    """A server with a token of each scope. Its `http` is an administrator's."""

    def __init__(self, site, receiver):
        hook = {"kind": "callback", "url": f"{receiver.url}/told", "secret": registries.SECRET}
        self.settings = {"hooks": {"told": hook | {"events": ["device.failed", "rollout.halted"]}}}
        self.settings["waits"] = {"app.lifecycle._SWEEP_SECONDS": 0.3}
        receiver.routes["/told"] = b""
        self.site, self.receiver = site, receiver
        self.admin, self.device, self.read = (self.token(scope) for scope in ("admin", "device", "read"))
        self.start()

    def start(self, port=0):
        self.server = self.site.server(port=port, jobs=2, **self.settings)
        self.url, self.http = self.server.url, self.server.http
        self.http.headers.update(bearer(self.admin))

    def token(self, scope, *flags):
        return self.site.json("token", "create", "--scope", scope, *flags)["token"]

    def events(self, name):
        told = (json.loads(each.body) for each in self.receiver.asked("/told"))
        return [each for each in told if each["version"].startswith(f"{name}:")]

    def run(self, *arguments, **keywords):
        return epcache(*arguments, "--server", self.url, token=self.admin, **keywords)


@contextlib.contextmanager
def running(*place):
    with contextlib.closing(registries.Mock()) as receiver, Site(*place) as site:
        yield Store(site, receiver)


@pytest.fixture(scope="module")
def on_sqlite(tmp_path_factory):
    with running(tmp_path_factory.mktemp("sqlite")) as store:
        yield store


@pytest.fixture(scope="module")
def on_postgres(tmp_path_factory, postgres, s3):
    with running(tmp_path_factory.mktemp("postgres"), postgres, s3) as store:
        yield store


@pytest.fixture
def on_its_own(tmp_path):
    with running(tmp_path) as store:
        yield store


@pytest.fixture(params=["on_sqlite", "on_postgres"])
def store(request, s3):
    """It names `s3` so as to run where that is."""
    return request.getfixturevalue(request.param)
