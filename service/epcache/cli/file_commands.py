"""The commands that work on one model file and need no cache."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

import ep_context
from epcache.cli.parameters import Json
from epcache.cli.terminal import table_or_json
from epcache_client.local.scratch_files import remove_leftovers, scratch_folder
from epcache_client.protocol.layout import index_beside
from epcache_client.terminal import silent, size

app = typer.Typer()

Model = Annotated[Path, typer.Argument(exists=True, dir_okay=False, help="An .onnx file.")]
OutputFile = Annotated[
    Path, typer.Option("--output", "-o", help="The .onnx to write, which may be MODEL itself, or a folder for it.")
]


@app.command()
def embed(model: Model, output: OutputFile, as_json: Json = False) -> None:
    """Write an EPContext model as one file that holds its blobs."""
    output = _output_file(model, output)
    with _staged(output) as staged:
        ep_context.embed(model, staged)
        _save([staged], model, output)
    _report([output], as_json)


@app.command()
def extract(model: Model, output: OutputFile, as_json: Json = False) -> None:
    """Write an EPContext model with its blobs in files beside it."""
    output = _output_file(model, output)
    with _staged(output) as staged:
        written = ep_context.extract(model, staged)
        _save(written, model, output)
    _report([output.with_name(path.name) for path in written], as_json)


@app.command()
def inspect(model: Model, as_json: Json = False) -> None:
    """Show a model's nodes, provider, version and compatibility."""
    from epcache.cli.listings import show_model

    info = ep_context.inspect_model(model)
    if as_json:
        print(json.dumps(info, indent=2))
    else:
        show_model(info)


def _output_file(model: Path, output: Path) -> Path:
    file = output if output.suffix.lower() == ".onnx" or output.is_file() else output / model.name
    file.parent.mkdir(parents=True, exist_ok=True)
    return file


@contextlib.contextmanager
def _staged(output: Path) -> Iterator[Path]:
    """Yield where to write `output` first, so that the next command can clear up if this one is killed."""
    remove_leftovers(output.parent)
    with scratch_folder(output.parent) as scratch:
        (scratch / "files").mkdir()
        yield scratch / "files" / output.name


def _save(written: list[Path], model: Path, output: Path) -> None:
    """Save the staged files, of which the model is the first."""
    from epcache_client.local.saving.file_sets import FileSet
    from epcache_client.local.saving.folder import Folder
    from epcache_client.local.saving.updates import save_results

    if output.exists() and output.samefile(model):  # the user asks for just this file to be rewritten
        for path in reversed(written):
            path.replace(output.with_name(path.name))
        return
    result = FileSet(output.name, index=index_beside(output.name))
    result = result.with_contents({path.name: path for path in reversed(written)})
    save_results([result], Folder(output.parent), lambda *_: iter(()), silent)


def _report(paths: list[Path], as_json: bool) -> None:
    sizes = {str(path): path.stat().st_size for path in paths}
    rows = [(f"Wrote {path} ({size(length)})",) for path, length in sizes.items()]
    table_or_json(rows, {"files": [{"path": path, "size": length} for path, length in sizes.items()]}, as_json)
