"""The `epcache` command. Each command imports what it needs, so that `--help` is quick."""

import gc
import io
import signal
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from epcache.cli import (
    bundle_commands,
    file_commands,
    model_commands,
    store_commands,
    token_commands,
    toolchain_commands,
)
from epcache.cli.parameters import (
    Calibration,
    Config,
    DataDir,
    Force,
    Json,
    Output,
    Place,
    Samples,
    SaveQuantized,
    Toolchain,
    read_settings,
    with_flags,
)
from epcache_base.problems import Problem
from epcache_client.protocol.flags import flags_of
from epcache_client.protocol.spec import BundleOptions, Options
from epcache_client.terminal import EXIT_CODES, report_failure

app = typer.Typer(
    help="Compile ONNX models into proven, cached EPContext models.",
    epilog=f"To begin: epcache compile model.onnx --dim batch_size=1\n\n{EXIT_CODES}",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _print_version(requested: bool) -> None:
    if requested:
        from importlib import metadata

        print(f"epcache {metadata.version('epcache')}")
        raise typer.Exit


@app.callback()
def _root(
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass


@app.command()
def serve(
    host: Annotated[str | None, typer.Option(help="Default: 127.0.0.1.")] = None,
    port: Annotated[int | None, typer.Option(help="Default: 8000. With 0, any free one.")] = None,
    data_dir: DataDir = None,
    config: Config = None,
    is_open: Annotated[bool, typer.Option("--open", help="Let anyone in without a token.")] = False,
    jobs: Annotated[int | None, typer.Option(help="Jobs at once. Default: 2. With 0, workers do them all.")] = None,
) -> None:
    """Run the HTTP service, with its console at /."""
    settings = read_settings(config, host=host, port=port, data_dir=data_dir, open=is_open or None, jobs=jobs)
    from epcache.cli import processes

    processes.serve(settings)


@app.command()
def worker(
    target: Annotated[
        list[str] | None, typer.Option(metavar="PATTERN", help="Only such targets: 'qnn-*'. Repeatable.")
    ] = None,
    jobs: Annotated[int | None, typer.Option(help="Jobs at once. Default: 2.")] = None,
    memory: Annotated[str | None, typer.Option(metavar="SIZE", help="For all jobs. Default: 3/4 of all.")] = None,
    data_dir: DataDir = None,
    config: Config = None,
) -> None:
    """Run a fleet's jobs.

    It takes those for the targets that this machine can build.
    """
    settings = read_settings(config, data_dir=data_dir, jobs=jobs, worker_memory=memory, worker_targets=target or None)
    from epcache.cli import processes

    processes.work(settings)


@app.command("compile")
@with_flags(flags_of(Options, BundleOptions))
def compile_command(
    place: Place,
    given: dict[str, Any],
    model: Annotated[str, typer.Argument(help="An .onnx, a tar or zip of one, a folder, or hf://OWNER/REPO[/PATH].")],
    output: Output = ".",
    samples: Samples = None,
    calibration: Calibration = None,
    save_quantized: SaveQuantized = None,
    reference: Annotated[
        str | None, typer.Option(metavar="FLOAT.onnx", help="The model before quantising, to report what that cost.")
    ] = None,
    inside: Annotated[str | None, typer.Option("--model", metavar="PATH", help="Which model of an archive.")] = None,
    as_json: Json = False,
) -> None:
    """Compile a model, or every model of a folder.

    The result is taken from the cache if it is there, and is saved.
    """
    from epcache.cli.builds import Outputs, SourcePaths, compile_model
    from epcache.cli.local_files import InputPaths

    paths = SourcePaths(model, InputPaths.of(samples, calibration), inside, reference)
    compile_model(place, paths, given, Outputs(output, save_quantized), as_json)


@app.command()
@with_flags()
def matrix(
    place: Place,
    file: Annotated[Path, typer.Argument(help="A TOML file of builds and targets.")],
    output: Output = ".",
    package: Annotated[bool, typer.Option("--package", help="Make DIR an ONNX Runtime model package.")] = False,
    force: Force = False,
    locked: Annotated[bool, typer.Option("--locked", help="Only fetch what the lock file names, or fail.")] = False,
    lock_file: Annotated[Path | None, typer.Option(metavar="PATH", help="Default: beside FILE, as NAME.lock.")] = None,
    as_json: Json = False,
) -> None:
    """Compile several models or shapes for several targets.

    The results go into DIR/TARGET/, and their keys and digests into a lock file.
    """
    from epcache.cli.matrices import MatrixFlags, compile_matrix

    if locked and force:
        raise typer.BadParameter("--locked never compiles, so it cannot go with --force")
    compile_matrix(place, file, output, MatrixFlags(package, force, locked, lock_file), as_json)


@app.command()
@with_flags()
def targets(place: Place, toolchain: Toolchain = "default", as_json: Json = False) -> None:
    """List what can be built, and why the rest cannot."""
    from epcache.cli.listings import show_targets

    with place.open() as client:
        found = client.targets(toolchain)
    if as_json:
        print(found.model_dump_json(indent=2))
    else:
        show_targets(found)


app.add_typer(model_commands.app)
app.add_typer(file_commands.app)
app.add_typer(store_commands.app)
app.add_typer(bundle_commands.app, name="bundle")
app.add_typer(token_commands.app, name="token")
app.add_typer(toolchain_commands.app, name="toolchain")


def main() -> None:
    """Run the command, and turn a failure into a message and an exit status."""
    # As an exception, so that partial files and scratch folders are removed.
    is_service = sys.argv[1:2] in (["serve"], ["worker"], ["sidecar"]) and "--once" not in sys.argv
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0 if is_service else 128 + signal.SIGTERM))
    gc.set_threshold(10_000)  # a start is mostly imports, which leave nothing to collect
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    try:
        app(prog_name="epcache")
    except (Problem, OSError) as error:
        sys.exit(report_failure(error, "--json" in sys.argv))
