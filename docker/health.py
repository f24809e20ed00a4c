#!/usr/bin/env python3
"""Exits with 0 if the container's epcache is well, whichever command and settings it was started with."""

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
    """The process's folder in /proc, and its arguments. It is `pid`, or the child of an init or a shell there."""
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
    """Asked of the kernel, since a flag, a variable or a file may have set it."""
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
    with contextlib.closing(http.client.HTTPConnection(*listening_address(process), timeout=10)) as connection:
        connection.request("GET", "/healthz")
        if (status := connection.getresponse().status) != 200:
            sys.exit(f"/healthz answers {status}")


def check_worker(arguments: list[str], *, live: bool) -> None:
    """A worker has no port. It is well while it renews its lease."""
    from sqlalchemy import NullPool, create_engine, exc, extract, func, select

    from epcache.config.settings import load_settings
    from epcache.store.database import postgres_url
    from epcache.store.schema import workers

    parser = argparse.ArgumentParser()
    parser.add_argument("--config", type=Path, default=os.environ.get("EPCACHE_CONFIG") or None)
    if not (url := load_settings(parser.parse_known_args(arguments)[0].config).database_url):
        sys.exit("the worker has no database_url")
    mine = select(workers.c.id).filter_by(host=socket.gethostname())
    try:
        with create_engine(postgres_url(url.get_secret_value()), poolclass=NullPool).connect() as connection:
            if not connection.scalar(mine.where(workers.c.expires_at > extract("epoch", func.now()))):
                sys.exit("the worker has no lease")
    except exc.DBAPIError:
        if not live:
            sys.exit("the database cannot be read")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pid", default="1", help="The container's first process. Default: 1.")
    parser.add_argument("--live", action="store_true", help="Pass while the database is down: no restart mends that.")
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
