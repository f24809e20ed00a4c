"""Flags that several commands share."""

import contextlib
import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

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
Dims = Annotated[list[str] | None, typer.Option(metavar="NAME=N", help="Fix a dimension. Repeatable.")]
Shapes = Annotated[list[str] | None, typer.Option(metavar="INPUT=1x3x8", help="Fix an input's shape. Repeatable.")]
Embed = Annotated[bool, typer.Option("--embed", help="Write one .onnx that holds the blob.")]
ResultName = Annotated[str | None, typer.Option(help="The result's name. Default: MODEL_ctx.onnx.")]
Precision = Annotated[Literal["f32", "bf16", "f16"] | None, typer.Option(help="Default: the target's own.")]
ProviderOptions = Annotated[list[str] | None, typer.Option(metavar="NAME=VALUE", help="A provider option. Repeatable.")]
Samples = Annotated[
    list[Path] | None, typer.Option(metavar="PATH", help="An .npz, or a folder of test data, to prove on.")
]
Tolerance = Annotated[float | None, typer.Option(help="The largest relative error of an output.")]
Cpu = Annotated[
    list[str] | None, typer.Option(metavar="NAME", help="Keep an operator type or a node on the CPU. Repeatable.")
]
Require = Annotated[Literal["outputs", "load"] | None, typer.Option(help="Fail if less than this is proven.")]
Toolchain = Annotated[str, typer.Option(help="A name from `epcache toolchain list`.")]


def place_of_work(config: Path | None, data_dir: Path | None, server: str | None) -> tuple["Settings", str | None]:
    from epcache.config.settings import load_settings

    if data_dir and server:
        raise typer.BadParameter("give --data-dir or --server, not both")
    return load_settings(config, data_dir=data_dir), server or (None if data_dir else os.environ.get("EPCACHE_SERVER"))


def backend_for(config: Path | None, data_dir: Path | None, server: str | None) -> "contextlib.closing[CacheBackend]":
    from epcache.app.backend import open_backend

    return open_backend(*place_of_work(config, data_dir, server), lambda _: None)
