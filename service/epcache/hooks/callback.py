"""The call out when a job ends."""

import contextlib
import json

from epcache.config.hooks import Callback, reveal
from epcache.hooks import signing
from epcache.hooks.remote import Remote
from epcache.store.cache import Cache
from epcache.store.deliveries import DeliveryRow


def call(row: DeliveryRow, hook: Callback, cache: Cache) -> None:
    """Every try has the delivery's id, by which the receiver knows a repeat, and a fresh timestamp."""
    job = cache.jobs.get(row.job).model_dump(mode="json")
    body = json.dumps({"type": row.subject, "namespace": row.namespace, "job": job}).encode()
    headers = {"Content-Type": "application/json", **signing.OWN.sign(reveal(hook.secret), row.id, body)}
    with contextlib.closing(Remote(hook.url)) as remote:
        remote.call("POST", hook.url, content=body, headers=headers)
