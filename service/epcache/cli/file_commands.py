"""The commands that work on one model file and need no cache."""

import json
from pathlib import Path
from typing import Annotated

import typer

import ep_context
from epcache.cli.parameters import Json
from epcache_client.terminal import say, size

app = typer.Typer()

Model = Annotated[Path, typer.Argument(exists=True, dir_okay=False, help="An .onnx file.")]
Written = Annotated[
    Path, typer.Option("--output", "-o", help="The .onnx to write, which may be MODEL itself, or a folder for it.")
]


@app.command()
def embed(model: Model, output: Written, as_json: Json = False) -> None:
    """Write an EPContext model as one file that holds its blobs."""
    output = _output_file(model, output)
    ep_context.embed(model, output)
    _report([output], as_json)


@app.command()
def extract(model: Model, output: Written, as_json: Json = False) -> None:
    """Write an EPContext model with its blobs in files beside it."""
    _report(ep_context.extract(model, _output_file(model, output)), as_json)


@app.command()
def inspect(model: Model, as_json: Json = False) -> None:
    """Show a model's nodes, provider, version and compatibility."""
    from epcache.cli.reports import show_model

    info = ep_context.inspect_model(model)
    print(json.dumps(info, indent=2)) if as_json else show_model(info)


def _output_file(model: Path, output: Path) -> Path:
    file = output if output.suffix.lower() == ".onnx" or output.is_file() else output / model.name
    file.parent.mkdir(parents=True, exist_ok=True)
    return file


def _report(files: list[Path], as_json: bool) -> None:
    if as_json:
        print(json.dumps({"files": [{"path": str(file), "size": file.stat().st_size} for file in files]}, indent=2))
        return
    for file in files:
        say(f"Wrote {file} ({size(file.stat().st_size)})")
