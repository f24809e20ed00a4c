"""The TOML file that describes a matrix of builds and targets."""

from pathlib import Path
from typing import Any, NamedTuple

from pydantic import Field, ValidationError

from epcache.cli.local_files import InputPaths
from epcache_base.problems import Problem, invalid
from epcache_client.local.input_files import rooted
from epcache_client.local.toml_file import Texts, beside, read_toml
from epcache_client.protocol.builds import MAX_BUILDS
from epcache_client.protocol.input_data import INPUT_KINDS, check_quantising
from epcache_client.protocol.spec import DEFAULT_TARGET, BundleOptions, Options, StrictModel


class _BuildTable(BundleOptions, Options):
    model: str
    targets: Texts = Field([DEFAULT_TARGET], min_length=1)
    samples: Texts = []
    calibration: Texts = []


class _MatrixFile(StrictModel):
    share_weights: bool | None = None
    builds: dict[str, _BuildTable] = Field(min_length=1)


class MatrixBuild(NamedTuple):
    build: str
    model: Path
    inputs: InputPaths
    options: Options
    bundle: BundleOptions
    """For a folder or for buckets. Its `share_weights` is the matrix's, unless it has its own."""

    def settings(self) -> dict[str, object]:
        """Return every option that is set and bears on the files, as JSON has it."""
        of_build = self.options.model_dump(mode="json", exclude={"target", "force"}, exclude_defaults=True)
        return of_build | self.bundle.model_dump(mode="json", exclude_defaults=True)


def read_matrix(path: Path) -> tuple[list[MatrixBuild], bool]:
    """Return each build for each of its targets, and whether they share weights. Raises `invalid_matrix`."""
    defaults = read_toml(path, "invalid_matrix")  # top-level keys apply to every build
    top = {name: defaults.pop(name) for name in _MatrixFile.model_fields if name in defaults}
    builds = top.get("builds", {})
    if isinstance(builds, dict):
        # A file of top-level keys alone is one build, named after its model.
        builds = builds or {f"{Path(str(defaults.get('model', 'model'))).stem}_ctx": {}}
        top["builds"] = {name: _merged(defaults, own) for name, own in builds.items()}
    try:
        matrix = _MatrixFile.model_validate(top)
        entries = [entry for name, table in matrix.builds.items() for entry in _builds_of(path, name, table, matrix)]
    except ValidationError as error:
        raise invalid(error.errors(), f"matrix {path}", "invalid_matrix") from None
    if len(entries) > MAX_BUILDS:
        raise Problem("too_large", f"{path} has {len(entries)} builds, and the limit is {MAX_BUILDS}. Split it.")
    return entries, bool(matrix.share_weights)


def _merged(defaults: dict[str, Any], own: Any) -> Any:
    if not isinstance(own, dict):
        return own
    tables = {
        key for key in defaults.keys() & own.keys() if isinstance(defaults[key], dict) and isinstance(own[key], dict)
    }
    return defaults | own | {key: defaults[key] | own[key] for key in tables}


def _builds_of(path: Path, name: str, entry: _BuildTable, matrix: _MatrixFile) -> list[MatrixBuild]:
    if "target" in entry.model_fields_set:
        raise Problem("invalid_matrix", f'In {path}, write targets = ["{entry.target}"] instead of target.')
    shared: dict[str, Any] = entry.values_of(Options) | {"name": entry.name or name}
    try:
        check_quantising(dict(entry))
    except Problem as problem:
        raise Problem("invalid_matrix", f"In {path}, the build {name!r}: {problem.detail}") from None
    model, inputs = (
        beside(path, entry.model),
        InputPaths(*(_beside(path, getattr(entry, kind)) for kind in INPUT_KINDS)),
    )
    if entry.share_weights and model.is_file() and not entry.buckets:
        raise Problem("invalid_matrix", f"In {path}, share_weights belongs at the top, except for a folder or buckets.")
    bundle = BundleOptions(**entry.values_of(BundleOptions))
    shares = matrix.share_weights if entry.share_weights is None else entry.share_weights
    bundle.share_weights = shares if entry.buckets else shares or None  # as lock files have it
    targets = dict.fromkeys(entry.targets)
    return [MatrixBuild(name, model, inputs, Options(**shared, target=each), bundle) for each in targets]


def _beside(matrix: Path, places: list[str]) -> tuple[str, ...]:
    return tuple(rooted(each, lambda path: beside(matrix, path)) for each in places)
