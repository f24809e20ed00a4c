"""The commands that work on one model file and need no cache."""

import json
from pathlib import Path
from typing import Annotated

import typer

import ep_context
from epcache.cli.parameters import Json
from epcache.cli.terminal import table_or_json
from epcache_client.terminal import size

app = typer.Typer()

Model = Annotated[Path, typer.Argument(exists=True, dir_okay=False, help="An .onnx file.")]
OutputFile = Annotated[
    Path, typer.Option("--output", "-o", help="The .onnx to write, which may be MODEL itself, or a folder for it.")
]


@app.command()
def embed(model: Model, output: OutputFile, as_json: Json = False) -> None:
    """Write an EPContext model as one file that holds its blobs."""
    output = _output_file(model, output)
    ep_context.embed(model, output)
    _report([output], as_json)


@app.command()
def extract(model: Model, output: OutputFile, as_json: Json = False) -> None:
    """Write an EPContext model with its blobs in files beside it."""
    _report(ep_context.extract(model, _output_file(model, output)), as_json)


@app.command()
def inspect(model: Model, as_json: Json = False) -> None:
    """Show a model's nodes, provider, version and compatibility."""
    from epcache.cli.reports import show_model

    info = ep_context.inspect_model(model)
    if as_json:
        print(json.dumps(info, indent=2))
    else:
        show_model(info)


def _output_file(model: Path, output: Path) -> Path:
    file = output if output.suffix.lower() == ".onnx" or output.is_file() else output / model.name
    file.parent.mkdir(parents=True, exist_ok=True)
    return file


def _report(paths: list[Path], as_json: bool) -> None:
    sizes = {str(path): path.stat().st_size for path in paths}
    rows = [(f"Wrote {path} ({size(length)})",) for path, length in sizes.items()]
    table_or_json(rows, {"files": [{"path": path, "size": length} for path, length in sizes.items()]}, as_json)
