"""The commands that bring compiled models to where they are used: `model`, `pull` and `sidecar`."""

import contextlib
import json
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Annotated, Any

import typer

from epcache.cli.parameters import (
    Config,
    DataDir,
    Json,
    Output,
    Samples,
    ServerUrl,
    backend_for,
    place_of_work,
    with_options,
)
from epcache.cli.terminal import table
from epcache_client.flags import flags_of
from epcache_client.spec import BuildSpec, MachineOptions, Options, ProofOptions, validated
from epcache_client.terminal import say, size

if TYPE_CHECKING:
    from epcache_client.model_wire import ModelVersion

app = typer.Typer()
model_app = typer.Typer(help="Give models names and versions. A device then needs no source.", no_args_is_help=True)
app.add_typer(model_app, name="model")


@model_app.command()
@with_options(flags_of(BuildSpec, ProofOptions, without=["target"]))
def push(
    given: dict[str, Any],
    model: Annotated[str, typer.Argument(help="An .onnx file, a tar or zip, or hf://OWNER/REPO/PATH.")],
    reference: Annotated[str, typer.Argument(metavar="NAME:VERSION", help="What to call it.")],
    alias: Annotated[list[str] | None, typer.Option(metavar="ALIAS", help="Move this alias to it. Repeatable.")] = None,
    samples: Samples = None,
    data_dir: DataDir = None,
    server: ServerUrl = None,
    config: Config = None,
    as_json: Json = False,
) -> None:
    """Upload a model as a version. Its options are the defaults for machines that ask for it."""
    from epcache.cli.building import push_model

    options = validated(Options, given)
    place = place_of_work(config, data_dir, server)
    _show([push_model(*place, (model, None, samples or []), reference, options, alias or [])], as_json, single=True)


@model_app.command("alias")
def point(
    alias: Annotated[str, typer.Argument(metavar="NAME:ALIAS", help="The alias.")],
    version: Annotated[str, typer.Argument(help="The version that it stands for.")],
    data_dir: DataDir = None,
    server: ServerUrl = None,
    config: Config = None,
    as_json: Json = False,
) -> None:
    """Make or move an alias, such as minilm:prod."""
    with backend_for(config, data_dir, server) as backend:
        _show([backend.point(alias, version.removeprefix(f"{alias.partition(':')[0]}:"))], as_json, single=True)


@model_app.command("list")
def list_models(
    name: Annotated[str | None, typer.Argument(help="Only this model.")] = None,
    data_dir: DataDir = None,
    server: ServerUrl = None,
    config: Config = None,
    as_json: Json = False,
) -> None:
    """List the versions of your namespace's models."""
    with backend_for(config, data_dir, server) as backend:
        _show(list(backend.models(name)), as_json, single=False)


@model_app.command()
def delete(
    reference: Annotated[str, typer.Argument(metavar="NAME:TAG", help="A version or an alias.")],
    data_dir: DataDir = None,
    server: ServerUrl = None,
    config: Config = None,
) -> None:
    """Drop an alias, or a version that no alias points to."""
    with backend_for(config, data_dir, server) as backend:
        backend.delete_model(reference)


@app.command()
@with_options(flags_of(MachineOptions))
def pull(
    given: dict[str, Any],
    model: Annotated[str, typer.Argument(help="NAME:TAG, a model's SHA-256, or a path.")],
    output: Output = ".",
    data_dir: DataDir = None,
    server: ServerUrl = None,
    config: Config = None,
    as_json: Json = False,
) -> None:
    """Save a model's artifact for this machine, or for a target. It is compiled if it has to be."""
    from epcache.cli.building import pull_model
    from epcache.cli.reports import show_answer
    from epcache.cli.saving import open_destination

    options = validated(MachineOptions, given)
    settings, server = place_of_work(config, data_dir, server)
    destination = open_destination(output, settings)
    answer = pull_model(settings, server, model, options, destination)
    if as_json:
        print(answer.model_dump_json(indent=2))
    else:
        show_answer(answer, destination.name_of(PurePosixPath(answer.model)))


@app.command()
@with_options(flags_of(MachineOptions, without=["toolchain", "name", "force"]))
def sidecar(
    given: dict[str, Any],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="DIR", help="The shared folder.")],
    model: Annotated[list[str] | None, typer.Argument(help="NAME:TAG, or the path of an .onnx.")] = None,
    models: Annotated[Path | None, typer.Option(metavar="FILE", help="A TOML file that lists models.")] = None,
    once: Annotated[bool, typer.Option("--once", help="End when all are in place, as an init container.")] = False,
    strict: Annotated[bool, typer.Option("--strict", help="Never put a source in place of an artifact.")] = False,
    interval: Annotated[float, typer.Option(min=0.1, max=86400, help="Seconds between looks at the source.")] = 30,
    host: Annotated[str, typer.Option(help="Where /readyz and /healthz listen.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="With 0, any free one.")] = 8001,
    data_dir: DataDir = None,
    server: ServerUrl = None,
    config: Config = None,
    as_json: Json = False,
) -> None:
    """Keep models ready for this machine as DIR/NAME/model.onnx. With no server, it compiles them itself."""
    from epcache.config import logs
    from epcache.sidecar.model_list import read_model_list
    from epcache.sidecar.running import Sidecar

    if given and not model:
        raise typer.BadParameter(
            "--target, --dim and the like are for the models among the arguments, and there is none"
        )
    validated(MachineOptions, given)  # so that a mistake is named as in any other command
    listed = read_model_list(models, model or [], given)
    settings, server = place_of_work(config, data_dir, server)
    logs.configure(settings.log_format)
    with contextlib.closing(Sidecar(settings, server, output, listed, strict=strict)) as running:
        running.once() if once else running.run(host, port, interval)
        if as_json:
            print(json.dumps(running.status(), indent=2))


def _show(versions: list["ModelVersion"], as_json: bool, *, single: bool) -> None:
    if as_json:
        dumped = [each.model_dump(mode="json") for each in versions]
        print(json.dumps(dumped[0] if single else {"models": dumped}, indent=2))
    elif single:
        say(f"{versions[0].name}:{versions[0].version}" + "".join(f", {alias}" for alias in versions[0].aliases))
    else:
        rows = [
            (f"{v.name}:{v.version}", ", ".join(v.aliases), size(sum(f.size for f in v.files)), f"{v.created_at:%F %T}")
            for v in versions
        ]
        table([("VERSION", "ALIASES", "SIZE", "ADDED (UTC)"), *rows])
