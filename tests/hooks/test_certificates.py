"""Every request of a hook goes through one client, which trusts the CAs that epcache's own client does."""

import contextlib
import ssl

import pytest

from epcache.hooks.remote import RemoteClient
from epcache_base.problems import Problem
from support.tls import relaying, with_tls


def test_a_hook_trusts_the_systems_certificates(server, tmp_path, monkeypatch):
    def status(url):
        with contextlib.closing(RemoteClient(url)) as remote:
            return remote.call("GET", f"{url}/healthz").status_code

    for name in ("SSL_CERT_FILE", "SSL_CERT_DIR"):
        monkeypatch.delenv(name, raising=False)
    with relaying(server.url, with_tls(tmp_path)) as port:
        url = f"https://127.0.0.1:{port}"
        with pytest.raises(Problem, match="Add its CA to the system's store"):
            status(url)
        # This stands for the system's store, which a test must not change.
        monkeypatch.setattr("truststore._openssl._CA_FILE_CANDIDATES", [str(tmp_path / "ca.pem")])
        monkeypatch.setattr(ssl, "get_default_verify_paths", lambda: ssl.DefaultVerifyPaths(*[None] * 6))
        assert status(url) == 200
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "absent.pem"))
        with pytest.raises(Problem, match="SSL_CERT_FILE cannot be used"):
            status(url)
