"""Work off the recorded deliveries, in any number of serving processes."""

import contextlib
import logging
import random
import threading
from collections.abc import Iterator

from epcache.app.service import Service
from epcache.app.submission import Submitter
from epcache.config import logs
from epcache.config.hooks import Callback, Incoming, reveal, secrets_of
from epcache.domain.errors import Outage, Problem, as_problem
from epcache.hooks.callback import call
from epcache.hooks.importing import Import
from epcache.hooks.registry import Event, NoWorkError, kind_of
from epcache.hooks.remote import is_transient
from epcache.store.deliveries import DeliveryRow

_THREADS_A_HOOK = 3
_POLL_SECONDS = 0.5
_BATCH = 100
_MAX_PAUSE_SECONDS = 1800
_MAX_FAULTS = 60  # about a day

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
                reveal(secret)
            if isinstance(hook, Incoming):
                kind_of(hook)
        threading.Thread(target=self._dispatch, daemon=True).start()

    def wake(self) -> None:
        self._woken.set()

    def _dispatch(self) -> None:
        while not self._draining.is_set():
            self._woken.clear()
            with self._surviving():
                free = [name for name, lanes in self._busy.items() if len(lanes) < _THREADS_A_HOOK]
                busy = set[str]().union(*self._busy.values())  # or one lane's backlog would fill the batch
                for row in self._service.deliveries.due(free, _BATCH, busy=busy):
                    lanes = self._busy[row.hook]
                    if row.lane not in lanes and len(lanes) < _THREADS_A_HOOK:
                        lanes.add(row.lane)
                        threading.Thread(target=self._take, args=[row], daemon=True).start()
            self._woken.wait(_POLL_SECONDS)

    def _take(self, seen: DeliveryRow) -> None:
        logs.about(delivery_id=seen.id, hook=seen.hook)
        advanced = False
        try:
            with self._surviving(), self._service.store.locks.attempt(f"lane:{seen.lane}") as mine:
                # Another process may have dealt with it since it was listed.
                for row in self._service.deliveries.due([seen.hook], 1, seen.id) if mine else []:
                    self._step(row)
                    advanced = True
        finally:
            self._busy[seen.hook].discard(seen.lane)
            if advanced:
                self.wake()

    def _step(self, row: DeliveryRow) -> None:
        deliveries = self._service.deliveries
        outcome: Problem | str | None
        try:
            ended, outcome = self._try(row)
            if not ended:
                return
        except NoWorkError as reason:
            outcome = str(reason)
        except Exception as error:
            if self._draining.is_set():  # the store may have closed under it; the next start tries again
                return
            outcome = as_problem(error)
            if outcome.code == "internal_error":
                logger.exception("Delivery failed")
            if is_transient(outcome) and row.faults + 1 < _MAX_FAULTS:
                pause = min(2**row.faults, _MAX_PAUSE_SECONDS) * random.uniform(0.8, 1.2)
                logger.warning("A delivery is tried again in %.0f s: %s", pause, outcome.detail)
                deliveries.put_off(row, outcome, pause)
                return
        deliveries.finish(row, outcome)
        said = outcome.code if isinstance(outcome, Problem) else "ignored" if outcome else "succeeded"
        logger.info("Delivery ended", extra={"outcome": said})

    def _try(self, row: DeliveryRow) -> tuple[bool, Problem | None]:
        """Whether the delivery has ended, and its problem."""
        hook, cache = self._hooks[row.hook], self._service.cache(row.namespace)
        if isinstance(hook, Callback) != (row.direction == "out"):
            raise NoWorkError("The hook is of another kind now.")
        if isinstance(hook, Callback):
            call(row, hook, cache)
            return True, None
        with contextlib.closing(kind_of(hook)(hook, Event.model_validate(row.event))) as registry:
            outcome = Import(row, hook, registry, cache).advance(self._submitter)
        return outcome is not None, outcome if isinstance(outcome, Problem) else None

    @contextlib.contextmanager
    def _surviving(self) -> Iterator[None]:
        try:
            yield
        except (Outage, OSError):
            self._draining.wait(1)
        except Exception:
            if not self._draining.is_set():
                logger.exception("Deliveries cannot be worked off")
                self._draining.wait(1)
