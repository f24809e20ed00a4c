"""Explain an error that did not come from epcache, but from a proxy before it or a store that it pointed to."""

import contextlib

import httpx

from epcache_base.problems import Code, Problem

# From 520 on, they are Cloudflare's for a server that is down or slow.
_TRANSIENT_STATUSES = (408, 429, 500, 502, 503, 504, 520, 521, 522, 523, 524)
_MAX_RETRY_AFTER = 60
_ADVICE = {
    401: "Something before epcache wants a login of its own. It must pass on the Authorization header, with the token.",
    403: "A proxy or a firewall refuses the request. Have it let this machine through to epcache.",
    404: "Check the server's address, with its path. A proxy that serves epcache under a path must take that path off.",
    405: "Check the server's address, and that a proxy before it allows every method.",
    407: "The proxy in HTTP_PROXY wants a login. Put that in its address, or name the server in NO_PROXY.",
    408: "A proxy gave up waiting for the request. If that goes on, raise its limit (nginx: client_body_timeout).",
    429: "A proxy limits the rate of requests. If that goes on, raise its limit.",
    502: "A proxy cannot reach epcache. Check that the server runs, and the address that the proxy has for it.",
    503: "A proxy has no epcache to ask, or limits requests. Check that the server runs and is ready.",
    504: "A proxy gave up waiting for epcache. If that goes on, raise its limit (nginx: proxy_read_timeout).",
}


def foreign_problem(response: httpx.Response) -> Problem:
    """Return the problem for an error status that came with no problem document of epcache's."""
    status = response.status_code
    answer = f"{_shown(response.url)} answers {status} {response.reason_phrase}".rstrip()
    code: Code = "unavailable" if status in _TRANSIENT_STATUSES else "not_epcache"
    if status == 413:
        code = "too_large"
    wait = response.headers.get("retry-after", "")
    is_told_to_wait = code == "unavailable" and wait.isascii() and wait.isdigit()
    extra = {"retry_after": min(float(wait), _MAX_RETRY_AFTER)} if is_told_to_wait else {}
    return Problem(code, f"{answer}. {_advice(response)}".rstrip(), **extra)


def _advice(response: httpx.Response) -> str:
    if response.history:
        return "The download was redirected there, so this machine must be allowed to fetch it from that address."
    if response.status_code == 413:
        length = response.request.headers.get("content-length", "")
        body = f"a body of {int(length):,} bytes" if length.isdigit() else "a body of this size"
        return (
            f"A proxy before epcache refuses {body}. Lift its limit, since epcache has its own (nginx: "
            "client_max_body_size 0; ingress-nginx: proxy-body-size)."
        )
    if response.has_redirect_location:
        with contextlib.suppress(httpx.InvalidURL):
            place = _shown(response.url.join(response.headers["location"]))
            return (
                f"It points to {place}. If epcache is there, use that address. If it is a login, exempt /v1/ from it."
            )
    if response.status_code == 400 and response.url.scheme == "http":
        return "If that port expects TLS, begin the server's address with https://."
    return _ADVICE.get(response.status_code, "")


def _shown(url: httpx.URL) -> httpx.URL:
    """Return an address without the parts that may hold a secret."""
    return url.copy_with(userinfo=b"", query=None, fragment=None)
