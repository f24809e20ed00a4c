"""Signatures, against Standard Webhooks' own library."""

import base64
from datetime import UTC, datetime

import pytest
from standardwebhooks import Webhook

from epcache.hooks.signatures import STANDARD_SCHEME
from epcache_base.problems import Problem
from support.registries import signature, signed

BODY = '{"name": "é"}'.encode()
PADDED = "whsec_" + base64.b64encode(bytes(range(224, 256))).decode()
STANDARD = [PADDED, PADDED.rstrip("="), "whsec_MfKQ9r8GKYqrTwjUPD8ILPZIo2LaLaSw"]
PLAIN = ["a long random text", "0123456789abcdef" * 4, "whsec_", "whsec_!!", "whsec_a", "whsec_密码"]


def by_the_library(secret):
    now = datetime.now(UTC)
    values = ("msg_1", str(int(now.timestamp())), Webhook(secret).sign("msg_1", now, BODY))
    return dict(zip(STANDARD_SCHEME, values, strict=True))


@pytest.mark.parametrize("secret", STANDARD)
def test_the_library_agrees_in_both_directions(secret):
    assert Webhook(secret).verify(BODY, STANDARD_SCHEME.sign(secret, "d1", BODY)) == {"name": "é"}
    assert STANDARD_SCHEME.verify(secret, by_the_library(secret), BODY)[0] == "msg_1"
    for headers, body in ((by_the_library("whsec_b3RoZXI="), BODY), (by_the_library(secret), BODY + b" ")):
        with pytest.raises(Problem, match="is wrong"):
            STANDARD_SCHEME.verify(secret, headers, body)


@pytest.mark.parametrize("secret", STANDARD + PLAIN)
def test_a_sender_may_sign_with_the_text_and_a_callback_has_one_signature(secret):
    assert STANDARD_SCHEME.verify(secret, signed(BODY, "d1", secret=secret, names=STANDARD_SCHEME), BODY)[0] == "d1"
    headers = STANDARD_SCHEME.sign(secret, "d1", BODY)
    (only,) = headers["webhook-signature"].split(" ")
    assert (only == signature("d1", headers["webhook-timestamp"], BODY, secret)) == (secret in PLAIN)
    Webhook(secret if secret in STANDARD else secret.encode()).verify(BODY, headers)
