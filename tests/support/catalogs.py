"""Targets as a probe would report them, for tests of the rules that need no compiler."""

from epcache.domain.targets import Targets
from epcache_base.problems import Problem
from epcache_client.protocol.builds import Build

OPENVINO, QNN = "OpenVINOExecutionProvider", "QNNExecutionProvider"
MODEL = "a" * 64


def target(name, provider, device, fingerprint=None, **fields):
    versions = {"plugin": "2", "onnxruntime": "1", "platform": "linux-x86_64", "provider": provider, "device": device}
    return {
        "name": name,
        "provider": provider,
        "device": device,
        "fingerprint": versions | (fingerprint or {}),
        "routes": ["provider"],
        "plugin": None,
        "options": {},
        "allowed_options": {},
        "environment": {},
        "precisions": ["f32"],
        "static_shapes": False,
        "shares_weights": False,
        "embeds_partitions": True,
        "prover": "provider",
    } | fields


def cpu(plugin="2", openvino="2026.2.0"):
    fingerprint = {"isa": "Intel AVX2", "plugin": plugin, "openvino": openvino}
    choices = {"routes": ["native", "provider"], "precisions": ["f32", "bf16"], "allowed_options": {"threads": "[0-9]"}}
    return target("openvino-cpu-avx2", OPENVINO, "cpu", fingerprint, **choices)


def npu(arch=73, soc=43, sdk="2.51.0", plugin="2"):
    choices = {"precisions": ["f16"], "shares_weights": True, "allowed_options": {"vtcm_mb": "[0-9]"}}
    fingerprint = {"soc_model": str(soc), "vtcm_mb": "8", "sdk": sdk, "plugin": plugin}
    return target(f"qnn-htp-v{arch}", QNN, "npu", fingerprint, prover="emulator", **choices)


def offer(*targets):
    return {"targets": list(targets), "aliases": {"openvino-cpu": "openvino-cpu-avx2"}, "unavailable": {}}


class Catalog:
    def __init__(self, **by_toolchain):
        self._by_toolchain = by_toolchain

    def toolchains(self):
        return list(self._by_toolchain)

    def offer(self, toolchain, wanted=None):
        if toolchain not in self._by_toolchain:
            raise Problem("unknown_toolchain", toolchain)
        return offer(*self._by_toolchain[toolchain])


TARGETS = Targets(Catalog(default=[cpu(), npu()], older=[cpu(plugin="1")], twin=[cpu()]), {})


def plan(**fields):
    return TARGETS.plan(Build(**{"model": MODEL} | fields))


def any_soc():
    soc = {"soc_model": "N"}
    choices = {"options": dict(soc), "precisions": ["f16"], "allowed_options": {"vtcm_mb": "[0-9]"}}
    return target("qnn-soc-N", QNN, "npu", soc | {"sdk": "2.51.0"}, **choices)


def declared(provider="AcmeExecutionProvider"):
    fingerprint = {"library": "abc", "device": "npu 1f:2e", "device.firmware": "7", "device.DEVICE_LUID": "1"}
    return target("acme", provider, "npu", fingerprint)


def announcement(*devices, platform="linux-x86_64", **fields):
    """Of an agent with these real devices, or else with QNN's emulator."""
    emulator = {"provider": QNN, "device": "cpu", "details": {"compatibility": "v2:6:2.51.0:2.40.0:0:0:0:0"}}
    providers = {each["provider"]: "2" for each in devices or [emulator]}
    machine = {"onnxruntime": "1", "platform": platform, "providers": providers, "devices": list(devices)}
    return {"name": "laptop", "machine": machine, "compilers": [] if devices else [emulator], "memory": 1} | fields
