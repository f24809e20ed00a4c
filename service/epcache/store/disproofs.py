"""What is known to be wrong under each key. It outlives the artifact, so that no rebuild repeats the fault."""

import contextlib
import logging
from collections.abc import Collection, Iterator
from typing import Literal, NamedTuple

from pydantic import ValidationError
from sqlalchemy import Connection, delete, insert, select, update

from epcache.domain.errors import Problem
from epcache.store import holds, schema
from epcache.store.schema import artifacts, disproofs
from epcache.store.store import Store
from epcache_client.manifest import Disproof, Manifest
from epcache_client.wire import CompileResult, OpenModel, Proof, Repair

_KEPT_DISPROOFS = 20
_SAMPLES_SECONDS = 30 * 24 * 3600

Samples = dict[str, str]
"""One set of sample inputs: digests by path, as in `Build.samples`."""

logger = logging.getLogger("epcache")


class Findings(NamedTuple):
    disproofs: list[Disproof]
    """Oldest first."""
    repairs: list[Repair]
    samples: list[Samples]
    """The sets on which the key's artifact was wrong, and that no repair has fixed yet."""
    awaits_device: bool = False
    """A device showed a fault, and none has passed a repair yet."""


class _Withdrawal(OpenModel):
    """A disproof of files that had been published, so that somebody may hold a copy."""

    disproof: Disproof
    embedded: str | None
    """The SHA-256 of their embedded form."""


class DisproofRecord(OpenModel):
    """It is stored, so a field may be added but never changed or dropped."""

    format: Literal[1] = 1
    disproofs: list[Disproof] = []
    repairs: list[Repair] = []
    samples: list[Samples] = []
    withdrawals: list[_Withdrawal] = []
    awaits_device: str | None = None
    """As in `Findings`: the id of the token of the agent that showed the fault."""

    def withdrawal_of(self, digests: Collection[str]) -> Disproof | None:
        """Return the disproof that withdrew the files with these digests, in either form, if one did."""
        found = (each for each in self.withdrawals if _covers(each.disproof, digests) or each.embedded in digests)
        return next((each.disproof for each in found), None)


class Disproofs:
    def __init__(self, store: Store, namespace: str) -> None:
        self._store = store
        self._database = store.database
        self._namespace = namespace

    def get(self, key: str) -> Findings:
        """Return what is known of a key. Sample sets whose hold has lapsed are left out, since their files are gone."""
        with self._database.read() as connection:
            record = self._read(connection, key)
            samples = self._still_held(connection, key, record.samples)
        return Findings(record.disproofs, record.repairs, samples, bool(record.awaits_device))

    def disprove(self, key: str, disproof: Disproof, samples: Samples) -> None:
        """Record a failed proof, and withdraw the stored artifact if it has those files. `samples` must be held."""
        with self._updating(key) as (connection, record):
            if disproof not in record.disproofs:  # an outage may have swallowed only the reply to an earlier try
                record.disproofs = [*record.disproofs, disproof][-_KEPT_DISPROOFS:]
            self._keep_samples(connection, key, record, samples)
            if disproof.agent:
                record.awaits_device = disproof.agent.token
            manifest = self._manifest(connection, key)
            if manifest and _covers(disproof, [file.sha256 for file in manifest.files]):
                if not manifest.disproved:
                    embedded = manifest.embedded.sha256 if manifest.embedded else None
                    record.withdrawals.append(_Withdrawal(disproof=disproof, embedded=embedded))
                self._withdraw(connection, manifest, disproof)

    def distrust(self, key: str, disproof: Disproof, embedded: str | None) -> None:
        """Withdraw the files that `disproof` names, whether they are still stored or only somebody's copy."""
        with self._updating(key) as (connection, record):
            if not record.withdrawal_of(disproof.files):
                record.disproofs = [*record.disproofs, disproof][-_KEPT_DISPROOFS:]
                record.withdrawals.append(_Withdrawal(disproof=disproof, embedded=embedded))
            manifest = self._manifest(connection, key)
            if manifest and not manifest.disproved and _covers(disproof, [file.sha256 for file in manifest.files]):
                self._withdraw(connection, manifest, disproof)

    def stop_awaiting_device(self, key: str) -> None:
        """Let the key be built without a device again."""
        with self._updating(key) as (_, record):
            record.awaits_device = None

    def forget_findings_of(self, key: str, token: str) -> int:
        """Forget the faults that a token's agents reported, and return how many. Repairs stay if others saw one."""
        with self._updating(key) as (_, record):
            others = [each for each in record.disproofs if not _is_shown_by(each, token)]
            count, record.disproofs = len(record.disproofs) - len(others), others
            record.withdrawals = [each for each in record.withdrawals if not _is_shown_by(each.disproof, token)]
            if all(each.withdrawn_token for each in others):
                record.repairs = []
            if record.awaits_device == token:
                record.awaits_device = next((each.agent.token for each in reversed(others) if each.agent), None)
        return count

    def keep_samples(self, key: str, samples: Samples) -> None:
        """Keep sample inputs on which a lax tolerance let a large error pass. They must be held."""
        if samples:
            with self._updating(key) as (connection, record):
                self._keep_samples(connection, key, record, samples)

    def save_repairs(self, key: str, repairs: list[Repair], answered: list[Samples]) -> None:
        """Replace the key's repairs, and release the `answered` sample sets, on which the repairs were proven."""
        with self._updating(key) as (connection, record):
            record.repairs = repairs
            record.samples = [each for each in record.samples if each not in answered]
            unneeded = _digests(answered) - _digests(record.samples)
            holds.release(connection, self._namespace, _owner(key), unneeded)
        self._store.collector.collect()

    def of_copy(self, key: str, digests: Collection[str]) -> Disproof | None:
        """Return what disproved a copy of either form, given the SHA-256 of each of its files."""
        with self._database.read() as connection:
            return self._of_copy(connection, key, digests)

    def refuse_if_withdrawn(self, connection: Connection, manifest: Manifest) -> None:
        """Raise if a rebuild has the very files that were withdrawn, though its own proof has missed their fault.

        Files that were only distrusted are cleared by it, since another builder now vouches for them.
        """
        record, digests = self._read(connection, manifest.key), [file.sha256 for file in manifest.files]
        if cleared := [
            each.disproof
            for each in record.withdrawals
            if each.disproof.withdrawn_token and _covers(each.disproof, digests)
        ]:
            record.withdrawals = [each for each in record.withdrawals if each.disproof not in cleared]
            record.disproofs = [each for each in record.disproofs if each not in cleared]
            manifest.disproofs = [each for each in manifest.disproofs if each not in cleared]
            self._write(connection, manifest.key, record)
        if disproof := record.withdrawal_of(digests):
            raise Problem(
                "output_mismatch",
                f"The compile gave the same files as before, which were shown to be wrong: {disproof.detail} "
                "Send the sample inputs that showed it (samples), or keep the node at fault on the CPU (cpu).",
            )

    def mark_disproved(self, results: Collection[CompileResult]) -> None:
        """Take the proof out of each stored result whose files have been disproved since."""
        if not results:
            return
        with self._database.read() as connection:
            known = select(disproofs.c.key).filter_by(namespace=self._namespace)
            keys = set(connection.scalars(known.where(disproofs.c.key.in_({each.key for each in results}))))
            for result in (each for each in results if each.key in keys):
                if disproof := self._of_copy(connection, result.key, [file.sha256 for file in result.files]):
                    result.disproved = True
                    result.report.proof = _withdrawn(result.report.proof, disproof)

    def _of_copy(self, connection: Connection, key: str, digests: Collection[str]) -> Disproof | None:
        record = self._read(connection, key)
        if not record.disproofs:
            return None
        if disproof := record.withdrawal_of(digests):
            return disproof
        manifest = self._manifest(connection, key)
        if manifest and manifest.disproved:
            # An earlier build under the key was made in the same way, though its bytes may differ.
            return manifest.disproofs[-1]
        if manifest and {file.sha256 for file in manifest.files} == set(digests):
            return None
        # A copy may have outlived its artifact, and a rebuild of the same bytes then have failed its proof.
        return next((each for each in record.disproofs if _covers(each, digests)), None)

    @contextlib.contextmanager
    def _updating(self, key: str) -> Iterator[tuple[Connection, DisproofRecord]]:
        with self._database.write() as connection:
            record = self._read(connection, key)
            record.samples = self._still_held(connection, key, record.samples)
            yield connection, record
            self._write(connection, key, record)

    def _write(self, connection: Connection, key: str, record: DisproofRecord) -> None:
        row = {"namespace": self._namespace, "key": key}
        connection.execute(delete(disproofs).filter_by(**row))
        if record != DisproofRecord():
            connection.execute(insert(disproofs), row | {"record": record.model_dump_json()})

    def _read(self, connection: Connection, key: str) -> DisproofRecord:
        stored = connection.scalar(select(disproofs.c.record).filter_by(namespace=self._namespace, key=key))
        try:
            return DisproofRecord.model_validate_json(stored or "{}")
        except ValidationError:
            logger.warning("The disproofs of a key are unreadable. Run epcache fsck.", extra={"key": key})
            return DisproofRecord()

    def _manifest(self, connection: Connection, key: str) -> Manifest | None:
        stored = connection.scalar(select(artifacts.c.manifest).filter_by(namespace=self._namespace, key=key))
        with contextlib.suppress(ValidationError):  # one that is unreadable is never served
            return Manifest.model_validate_json(stored) if stored else None
        return None

    def _withdraw(self, connection: Connection, manifest: Manifest, disproof: Disproof) -> None:
        if disproof not in manifest.disproofs:
            manifest.disproofs = [*manifest.disproofs, disproof][-_KEPT_DISPROOFS:]
        manifest.disproved, manifest.proofs = True, []
        manifest.report.proof = _withdrawn(manifest.report.proof, disproof)
        row = update(artifacts).filter_by(namespace=self._namespace, key=manifest.key)
        connection.execute(row.values(manifest=manifest.model_dump_json()))

    def _keep_samples(self, connection: Connection, key: str, record: DisproofRecord, samples: Samples) -> None:
        if samples and samples not in record.samples:
            record.samples.append(samples)
        holds.hold(connection, self._namespace, _owner(key), samples.values(), self._database.now() + _SAMPLES_SECONDS)

    def _still_held(self, connection: Connection, key: str, sets: list[Samples]) -> list[Samples]:
        if not sets:
            return []
        own = select(schema.holds.c.digest).filter_by(namespace=self._namespace, owner=_owner(key))
        held = set(connection.scalars(own.where(holds.in_force(self._database.now()))))
        return [each for each in sets if held.issuperset(each.values())]


def _owner(key: str) -> str:
    return f"samples:{key}"


def _digests(sets: list[Samples]) -> set[str]:
    return {digest for each in sets for digest in each.values()}


def _is_shown_by(disproof: Disproof, token: str) -> bool:
    return disproof.agent is not None and disproof.agent.token == token


def _covers(disproof: Disproof, digests: Collection[str]) -> bool:
    """Return whether the disproof names all these files. A repair may keep a blob and change only its model."""
    return bool(digests) and set(disproof.files).issuperset(digests)


def _withdrawn(proof: Proof, disproof: Disproof) -> Proof:
    return Proof(asked=proof.asked, verified="none", by=None, reason=f"it was disproved: {disproof.detail}")
