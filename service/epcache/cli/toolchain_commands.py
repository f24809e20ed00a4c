"""`epcache toolchain`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from epcache.cli.parameters import Config, DataDir, Json, read_settings
from epcache.cli.terminal import progress, table_or_json
from epcache_client.terminal import say

if TYPE_CHECKING:
    from epcache.steps.toolchains import Toolchain, Toolchains

app = typer.Typer(help="Keep other builds of the vendor packages.", no_args_is_help=True)


@app.command()
def add(
    name: Annotated[str, typer.Argument(help="What requests will call it.")],
    packages: Annotated[list[str] | None, typer.Argument(help="As for pip: onnxruntime-ep-openvino==1.7.0")] = None,
    platform: Annotated[
        str | None, typer.Option(help="windows-amd64 has the NPU compilers that exist only for Windows. It needs Wine.")
    ] = None,
    config: Config = None,
    data_dir: DataDir = None,
    as_json: Json = False,
) -> None:
    """Install vendor packages into an environment of their own. The matching `openvino` is added."""
    with progress() as show:
        show("installing")
        toolchain = _toolchains(config, data_dir).add(name, packages or [], platform)
    table_or_json([_row(toolchain)], toolchain, as_json)


@app.command("list")
def list_all(config: Config = None, data_dir: DataDir = None, as_json: Json = False) -> None:
    """List the toolchains and their vendor packages."""
    found = _toolchains(config, data_dir).describe_all()
    table_or_json([_row(each) for each in found], {"toolchains": found}, as_json)


@app.command()
def remove(
    name: Annotated[str, typer.Argument(help="From `epcache toolchain list`.")],
    config: Config = None,
    data_dir: DataDir = None,
) -> None:
    """Delete a toolchain. What it compiled stays in the cache."""
    _toolchains(config, data_dir).remove(name)
    say(f"Removed {name}.")


def _toolchains(config: Path | None, data_dir: Path | None) -> "Toolchains":
    from epcache.steps.toolchains import Toolchains

    return Toolchains(read_settings(config, data_dir=data_dir).data_dir)


def _row(toolchain: "Toolchain") -> tuple[str, str]:
    packages = " ".join(f"{package}=={version}" for package, version in toolchain.packages.items())
    return toolchain.name, packages + (f" for {toolchain.platform}" if toolchain.platform else "")
