"""What an agent's child may reach: the listed variables and, on Linux, only its task's files and the devices."""

import os
import site
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, NamedTuple

from pydantic import AfterValidator, Json

from epcache_base.addresses import is_loopback_url
from epcache_base.problems import Problem
from epcache_base.sandbox import devices
from epcache_base.sandbox.policy import Access, Mode, Policy, new_policy, require_absolute
from epcache_client.protocol.spec import StrictModel, validated
from epcache_client.vendors import VENDORS

_INHERITED = (
    *("PATH", "LD_LIBRARY_PATH", "LANG", "LC_ALL", "LC_CTYPE", "QEMU_CPU", "QEMU_LD_PREFIX"),
    *("PYTHONHOME", "PYTHONPATH", "PYTHONNOUSERSITE", "PYTHONUTF8"),
    *("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE", *devices.VARIABLES),
    *(name for vendor in VENDORS.values() for name in vendor.variables),
)
_INHERITED_ON_WINDOWS = (
    *("SYSTEMDRIVE", "SYSTEMROOT", "WINDIR", "PROGRAMDATA", "PROGRAMFILES", "PROGRAMW6432", "COMMONPROGRAMFILES"),
    *("USERPROFILE", "APPDATA", "LOCALAPPDATA", "COMSPEC", "PATHEXT", "OS"),
    *("NUMBER_OF_PROCESSORS", "PROCESSOR_ARCHITECTURE", "PROCESSOR_ARCHITEW6432", "PROCESSOR_IDENTIFIER"),
)


class _Variables(StrictModel):
    """They mean what the server's settings of the same names do."""

    EPCACHE_SANDBOX: Mode = "auto"
    EPCACHE_SANDBOX_PATHS: Json[dict[Annotated[Path, AfterValidator(require_absolute)], Access]] = {}
    EPCACHE_PASS_ENVIRONMENT: Json[list[str]] = []


class Confinement(NamedTuple):
    variables: Sequence[str]
    policy: Policy | None
    """What every child may reach; None if the sandbox is off."""
    is_required: bool

    def environment(self, folder: Path) -> dict[str, str]:
        """Return the environment of a child whose temporary files go to `folder`."""
        own = dict.fromkeys(("HOME", "TMPDIR", "TEMP", "TMP"), str(folder))
        # NumPy's threads are never used here.
        own |= {"PYTHONUSERBASE": site.getuserbase(), "OPENBLAS_NUM_THREADS": "1"}
        return own | {name: os.environ[name] for name in self.variables if name in os.environ}

    def policy_for(self, read: Iterable[Path], write: Iterable[Path]) -> Policy | None:
        """Return the policy of a child that also gets these folders; None if the sandbox is off."""
        if self.policy is None:
            return None
        policy = self.policy.copy()
        policy["read"] = [*policy["read"], *map(str, read)]
        policy["write"] = [*policy["write"], *map(str, write)]
        return policy


def read_confinement(server: str, providers: Mapping[str, str], work_dir: Path) -> Confinement:
    """Return the confinement that the environment asks for. Raises `Problem`."""
    given = validated(_Variables, {name: os.environ[name] for name in _Variables.model_fields if os.environ.get(name)})
    mode, passed, is_windows = given.EPCACHE_SANDBOX, given.EPCACHE_PASS_ENVIRONMENT, sys.platform == "win32"
    variables = [*_INHERITED, *(_INHERITED_ON_WINDOWS if is_windows else ()), *passed]
    if mode == "off":
        return Confinement(variables, None, is_required=False)
    try:
        policy = new_policy(given.EPCACHE_SANDBOX_PATHS, passed, providers.values(), [work_dir])
    except ValueError as error:
        raise Problem("invalid_settings", f"EPCACHE_SANDBOX_PATHS {error}.") from None
    policy["devices"] += devices.KINDS
    return Confinement(variables, policy, is_required=mode == "required" or not (is_windows or is_loopback_url(server)))
