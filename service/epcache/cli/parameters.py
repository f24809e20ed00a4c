"""Flags that several commands share."""

import contextlib
import functools
import inspect
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple, TypeAlias

import typer

from epcache_client.protocol.flags import Flag, read_flags
from epcache_client.protocol.input_data import CALIBRATION_HELP, SAVE_QUANTISED_HELP
from epcache_client.protocol.spec import BundleOptions, Options, validated
from epcache_client.terminal import Show, silent

if TYPE_CHECKING:
    from epcache.app.local_client import LocalClient
    from epcache.config.settings import Settings
    from epcache_client.http.client import Client

AnyClient: TypeAlias = "Client | LocalClient"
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
Calibration = Annotated[list[Path] | None, typer.Option(metavar="PATH", help=f"{CALIBRATION_HELP} Repeatable.")]
SaveQuantized = Annotated[str | None, typer.Option(metavar="DIR", help=SAVE_QUANTISED_HELP)]
Toolchain = Annotated[str, typer.Option(help="A name from `epcache toolchain list`.")]


class Place(NamedTuple):
    """Where a command does its work: on a server, or with `server` None, in this process."""

    settings: "Settings"
    server: str | None

    def open(self, show: Show = silent) -> "contextlib.closing[AnyClient]":
        """Open the server or the local cache. `show` is told what is going on."""
        if self.server:
            from epcache_client.http.client import Client

            return contextlib.closing(Client(self.server, patience=self.settings.retry_timeout, progress=show))
        from epcache.app.local_client import LocalClient  # slow, and not needed with a server

        return contextlib.closing(LocalClient(self.settings, show))


def with_flags(flags: Sequence[Flag] = ()) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Give a command the flags that stand for two of its parameters.

    `given` gets those of `flags` that were typed, as a dict of options. `place` gets --data-dir, --server and --config.
    """

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(command)
        def run(data_dir: DataDir, server: ServerUrl, config: Config, **typed: Any) -> None:
            given = {"given": read_flags(flags, typed)} if flags else {}
            command(**given, place=_place(data_dir, server, config), **{each.name: typed[each.name] for each in own})

        own = [each for each in inspect.signature(command).parameters.values() if each.name not in ("given", "place")]
        every = [*map(_parameter, flags), *own, *inspect.signature(_place).parameters.values()]
        run.__signature__ = inspect.Signature([each.replace(kind=each.KEYWORD_ONLY) for each in every])  # type: ignore[attr-defined]
        run.__annotations__ = {each.name: each.annotation for each in every}
        return run

    return decorate


def _parameter(flag: Flag) -> inspect.Parameter:
    kind: Any = list[str] if flag.is_repeatable else flag.value_type
    spelling = flag.spelling
    if flag.choices:
        kind = Literal[flag.choices]
    if flag.is_switch:
        kind = bool
        spelling += f"/--no-{spelling[2:]}" if flag.has_negation else ""
    annotation = Annotated[kind | None, typer.Option(spelling, metavar=flag.metavar, help=flag.help)]
    return inspect.Parameter(flag.name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def checked_key(text: str) -> str:
    """Return an argument that is the key of an artifact or a bundle."""
    if not re.fullmatch("[0-9a-f]{64}", text):
        raise typer.BadParameter("a key has 64 hexadecimal digits")
    return text


def split_options(given: dict[str, Any]) -> tuple[Options, BundleOptions]:
    """Return the flags that were typed as the options of a build, and those of a folder."""
    of_folder = {name: value for name, value in given.items() if name in BundleOptions.model_fields}
    of_build = {name: value for name, value in given.items() if name not in of_folder}
    return validated(Options, of_build), validated(BundleOptions, of_folder)


def read_settings(config: Path | None, **flags: Any) -> "Settings":
    """Call `load_settings`, which is imported only now so that `--help` is quick."""
    from epcache.config.settings import load_settings

    return load_settings(config, **flags)


def _place(data_dir: DataDir = None, server: ServerUrl = None, config: Config = None) -> Place:
    if data_dir and server:
        raise typer.BadParameter("give --data-dir or --server, not both")
    if not (data_dir or server):
        server = os.environ.get("EPCACHE_SERVER")
    return Place(read_settings(config, data_dir=data_dir), server)
