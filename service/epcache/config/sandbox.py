"""Whether the processes that read models are confined here, and what the settings let every one of them reach."""

import functools
import itertools
import os
import platform
from pathlib import Path

from ep_context.compile.sandbox import Policy, landlock, syscalls
from epcache.config.hooks import SecretRef, secrets_of
from epcache.config.settings import Settings
from epcache_client.problems import Problem

_VENDORS_SOFTWARE = "/opt"
_CREDENTIAL_FILES = (
    *("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "AWS_WEB_IDENTITY_TOKEN_FILE"),
    *("AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE", "AZURE_FEDERATED_TOKEN_FILE", "PGPASSFILE"),
    *("GOOGLE_APPLICATION_CREDENTIALS", "GOOGLE_SERVICE_ACCOUNT", "GOOGLE_SERVICE_ACCOUNT_PATH"),
)


def why_unconfined(settings: Settings) -> str | None:
    """Return why steps run without a sandbox; None if they have one. Raises `invalid_settings` if one is required."""
    if settings.sandbox == "off":
        return "the setting sandbox is off"
    if settings.sandbox == "required" and _obstacle():
        raise Problem("invalid_settings", f"The setting sandbox is 'required', but {_obstacle()}.")
    return _obstacle()


def describe_sandbox(settings: Settings) -> str:
    """Return a sentence on how far steps are confined. Raises as `why_unconfined` does."""
    if reason := why_unconfined(settings):
        return f"Steps are not confined, and can read all that this user can: {reason}"
    version = landlock.abi()
    gaps = "; ".join(gap for closed_in, gap in landlock.GAPS.items() if version < closed_in)
    return f"Steps are confined by Landlock {version}" + (f", under which one can still {gaps}" if gaps else "")


def base_policy(settings: Settings) -> Policy | None:
    """Return a new policy with only what the operator has named; None if steps are not confined.

    Raises `invalid_settings` if that would let a step write where a secret is.
    """
    if why_unconfined(settings):
        return None
    # A declared provider's options and variables may name its libraries and its configuration.
    named = [os.environ.get(name, "") for name in settings.pass_environment]
    for target in settings.targets.values():
        named += [_VENDORS_SOFTWARE, str(Path(target.library or "").parent), *map(str, target.options.values())]
    granted = {str(path): access for path, access in settings.sandbox_paths.items()}
    references = (each for hook in settings.hooks.values() for each in secrets_of(hook) if isinstance(each, SecretRef))
    secrets = [settings.data_dir, settings.file, os.path.expanduser("~/.aws"), *(each.file for each in references)]
    secrets += map(os.environ.get, _CREDENTIAL_FILES)
    writable = [path for path, access in granted.items() if access == "write"]
    for path, secret in itertools.product(writable, filter(None, secrets)):
        if Path(secret).resolve().is_relative_to(Path(path).resolve()):
            detail = f"sandbox_paths lets steps write {path!r}, which holds {str(secret)!r}. Name a narrower folder."
            raise Problem("invalid_settings", detail)
    return {
        "read": [*filter(os.path.isabs, named), *granted],
        "write": writable,
        "private": [],
        "secret": [os.path.abspath(each) for each in secrets if each],  # noqa: PTH100 (some are text)
        "local_sockets": False,
    }


@functools.cache
def _obstacle() -> str | None:
    if platform.machine() not in syscalls.ARCHITECTURES:
        return f"the sandbox is not made for {platform.machine()}"
    try:
        if landlock.abi() < landlock.OLDEST_ABI:
            return "this kernel's Landlock is too old; it takes Linux 5.19"
    except OSError as error:
        return f"Landlock is not in this kernel, is switched off, or is forbidden to this container ({error.strerror})"
    return None
