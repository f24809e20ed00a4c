"""One folder for each vendor. What the built-in targets' names mean is here, so that they work with no server."""

from collections.abc import Mapping
from typing import Any

from epcache_client.vendors.interface import ProviderChoice, Vendor
from epcache_client.vendors.openvino.vendor import ANY_CPU, OpenVino
from epcache_client.vendors.qnn.vendor import Qnn

__all__ = ["ANY_CPU", "VENDORS", "provider_for", "run_time_part", "vendor_named", "vendor_of"]

VENDORS: Mapping[str, Vendor] = {each.provider: each for each in (OpenVino(), Qnn())}
_OTHER = Vendor()


def vendor_named(provider: str) -> Vendor:
    """Return the vendor of a provider."""
    return VENDORS.get(provider, _OTHER)


def vendor_of(device: Any) -> Vendor:
    """Return the vendor of one of ONNX Runtime's devices."""
    return next((each for each in VENDORS.values() if each.owns(device)), _OTHER)


def provider_for(target: str, precision: str | None) -> ProviderChoice | None:
    """Return the provider, device and options of a target; None for a name that only the server knows."""
    return next(filter(None, (each.choice_for(target, precision) for each in VENDORS.values())), None)


def run_time_part(options: Mapping[str, Any], provider: str | None = None) -> dict[str, str]:
    """Return those of the options that act only at run time, for one provider or for any."""
    names = {name for each in VENDORS.values() if provider in (None, each.provider) for name in each.run_time_options}
    return {name: str(value) for name, value in options.items() if name in names}
