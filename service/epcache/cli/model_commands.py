"""The commands that bring compiled models to where they are used: `model`, `pull` and `sidecar`."""

import contextlib
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from epcache.cli.parameters import Calibration, Json, Output, Place, Samples, SaveQuantized, with_flags
from epcache.cli.terminal import table_or_json
from epcache_client.protocol.flags import flags_of
from epcache_client.protocol.spec import (
    BuildSpec,
    BundleOptions,
    MachineBundleOptions,
    MachineOptions,
    ProofOptions,
    validated,
)
from epcache_client.terminal import size

if TYPE_CHECKING:
    from epcache_client.protocol.models import ModelVersion

app = typer.Typer()
model_app = typer.Typer(help="Give models names and versions. A device then needs no source.", no_args_is_help=True)
app.add_typer(model_app, name="model")


@model_app.command()
@with_flags(flags_of(BuildSpec, ProofOptions, BundleOptions, without=["target"]))
def push(
    place: Place,
    given: dict[str, Any],
    model: Annotated[str, typer.Argument(help="An .onnx, a tar or zip of one, a folder, or hf://OWNER/REPO[/PATH].")],
    reference: Annotated[str, typer.Argument(metavar="NAME:VERSION", help="What to call it.")],
    alias: Annotated[list[str] | None, typer.Option(metavar="ALIAS", help="Move this alias to it. Repeatable.")] = None,
    samples: Samples = None,
    calibration: Calibration = None,
    as_json: Json = False,
) -> None:
    """Upload a model or a folder as a version. Its options are the defaults for machines that ask for it."""
    from epcache.cli.builds import push_model
    from epcache.cli.local_files import InputPaths

    _show(push_model(place, model, InputPaths.of(samples, calibration), reference, given, alias or []), as_json)


@model_app.command("alias")
@with_flags()
def point(
    place: Place,
    alias: Annotated[str, typer.Argument(metavar="NAME:ALIAS", help="The alias.")],
    version: Annotated[str, typer.Argument(help="The version that it stands for.")],
    as_json: Json = False,
) -> None:
    """Make or move an alias, such as minilm:prod."""
    with place.open() as client:
        _show(client.point(alias, version.removeprefix(f"{alias.partition(':')[0]}:")), as_json)


@model_app.command("list")
@with_flags()
def list_models(
    place: Place, name: Annotated[str | None, typer.Argument(help="Only this model.")] = None, as_json: Json = False
) -> None:
    """List the versions of your namespace's models."""
    with place.open() as client:
        found = list(client.models(name))
    rows = [("VERSION", "ALIASES", "SIZE", "ADDED (UTC)")]
    for each in found:
        total = size(sum(file.size for file in each.files))
        rows.append((f"{each.name}:{each.version}", ", ".join(each.aliases), total, f"{each.created_at:%F %T}"))
    table_or_json(rows, {"models": found}, as_json)


@model_app.command()
@with_flags()
def delete(
    place: Place, reference: Annotated[str, typer.Argument(metavar="NAME:TAG", help="A version or an alias.")]
) -> None:
    """Drop an alias, or a version that no alias points to."""
    with place.open() as client:
        client.delete_model(reference)


@app.command()
@with_flags(flags_of(MachineOptions, BundleOptions))
def pull(
    place: Place,
    given: dict[str, Any],
    model: Annotated[str, typer.Argument(help="NAME:TAG, a model's SHA-256, or a path. Write a folder as ./FOLDER.")],
    output: Output = ".",
    calibration: Calibration = None,
    save_quantized: SaveQuantized = None,
    as_json: Json = False,
) -> None:
    """Save what fits this machine, or a target.

    That is a model's artifact or a folder's bundle. A miss is compiled.
    """
    from epcache.cli.builds import Outputs, pull_model

    options = validated(MachineBundleOptions, given)
    pull_model(place, model, options, calibration or [], Outputs(output, save_quantized), as_json)


@app.command()
@with_flags(flags_of(MachineOptions, BundleOptions, without=["toolchain", "name", "force"]))
def sidecar(
    place: Place,
    given: dict[str, Any],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="DIR", help="The shared folder.")],
    model: Annotated[list[str] | None, typer.Argument(help="NAME:TAG, or the path of an .onnx or a folder.")] = None,
    models: Annotated[Path | None, typer.Option(metavar="FILE", help="A TOML file that lists models.")] = None,
    calibration: Calibration = None,
    once: Annotated[bool, typer.Option("--once", help="End when all are in place, as an init container.")] = False,
    strict: Annotated[bool, typer.Option("--strict", help="Never put a source in place of an artifact.")] = False,
    interval: Annotated[float, typer.Option(min=0.1, max=86400, help="Seconds between checks for a new version.")] = 30,
    host: Annotated[str, typer.Option(help="Where /readyz and /healthz listen.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="With 0, any free one.")] = 8001,
    as_json: Json = False,
) -> None:
    """Keep models and folders ready for this machine.

    A model is DIR/NAME/model.onnx, and a folder is DIR/NAME.
    With no server, it compiles them itself.
    """
    from epcache.config import logs
    from epcache_client.sidecar.model_list import read_model_list
    from epcache_client.sidecar.sidecar import SidecarFlags, run_sidecar, through_server

    given |= {"calibration": list(map(str, calibration))} if calibration else {}
    if given and not model:
        raise typer.BadParameter("--target, --dim and the like apply to models among the arguments; there is none")
    listed = read_model_list(models, model or [], given)
    logs.configure(place.settings.log_format)
    flags = SidecarFlags(output, strict, once, interval, host, port, as_json)
    if place.server:
        run_sidecar(through_server(place.server, place.settings.retry_timeout), listed, flags)
        return
    from epcache.app.local_client import SidecarCache  # slow, and not needed with a server

    with contextlib.closing(SidecarCache(place.settings)) as cache:
        run_sidecar(cache.connect, listed, flags)


def _show(version: "ModelVersion", as_json: bool) -> None:
    names = ", ".join([f"{version.name}:{version.version}", *version.aliases])
    table_or_json([(names,)], version, as_json)
