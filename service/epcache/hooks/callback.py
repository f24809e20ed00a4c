"""The callback that is sent when a job ends."""

import contextlib
import json

from epcache.config.hooks import CallbackHook, read_secret
from epcache.hooks import signatures
from epcache.hooks.remote import RemoteClient
from epcache.store.index.deliveries import DeliveryRow
from epcache.store.namespace.cache import Cache


def send_callback(row: DeliveryRow, hook: CallbackHook, cache: Cache) -> None:
    """Post the delivery's job to the hook. Every attempt has the same id, so the receiver can detect a repeat."""
    job = cache.jobs.get(row.job).model_dump(mode="json")
    body = json.dumps({"type": row.subject, "namespace": row.namespace, "job": job}).encode()
    headers = {
        "Content-Type": "application/json",
        **signatures.STANDARD_SCHEME.sign(read_secret(hook.secret), row.id, body),
    }
    with contextlib.closing(RemoteClient(hook.url)) as remote:
        remote.call("POST", hook.url, content=body, headers=headers)
