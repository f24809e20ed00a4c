"""The inputs that come with a model: samples to prove on, and calibration data to quantise with.

`session` imports this at every start, so it needs no pydantic.
"""

import re
from collections.abc import Iterable, Mapping
from typing import Any, Literal, TypeVar

from epcache_base.problems import Code, Problem
from epcache_client.protocol.layout import is_junk, is_model

InputKind = Literal["samples", "calibration"]
"""The field of a request that names such files."""
INPUT_KINDS: tuple[InputKind, ...] = ("samples", "calibration")
MAX_CALIBRATION_FILES = 5000
CALIBRATION_HELP = "Real inputs for --quantize: an .npz, or a folder, a tar or a zip of those or of test data."
SAVE_QUANTISED_HELP = "Also save the quantised ONNX model there, for the CPU or another tool."

_INPUT = re.compile(r"(?i:.*\.npz)|(.*/)?input_\d+\.pb")
_OUTPUT = re.compile(r"(.*/)?output_\d+\.pb")
_Value = TypeVar("_Value")


def is_input_file(path: str) -> bool:
    """Return whether `path` is named like a file of inputs."""
    return bool(_INPUT.fullmatch(path)) and not is_junk(path)


def is_at(path: str, place: str) -> bool:
    """Return whether `path` is `place` or lies below it. Both are normal paths in one folder, which is `.`."""
    return place in (path, ".") or path.startswith(f"{place}/")


def require_inputs(kind: InputKind, found: dict[str, _Value], where: str) -> dict[str, _Value]:
    """Return `found`. Raises `invalid_samples` or `invalid_calibration`, which names `where`, if it is empty."""
    if not found:
        code: Code = "invalid_samples" if kind == "samples" else "invalid_calibration"
        raise Problem(code, f"There is no .npz file and no input_N.pb file at {where!r}.")
    require_few_enough(kind, len(found))
    return found


def require_few_enough(kind: InputKind, count: int) -> None:
    """Raise `too_large` for too many files of calibration data, each of which a request and a job have to list."""
    if kind == "calibration" and count > MAX_CALIBRATION_FILES:
        detail = f"Calibration data has at most {MAX_CALIBRATION_FILES:,} files, and this has more."
        raise Problem("too_large", f"{detail} A few hundred inputs are usually enough.")


def without_calibration(files: Mapping[str, _Value], places: Iterable[str]) -> dict[str, _Value]:
    """Return a folder's files without the calibration data at these places in it, which no bundle may carry.

    A place goes as a whole, since labels and outputs tell as much as inputs. One that has a model loses only its data.
    """
    private = set[str]()
    for place in places:
        inside = [path for path in files if is_at(path, place)]
        has_model = any(map(is_model, inside))
        private.update(path for path in inside if not has_model or is_input_file(path) or _OUTPUT.fullmatch(path))
    return {path: value for path, value in files.items() if path not in private}


def require_own_calibration(model: str, calibration: object) -> None:
    """Raise `invalid_request` if `calibration` is given with `model`, which is a name and not a machine's own file."""
    if calibration:
        detail = f"`calibration` goes with a model's own files, and {model} is a name. Push the version with that data."
        raise Problem("invalid_request", detail)


def check_quantising(fields: Mapping[str, Any], *, is_version: bool = False) -> None:
    """Raise `invalid_request` if a new request's fields for quantising do not go together.

    The wire types cannot, since they also read what is stored and what a reply shows. A version may hold calibration
    data for the machines that ask for `quantize`.
    """
    quantize, calibration = fields.get("quantize"), fields.get("calibration")
    detail = None
    if quantize and fields.get("reference"):
        detail = "`reference` is for a model that was quantised elsewhere, and `quantize` for a float one. Drop one."
    elif quantize and not calibration:
        detail = "`quantize` needs real inputs. Give them as `calibration`; for a named model, when it is pushed."
    elif not quantize and fields.get("max_error"):
        detail = "`max_error` is of no use without `quantize`. Add that; or for the proof's limit, give `tolerance`."
    elif not quantize and calibration and not is_version:
        detail = "`calibration` is of no use without `quantize`. Add that; or to prove on inputs, give `samples`."
    if detail:
        raise Problem("invalid_request", detail)


def check_source(fields: Mapping[str, Any], *, is_version: bool = False) -> None:
    """Do as `check_quantising` does for a request that lists its files, and check those too."""
    check_quantising(fields, is_version=is_version)
    calibration = fields["calibration"]
    require_few_enough("calibration", len(calibration))
    if fields["self_test_samples"] and set(calibration.values()) & set(fields["samples"].values()):
        detail = "`self_test_samples` would publish calibration data, which is among the samples. Give other samples."
        raise Problem("invalid_request", detail)
