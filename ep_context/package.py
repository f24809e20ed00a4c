"""The manifest of an ONNX Runtime model package, from which the runtime picks a variant by itself."""

import json
from collections.abc import Iterable, Mapping
from pathlib import PurePosixPath
from typing import Any, NamedTuple

MANIFEST = "manifest.json"


class Variant(NamedTuple):
    component: str
    name: str
    model: PurePosixPath
    """Relative to the package."""
    provider: str
    device: str
    compatibility: str | None
    provider_options: Mapping[str, str]
    """The runtime opens a variant with these, and not with those that selected it."""


def manifest(variants: Iterable[Variant]) -> bytes:
    """Return the bytes of `manifest.json` for a package of these variants."""
    components: dict[str, dict[str, Any]] = {}
    for variant in variants:
        components.setdefault(variant.component, {"variants": {}})["variants"][variant.name] = {
            "variant_directory": variant.model.parent.as_posix(),
            "ep": variant.provider,
            "device": variant.device,
            **({"compatibility_string": variant.compatibility} if variant.compatibility else {}),
            "executor_info": {"ort": {"model_file": variant.model.name, "provider_options": variant.provider_options}},
        }
    return json.dumps({"schema_version": "1.0", "components": components}, indent=2).encode()


def models_in(content: bytes) -> list[str]:
    """Return the paths of a package's models if `manifest` gave exactly these bytes, and none for any other file."""
    variants = []
    try:
        for component, described in json.loads(content)["components"].items():
            for name, each in described["variants"].items():
                ort = each["executor_info"]["ort"]
                model = PurePosixPath(each["variant_directory"], ort["model_file"])
                facts = (each["ep"], each["device"], each.get("compatibility_string"), ort["provider_options"])
                variants.append(Variant(component, name, model, *facts))
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return []
    return [str(variant.model) for variant in variants] if manifest(variants) == content else []
