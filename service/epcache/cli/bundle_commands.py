"""The commands that look after cached folders: `epcache bundle`."""

from typing import Annotated

import typer

from epcache.cli.parameters import Json, Place, checked_key, with_flags
from epcache.cli.terminal import table_or_json

app = typer.Typer(help="List, pin and delete compiled folders, each as a whole.", no_args_is_help=True)
Key = Annotated[str, typer.Argument(callback=checked_key, help="From a result, or from `epcache bundle list`.")]


@app.command("list")
@with_flags()
def list_bundles(place: Place, as_json: Json = False) -> None:
    """List the bundles of your namespace."""
    with place.open() as client:
        found = list(client.bundles())
    rows = [(b.key, b.target, str(len(b.artifacts)), f"{b.used_at:%F %T}", "pinned" * b.pinned, b.title) for b in found]
    table_or_json([("KEY", "TARGET", "MODELS", "LAST USED (UTC)", "", "NAME"), *rows], {"bundles": found}, as_json)


@app.command()
@with_flags()
def pin(place: Place, key: Key) -> None:
    """Keep a bundle and all its artifacts from eviction and deletion."""
    with place.open() as client:
        client.pin_bundle(key, True)


@app.command()
@with_flags()
def unpin(place: Place, key: Key) -> None:
    """Let a bundle be evicted again."""
    with place.open() as client:
        client.pin_bundle(key, False)


@app.command()
@with_flags()
def delete(place: Place, key: Key) -> None:
    """Drop a bundle with its artifacts, except those that are pinned or part of another."""
    with place.open() as client:
        client.delete_bundle(key)
