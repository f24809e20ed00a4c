"""Whether the processes that read models are confined here, and what the settings let every one of them reach."""

import functools
import logging
import os
from pathlib import Path

import ep_context
from epcache.config.hooks import SecretRef, secrets_of
from epcache.config.settings import Settings
from epcache_base import sandbox
from epcache_base.addresses import is_loopback
from epcache_base.problems import Problem
from epcache_base.sandbox.policy import Policy, new_policy

logger = logging.getLogger("epcache")


def why_unconfined(settings: Settings) -> str | None:
    """Return why steps run without a sandbox; None if they have one. Raises `invalid_settings` if one is required."""
    if settings.sandbox == "off":
        return "the setting sandbox is off"
    obstacle = sandbox.obstacle()
    if settings.sandbox == "required" and obstacle:
        raise Problem("invalid_settings", f"The setting sandbox is 'required', but {obstacle}.")
    return obstacle


def require_sandbox(settings: Settings, *, is_behind_proxy: bool = False) -> None:
    """Raise `invalid_settings` if a server or a worker would read other machines' models unconfined, and unasked."""
    obstacle = why_unconfined(settings)
    if not obstacle or settings.sandbox == "off":
        return
    if not is_loopback(settings.host):
        who = f"A server on {settings.host}"
    elif settings.database_url:  # it cannot know where the fleet's other servers listen
        who = "A fleet's server or worker"
    elif is_behind_proxy:
        who = "A server behind a proxy"
    else:
        return
    raise Problem(
        "invalid_settings",
        f"{who} reads models from other machines, and so needs the sandbox, but {obstacle}. Enable Landlock; or, if "
        "all who can send a model are trusted with all that this user can read, say so with EPCACHE_SANDBOX=off.",
    )


def describe_sandbox(settings: Settings) -> str:
    """Return a sentence on how far a server's steps are confined. Raises as `require_sandbox` does."""
    require_sandbox(settings)
    reason = why_unconfined(settings)
    return _unconfined(reason) if reason else f"Steps are {sandbox.describe_confinement()}"


def log_sandbox(settings: Settings) -> None:
    """Log how far steps are confined. Raises as `require_sandbox` does."""
    sentence = describe_sandbox(settings)
    (_warn_once if why_unconfined(settings) else logger.info)(sentence)


def base_policy(settings: Settings) -> Policy | None:
    """Return a new policy with only what the operator has named; None, after a warning, if steps are not confined.

    Raises `invalid_settings` if that would let a step write where a secret is.
    """
    if reason := why_unconfined(settings):
        _warn_once(_unconfined(reason))
        return None
    targets = settings.targets.values()
    references = (each for hook in settings.hooks.values() for each in secrets_of(hook) if isinstance(each, SecretRef))
    secrets = [settings.data_dir, settings.file, *(each.file for each in references)]
    libraries = [target.library or "" for target in targets]
    try:
        policy = new_policy(settings.sandbox_paths, settings.pass_environment, libraries, secrets)
    except ValueError as error:
        raise Problem("invalid_settings", f"sandbox_paths {error}.") from None
    # A declared provider's options may name its libraries and its configuration.
    options = (str(value) for target in targets for value in target.options.values())
    policy["read"] += [str(Path(ep_context.__file__).parent), *filter(os.path.isabs, options)]
    return policy


def _unconfined(reason: str) -> str:
    return f"The sandbox is off, so steps are not confined, and can read all that this user can: {reason}"


@functools.cache
def _warn_once(sentence: str) -> None:
    logger.warning(sentence)  # a command has no handler, so this goes to its standard error as it is
