"""The manifest of an ONNX Runtime model package, from which the runtime picks a variant by itself."""

import json
from collections.abc import Iterable, Mapping
from pathlib import PurePosixPath
from typing import TYPE_CHECKING, Any, NamedTuple

from epcache_client.vendors import vendor_named

if TYPE_CHECKING:
    from epcache_client.protocol.builds import Result

MANIFEST = "manifest.json"
METADATA = "additional_metadata"
"""The runtime ignores this. In an export, its entry `epcache` says what `session` and `bundle` need."""


class Variant(NamedTuple):
    component: str
    name: str
    folder: PurePosixPath
    """Relative to the package."""
    model: str | None
    """Relative to that. None if the folder is opened as a whole."""
    provider: str
    device: str | None
    compatibility: str | None = None
    provider_options: Mapping[str, str] = {}
    """The runtime opens a variant with these, and not with those that selected it."""

    @classmethod
    def of(cls, result: "Result", component: str, folder: PurePosixPath, model: str | None) -> "Variant":
        """Return the variant of a result that is saved in `folder`, and is named after it."""
        vendor = vendor_named(result.provider)
        # The runtime matches the kind of device, and an emulator is a CPU. The options name the backend anyway.
        device = None if vendor.has_emulator else result.device
        # It asks the provider about the string just after it has freed one, which is when an unsafe check crashes.
        compatibility = result.compatibility if vendor.can_rate_blobs else None
        options = result.portable().provider_options
        return cls(component, folder.name, folder, model, result.provider, device, compatibility, options)


def in_order(variants: Iterable[Variant]) -> list[Variant]:
    """Return first the variants that load on most hardware, since the runtime takes the first that it cannot rate."""
    return sorted(variants, key=lambda each: vendor_named(each.provider).narrowness(each.provider_options))


def manifest(variants: Iterable[Variant], about: Mapping[str, Any] = {}) -> bytes:
    """Return the bytes of `manifest.json` for a package of these variants. `about` are its other fields."""
    components: dict[str, dict[str, Any]] = {}
    for variant in variants:
        opening = {"model_file": variant.model, "provider_options": variant.provider_options}
        fields = {
            "variant_directory": variant.folder.as_posix(),
            "ep": variant.provider,
            "device": variant.device,
            "compatibility_string": variant.compatibility,
            "executor_info": {"ort": opening} if variant.model else None,
        }
        of_component = components.setdefault(variant.component, {"variants": {}})["variants"]
        of_component[variant.name] = {name: value for name, value in fields.items() if value}
    return json.dumps({"schema_version": "1.0", "components": components, **about}, indent=2).encode()


def models_in(content: bytes) -> list[str]:
    """Return the paths of a matrix's models if `manifest` gave exactly these bytes, and none for any other file."""
    variants = []
    try:
        for component, described in json.loads(content)["components"].items():
            for name, each in described["variants"].items():
                ort = each["executor_info"]["ort"]
                place = PurePosixPath(each["variant_directory"]), ort["model_file"]
                facts = (each["ep"], each.get("device"), each.get("compatibility_string"), ort["provider_options"])
                variants.append(Variant(component, name, *place, *facts))
        paths = [str(variant.folder / str(variant.model)) for variant in variants]
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return []
    return paths if manifest(variants) == content else []
