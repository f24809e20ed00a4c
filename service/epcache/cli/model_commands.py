"""The commands that bring compiled models to where they are used: `model`, `pull`, `export` and `sidecar`."""

import contextlib
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from epcache.cli.parameters import Calibration, Json, Output, Place, Samples, SaveQuantized, with_flags
from epcache.cli.terminal import progress, table_or_json
from epcache_base.problems import Problem
from epcache_client.protocol.flags import flags_of
from epcache_client.protocol.spec import (
    BuildSpec,
    BundleOptions,
    MachineBundleOptions,
    MachineOptions,
    ProofOptions,
    validated,
)
from epcache_client.terminal import size, table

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
    device_source: Annotated[
        bool, typer.Option("--device-source", help="Let devices fall back on its source.")
    ] = False,
    publisher: Annotated[str | None, typer.Option(help="Who publishes it, for catalogues and packages.")] = None,
    license_name: Annotated[str | None, typer.Option("--license", help="Its licence, such as Apache-2.0.")] = None,
    license_uri: Annotated[str | None, typer.Option(metavar="URL", help="Where the licence's text is.")] = None,
    samples: Samples = None,
    calibration: Calibration = None,
    as_json: Json = False,
) -> None:
    """Upload a model or a folder as a version. Its options are the defaults for machines that ask for it."""
    from epcache.cli.builds import push_model
    from epcache.cli.local_files import InputPaths

    release = {"aliases": alias or [], "device_source": device_source, "publisher": publisher}
    release |= {"license": license_name, "license_uri": license_uri}
    _show(push_model(place, model, InputPaths.of(samples, calibration), reference, given, release), as_json)


@model_app.command("alias")
@with_flags()
def point(
    place: Place,
    alias: Annotated[str, typer.Argument(metavar="NAME:ALIAS", help="The alias.")],
    version: Annotated[str, typer.Argument(help="The version that it stands for.")],
    percent: Annotated[int, typer.Option(min=0, max=100, help="Move only this share of the machines.")] = 100,
    force: Annotated[bool, typer.Option("--force", help="Even if it is not built for the alias's machines.")] = False,
    max_failures: Annotated[
        float | None, typer.Option(min=0, max=1, help="Undo the rollout above this share of failures. Default: 0.2.")
    ] = None,
    min_machines: Annotated[
        int | None, typer.Option(min=1, help="But only once so many have tried. Default: 5.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Make or move an alias, such as minilm:prod."""
    terms = {"percent": percent, "force": force, "max_failures": max_failures, "min_machines": min_machines}
    given = {name: value for name, value in terms.items() if value is not None}
    with place.open() as client:
        _show(client.point(alias, version.removeprefix(f"{alias.partition(':')[0]}:"), **given), as_json)


@model_app.command()
@with_flags()
def history(
    place: Place, alias: Annotated[str, typer.Argument(metavar="NAME:ALIAS", help="The alias.")], as_json: Json = False
) -> None:
    """List who has moved an alias, and to what."""
    with place.open() as client:
        moves = client.alias_history(alias)
    rows = [("WHEN (UTC)", "FROM", "TO", "MACHINES", "BY")]
    for each in moves:
        by = str(each.by or f"the server. {each.reason}") + ", forced" * each.forced
        rows.append((f"{each.moved_at:%F %T}", each.previous or "", each.version or "deleted", f"{each.percent}%", by))
    table_or_json(rows, {"moves": moves}, as_json)


@model_app.command()
@with_flags()
def build(
    place: Place,
    reference: Annotated[str, typer.Argument(metavar="NAME:TAG", help="A version.")],
    as_json: Json = False,
) -> None:
    """Build a version for every kind of machine that has reported on its model."""
    from epcache.cli.listings import coverage_rows

    with progress() as show, place.open(show) as client:
        kinds = client.build_for_fleet(reference)
    if refused := [each for each in kinds if each.state == "refused"]:
        if not as_json:
            table(coverage_rows(kinds))
        detail = f"{reference} cannot be built for {len(refused)} of {len(kinds)} kinds of machine. {refused[0].detail}"
        raise Problem("not_built", detail, gaps=[each.model_dump() for each in refused])
    table_or_json(coverage_rows(kinds) if kinds else [("No machine has reported on it.",)], {"kinds": kinds}, as_json)


@model_app.command("set")
@with_flags()
def configure(
    place: Place,
    name: Annotated[str, typer.Argument(help="The model.")],
    build_for_fleet: Annotated[bool, typer.Option(help="Build each new version for every kind of machine seen.")],
) -> None:
    """Change a model's settings."""
    with place.open() as client:
        client.configure_model(name, build_for_fleet=build_for_fleet)


@app.command()
@with_flags()
def fleet(
    place: Place, name: Annotated[str | None, typer.Argument(help="Only this model.")] = None, as_json: Json = False
) -> None:
    """Show what the machines run, and who has fallen back."""
    from epcache.cli.listings import show_fleet

    with place.open() as client:
        found = client.fleet(name)
    if as_json:
        print(found.model_dump_json(indent=2))
    else:
        show_fleet(found)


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
        rows.append((each.reference, ", ".join(_aliases_of(each)), total, f"{each.created_at:%F %T}"))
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
@with_flags(flags_of(MachineOptions, BundleOptions, without=["target", "name"]))
def export(
    place: Place,
    given: dict[str, Any],
    reference: Annotated[str, typer.Argument(metavar="NAME:TAG", help="A version or an alias.")],
    target: Annotated[list[str], typer.Option(help="TARGET, or TARGET--TOOLCHAIN. Repeatable.")],
    output: Annotated[str, typer.Option("--output", "-o", metavar="DIR", help="The package's folder.")],
    no_source: Annotated[bool, typer.Option("--no-source", help="Leave out the CPU's variant.")] = False,
    as_json: Json = False,
) -> None:
    """Save a version for several targets, for use with no server.

    DIR becomes an ONNX Runtime model package, with the source as the CPU's variant. A miss is compiled.
    """
    from epcache_client.cli import export as command

    with progress() as show:
        saved = command.export(
            lambda: place.open(show), reference, target, given, output, show, with_source=not no_source
        )
    command.report_export(saved, output, with_source=not no_source, as_json=as_json)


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
        run_sidecar(through_server(place.server, place.settings.retry_timeout, output), listed, flags)
        return
    from epcache.app.local_client import SidecarCache  # slow, and not needed with a server

    with contextlib.closing(SidecarCache(place.settings)) as cache:
        run_sidecar(cache.connect, listed, flags)


def _show(version: "ModelVersion", as_json: bool) -> None:
    names = ", ".join([version.reference, *_aliases_of(version)])
    table_or_json([(names,)], version, as_json)


def _aliases_of(version: "ModelVersion") -> list[str]:
    return [*version.aliases, *(f"{percent}% of {alias}" for alias, percent in version.rollouts.items())]
