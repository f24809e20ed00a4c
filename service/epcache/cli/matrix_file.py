"""The TOML file that describes a matrix of builds and targets."""

from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import BeforeValidator, Field, ValidationError

from epcache.config.toml_file import beside, read_toml
from epcache.domain.errors import Problem, invalid
from epcache_client.spec import DEFAULT_TARGET, Options, StrictModel
from epcache_client.wire import MAX_BUILDS

Texts = Annotated[list[str], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]


class _Entry(Options):
    model: str
    targets: Texts = Field([DEFAULT_TARGET], min_length=1)
    samples: Texts = []


class _File(StrictModel):
    share_weights: bool = False
    builds: dict[str, _Entry] = Field(min_length=1)


class Cell(NamedTuple):
    build: str
    model: Path
    samples: list[Path]
    options: Options


def read_matrix(path: Path) -> tuple[list[Cell], bool]:
    """Each build for each of its targets, and whether they share weights. Top-level keys are defaults."""
    defaults = read_toml(path, "invalid_matrix")
    top = {name: defaults.pop(name) for name in _File.model_fields if name in defaults}
    builds = top.get("builds", {})
    if isinstance(builds, dict):
        # A file of top-level keys alone is one build, named after its model.
        builds = builds or {f"{Path(str(defaults.get('model', 'model'))).stem}_ctx": {}}
        top["builds"] = {name: _merged(defaults, own) for name, own in builds.items()}
    try:
        matrix = _File.model_validate(top)
        cells = [cell for name, entry in matrix.builds.items() for cell in _cells(path, name, entry)]
    except ValidationError as error:
        raise invalid(error.errors(), f"matrix {path}", "invalid_matrix") from None
    if len(cells) > MAX_BUILDS:
        raise Problem("too_large", f"{path} has {len(cells)} builds, and the limit is {MAX_BUILDS}. Split it.")
    return cells, matrix.share_weights


def _merged(defaults: dict[str, Any], own: Any) -> Any:
    if not isinstance(own, dict):
        return own
    tables = {
        key for key in defaults.keys() & own.keys() if isinstance(defaults[key], dict) and isinstance(own[key], dict)
    }
    return defaults | own | {key: defaults[key] | own[key] for key in tables}


def _cells(path: Path, name: str, entry: _Entry) -> list[Cell]:
    if "target" in entry.model_fields_set:
        raise Problem("invalid_matrix", f'In {path}, write targets = ["{entry.target}"] instead of target.')
    shared = {field: getattr(entry, field) for field in Options.model_fields} | {"name": entry.name or name}
    model, samples = beside(path, entry.model), [beside(path, each) for each in entry.samples]
    targets = dict.fromkeys(entry.targets)
    return [Cell(name, model, samples, Options.model_validate(shared | {"target": each})) for each in targets]
