"""The application's own ONNX Runtime: its devices, their fingerprint, and sessions on them."""

import contextlib
import functools
import importlib
import os
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from epcache_base import plugins
from epcache_base.files import sha256_of
from epcache_base.plugins import PREFERENCE, device_kind, lasting_details, this_platform
from epcache_base.problems import Problem
from epcache_client.sessions import windows_ml
from epcache_client.sessions.configuration import Configuration, Configure
from epcache_client.vendors import VENDORS, run_time_part, vendor_named, vendor_of
from epcache_client.vendors.interface import ProviderChoice, Vendor

if TYPE_CHECKING:
    from epcache_client.protocol.models import Machine

CPU = "CPUExecutionProvider"
UNSUPPORTED, PREFERS_RECOMPILATION = "EP_UNSUPPORTED", "EP_SUPPORTED_PREFER_RECOMPILATION"

# These are built into some runtimes, are listed wherever there is a GPU, and write no EPContext model.
_WITHOUT_ARTIFACTS = ("DmlExecutionProvider", "WebGpuExecutionProvider")
_MAX_DETAIL_LENGTH = 4096
_registering = threading.Lock()


def this_machine() -> "Machine":
    """Register the installed plugins, and return this process's fingerprint for a `ResolveRequest`."""
    from epcache_client.protocol.models import Machine

    return Machine.model_validate(Runtime(None).describe())


def register_provider(name: str, library: str | os.PathLike[str]) -> None:
    """Register a plugin provider's library with ONNX Runtime, so that `session` and `this_machine` use its devices.

    `name` is the provider's name in ONNX Runtime, as a server declares it. Nothing happens if that provider already
    has a device, and a plugin with no device on this machine is no error.

    Raises `Problem` with the code `target_unavailable` if the library does not load.
    """
    if error := _register(_import_runtime(), name, str(Path(library).absolute())):
        raise Problem("target_unavailable", error)


class Runtime:
    def __init__(self, provider: str | None, run_time_options: Mapping[str, str] = {}) -> None:
        """Import ONNX Runtime, and register the plugin of `provider`, or all. Raises `target_unavailable`.

        A provider gets those of the `run_time_options` that are its own, whatever it opens.
        """
        self._run_time_options = run_time_options
        self._ort = ort = _import_runtime()
        self._packages = {name: package for name in VENDORS if provider in (None, name) and (package := _package(name))}
        errors = [_register(ort, name, package.get_library_path()) for name, package in self._packages.items()]
        catalog = windows_ml.Catalog({}, []) if provider == CPU else windows_ml.installed()
        # A plugin that the application has installed goes first, unless it does not load.
        loaded = {name for name, error in zip(self._packages, errors, strict=True) if not error}
        self._from_windows_ml = {
            name: each for name, each in catalog.providers.items() if provider in (None, name) and name not in loaded
        }
        errors += [_register(ort, name, each.library) for name, each in self._from_windows_ml.items()]
        self.plugin_errors = [*filter(None, errors), *catalog.errors]
        devices = [each for each in _all_devices(ort) if each.ep_name != CPU and provider in (None, each.ep_name)]
        real = [d for d in devices if not vendor_of(d).is_alias(d) and d.device.metadata.get("is_virtual") != "1"]
        self._devices = sorted(real, key=lambda each: PREFERENCE.index(device_kind(each)))

    def identity(self) -> list[object]:
        """Return a value that is quick to get, and changes with any runtime, plugin, device or driver."""
        devices = [
            [
                each.ep_name,
                [device_kind(each), each.device.vendor_id, each.device.device_id],
                lasting_details(each.ep_metadata),
                _library_size(each),
                self._from_windows_ml.get(each.ep_name) or getattr(_package(each.ep_name), "__version__", None),
            ]
            for each in self._devices
        ]
        variables = (os.environ.get(each.variables[0]) for each in VENDORS.values() if each.variables)
        return [self._ort.__version__, this_platform(), *variables, devices]

    def describe(self, kind: str | None = None) -> dict[str, Any]:
        """Return the fields of a `Machine`; with `kind`, with only that kind of device."""
        from importlib import metadata

        providers = {each.ep_name: each.ep_metadata.get("version", "").partition("+")[0] for each in self._devices}
        for name, package in self._packages.items():
            # The application may have registered another copy than the package's.
            libraries = [_library(each) for each in self._devices if each.ep_name == name]
            if all(Path(each).resolve() == Path(package.get_library_path()).resolve() for each in libraries if each):
                with contextlib.suppress(metadata.PackageNotFoundError):
                    providers[name] = metadata.version(VENDORS[name].package)
        providers |= {name: each.version for name, each in self._from_windows_ml.items() if name in providers}
        devices = [self._described(each) for each in self._hardware() if kind in (None, device_kind(each))]
        return {
            "onnxruntime": self._ort.__version__,
            "platform": this_platform(),
            "providers": providers,
            "devices": devices,
        }

    def best(self, precision: str | None) -> ProviderChoice | None:
        """Return the provider for the best real device; None if there is none."""
        if not (hardware := self._hardware()):
            return None
        provider, kind = hardware[0].ep_name, device_kind(hardware[0])
        return ProviderChoice(provider, kind, vendor_named(provider).options_for(kind, precision))

    def device_for(self, provider: str, kind: str) -> Any:
        """Return a provider's device of this kind; None if it has none."""
        own = [each for each in self._devices if each.ep_name == provider]
        emulator = own[0] if own and vendor_named(provider).has_emulator else None
        return next((each for each in own if device_kind(each) == kind), emulator)

    def is_emulated(self, choice: ProviderChoice) -> bool:
        """Return whether an emulator stands in for the device."""
        device = self.device_for(choice.provider, choice.device)
        return device is not None and device_kind(device) != choice.device

    def refusal(self, provider: str, kind: str, compatibility: str | None) -> str | None:
        """Return why a blob will not load here, by the provider's own check where it has one; None if it will."""
        if self.device_for(provider, kind) is None:
            return f"{provider} has no {kind} device here"
        if self.rating(provider, kind, compatibility) == UNSUPPORTED:
            return f"{provider}'s own check refuses it on this {kind}"
        return None

    def rating(self, provider: str, kind: str, compatibility: str | None) -> str | None:
        """Return the name of the provider's verdict on a compatibility string; None if it gives none."""
        device = self.device_for(provider, kind)
        if compatibility and device and vendor_of(device).can_rate_blobs:
            with contextlib.suppress(Exception):  # an older runtime has no check, and a provider may raise
                return str(
                    self._ort.capi._pybind_state.get_model_compatibility_for_ep_devices([device], compatibility).name
                )
        return None

    def configuration(self, configure: Configure | None) -> Configuration:
        """Return the maker of the options that `open` and `compile` take. Each set of options is used once."""
        return Configuration(self._ort.SessionOptions, configure)

    def open(self, model: Path | bytes, choice: ProviderChoice | None, options: Any) -> Any:
        """Open a session with `choice`, or on the CPU provider. A failure raises, with no fallback to the CPU."""
        if choice is None:
            return self._ort.InferenceSession(plugins.model_argument(model), options, providers=[CPU])
        self._add_provider(options, choice)
        return plugins.open_on_provider(self._ort, model, options, choice.provider)

    def compile(self, model: Path | bytes, choice: ProviderChoice, options: Any, output: Path) -> None:
        """Write an EPContext model in the separate form. It succeeds even if the provider takes no node."""
        # By default nothing is optimised, and a provider then leaves hundreds of nodes on the CPU. Higher levels are
        # for the CPU's own nodes, and come when the result is loaded.
        level = min(options.graph_optimization_level, self._ort.GraphOptimizationLevel.ORT_ENABLE_BASIC, key=int)
        self._add_provider(options, choice)
        plugins.compile_to_file(self._ort, model, options, output, optimisation=int(level))

    def run_options(self) -> Any:
        """Return new `RunOptions`."""
        return self._ort.RunOptions()

    def add_device(self, options: Any, device: Any, provider_options: Mapping[str, str]) -> None:
        """Put one of ONNX Runtime's devices first in a session's options."""
        package, installed = self._packages.get(device.ep_name), self._from_windows_ml.get(device.ep_name)
        # Before ONNX Runtime 1.24, a device does not say where its library is.
        libraries = [_library(device), installed.library if installed else package and package.get_library_path()]
        own = vendor_of(device).on_this_system(dict(provider_options), device_kind(device), libraries)
        options.add_provider_for_devices([device], own)

    def for_agent(self) -> tuple[list[Any], list[Any]]:
        """Return the real devices, and those that only compile for other hardware or emulate it."""
        compiling = [each for each in self._devices if each.ep_name not in _WITHOUT_ARTIFACTS]
        real = [each for each in compiling if not _is_emulator(each, vendor_of(each))]
        served = {each.ep_name for each in real}
        emulators = [each for each in compiling if each.ep_name not in served and device_kind(each) == "cpu"]
        for provider, package in self._packages.items():
            if name := VENDORS[provider].cross_compiler_name(Path(package.get_library_path())):
                _register_once(self._ort, name, package.get_library_path())
        virtual = [d for d in _all_devices(self._ort) if any(each.is_cross_compiler(d) for each in VENDORS.values())]
        return real, [*emulators, *virtual]

    def lasting_facts(self, device: Any) -> dict[str, Any]:
        """Return the fields of a `Device`, without the metadata that changes while the software stays the same."""
        described = self._described(device)
        return {**described, "details": lasting_details(described["details"])}

    def _add_provider(self, options: Any, choice: ProviderChoice) -> None:
        if (device := self.device_for(choice.provider, choice.device)) is None:
            raise RuntimeError(f"{choice.provider} has no {choice.device} device here")
        defaults = vendor_named(choice.provider).npu_options if choice.device == "npu" else {}
        self.add_device(
            options, device, {**defaults, **choice.options, **run_time_part(self._run_time_options, choice.provider)}
        )

    def _hardware(self) -> list[Any]:
        """Return the devices, best first, but emulators, which are slower than the CPU provider."""
        # Under a name of the application's own, a plugin is a declared provider, whose devices count as they are.
        real = [each for each in self._devices if not _is_emulator(each, vendor_named(each.ep_name))]
        return sorted(real, key=lambda each: each.ep_name in _WITHOUT_ARTIFACTS)

    def _described(self, device: Any) -> dict[str, Any]:
        details = dict(device.ep_metadata)
        library = details.pop("library_path", None)
        ids = {"vendor_id": f"{device.device.vendor_id:x}", "device_id": f"{device.device.device_id:x}"}
        described = {"provider": device.ep_name, "device": device_kind(device), "details": details, **ids}
        described["library"] = sha256_of(Path(library)) if _library_size(device) else None
        vendor = vendor_named(device.ep_name)
        details |= vendor.system_details(device)
        if device.ep_name in _WITHOUT_ARTIFACTS:
            return described
        try:
            compatibility = self._sample_compatibility(device)
            if 0 < len(compatibility) <= _MAX_DETAIL_LENGTH:
                details["compatibility"] = compatibility
            described |= vendor.hardware_in(compatibility, device_kind(device)) if compatibility else {}
        except Exception as error:  # the bindings' exceptions share no base class
            import logging

            said = "epcache: %s cannot compile a sample on its %s, so a server may not know that device: %s"
            logging.getLogger("epcache_client").warning(said, device.ep_name, device_kind(device), error)
        return described

    def _sample_compatibility(self, device: Any) -> str:
        options = self._ort.SessionOptions()
        self.add_device(options, device, {})
        return plugins.sample_compatibility(self._ort, options, device.ep_name)


def _import_runtime() -> Any:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    for vendor in VENDORS.values():
        for name, value in vendor.telemetry_opt_outs.items():
            os.environ.setdefault(name, value)
    try:
        import onnxruntime
    except ImportError as error:
        raise Problem("target_unavailable", f"ONNX Runtime cannot be imported: {error}. Install it.") from None
    return onnxruntime


def _all_devices(ort: Any) -> list[Any]:
    return list(ort.get_ep_devices()) if hasattr(ort, "get_ep_devices") else []


def _register(ort: Any, provider: str, library: str) -> str | None:
    """Register a plugin unless its provider has a device, and return why that failed."""
    with _registering:
        is_there = any(each.ep_name == provider for each in _all_devices(ort))
        return None if is_there else _register_once(ort, provider, library)


@functools.cache
def _register_once(ort: Any, provider: str, library: str) -> str | None:
    """Try a library once, since a plugin with no device leaves no trace."""
    try:
        ort.register_execution_provider_library(provider, library)
    except Exception as error:
        return f"{library} does not load in ONNX Runtime {ort.__version__}: {error}"
    return None


@functools.cache
def _package(provider: str) -> Any:
    try:
        return importlib.import_module(VENDORS[provider].package)
    except (KeyError, ImportError):
        return None


def _is_emulator(device: Any, vendor: Vendor) -> bool:
    return vendor.has_emulator and device_kind(device) != "npu"


def _library(device: Any) -> Any:
    return device.ep_metadata.get("library_path")


def _library_size(device: Any) -> Any:
    with contextlib.suppress(OSError):  # an application may register a bare name, which only the loader can find
        return _library(device) and Path(_library(device)).stat().st_size
    return None
