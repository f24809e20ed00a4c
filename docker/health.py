#!/usr/bin/env python3
"""Exits with 0 if the container's epcache is healthy, whichever command and settings it was started with."""

import argparse
import contextlib
import http.client
import ipaddress
import os
import socket
import struct
import sys
from pathlib import Path

_LISTEN = "0A"


def find_epcache(pid: str) -> tuple[Path, list[str]]:
    """Return epcache's folder in /proc, and its arguments. It is `pid`, or the child of an init or a shell there."""
    for process in (Path("/proc", each) for each in [pid, *_children(pid)]):
        words = os.fsdecode((process / "cmdline").read_bytes()).split("\0")
        if Path(words[0]).name.startswith("python") and Path(words[1]).name == "epcache":
            return process, words[2:]
    sys.exit("epcache is not running")


def _children(pid: str) -> list[str]:
    found = []
    for status in Path("/proc").glob("[0-9]*/status"):
        with contextlib.suppress(OSError):
            if f"\nPPid:\t{pid}\n".encode() in status.read_bytes():
                found.append(status.parent.name)
    return found


def listening_address(process: Path) -> tuple[str, int]:
    """Return the host and port to probe. The kernel is asked, since a flag, a variable or a file may have set them."""
    own = set()
    for descriptor in (process / "fd").iterdir():
        with contextlib.suppress(OSError):
            own.add(str(descriptor.readlink()))
    for table in (process / "net").glob("tcp*"):
        for row in map(str.split, table.read_text().splitlines()[1:]):
            if row[3] == _LISTEN and f"socket:[{row[9]}]" in own:
                host, port = row[1].split(":")
                words = struct.iter_unpack(">I", bytes.fromhex(host))
                address = ipaddress.ip_address(b"".join(struct.pack("=I", *word) for word in words))
                loopback = "127.0.0.1" if address.version == 4 else "::1"
                return loopback if address.is_unspecified else str(address), int(port, 16)
    sys.exit("epcache is not listening")


def check_http(process: Path) -> None:
    """Exit with an error unless /healthz answers 200."""
    with contextlib.closing(http.client.HTTPConnection(*listening_address(process), timeout=10)) as connection:
        connection.request("GET", "/healthz")
        status = connection.getresponse().status
        if status != 200:
            sys.exit(f"/healthz answers {status}")


def check_worker(arguments: list[str], *, live: bool) -> None:
    """Exit with an error unless a worker on this host has a lease. With `live`, a database outage passes."""
    from sqlalchemy import NullPool, create_engine, exc, extract, func, select

    from epcache.config.settings import load_settings
    from epcache.store.index.database import postgres_url
    from epcache.store.index.schema import workers

    parser = argparse.ArgumentParser()
    parser.add_argument("--config", type=Path, default=os.environ.get("EPCACHE_CONFIG") or None)
    url = load_settings(parser.parse_known_args(arguments)[0].config).database_url
    if not url:
        sys.exit("the worker has no database_url")
    on_this_host = select(workers.c.id).filter_by(host=socket.gethostname())
    try:
        with create_engine(postgres_url(url.get_secret_value()), poolclass=NullPool).connect() as connection:
            if not connection.scalar(on_this_host.where(workers.c.expires_at > extract("epoch", func.now()))):
                sys.exit("the worker has no lease")
    except exc.DBAPIError:
        if not live:
            sys.exit("the database cannot be read")


def main() -> None:
    """Run the check that suits the container's command."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pid", default="1", help="The container's first process. Default: 1.")
    parser.add_argument("--live", action="store_true", help="Pass while the database is down: no restart fixes that.")
    flags = parser.parse_args()
    try:
        process, arguments = find_epcache(flags.pid)
        if arguments[0] == "worker":
            check_worker(arguments, live=flags.live)
        elif arguments[0] in ("serve", "sidecar") and "--once" not in arguments:
            check_http(process)
    except (OSError, http.client.HTTPException) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
