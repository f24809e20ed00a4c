"""One incoming delivery: find the version, fetch it, compile it, name it, and tell the registry."""

from pathlib import Path

from ep_context import ModelError
from epcache.app.submission import Submitter
from epcache.config.hooks import Incoming
from epcache.domain.errors import Problem, as_problem
from epcache.domain.keys import digest_of
from epcache.hooks import names
from epcache.hooks.gathering import gather
from epcache.hooks.publishing import Publisher
from epcache.hooks.registry import CompiledVersion, NoWorkError, Registry, Version
from epcache.hooks.remote import is_transient
from epcache.store.cache import Cache
from epcache.store.deliveries import Deliveries, DeliveryRow
from epcache.uploads.spool import Spools
from epcache_client.model_wire import Defaults, Publication
from epcache_client.spec import DEFAULT_TARGET, Options
from epcache_client.wire import AcceptedJob, BatchRequest, Build, CompileResult, Source


class Import:
    """Picks up from the row, so any process may run it, any number of times."""

    def __init__(self, row: DeliveryRow, hook: Incoming, registry: Registry, cache: Cache) -> None:
        rule = hook.rule_for(registry.event.model, registry.event.tag)
        if rule is None:
            raise NoWorkError("No rule of the hook matches any more.")
        self._row, self._rule, self._registry, self._cache = row, rule, registry, cache
        self._deliveries = Deliveries(cache.store.database)
        self._name = names.model_name(rule.name, registry.event.model)

    def advance(self, submitter: Submitter) -> CompiledVersion | Problem | None:
        """The outcome, once the registry has been told; None while a job runs. Raises for a fault that may pass."""
        row = self._row
        version = Version.model_validate(row.version) if row.version else self._registry.find()
        try:
            outcome = self._compile(version, submitter)
        except (Problem, ModelError) as error:
            if is_transient(outcome := as_problem(error)):
                raise
        try:
            if outcome:
                self._registry.report(version, outcome)
        except Problem as problem:
            # The first cause is the one to keep.
            if is_transient(problem) or not isinstance(outcome, Problem):
                raise
        return outcome

    def _compile(self, version: Version, submitter: Submitter) -> CompiledVersion | Problem | None:
        row, cache = self._row, self._cache
        if row.job:
            job = cache.jobs.get(row.job)
            if job.problem:
                return Problem.from_document(job.problem.model_dump(exclude={"log"}))
            if row.source["rule"] == self._rule_digest() and not any(each.disproved for each in job.results):
                return self._publish(version, Source.model_validate(row.source["files"]), job.results)
        builds = [options for _, options in self._rule.builds()]
        for options in builds:  # before a download that would be for nothing
            submitter.targets.resolve(options)
        source = self._source(version)
        order = BatchRequest(builds=[Build(**dict(options), **dict(source)) for options in builds])
        found = submitter.submit(cache, order, {}, title=self._reference(version))
        if isinstance(found, AcceptedJob):
            self._deliveries.note(row, job=found.id, problem=None)
            return None
        return self._publish(version, source, found)

    def _reference(self, version: Version) -> str:
        return f"{self._name}:{names.segment(version.id)}"

    def _rule_digest(self) -> str:
        """Tells whether the rule has been edited while a job ran."""
        return digest_of(self._rule.model_dump(mode="json"))

    def _source(self, version: Version) -> Source:
        """Stored and held. A version that was fetched before, as when only an alias moves, is not fetched again."""
        cache, rule = self._cache, self._rule
        origin = digest_of([version.place, rule.model, rule.samples])
        for earlier in self._deliveries.of_lane(self._row):
            if earlier.source["origin"] == origin:
                try:
                    return self._keep(version, origin, Source.model_validate(earlier.source["files"]), {})
                except Problem as problem:
                    if problem.code != "missing_uploads":
                        raise
                    break
        files = self._registry.files(version, cache.settings.max_upload_files)
        with cache.store.scratch() as scratch, Spools.within(scratch) as spools:
            found = gather(files, rule, spools, cache.settings)
            source = Source(**found.build(Options()).model_dump(include=set(Source.model_fields)))
            return self._keep(version, origin, source, found.by_digest())

    def _keep(self, version: Version, origin: str, source: Source, received: dict[str, Path]) -> Source:
        with self._cache.sources_of(source, received):
            self._deliveries.note(
                self._row,
                source.digests(),
                version=version.model_dump(),
                model=self._reference(version),
                source={"origin": origin, "rule": self._rule_digest(), "files": source.model_dump()},
            )
        return source

    def _publish(self, version: Version, source: Source, answers: list[CompileResult]) -> CompiledVersion:
        """Only now, so that no name or alias ever leads to a version that does not compile."""
        cells = self._rule.builds()
        publisher = Publisher(self._cache.models, self._registry, self._row, self._deliveries.of_lane(self._row))
        # The first build's options, so that a machine which names the version gets what was built here.
        defaults = cells[0][1].model_copy(update={"target": DEFAULT_TARGET}).values_of(Defaults)
        with self._cache.sources_of(source, {}):
            aliases = publisher.publish(self._name, version, Publication.model_validate(dict(source) | defaults))
        builds = [(label, answer) for (label, _), answer in zip(cells, answers, strict=True)]
        return CompiledVersion(self._reference(version), aliases, builds, self._cache)
