"""Flags that several commands share."""

import contextlib
import functools
import inspect
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from epcache_client.flags import Flag, read_flags

if TYPE_CHECKING:
    from epcache.app.backend import CacheBackend
    from epcache.config.settings import Settings

Config = Annotated[Path | None, typer.Option(envvar="EPCACHE_CONFIG", help="A TOML file of settings.")]
DataDir = Annotated[Path | None, typer.Option(help="Where the cache is kept. Default: ~/.cache/epcache.")]
ServerUrl = Annotated[
    str | None, typer.Option("--server", metavar="URL", help="Use this server. Default: EPCACHE_SERVER, or none.")
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON; on failure, the problem document.")]
Output = Annotated[str, typer.Option("--output", "-o", metavar="DIR", help="A folder, or s3://BUCKET/PREFIX.")]
Force = Annotated[bool, typer.Option("--force", help="Compile again, even if the result is cached.")]
Samples = Annotated[
    list[Path] | None, typer.Option(metavar="PATH", help="An .npz, or a folder of test data, to prove on.")
]
Toolchain = Annotated[str, typer.Option(help="A name from `epcache toolchain list`.")]


def with_options(flags: list[Flag]) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Give a command `flags` in place of its first parameter, which gets the options that were given, as a dict."""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(command)
        def run(**typed: Any) -> None:
            command(read_flags(flags, typed), **{each.name: typed[each.name] for each in own})

        _, *own = inspect.signature(command).parameters.values()
        keywords = [each.replace(kind=each.KEYWORD_ONLY) for each in own]
        parameters = [keywords[0], *map(_parameter, flags), *keywords[1:]]
        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {each.name: each.annotation for each in parameters}
        return run

    return decorate


def _parameter(flag: Flag) -> inspect.Parameter:
    kind: Any = list[str] if flag.is_repeatable else str
    spelling = flag.spelling
    if flag.choices:
        kind = Literal[flag.choices]
    if flag.is_switch:
        kind = bool
        spelling += f"/--no-{spelling[2:]}" if flag.field.default else ""
    annotation = Annotated[kind | None, typer.Option(spelling, metavar=flag.metavar, help=flag.help)]
    return inspect.Parameter(flag.name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def read_settings(config: Path | None, **flags: Any) -> "Settings":
    """Call `load_settings`, which is imported only now so that `--help` is quick."""
    from epcache.config.settings import load_settings

    return load_settings(config, **flags)


def settings_and_server(config: Config, data_dir: DataDir, server: ServerUrl) -> tuple["Settings", str | None]:
    """Return the settings, and the URL of the server to use, or None to work in this process."""
    if data_dir and server:
        raise typer.BadParameter("give --data-dir or --server, not both")
    if not (data_dir or server):
        server = os.environ.get("EPCACHE_SERVER")
    return read_settings(config, data_dir=data_dir), server


def backend_for(config: Config, data_dir: DataDir, server: ServerUrl) -> "contextlib.closing[CacheBackend]":
    """Open the server or the local cache that the flags name."""
    from epcache.app.backend import open_backend

    return open_backend(*settings_and_server(config, data_dir, server), lambda _: None)
