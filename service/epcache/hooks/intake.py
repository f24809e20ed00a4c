"""Turn a request to a hook into recorded deliveries, by the class for its kind of registry."""

import time
from collections.abc import Mapping
from typing import Any

from epcache.app.service import Service
from epcache.config.hooks import RegistryHook, read_secret
from epcache.hooks import names
from epcache.hooks.generic import GenericRegistry
from epcache.hooks.mlflow import MLflowRegistry
from epcache.hooks.oci import OciRegistry
from epcache.hooks.records import RegistryEvent
from epcache.hooks.registry import Registry
from epcache_base.digests import digest_of
from epcache_base.problems import Problem
from epcache_client.protocol.listings import Delivery

# For a time that no signature covers. It is long, since a registry keeps its events through an outage.
_STALE_SECONDS = 24 * 3600
_KINDS: dict[str, type[Registry]] = {"generic": GenericRegistry, "mlflow": MLflowRegistry, "oci": OciRegistry}


def receive(service: Service, name: str, headers: Mapping[str, str], body: bytes) -> list[Delivery]:
    """Authenticate a request to the hook `name`, and record and return a delivery for each of its events."""
    hook = service.settings.hooks.get(name)
    if not isinstance(hook, RegistryHook):
        raise Problem("not_found", f"There is no hook {name!r}. Add it to the server's `hooks`.")
    try:
        secret = read_secret(hook.secret)
    except Problem:
        raise Problem("unavailable", "The server cannot read the hook's secret. Restore it, and try again.") from None
    events = registry_class(hook).events(secret, headers, body)
    rows = [(_row(name, hook, event, service.settings.namespace), event.may_recur) for event in events]
    return service.deliveries.record(rows) if rows else []


def _row(name: str, hook: RegistryHook, event: RegistryEvent, default_namespace: str) -> dict[str, Any]:
    rule = hook.rule_for(event.model, event.tag)
    namespace = (rule and rule.namespace) or hook.namespace or default_namespace
    version = f":{event.version}" if event.version else ""
    tag = f"@{event.tag}" if event.tag else ""
    row = {
        "hook": name,
        "namespace": namespace,
        "direction": "in",
        "identity": digest_of(event.id),
        "subject": event.model + version + tag,
        "lane": digest_of([namespace, names.model_name(rule.name, event.model) if rule else event.model]),
        "event": event.to_column(),
    }
    if rule is None:
        return row | {"status": "ignored", "reason": "No rule of the hook matches."}
    if hook.kind == "oci" and abs(time.time() - (event.time or 0)) > _STALE_SECONDS:
        # Not an HTTP error: Distribution would send the event for ever, and none of those behind it.
        stale = Problem("invalid_request", "The event's time is over a day from now. Retry the delivery to act on it.")
        return row | {"status": "failed", "problem": stale.document()}
    return row


def registry_class(hook: RegistryHook) -> type[Registry]:
    """Return the class for the hook's kind. huggingface_hub is imported only if a hook needs it."""
    if hook.kind == "huggingface":
        from epcache.hooks.huggingface import HubRegistry

        return HubRegistry
    return _KINDS[hook.kind]
