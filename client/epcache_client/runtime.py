"""The application's own ONNX Runtime: its devices, their fingerprint, and sessions on them."""

import contextlib
import functools
import importlib
import json
import os
import platform
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from epcache_client.builtin_targets import OPENVINO, PLUGINS, QNN, ProviderChoice, provider_for
from epcache_client.files import sha256_of
from epcache_client.problems import Problem

if TYPE_CHECKING:
    from epcache_client.model_wire import Machine

Configure = Callable[[Any], object]
CPU = "CPUExecutionProvider"

_PREFERENCE = ("npu", "gpu", "cpu")
# One Relu, to compile: only a compiled model tells which instruction set the provider builds for.
_TINY_MODEL = bytes.fromhex(
    "08093a330a0c0a0178120179220452656c751201675a0f0a0178120a0a08080112040a020801620f0a0179120a0a08080112040a020801"
    "42040a001012"
)
_registering = threading.Lock()


def this_machine() -> "Machine":
    """Register the installed plugins, and return this process's fingerprint for a `ResolveRequest`."""
    from epcache_client.model_wire import Machine

    return Machine.model_validate(Runtime(None).describe())


class Runtime:
    def __init__(self, provider: str | None) -> None:
        """Import ONNX Runtime, and register the plugin of `provider`, or all. Raises `target_unavailable`."""
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
        os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")
        try:
            import onnxruntime
        except ImportError as error:
            raise Problem("target_unavailable", f"ONNX Runtime cannot be imported: {error}. Install it.") from None
        self._ort = onnxruntime
        self._plugins = [name for name in PLUGINS if provider in (None, name)]
        errors = [self._register(name) for name in self._plugins]
        self.plugin_errors = [error for error in errors if error]
        devices = [each for each in self._all_devices() if each.ep_name != CPU and provider in (None, each.ep_name)]
        # OpenVINO also lists its AUTO device, and NPUs that it can only compile for.
        real = [
            d for d in devices if "ov_meta_device" not in d.ep_metadata and d.device.metadata.get("is_virtual") != "1"
        ]
        self._devices = sorted(real, key=lambda each: _PREFERENCE.index(_kind(each)))

    def identity(self) -> list[object]:
        """Return a value that is quick to get, and changes with any runtime, plugin, device or driver."""
        devices = [
            [
                each.ep_name,
                [_kind(each), each.device.vendor_id, each.device.device_id],
                {k: v for k, v in each.ep_metadata.items() if k != "library_path" and not k.startswith("RANGE_FOR")},
                _library_size(each),
                getattr(_package(each.ep_name), "__version__", None),
            ]
            for each in self._devices
        ]
        return [self._ort.__version__, _platform(), os.environ.get("ONEDNN_MAX_CPU_ISA"), devices]

    def describe(self, kind: str | None = None) -> dict[str, Any]:
        """Return the fields of a `Machine`; with `kind`, with only that kind of device."""
        from importlib import metadata

        providers = {each.ep_name: each.ep_metadata.get("version", "").partition("+")[0] for each in self._devices}
        for name in filter(_package, self._plugins):
            with contextlib.suppress(metadata.PackageNotFoundError):
                providers[name] = metadata.version(PLUGINS[name])
        devices = [self._described(each) for each in self._hardware() if kind in (None, _kind(each))]
        return {
            "onnxruntime": self._ort.__version__,
            "platform": _platform(),
            "providers": providers,
            "devices": devices,
        }

    def best(self, precision: str | None) -> ProviderChoice | None:
        """Return the provider for the best real device; None if there is none."""
        if not (hardware := self._hardware()):
            return None
        provider, kind = hardware[0].ep_name, _kind(hardware[0])
        return (
            provider_for(f"openvino-{kind}", precision) if provider == OPENVINO else ProviderChoice(provider, kind, {})
        )

    def device_for(self, provider: str, kind: str) -> Any:
        """Return a provider's device of this kind; None if it has none."""
        own = [each for each in self._devices if each.ep_name == provider]
        # Where QNN has no NPU, its emulator is listed as a CPU.
        return next((each for each in own if _kind(each) == kind), own[0] if own and provider == QNN else None)

    def refusal(self, provider: str, kind: str, compatibility: str | None) -> str | None:
        """Return why a blob will not load here, by the provider's own check where it has one; None if it will."""
        if (device := self.device_for(provider, kind)) is None:
            return f"{provider} has no {kind} device here"
        if provider == QNN:
            return None  # its check reads the last session's provider, even a freed one, and can crash the process
        check = getattr(self._ort.capi._pybind_state, "get_model_compatibility_for_ep_devices", None)
        with contextlib.suppress(Exception):  # a provider that cannot tell may raise
            if check and compatibility and check([device], compatibility).name == "EP_UNSUPPORTED":
                return f"{provider}'s own check refuses it on this {kind}"
        return None

    def open(
        self, model: Path, choice: ProviderChoice | None, dims: Mapping[str, int], configure: Configure | None
    ) -> Any:
        """Open a session with `choice`, or on the CPU provider. A failure raises, with no fallback to the CPU."""
        options = self._ort.SessionOptions()
        if configure:
            configure(options)
        for name, size in dims.items():
            options.add_free_dimension_override_by_name(name, size)
        if choice is None:
            return self._ort.InferenceSession(str(model), options, providers=[CPU])
        self._add_provider(options, choice)
        session = self._ort.InferenceSession(str(model), options, enable_fallback=False)
        if choice.provider not in session.get_providers():
            raise RuntimeError(f"{choice.provider} took no part of the model")
        return session

    def _add_provider(self, options: Any, choice: ProviderChoice) -> None:
        if (device := self.device_for(choice.provider, choice.device)) is None:
            raise RuntimeError(f"{choice.provider} has no {choice.device} device here")
        qnn = choice.provider == QNN and _package(QNN)
        backend = {"backend_path": qnn.get_qnn_htp_path()} if qnn else {}
        options.add_provider_for_devices([device], choice.options | backend)

    def _hardware(self) -> list[Any]:
        """Return the devices but emulators, which are slower than the CPU provider and only for a named target."""
        return [each for each in self._devices if each.ep_name != QNN or _kind(each) == "npu"]

    def _all_devices(self) -> list[Any]:
        return list(self._ort.get_ep_devices()) if hasattr(self._ort, "get_ep_devices") else []

    def _register(self, provider: str) -> str | None:
        with _registering:
            if (package := _package(provider)) and all(each.ep_name != provider for each in self._all_devices()):
                return _register_once(self._ort, provider, package)
        return None

    def _described(self, device: Any) -> dict[str, Any]:
        details = dict(device.ep_metadata)
        library = details.pop("library_path", None)
        ids = {"vendor_id": f"{device.device.vendor_id:x}", "device_id": f"{device.device.device_id:x}"}
        described = {"provider": device.ep_name, "device": _kind(device), "details": details, **ids}
        described["library"] = library and sha256_of(Path(library))
        with contextlib.suppress(Exception):  # then the server says that it cannot tell
            if (device.ep_name, _kind(device)) == (OPENVINO, "cpu"):
                requirements = json.loads(self._sample_compatibility(device))["ov_compat_string"]
                described["isa"] = requirements.partition("isa=")[2].split(";")[0] or None
            elif device.ep_name == QNN:
                arch, soc = self._sample_compatibility(device).split(":")[4:6]
                described |= {"isa": f"v{int(arch)}", "soc_model": str(int(soc)) if int(soc) else None}
        return described

    def _sample_compatibility(self, device: Any) -> str:
        options = self._ort.SessionOptions()
        self._add_provider(options, ProviderChoice(device.ep_name, _kind(device), {}))
        compiled = self._ort.ModelCompiler(options, _TINY_MODEL, embed_compiled_data_into_model=True).compile_to_bytes()
        return str(self._ort.capi._pybind_state.get_compatibility_info_from_model_bytes(compiled, device.ep_name))


@functools.cache
def _register_once(ort: Any, provider: str, package: Any) -> str | None:
    """Register a plugin, and return why that failed. Cached, since a plugin with no device leaves no trace."""
    try:
        ort.register_execution_provider_library(provider, package.get_library_path())
    except Exception as error:
        return f"{package.__name__} does not load in ONNX Runtime {ort.__version__}: {error}"
    return None


@functools.cache
def _package(provider: str) -> Any:
    try:
        return importlib.import_module(PLUGINS[provider])
    except (KeyError, ImportError):
        return None


def _library_size(device: Any) -> Any:
    library = device.ep_metadata.get("library_path")
    return library and Path(library).stat().st_size


def _kind(device: Any) -> str:
    return str(device.device.type.name).lower()


def _platform() -> str:
    return f"{platform.system()}-{platform.machine()}".lower()
