"""Secrets and signatures. A signature is `v1,` and the base64 HMAC-SHA256 of `ID.TIMESTAMP.BODY`."""

import base64
import binascii
import contextlib
import hashlib
import hmac
import re
import time
from collections.abc import Mapping
from typing import NamedTuple

from epcache_base.problems import Problem

WINDOW_SECONDS = 300


class SignatureScheme(NamedTuple):
    """The names of the headers."""

    id: str
    timestamp: str
    signature: str

    def sign(self, secret: str, delivery: str, body: bytes) -> dict[str, str]:
        """Return the headers that sign `body` as the delivery with this id, at the present time."""
        timestamp = str(int(time.time()))
        signature = _signature(_key(secret), delivery, timestamp, body)
        return dict(zip(self, (delivery, timestamp, signature), strict=True))

    def verify(self, secret: str, headers: Mapping[str, str], body: bytes) -> tuple[str, int]:
        """Return the delivery's id and time. Raises `unauthorized` for a missing, wrong or stale signature."""
        delivery, timestamp, signatures = (headers.get(name, "") for name in self)
        if not (delivery and re.fullmatch("[0-9]{1,15}", timestamp)):
            raise Problem("unauthorized", f"Sign the delivery, with the headers {', '.join(self)}.")
        # MLflow and openssl sign with the secret's text, whatever its form.
        expected = [_signature(key, delivery, timestamp, body).encode() for key in {_key(secret), secret.encode()}]
        # A sender that is changing its secret signs with both.
        if not any(hmac.compare_digest(each.encode(), right) for each in signatures.split() for right in expected):
            raise Problem("unauthorized", f"The {self.signature} is wrong. Sign with the hook's secret.")
        if abs(time.time() - int(timestamp)) > WINDOW_SECONDS:
            detail = f"The {self.timestamp} is over {WINDOW_SECONDS} s from now. Check the clocks, and sign again."
            raise Problem("unauthorized", detail)
        return delivery, int(timestamp)


STANDARD_SCHEME = SignatureScheme("webhook-id", "webhook-timestamp", "webhook-signature")


def check_secret(secret: str, given: str, header: str) -> None:
    """Raise `unauthorized` unless `given`, the Latin-1 text of `header`, is the secret."""
    # Digests are compared, so that the time taken does not reveal the length either.
    digests = (hashlib.sha256(each).digest() for each in (secret.encode(), given.encode("latin-1", "replace")))
    if not hmac.compare_digest(*digests):
        raise Problem("unauthorized", f"Send the hook's secret in the header {header}.")


def _key(secret: str) -> bytes:
    """Return the bytes that a Standard Webhooks secret encodes, or the text of any other."""
    if encoded := re.fullmatch("whsec_([A-Za-z0-9+/]+)=*", secret):
        with contextlib.suppress(binascii.Error):
            return base64.b64decode(encoded[1] + "==")  # the padding is optional
    return secret.encode()


def _signature(key: bytes, delivery: str, timestamp: str, body: bytes) -> str:
    signed = f"{delivery}.{timestamp}.".encode("latin-1", "replace") + body
    return "v1," + base64.b64encode(hmac.digest(key, signed, "sha256")).decode()
