"""Turn a file of either form into the other. It asks the vendors, and so stands above `compile`, unlike `forms`."""

import functools
import os
from pathlib import Path

from ep_context.compile.backends import vendor_for
from ep_context.forms import read_compiled, read_embedded, write_separate
from epcache_base.paths import file_beside


def embed(model: str | os.PathLike[str], output: str | os.PathLike[str]) -> None:
    """Write the EPContext `model` to `output` as one file that holds its blobs and external weights.

    Memory does not depend on the size of either. `output` may be `model`, and a failure leaves it as it
    was. Raises `ModelError`: `too_large` if the result would pass `MAX_MODEL_BYTES`.
    """
    read_embedded(Path(model)).into_stream().write_to(output)


def extract(model: str | os.PathLike[str], output: str | os.PathLike[str]) -> list[Path]:
    """Write the EPContext `model` to `output` with its blobs in files beside it. Returns all files, model first.

    Blob files are named by their content, so results can share a folder. Memory does not depend on
    their size. `output` may be `model`; it is written last, and a failure leaves it as it was.
    """
    graph = read_compiled(Path(model))
    written = write_separate(graph, Path(output), functools.partial(file_beside, Path(model)), vendor_for)
    return [Path(output).with_name(name) for name in written]
