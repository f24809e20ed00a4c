"""What is known to be wrong under each key. It outlives the artifact, so that no rebuild repeats the fault."""

import contextlib
import math
from collections.abc import Collection, Iterator, Sequence
from datetime import UTC, datetime
from typing import NamedTuple

from pydantic import ValidationError
from sqlalchemy import Connection, delete, insert, select, update

from epcache.domain import proofs
from epcache.store.index import holds, schema
from epcache.store.index.deliveries import announce_change
from epcache.store.index.disproof_record import (
    DisproofRecord,
    NodeFault,
    PublishedBuild,
    Samples,
    Withdrawal,
    add_build,
    builds_under,
    covers,
    parse_record,
)
from epcache.store.index.schema import artifacts, disproofs, jobs, tokens
from epcache.store.index.tokens import withdrawn_among
from epcache.store.store import Store
from epcache_base.problems import Problem
from epcache_client.protocol.builds import CompileResult
from epcache_client.protocol.manifest import Actor, Disproof, DisproofHistory, Manifest, Reinstatement
from epcache_client.protocol.reports import Proof, Repair

_KEPT_DISPROOFS = 20
_KEPT_NODE_FAULTS = 8
_SAMPLES_SECONDS = 30 * 24 * 3600


class Findings(NamedTuple):
    disproofs: list[Disproof]
    """Oldest first."""
    repairs: list[Repair]
    samples: list[Samples]
    """The sets on which the key's artifact was wrong, and that no repair has fixed yet."""
    awaits_device: bool = False
    """A device showed a fault, and none has passed a repair yet."""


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

    def history(self, key: str) -> DisproofHistory:
        """Return a key's disproofs and reinstatements."""
        with self._database.read() as connection:
            record = self._read(connection, key)
        return DisproofHistory(key=key, disproofs=_standing(record), reinstatements=record.reinstatements)

    def has_sound_copies(self, key: str) -> bool:
        """Return whether the key has had a build that is not withdrawn. Somebody may use it, stored or not."""
        with self._database.read() as connection:
            record = self._read(connection, key)
            builds = builds_under(connection, self._namespace, key, self._manifest(connection, key))
        return any(not record.withdrawal_of(build.files) for build in builds)

    def disprove(self, key: str, disproof: Disproof, samples: Samples, repairs: Sequence[Repair] | None = None) -> None:
        """Record a failed proof, and withdraw the published builds that have its fault. `samples` must be held.

        Those are the one with these files, and all with no other repairs, since a compiler need not repeat its bytes.
        `repairs` are those of the files, in case they were never published.
        """
        with self._updating(key) as (connection, record):
            disproof = disproof.model_copy(update={"by": _named(connection, disproof.by)})
            if disproof not in record.disproofs:  # an outage may have swallowed only the reply to an earlier try
                record.disproofs = [*record.disproofs, disproof][-_KEPT_DISPROOFS:]
            self._keep_samples(connection, key, record, samples)
            if disproof.agent:
                record.awaits_device = disproof.agent.token
            builds = builds_under(connection, self._namespace, key, self._manifest(connection, key))
            repairs = next((build.repairs for build in builds if covers(disproof, build.files)), repairs)
            for build in builds:
                if repairs is not None and build.has_no_more_than(repairs):
                    own = disproof.model_copy(update={"files": build.files})
                    self._withdraw(connection, key, record, own, build.embedded)

    def distrust(self, key: str, disproof: Disproof, embedded: str | None) -> None:
        """Withdraw the files that `disproof` names, whether they are still stored or only somebody's copy."""
        with self._updating(key) as (connection, record):
            if not record.withdrawal_of(disproof.files):
                record.disproofs = [*record.disproofs, disproof][-_KEPT_DISPROOFS:]
            self._withdraw(connection, key, record, disproof, embedded)

    def reinstate(self, key: str, by: Actor | None, *, every: bool = False) -> DisproofHistory:
        """Undo the disproofs of the key's latest build that has any, or `every` one, with the repairs that followed.

        A repeat undoes no more. Raises `not_found` if the key was never disproved, and `unavailable` during its build.
        """
        with self._store.locks.attempt(f"key:{self._namespace}:{key}") as is_free:
            if not is_free:  # that build would record again what it has read
                raise Problem("unavailable", "The key is being built or proven. Try again when that has ended.")
            with self._updating(key) as (connection, record):
                standing, earlier = _standing(record), record.reinstatements
                if not (standing or earlier):
                    raise Problem("not_found", f"Nothing has been disproved under the key {key!r}.")
                if standing and (every or not earlier or earlier[-1].at < standing[-1].at):
                    self._reinstate(connection, key, record, _named(connection, by), every=every)
        self._store.collector.collect()
        return self.history(key)

    def note_faults(self, key: str, found: Collection[NodeFault]) -> None:
        """Keep what a build has found against single nodes, though it may publish nothing."""
        with self._updating(key) as (_, record):
            new = [each for each in found if each not in record.node_faults]
            record.node_faults = [*record.node_faults, *new][:_KEPT_NODE_FAULTS]

    def stop_awaiting_device(self, key: str) -> None:
        """Let the key be built without a device again."""
        with self._updating(key) as (_, record):
            record.awaits_device = None

    def forget_findings_of(self, key: str, token: str) -> int:
        """Forget the faults that a token's agents reported, and return how many. Repairs stay if others saw one."""
        with self._updating(key) as (connection, record):
            others = [each for each in record.disproofs if not _is_shown_by(each, token)]
            count, record.disproofs = len(record.disproofs) - len(others), others
            record.withdrawals = [each for each in record.withdrawals if not _is_shown_by(each.disproof, token)]
            record.node_faults = [each for each in record.node_faults if each.token != token]
            announce_change(connection, self._database.now(), self._namespace, key)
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

    def admit(self, connection: Connection, manifest: Manifest) -> None:
        """Record a build that is being published.

        Raises if it has the very files that were withdrawn, though its own proof has missed their fault.
        Files that were only distrusted are cleared by it, since another builder now vouches for them.
        """
        record, digests = self._read(connection, manifest.key), [file.sha256 for file in manifest.files]
        if cleared := [
            each.disproof
            for each in record.withdrawals
            if each.disproof.withdrawn_token and covers(each.disproof, digests)
        ]:
            record.withdrawals = [each for each in record.withdrawals if each.disproof not in cleared]
            record.disproofs = [each for each in record.disproofs if each not in cleared]
            manifest.disproofs = [each for each in manifest.disproofs if each not in cleared]
            self._write(connection, manifest.key, record)
        if withdrawal := record.withdrawal_of(digests):
            cause = withdrawal.disproof.detail
            raise Problem(
                "output_mismatch",
                f"The compile gave the same files as before, which were shown to be wrong: {cause} "
                "Send the sample inputs that showed it (samples), or keep the node at fault on the CPU (cpu).",
            )
        manifest.reinstatements = record.reinstatements
        add_build(connection, self._namespace, manifest.key, PublishedBuild.of(manifest))
        if record != DisproofRecord() or cleared:
            announce_change(connection, self._database.now(), self._namespace, manifest.key)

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
        if not (record.disproofs or record.withdrawals):
            return None
        if withdrawal := record.withdrawal_of(digests):
            return withdrawal.disproof
        manifest = self._manifest(connection, key)
        if manifest and manifest.disproved and PublishedBuild.of(manifest).has(digests):
            return manifest.disproofs[-1]
        if any(build.has(digests) for build in builds_under(connection, self._namespace, key, manifest)):
            return None
        # An earlier release kept no record of this build. It may have been made in the same way as a wrong one.
        shown = [each.disproof for each in record.withdrawals if not each.disproof.withdrawn_token]
        return next(iter([*(each for each in record.disproofs if covers(each, digests)), *shown]), None)

    def _reinstate(
        self, connection: Connection, key: str, record: DisproofRecord, by: Actor | None, *, every: bool
    ) -> None:
        now, standing, manifest = self._database.now(), _standing(record), self._manifest(connection, key)
        builds = builds_under(connection, self._namespace, key, manifest)
        before = [] if every else [each for each in builds if each.published_at < standing[-1].at.timestamp()]
        since = before[-1].published_at if before else -math.inf
        undone = [each for each in standing if each.at.timestamp() > since]
        times = {each.at for each in undone}
        withdrawal = manifest and record.withdrawal_of([file.sha256 for file in manifest.files])

        record.reinstatements.append(Reinstatement(at=datetime.fromtimestamp(now, UTC), by=by, disproofs=undone))
        record.disproofs = [each for each in record.disproofs if each.at not in times]
        record.withdrawals = [each for each in record.withdrawals if each.disproof.at not in times]
        record.repairs = before[-1].repairs if before else []
        record.samples, record.awaits_device = [], None
        holds.release(connection, self._namespace, _owner(key))
        if manifest:
            if manifest.disproved and not record.withdrawal_of([file.sha256 for file in manifest.files]):
                _restore(connection, manifest, withdrawal.proofs if withdrawal else [])
            manifest.disproofs = [each for each in manifest.disproofs if each.at not in times]
            manifest.reinstatements = record.reinstatements
            self._save(connection, manifest)
        # Or a machine would be told, for a while, of a refusal that these disproofs have caused.
        refused = update(jobs).filter_by(namespace=self._namespace, status="failed")
        connection.execute(refused.where(jobs.c.finished_at >= undone[0].at.timestamp()).values(past_identity=None))
        announce_change(connection, now, self._namespace, key)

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
        return parse_record(connection.scalar(select(disproofs.c.record).filter_by(namespace=self._namespace, key=key)))

    def _manifest(self, connection: Connection, key: str) -> Manifest | None:
        stored = connection.scalar(select(artifacts.c.manifest).filter_by(namespace=self._namespace, key=key))
        with contextlib.suppress(ValidationError):  # one that is unreadable is never served
            return Manifest.model_validate_json(stored) if stored else None
        return None

    def _withdraw(
        self, connection: Connection, key: str, record: DisproofRecord, disproof: Disproof, embedded: str | None
    ) -> None:
        """Withdraw the one build whose files `disproof` names."""
        manifest = self._manifest(connection, key)
        if manifest and not covers(disproof, [file.sha256 for file in manifest.files]):
            manifest = None
        if not record.withdrawal_of(disproof.files):
            kept = manifest.proofs if manifest else []
            record.withdrawals.append(Withdrawal(disproof=disproof, embedded=embedded, proofs=kept))
            announce_change(connection, self._database.now(), self._namespace, key)
        if manifest and not manifest.disproved:
            manifest.disproofs = [*manifest.disproofs, disproof][-_KEPT_DISPROOFS:]
            manifest.disproved, manifest.proofs = True, []
            manifest.report.proof = _withdrawn(manifest.report.proof, disproof)
            self._save(connection, manifest)

    def _save(self, connection: Connection, manifest: Manifest) -> None:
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


def _standing(record: DisproofRecord) -> list[Disproof]:
    """Return the disproofs that count, oldest first. Of the older ones, only those that withdrew a build are kept."""
    by_time = {each.at: each for each in (*(each.disproof for each in record.withdrawals), *record.disproofs)}
    return [by_time[at] for at in sorted(by_time)]


def _named(connection: Connection, actor: Actor | None) -> Actor | None:
    """Return `actor` with its token's name, which a request does not look up."""
    name = actor and actor.token and connection.scalar(select(tokens.c.name).filter_by(id=actor.token))
    return actor.model_copy(update={"name": name}) if actor and name else actor


def _restore(connection: Connection, manifest: Manifest, kept: list[Proof]) -> None:
    """Give a disproved manifest its proofs back. An earlier release kept none, so the next request proves it again."""
    unproven = manifest.report.proof.model_copy(update={"reason": "it has not been proven since it was reinstated"})
    manifest.disproved, manifest.proofs = False, kept or [unproven]
    manifest.report.proof = proofs.strongest(manifest.proofs)
    proofs.drop_proofs_of(manifest, withdrawn_among(connection, {each.agent.token for each in kept if each.agent}))


def _withdrawn(proof: Proof, disproof: Disproof) -> Proof:
    return Proof(asked=proof.asked, verified="none", by=None, reason=f"it was disproved: {disproof.detail}")
