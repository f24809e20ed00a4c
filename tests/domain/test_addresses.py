"""An address with no scheme means HTTPS, except on loopback. Nothing here is contacted."""

import contextlib

import pytest

from epcache.config.settings import Settings
from epcache_base.addresses import with_scheme
from epcache_base.problems import Problem
from epcache_client.http.connection import Connection
from epcache_client.terminal import silent

LOCAL = ["localhost", "LOCALHOST:8000/epcache", "127.0.0.1:8000", "127.1.2.3", "[::1]:8000", "me:word@localhost:1"]
REMOTE = [
    *("epcache.example", "epcache:8000", "192.0.2.1:8000", "[2001:db8::1]", "epcache.example/to/http://localhost"),
    *("localhost.example", "127.0.0.1.example", "localhost@epcache.example", "localhost:1@epcache.example"),
]


@pytest.mark.parametrize("address", LOCAL + REMOTE)
def test_the_scheme_that_is_meant(address):
    assert with_scheme(address) == f"{'http' if address in LOCAL else 'https'}://{address}"
    assert with_scheme(f"http://{address}") == f"http://{address}"


def test_the_client_and_the_settings_go_by_it():
    with contextlib.closing(Connection("epcache.example:8000", "token", 0, silent)) as connection:
        assert connection._http.base_url == "https://epcache.example:8000"
    registry = {"kind": "oci", "url": "registry.example", "origins": ["*.cdn.example"], "rules": [{"match": "a"}]}
    hooks = {"in": registry | {"secret": "s"}, "out": {"kind": "callback", "url": "localhost:1/done", "secret": "s"}}
    settings = Settings(hooks=hooks, public_url="epcache.example/", public_store_endpoint="s3.example")
    assert [each.url for each in settings.hooks.values()] == ["https://registry.example", "http://localhost:1/done"]
    assert settings.hooks["in"].origins == ["https://*.cdn.example"]
    assert (settings.public_url, settings.public_store_endpoint) == ("https://epcache.example", "https://s3.example")


@pytest.mark.parametrize("address", ["https:/epcache.example", "ftp://epcache.example", "[::1", "/epcache", ":8000"])
def test_a_mistake_is_refused(address):
    with pytest.raises(Problem, match="address"):
        Connection(address, "", 0, silent)
    with pytest.raises(ValueError, match="public_url"):
        Settings(public_url=address)
