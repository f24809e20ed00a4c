"""Run an artifact's self-test on this machine's own device. docs/reference/proofs.md has the format."""

import json
import re
import zipfile
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from epcache_base.error_measure import Comparison, difference
from epcache_base.problems import Problem
from epcache_client.local.onnx_file import ELEMENT_TYPES, tensor_in
from epcache_client.protocol.verification import SelfTestFiles
from epcache_client.sessions.configuration import for_model_in_memory, quiet
from epcache_client.sessions.runtime import Runtime
from epcache_client.vendors.interface import ProviderChoice

_HELD_MODEL = "model.onnx"


def run_folders_self_tests(
    runtime: Runtime, folder: Path, tests: Sequence[Sequence[Any]], choice: ProviderChoice, least: float
) -> list[str]:
    """Return the paths of the models that have passed, which are all that can be run here.

    `tests` have the fields of `SelfTestFiles`. Raises `output_mismatch` or `load_failed`.
    """
    passed, known = [], [SelfTestFiles(*each) for each in tests]
    uses = Counter(blob for test in known for blob in test.files[1:] if blob.endswith(".bin"))
    for (model, *blobs), self_test, options in known:
        # The emulator crashes on any blob that several models share.
        if runtime.is_emulated(choice) and any(uses[blob] > 1 for blob in blobs):
            continue
        if not blobs and _needs_separate_form(folder / self_test):
            continue
        try:
            run_self_test(runtime, folder / model, folder / self_test, choice._replace(options=options), least)
        except Problem as problem:
            raise Problem(problem.code, f"{model}: {problem.detail}") from None
        except Exception as error:
            raise Problem("load_failed", f"{model} does not load: {error}") from None
        passed.append(model)
    return passed


def _needs_separate_form(self_test: Path) -> bool:
    """Return whether the test has a graph of its own, which names the blobs, to be given the source's noise."""
    with zipfile.ZipFile(self_test) as archive:
        return _HELD_MODEL in archive.namelist()


def run_self_test(runtime: Runtime, model: Path, self_test: Path, choice: ProviderChoice, least: float = 0) -> None:
    """Return if each output is within its tolerance, or within `least`.

    Raises `output_mismatch` if one is not, and whatever the runtime raises if the model does not load.
    """
    with zipfile.ZipFile(self_test) as archive:
        options = quiet(runtime.configuration(None).for_artifact())
        if _HELD_MODEL in archive.namelist():
            session = runtime.open(archive.read(_HELD_MODEL), choice, for_model_in_memory(options, model))
        else:
            session = runtime.open(model, choice, options)
        fault = _first_fault(session, archive, least)
    del session  # a traceback must not keep its files open
    if fault:
        raise Problem("output_mismatch", f"The artifact fails its self-test on this {choice.device}: {fault}.")


def check_session(session: Any, self_test: Path, device: str) -> None:
    """Run a self-test on a session that is open, unless it needs a graph of its own. Raises `output_mismatch`."""
    with zipfile.ZipFile(self_test) as archive:
        fault = None if _HELD_MODEL in archive.namelist() else _first_fault(session, archive, 0)
    if fault:
        raise Problem("output_mismatch", f"The artifact fails its self-test on this {device}: {fault}.")


def _first_fault(session: Any, archive: zipfile.ZipFile, least: float) -> str | None:
    for folder, data_set in json.loads(archive.read("self_test.json"))["data_sets"].items():
        feed, wanted = (_tensors(archive, folder, kind) for kind in ("input", "output"))
        where = f"on the inputs {data_set['description']!r}"
        try:
            found = dict(zip(wanted, session.run(list(wanted), feed), strict=True))
        except Exception as error:
            return f"it does not run {where}: {str(error).rstrip('. ')}"
        for name, rule in data_set["outputs"].items():
            known = {field: value for field, value in rule["comparison"].items() if field in Comparison._fields}
            off, allowed = difference(found[name], wanted[name], Comparison(**known)), max(rule["tolerance"], least)
            if off["error"] > allowed:
                return f"{name!r} is wrong {where}: {off['description']}, and the tolerance is {allowed:g}"
    return None


def _tensors(archive: zipfile.ZipFile, folder: str, kind: str) -> dict[str, Any]:
    names = (name for name in archive.namelist() if re.fullmatch(rf"{re.escape(folder)}/{kind}_\d+\.pb", name))
    tensors = (tensor_in(archive.read(name)) for name in names)
    return {
        each.name: np.frombuffer(each.data, f"<{ELEMENT_TYPES[each.element_type][1]}").reshape(each.shape)
        for each in tensors
    }
