"""The commands that look after the store: `artifact`, `explain`, `deliveries`, `gc`, `fsck` and `doctor`."""

import contextlib
import itertools
from typing import TYPE_CHECKING, Annotated

import typer

from epcache.cli.parameters import (
    Config,
    DataDir,
    Json,
    Place,
    ServerUrl,
    Toolchain,
    checked_key,
    read_settings,
    with_flags,
)
from epcache.cli.terminal import progress, table_or_json
from epcache_client.terminal import say, size

if TYPE_CHECKING:
    from epcache_client.protocol.listings import ArtifactSummary
    from epcache_client.protocol.manifest import DisproofHistory

app = typer.Typer()
artifact_app = typer.Typer(help="List, pin, delete and reinstate cached results.", no_args_is_help=True)
app.add_typer(artifact_app, name="artifact")

Key = Annotated[str, typer.Argument(callback=checked_key, help="From a result, or from `epcache artifact list`.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Only say what would be done.")]


@artifact_app.command("list")
@with_flags()
def list_artifacts(place: Place, as_json: Json = False) -> None:
    """List the artifacts of your namespace."""
    with place.open() as client:
        found = list(client.artifacts())
    rows = [(a.key, a.target, size(a.size), f"{a.used_at:%F %T}", _marks(a), a.title or "") for a in found]
    table_or_json([("KEY", "TARGET", "SIZE", "LAST USED (UTC)", "", "NAME"), *rows], {"artifacts": found}, as_json)


def _marks(artifact: "ArtifactSummary") -> str:
    marks = {"pinned": artifact.pinned, "disproved": artifact.disproved, "predates checks": artifact.predates_checks}
    return ", ".join(mark for mark, applies in marks.items() if applies)


@artifact_app.command()
@with_flags()
def pin(place: Place, key: Key) -> None:
    """Keep an artifact from eviction and deletion."""
    with place.open() as client:
        client.pin(key, True)


@artifact_app.command()
@with_flags()
def unpin(place: Place, key: Key) -> None:
    """Let an artifact be evicted again."""
    with place.open() as client:
        client.pin(key, False)


@artifact_app.command()
@with_flags()
def delete(place: Place, key: Key) -> None:
    """Drop an artifact and its source."""
    with place.open() as client:
        client.delete(key)


@artifact_app.command()
@with_flags()
def disproofs(place: Place, key: Key, as_json: Json = False) -> None:
    """List who has disproved and reinstated a key."""
    with place.open() as client:
        _show_history(client.disproofs(key), as_json)


@artifact_app.command()
@with_flags()
def reinstate(
    place: Place,
    key: Key,
    every: Annotated[bool, typer.Option("--every", help="Undo the disproofs of its earlier builds too.")] = False,
    as_json: Json = False,
) -> None:
    """Undo a disproof, so that the files are served and trusted again."""
    with place.open() as client:
        _show_history(client.reinstate(key, every=every), as_json)


def _show_history(history: "DisproofHistory", as_json: bool) -> None:
    events = [(each.at, "disproved", each.by, each.detail) for each in history.disproofs]
    for each in history.reinstatements:
        events += [(undone.at, "disproved, undone", undone.by, undone.detail) for undone in each.disproofs]
        events.append((each.at, "reinstated", each.by, ""))
    events.sort(key=lambda event: event[0])
    rows = [(f"{at:%F %T}", what, str(by or "not recorded"), detail) for at, what, by, detail in events]
    table_or_json([("AT (UTC)", "WHAT", "BY", ""), *rows], history, as_json)


@app.command()
@with_flags()
def explain(place: Place, first: Key, second: Key, as_json: Json = False) -> None:
    """Say how two artifacts differ.

    That may be in the model, the shapes, the toolchain or the options.
    """
    from epcache.domain import differences

    with place.open() as client:
        found = differences.explain(client.manifest(first), client.manifest(second))
    rows = [(each.label, each.first, each.second) for each in found.differences]
    table_or_json([("DIFFERS", "FIRST", "SECOND"), *rows] if rows else [], found, as_json)
    if not as_json and (caveat := differences.caveat(found)):
        say(caveat)


@app.command()
def deliveries(
    retry: Annotated[str | None, typer.Option(metavar="ID", help="Start this failed one again.")] = None,
    limit: Annotated[int, typer.Option(min=1, help="How many to list.")] = 50,
    server: ServerUrl = None,
    as_json: Json = False,
) -> None:
    """List what a server's hooks have received and sent. The newest come first."""
    from epcache_client.http.client import Client

    with Client(server) as client:
        found = [client.retry(retry)] if retry else list(itertools.islice(client.deliveries(), limit))
    rows = [("ID", "HOOK", "AT (UTC)", "SUBJECT", "STATUS", "")]
    for each in found:
        why = each.problem.detail if each.problem else each.reason or ""
        rows.append((each.id, each.hook, f"{each.created_at:%F %T}", each.subject, each.status, why))
    table_or_json(rows, {"deliveries": found}, as_json)


@app.command()
def gc(dry_run: DryRun = False, data_dir: DataDir = None, config: Config = None, as_json: Json = False) -> None:
    """Evict down to the quotas and max_age_days. What dead processes left is swept too."""
    from epcache.store.retention.eviction import evict, has_limits
    from epcache.store.store import Store

    settings = read_settings(config, data_dir=data_dir)
    with contextlib.closing(Store(settings)) as store:
        evicted = evict(store, settings, store.database.now(), dry_run=dry_run)
        if not dry_run:
            store.sweep()
            store.collector.abort_unfinished(always=True)
    freed = sum(each.freed_bytes for each in evicted)
    rows = [(each.namespace, each.key, each.reason, size(each.freed_bytes)) for each in evicted]
    table_or_json(rows, {"dry_run": dry_run, "freed_bytes": freed, "evicted": evicted}, as_json)
    if not as_json:
        hint = "" if has_limits(settings) else " None of max_store_size, namespace_quotas and max_age_days is set."
        bundles = sum(each.kind == "bundle" for each in evicted)
        what = f"{len(evicted) - bundles} artifacts" + (f" and {bundles} bundles" if bundles else "")
        say(f"{'Would evict' if dry_run else 'Evicted'} {what}, {size(freed)}.{hint}")


@app.command()
def fsck(
    dry_run: DryRun = False,
    adopt_store: Annotated[
        bool, typer.Option("--adopt-store", help="First take the object store over from the index that this replaces.")
    ] = False,
    data_dir: DataDir = None,
    config: Config = None,
    as_json: Json = False,
) -> None:
    """Hash every stored blob, and drop what is damaged.

    The next request rebuilds it. With --dry-run, damage exits with 1.
    """
    from epcache.store.retention.fsck import check_store
    from epcache.store.store import Store

    if adopt_store and dry_run:
        raise typer.BadParameter("--adopt-store changes the store, so it cannot be a --dry-run.")
    settings = read_settings(config, data_dir=data_dir)
    with progress() as show, contextlib.closing(Store(settings, adopt=adopt_store)) as store:
        checked = check_store(store, show, repair=not dry_run)
    table_or_json([(each.namespace, each.what, each.fault) for each in checked.damage], checked, as_json)
    if not as_json:
        dropped = "" if dry_run else ", and dropped"
        outcome = f"{len(checked.damage)} damaged{dropped}" if checked.damage else "all sound"
        say(f"Checked {checked.blobs} blobs and {checked.artifacts} artifacts: {outcome}.")
    raise typer.Exit(1 if dry_run and checked.damage else 0)


@app.command()
def doctor(
    target: Annotated[list[str] | None, typer.Option(metavar="TARGET", help="Only this target. Repeatable.")] = None,
    toolchain: Toolchain = "default",
    data_dir: DataDir = None,
    config: Config = None,
    as_json: Json = False,
) -> None:
    """Check the database, the store and the compilers. A tiny model is built for each of this machine's targets."""
    from epcache.cli.doctor import examine

    with progress() as show:
        findings = list(examine(read_settings(config, data_dir=data_dir), toolchain, target or [], show))
    rows = [("ok" if each.ok else "FAILED", each.what, f"{each.seconds:.1f} s", each.detail) for each in findings]
    table_or_json(rows, {"checks": findings}, as_json)
    raise typer.Exit(0 if all(each.ok for each in findings) else 3)
