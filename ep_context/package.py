"""The manifest of an ONNX Runtime model package, from which the runtime picks a variant by itself."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from ep_context.files import temporary_name, write_chunks

MANIFEST = "manifest.json"


class Variant(NamedTuple):
    component: str
    name: str
    model: Path
    """Relative to the package."""
    provider: str
    device: str
    compatibility: str | None


def write_manifest(package: Path, variants: Iterable[Variant]) -> None:
    components: dict[str, dict[str, Any]] = {}
    for variant in variants:
        components.setdefault(variant.component, {"variants": {}})["variants"][variant.name] = {
            "variant_directory": variant.model.parent.as_posix(),
            "ep": variant.provider,
            "device": variant.device,
            **({"compatibility_string": variant.compatibility} if variant.compatibility else {}),
            "executor_info": {"ort": {"model_file": variant.model.name}},
        }
    with temporary_name(package) as partial:
        write_chunks(partial, [json.dumps({"schema_version": "1.0", "components": components}, indent=2).encode()])
        partial.replace(package / MANIFEST)
