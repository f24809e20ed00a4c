"""Keep what a registry was told true: take a result back when it is disproved, and put its repair in its place."""

import contextlib

from epcache.app.bundles import Bundler
from epcache.config.hooks import RegistryHook
from epcache.domain.errors import Outage
from epcache.domain.results import files_of
from epcache.hooks.intake import registry_class
from epcache.hooks.records import ReportedResult
from epcache.hooks.registry import NothingToImportError
from epcache.store.index.deliveries import DeliveryRow, RegistryResults
from epcache.store.namespace.cache import Cache
from epcache_base.problems import Problem
from epcache_client.protocol.builds import CompileResult
from epcache_client.protocol.bundles import BundleResult


def follow_result(row: DeliveryRow, cache: Cache, place: str, reported: ReportedResult) -> None:
    """Record what the registry now has at `place`, so that it is told of any change."""
    results = RegistryResults(cache.store.database, row)
    _save(results, place, reported)
    if _disproof_of(reported, cache):  # it came before there was a record to find
        results.announce(place)


def update_result(row: DeliveryRow, hook: RegistryHook, cache: Cache) -> None:
    """Bring one place up to date with its key. Any process may run this, any number of times."""
    results, place = RegistryResults(cache.store.database, row), row.event["place"]
    if (stored := results.get(place)) is None:
        raise NothingToImportError("The registry has another result there now.")
    reported = ReportedResult.model_validate(stored)
    with contextlib.closing(registry_class(hook)(hook, reported.event)) as registry:
        if not registry.is_ours(reported):
            results.put(place, [], {})
            raise NothingToImportError("Somebody has removed or replaced the result in the registry.")
        if problem := _disproof_of(reported, cache):
            # First, or a gap would be taken for somebody else's doing. Tags of one result may go together.
            for other, twin in _of_same_version(results, place, reported):
                if twin.result.files == reported.result.files and registry.is_ours(twin):
                    _save(results, other, twin.model_copy(update={"is_withdrawn": True}))
            reported.is_withdrawn = True
            _save(results, place, reported)
            registry.withdraw(reported, problem)
        if reported.is_withdrawn and (result := _sound_result(reported.result, cache)):
            reported.result, reported.is_withdrawn = result, False
            is_last = not any(each.is_withdrawn for _, each in _of_same_version(results, place, reported))
            registry.restore(reported, cache, is_last=is_last)
            follow_result(row, cache, place, reported)


def _save(results: RegistryResults, place: str, reported: ReportedResult) -> None:
    results.put(place, {each.key for each in reported.artifacts}, reported.to_column())


def _disproof_of(reported: ReportedResult, cache: Cache) -> Problem | None:
    try:
        for each in reported.artifacts:
            cache.check_copy(each.key, [file.sha256 for file in each.files])
    except Problem as problem:
        if problem.code != "disproved":
            raise
        return problem
    return None


def _sound_result(earlier: CompileResult | BundleResult, cache: Cache) -> CompileResult | BundleResult | None:
    """Return a result with the files that it has now, unless they are disproved or gone."""
    try:
        if isinstance(earlier, BundleResult):
            return Bundler(cache).get(earlier.key)
        files = files_of(cache.servable(earlier.key), earlier.model, embed=False)
        return earlier.model_copy(update={"files": files})
    except Outage:
        raise
    except Problem:
        return None


def _of_same_version(results: RegistryResults, place: str, own: ReportedResult) -> list[tuple[str, ReportedResult]]:
    """Return the version's other places, with what is there."""
    others = ((each.place, ReportedResult.model_validate(each.record)) for each in results.all() if each.place != place)
    return [(at, each) for at, each in others if (each.event.model, each.version) == (own.event.model, own.version)]
