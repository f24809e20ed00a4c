"""Copy the large weights of models into one file of their own."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

import onnx

from ep_context import tensors
from ep_context.walk import all_tensors

_ALIGNMENT = 64


def gather_weights(models: Iterable[onnx.ModelProto], folder: Path) -> str | None:
    """Point the models at a new file in `folder`, and return its name; None if they have no large weight.

    It is named by its content, so that several models can be saved into one folder. Shared bytes lie in it once.
    """
    external = [tensor for model in models for tensor in all_tensors(model) if tensors.is_external(tensor)]
    spans, digest = [tensors.external_payload(tensor, folder.joinpath) for tensor in external], hashlib.sha256()
    if not spans:
        return None
    offsets: dict[tuple[Path, int, int], int] = {}
    with (partial := folder / "gathered.partial").open("wb") as file:
        for span in spans:
            if (place := (span.path, span.offset, span.size)) not in offsets:
                digest.update(padding := bytes(-file.tell() % _ALIGNMENT))
                offsets[place] = file.tell() + file.write(padding)
                for chunk in span.chunks():
                    digest.update(chunk)
                    file.write(chunk)
    name = partial.replace(folder / f"{digest.hexdigest()[:32]}.data").name
    for tensor, span in zip(external, spans, strict=True):
        tensors.point_at(tensor, name, offsets[span.path, span.offset, span.size], span.size)
    return name
