"""Network addresses as people type them."""

import ipaddress
import re
from urllib.parse import urlsplit


def is_loopback(host: str) -> bool:
    """Return whether a name or an address means this machine alone."""
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def is_loopback_url(address: str) -> bool:
    """Return whether the host of an address, with or without a scheme, is this machine alone."""
    try:
        return is_loopback(urlsplit(address if _has_scheme(address) else f"//{address}").hostname or "")
    except ValueError:
        return False


def with_scheme(address: str) -> str:
    """Return an address with HTTPS if it has no scheme, or with HTTP on loopback, where no network sees the token."""
    if _has_scheme(address):
        return address
    return f"{'http' if is_loopback_url(address) else 'https'}://{address}"


def _has_scheme(address: str) -> bool:
    # One slash is enough, so that `https:/host` is refused as a mistake, and not sent to a host named https.
    return bool(re.match(r"[A-Za-z][A-Za-z0-9+.-]*:/", address))
