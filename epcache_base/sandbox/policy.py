"""What a confined process may reach, and the part of that which follows from an operator's settings."""

import itertools
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Literal, TypedDict

from epcache_base.sandbox import devices

Access = Literal["read", "write"]
Mode = Literal["auto", "required", "off"]
"""With `auto`, the sandbox is required wherever models come from other machines."""

_VENDORS_SOFTWARE = "/opt"
_CREDENTIAL_PATHS = ("~/.aws", "~/.azure", "~/.config/gcloud", "~/.netrc", "~/.ssh")
_CREDENTIAL_VARIABLES = (
    *("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "AWS_WEB_IDENTITY_TOKEN_FILE"),
    *("AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE", "AZURE_FEDERATED_TOKEN_FILE", "PGPASSFILE"),
    *("GOOGLE_APPLICATION_CREDENTIALS", "GOOGLE_SERVICE_ACCOUNT", "GOOGLE_SERVICE_ACCOUNT_PATH"),
)


class Policy(TypedDict):
    read: list[str]
    write: list[str]
    """The process can make only plain files and folders there, so its parent can follow its paths."""
    private: list[str]
    """Folders that the parent never reads, where the process can make links and local sockets too, as Wine does."""
    secret: list[str]
    """What stays unreadable even if it lies in a folder that may be read."""
    devices: list[str]
    """The kinds of device that it may use."""


def require_absolute(path: Path) -> Path:
    """Return a path that an operator grants. Raises ValueError if it is relative, since a child starts elsewhere."""
    if not path.is_absolute():
        raise ValueError("give an absolute path")
    return path


def new_policy(
    granted: Mapping[Path, Access], variables: Iterable[str], providers: Iterable[str], secrets: Iterable[Path | None]
) -> Policy:
    """Return a policy with only what an operator has named.

    The process may read the paths in its `variables`, and the folder of each library in `providers`. The user's usual
    credentials are `secrets` too. Raises ValueError if `granted` lets the process write where a secret is.
    """
    values = (os.environ.get(name, "") for name in (*devices.VARIABLES, *variables))
    named = [path for value in values if "://" not in value for path in re.split("[:;]", value)]
    named += [folder for library in providers for folder in (_VENDORS_SOFTWARE, str(Path(library).parent))]
    hidden = [*secrets, *map(os.path.expanduser, _CREDENTIAL_PATHS), *map(os.environ.get, _CREDENTIAL_VARIABLES)]
    secret = [str(Path(each).absolute()) for each in hidden if each]
    writable = [str(path) for path, access in granted.items() if access == "write"]
    for path, each in itertools.product(writable, secret):
        if Path(each).resolve().is_relative_to(Path(path).resolve()):
            raise ValueError(f"lets models' processes write {path!r}, which holds {each!r}. Name a narrower folder")
    read = [*filter(os.path.isabs, named), *map(str, granted)]
    return {"read": read, "write": writable, "private": [], "secret": secret, "devices": []}
