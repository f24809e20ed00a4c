"""Which models a sidecar keeps, from its file and its arguments."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, StringConstraints, ValidationError

from epcache_base.paths import require_portable
from epcache_base.problems import Problem, invalid
from epcache_client.local.input_files import rooted
from epcache_client.local.model import is_path
from epcache_client.local.toml_file import Texts, beside, read_toml
from epcache_client.protocol.input_data import check_quantising, require_own_calibration
from epcache_client.protocol.names import short_name
from epcache_client.protocol.spec import MachineBundleOptions, StrictModel, validated

Name = Annotated[str, StringConstraints(pattern="^[A-Za-z0-9][A-Za-z0-9._-]{0,63}$")]


class ModelEntry(MachineBundleOptions):
    """One model or folder that the sidecar keeps."""

    unsupported_options = {
        "toolchain": "the machine's versions decide",
        "name": "the model is always model.onnx",
        "force": "it would compile again at every update",
    }

    model: str = Field(min_length=1)
    calibration: Texts = []
    """For a path, where the real inputs for `quantize` are."""


class SidecarConfig(StrictModel):
    versions: dict[str, str] = {}
    """Of the application's `onnxruntime` and providers, where they are not the sidecar's own."""
    models: dict[Name, Annotated[ModelEntry, BeforeValidator(lambda v: {"model": v} if isinstance(v, str) else v)]] = {}


def read_model_list(file: Path | None, arguments: Sequence[str], flags: dict[str, Any]) -> SidecarConfig:
    """Return the models of `file` and `arguments`; `flags` apply to the latter. Raises `invalid_settings`."""
    options = {name: value for name, value in flags.items() if name != "calibration"}
    validated(MachineBundleOptions, options)  # so that a mistake is named as in any other command
    try:
        listed = SidecarConfig.model_validate(read_toml(file, "invalid_settings") if file else {})
        for entry in listed.models.values():
            if file and is_path(entry.model):
                entry.model = str(beside(file, entry.model))
                entry.calibration = [rooted(each, lambda path: beside(file, path)) for each in entry.calibration]
        for argument in arguments:
            name = _name_for(argument)
            if name in listed.models:
                detail = f"Two models would be kept as {name!r}. Name them in a --models file."
                raise Problem("invalid_settings", detail)
            listed.models |= SidecarConfig.model_validate({"models": {name: flags | {"model": argument}}}).models
    except ValidationError as error:
        raise invalid(error.errors(), "list of models", "invalid_settings") from None
    if not listed.models:
        raise Problem("invalid_settings", "No model is listed. Name some, or give a --models file with [models.NAME].")
    try:
        require_portable(listed.models)
    except Problem as problem:
        raise Problem("invalid_settings", f"{problem.detail} A --models file gives each model its folder.") from None
    for name, entry in listed.models.items():
        try:
            if is_path(entry.model):
                check_quantising(dict(entry))
            else:
                require_own_calibration(entry.model, entry.calibration)
        except Problem as problem:
            raise Problem("invalid_settings", f"{name}: {problem.detail}") from None
    return listed


def _name_for(argument: str) -> str:
    if not is_path(argument):
        return short_name(argument)
    return Path(argument).resolve().name if Path(argument).is_dir() else Path(argument).stem
