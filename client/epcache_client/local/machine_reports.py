"""This machine's random id, and what a report may say of it. docs/guides/releases.md lists every field."""

import contextlib
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from epcache_base.files import partial_name
from epcache_base.plugins import lasting_details
from epcache_client.local.locks import locked

REPEAT_SECONDS = 6 * 3600
"""A report that has not changed is sent again after so long, so that it does not expire."""
ARTIFACT_FAILURES = ("load_failed", "output_mismatch")
_ID_FILE = ".machine-id"
_LOCK_SECONDS = 1
_PATH_NAME = "(?i)(path|dir|folder|_file)$"
_PATH = r"""\\|(^|[\s"'=:,;])(~|\.*)/"""


def machine_id(folder: Path, locks: Path) -> str | None:
    """Return the id in `folder`, which is made if need be. None if reports are off, or it cannot be kept."""
    if os.environ.get("EPCACHE_REPORTS", "").strip().lower() not in ("", "on", "1", "true", "yes"):
        return None
    if known := _read_id(folder):
        return known
    with contextlib.suppress(OSError):
        locks.mkdir(parents=True, exist_ok=True)
        if not os.access(folder, os.W_OK):  # or each start would pay for the lock's import
            return None
        with locked(locks / _ID_FILE, _LOCK_SECONDS):
            if not _read_id(folder):
                (partial := partial_name(folder)).write_text(os.urandom(16).hex())
                partial.replace(folder / _ID_FILE)
    return _read_id(folder)


def anonymous(machine: Mapping[str, Any] | None, options: Mapping[str, Any]) -> dict[str, Any]:
    """Return a report's `machine` and `options`, without any path, or anything that identifies one device."""
    asked = {name: value for name, value in options.items() if value is not None}
    if "options" in asked:
        asked["options"] = _without_paths(asked["options"])
    if not machine:
        return {"options": asked}
    devices = [each | {"details": _without_paths(lasting_details(each["details"]))} for each in machine["devices"]]
    return {"machine": {**machine, "devices": devices}, "options": asked}


def _without_paths(values: Mapping[str, str]) -> dict[str, str]:
    return {
        name: value for name, value in values.items() if not (re.search(_PATH_NAME, name) or re.search(_PATH, value))
    }


def _read_id(folder: Path) -> str | None:
    with contextlib.suppress(OSError, ValueError):
        if re.fullmatch("[0-9a-f]{32}", text := (folder / _ID_FILE).read_text()):
            return text
    return None
