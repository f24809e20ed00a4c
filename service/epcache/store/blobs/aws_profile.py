"""AWS's profiles, from `AWS_PROFILE` and `~/.aws`, which obstore does not read."""

import os
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple

from epcache_base.problems import Problem

_FILES = {"AWS_CONFIG_FILE": "~/.aws/config", "AWS_SHARED_CREDENTIALS_FILE": "~/.aws/credentials"}
# obstore asks again five minutes before the end, and botocore renews what has less than ten left.
_KEYS_LAST = timedelta(minutes=6)


class Profile(NamedTuple):
    session: Any
    keys: Callable[[], dict[str, Any]]
    """A credential provider for obstore."""
    region: str | None
    endpoint: str | None


def botocore_session(*, instance_credentials: bool) -> Any:
    """Return a session of botocore's, which asks the metadata service only with `instance_credentials`."""
    # Here, since it costs tens of megabytes, and most processes never need it.
    import botocore.session

    if not instance_credentials:
        # The one switch for all ways there: the last resort, `credential_source`, `defaults_mode`, and the AWS command
        # as a `credential_process`.
        os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    return botocore.session.get_session()


def find_profile(*, instance_credentials: bool) -> Profile | None:
    """Return the chosen or the default profile, or None if it has no credentials. Raises `invalid_settings`."""
    files = (os.path.expanduser(os.environ.get(name, default)) for name, default in _FILES.items())
    if not (os.environ.get("AWS_PROFILE") or any(map(os.path.isfile, files))):
        return None
    session = botocore_session(instance_credentials=instance_credentials)

    def keys() -> dict[str, Any]:
        found = session.get_credentials().get_frozen_credentials()
        secrets = {"access_key_id": found.access_key, "secret_access_key": found.secret_key, "token": found.token}
        return secrets | {"expires_at": datetime.now(UTC) + _KEYS_LAST}

    try:
        if session.get_credentials() is None:
            return None
        keys()  # so that a login which has expired is explained now
        own = session.get_scoped_config()
        for_s3 = session.full_config.get("services", {}).get(own.get("services"), {}).get("s3", {})
        endpoint = for_s3.get("endpoint_url") or own.get("endpoint_url")
        return Profile(session, keys, os.environ.get("AWS_REGION") or session.get_config_variable("region"), endpoint)
    except Exception as error:  # a credential_process can fail in any way
        cause = str(error).partition("\n")[0].rstrip(".")
        needs_setting = "credential_source" in cause and not instance_credentials
        advice = " To use the cloud machine's own credentials, set instance_credentials." if needs_setting else ""
        raise Problem("invalid_settings", f"The AWS profile cannot be used: {cause}.{advice}") from None
