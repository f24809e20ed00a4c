"""Process the recorded deliveries, in any number of serving processes."""

import contextlib
import json
import logging
import random
import threading
from collections.abc import Iterator

from epcache.app.service import Service
from epcache.app.submission import Submitter
from epcache.config import logs
from epcache.config.hooks import CallbackHook, RegistryHook, read_secret, secrets_of
from epcache.domain.errors import Outage, as_problem
from epcache.hooks import signatures
from epcache.hooks.bucket_files import bucket_of
from epcache.hooks.intake import registry_class
from epcache.hooks.records import RegistryEvent
from epcache.hooks.registry import NothingToImportError
from epcache.hooks.registry_updates import update_result
from epcache.hooks.remote import RemoteClient, should_retry
from epcache.hooks.version_import import BundleImport, FolderImport, VersionImport
from epcache.store.index.deliveries import DeliveryOutcome, DeliveryRow
from epcache.store.namespace.cache import Cache
from epcache_client.protocol.manifest import Actor

_THREADS_PER_HOOK = 3
_POLL_SECONDS = 0.5
_BATCH = 100
_MAX_PAUSE_SECONDS = 1800
_MAX_ATTEMPTS = 60  # about a day

logger = logging.getLogger("epcache")


class Runner:
    """Each hook has threads of its own, so a registry that hangs holds up no other.

    A step runs under its lane's lock, which ends with the process: at once on SQLite, and by its lease on PostgreSQL.
    """

    def __init__(self, service: Service, submitter: Submitter, draining: threading.Event) -> None:
        self._service = service
        self._submitter = submitter
        self._draining = draining
        self._hooks = service.settings.hooks
        self._busy: dict[str, set[str]] = {name: set() for name in self._hooks}
        self._woken = threading.Event()
        for hook in self._hooks.values():  # better to fail at the start than at the first delivery
            for secret in secrets_of(hook):
                read_secret(secret)
            if isinstance(hook, RegistryHook):
                registry_class(hook)
                for prefix in hook.artifact_prefixes:
                    bucket_of(prefix, service.settings)
        threading.Thread(target=self._dispatch, daemon=True).start()

    def wake(self) -> None:
        """Look for due deliveries now, instead of at the next poll."""
        self._woken.set()

    def _dispatch(self) -> None:
        while not self._draining.is_set():
            self._woken.clear()
            with self._pause_on_error():
                free = [name for name, lanes in self._busy.items() if len(lanes) < _THREADS_PER_HOOK]
                busy = set[str]().union(*self._busy.values())  # or one lane's backlog would fill the batch
                for row in self._service.deliveries.due(free, _BATCH, busy=busy):
                    lanes = self._busy[row.hook]
                    if row.lane not in lanes and len(lanes) < _THREADS_PER_HOOK:
                        lanes.add(row.lane)
                        threading.Thread(target=self._run, args=[row], daemon=True).start()
            self._woken.wait(_POLL_SECONDS)

    def _run(self, listed: DeliveryRow) -> None:
        logs.set_context(delivery_id=listed.id, hook=listed.hook, namespace=listed.namespace)
        advanced = False
        try:
            with self._pause_on_error(), self._service.store.locks.attempt(f"lane:{listed.lane}") as locked:
                if not locked:
                    return
                # Another process may have dealt with it since it was listed.
                for row in self._service.deliveries.due([listed.hook], 1, listed.id):
                    self._step(row)
                    advanced = True
        finally:
            self._busy[listed.hook].discard(listed.lane)
            if advanced:
                self.wake()

    def _step(self, row: DeliveryRow) -> None:
        try:
            outcome = self._attempt(row)
        except NothingToImportError as reason:
            outcome = DeliveryOutcome("ignored", reason=str(reason))
        except Exception as error:
            if self._draining.is_set():  # the store may have closed under it; the next start tries again
                return
            problem = as_problem(error)
            if problem.code == "internal_error":
                logger.exception("Delivery failed")
            if should_retry(problem) and row.faults + 1 < _MAX_ATTEMPTS:
                pause = min(2**row.faults, _MAX_PAUSE_SECONDS) * random.uniform(0.8, 1.2)
                logger.warning("A delivery is tried again in %.0f s: %s", pause, problem.detail)
                self._service.deliveries.schedule_retry(row, problem, pause)
                return
            outcome = DeliveryOutcome("failed", problem)
        if outcome.status != "pending":
            self._service.deliveries.finish(row, outcome)
            logger.info(
                "Delivery ended", extra={"outcome": outcome.problem.code if outcome.problem else outcome.status}
            )

    def _attempt(self, row: DeliveryRow) -> DeliveryOutcome:
        hook, cache = self._hooks[row.hook], self._service.cache(row.namespace, Actor(kind="hook", name=row.hook))
        is_callback = row.direction == "out" and bool(row.job or "fleet" in row.event)
        if isinstance(hook, CallbackHook) != is_callback:
            raise NothingToImportError("The hook is of another kind now.")
        if isinstance(hook, RegistryHook) and row.direction == "out":
            update_result(row, hook, cache)
            return DeliveryOutcome("succeeded")
        if isinstance(hook, CallbackHook):
            send_callback(row, hook, cache)
            return DeliveryOutcome("succeeded")
        with contextlib.closing(registry_class(hook)(hook, RegistryEvent.model_validate(row.event))) as registry:
            rule = hook.rule_for(registry.event.model, registry.event.tag)
            if rule is None:
                raise NothingToImportError("No rule of the hook matches any more.")
            kind = FolderImport if rule.bundle else BundleImport if rule.buckets else VersionImport
            return kind(row, rule, registry, cache).advance(self._submitter)

    @contextlib.contextmanager
    def _pause_on_error(self) -> Iterator[None]:
        try:
            yield
        except (Outage, OSError):
            self._draining.wait(1)
        except Exception:
            if not self._draining.is_set():
                logger.exception("Deliveries cannot be processed")
                self._draining.wait(1)


def send_callback(row: DeliveryRow, hook: CallbackHook, cache: Cache) -> None:
    """Post the delivery's job or event. Every attempt has the same id, so the receiver can detect a repeat."""
    about = {"job": cache.jobs.get(row.job).model_dump(mode="json")} if row.job else row.event["fleet"]
    body = json.dumps({"type": row.subject, "namespace": row.namespace, **about}).encode()
    headers = {
        "Content-Type": "application/json",
        **signatures.STANDARD_SCHEME.sign(read_secret(hook.secret), row.id, body),
    }
    with contextlib.closing(RemoteClient(hook.url)) as remote:
        remote.call("POST", hook.url, content=body, headers=headers)
