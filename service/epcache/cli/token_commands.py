"""`epcache token`. It works on the index itself, so it needs the server's settings and no token."""

import contextlib
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from epcache.cli.parameters import Config, DataDir, Json, read_settings
from epcache.cli.terminal import table_or_json
from epcache_client.terminal import say

if TYPE_CHECKING:
    from epcache.store.index.tokens import Tokens

app = typer.Typer(
    help="Make and revoke access tokens. From the first one on, a server needs them unless it is --open.",
    no_args_is_help=True,
)

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}


@app.command()
def create(
    name: Annotated[str, typer.Argument(help="What it is for.")] = "",
    scope: Annotated[
        Literal["device", "read", "compile", "admin", "agent", "metrics"],
        typer.Option(
            help="Each of the first four includes those before it. `device` gets only what an alias points to. `agent` "
            "is only for an agent, and `metrics` only reads the totals of all namespaces, for Prometheus."
        ),
    ] = "compile",
    namespace: Annotated[str | None, typer.Option(help="It sees only this one. Default: default.")] = None,
    expires: Annotated[str, typer.Option(metavar="90d|12h|never", help="How long it lasts.")] = "90d",
    data_dir: DataDir = None,
    config: Config = None,
    as_json: Json = False,
) -> None:
    """Print a new token. It is stored hashed, and cannot be shown again."""
    span = re.fullmatch("([1-9][0-9]{0,4})([smhd])", expires)
    if not span and expires != "never":
        raise typer.BadParameter("give a number with s, m, h or d, or `never`", param_hint="--expires")
    if not name.isprintable():
        raise typer.BadParameter("it must be printable text", param_hint="NAME")
    if namespace and scope == "metrics":
        raise typer.BadParameter("the scope metrics is for all namespaces; use read for one", param_hint="--namespace")
    with _tokens(config, data_dir, namespace) as (tokens, checked_namespace):
        seconds = int(span[1]) * _SECONDS[span[2]] if span else None
        token, secret = tokens.create(name, checked_namespace, scope, seconds)
    print(json.dumps({**token.model_dump(mode="json"), "token": secret}, indent=2) if as_json else secret)


@app.command("list")
def list_all(data_dir: DataDir = None, config: Config = None, as_json: Json = False) -> None:
    """List the tokens of all namespaces."""
    with _tokens(config, data_dir) as (tokens, _):
        found = tokens.all()
    rows = [("ID", "NAMESPACE", "SCOPE", "EXPIRES (UTC)", "NAME")]
    for each in found:
        expiry = f"{each.expires_at:%F %T}" if each.expires_at else "never"
        namespace = "*" if each.scope == "metrics" else each.namespace
        rows.append((each.id, namespace, each.scope, "revoked" if each.revoked else expiry, each.name))
    table_or_json(rows, {"tokens": found}, as_json)


@app.command()
def revoke(
    token_id: Annotated[str, typer.Argument(metavar="ID", help="From `epcache token list`, or the token itself.")],
    withdraw: Annotated[bool, typer.Option("--withdraw", help="Also all that its agents built and proved.")] = False,
    data_dir: DataDir = None,
    config: Config = None,
) -> None:
    """Make a token useless at once."""
    found = re.match("(?:epc_)?([0-9a-f]{12})(_|$)", token_id)
    token_id = found[1] if found else ""
    with _tokens(config, data_dir) as (tokens, _):
        tokens.revoke(token_id)
    say(f"Revoked {token_id}.")
    if withdraw:
        from epcache.store.namespace import withdrawal
        from epcache.store.store import Store

        with contextlib.closing(Store(read_settings(config, data_dir=data_dir))) as store:
            done = withdrawal.withdraw(store, token_id)
        say(f"Artifacts withdrawn: {done.artifacts}. Other artifacts that lost a proof: {done.proofs}.")
        say(f"Disproofs that no longer count: {done.disproofs}.")


@contextlib.contextmanager
def _tokens(config: Path | None, data_dir: Path | None, namespace: str | None = None) -> Iterator[tuple["Tokens", str]]:
    from epcache.store.index.tokens import Tokens
    from epcache.store.store import open_database

    settings = read_settings(config, data_dir=data_dir, namespace=namespace)
    with contextlib.closing(open_database(settings)) as database:
        yield Tokens(database), settings.namespace
