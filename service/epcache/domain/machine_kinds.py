"""Machines that need the same build of a model are one kind: the same hardware, software and options."""

from collections.abc import Mapping
from typing import Any

from epcache_base.plugins import lasting_details
from epcache_client.protocol.fleet import MachineKind, MachineReport
from epcache_client.protocol.spec import MachineBundleOptions

# A report must not make the server compile again, or choose a toolchain.
_OPTIONS = MachineBundleOptions.model_fields.keys() - {"force", "name", "toolchain", "embed"}


def options_of(report: MachineReport) -> dict[str, Any]:
    """Return those of a report's options that decide which build the machine gets."""
    return {name: value for name, value in report.options.items() if name in _OPTIONS}


def request_of(report: MachineReport) -> dict[str, Any]:
    """Return the fields of the machine's request without the model, and without what only this machine has."""
    if report.machine is None:
        return options_of(report)
    machine = report.machine.model_dump(exclude_defaults=True)
    for device in machine.get("devices", []):
        device["details"] = lasting_details(device.get("details", {}))
    return options_of(report) | {"machine": machine}


def describe(request: Mapping[str, Any] | None) -> MachineKind:
    """Return a kind as people see it. None stands for the kinds past a model's limit."""
    if request is None or "machine" not in request:
        return MachineKind(hardware="not described", options=dict(request or {}))
    machine = request["machine"]
    return MachineKind(
        hardware=", ".join(map(_device_name, machine.get("devices", []))) or "no device",
        platform=machine.get("platform", "linux-x86_64"),
        onnxruntime=machine.get("onnxruntime", ""),
        plugins=machine["providers"],
        options={name: value for name, value in request.items() if name != "machine"},
    )


def _device_name(device: Mapping[str, Any]) -> str:
    soc = device.get("soc_model") and f"SoC {device['soc_model']}"
    which = " ".join(filter(None, [device.get("isa"), soc])) or device.get("device_id")
    name = f"{device['provider'].removesuffix('ExecutionProvider')} {device['device'].upper()}"
    return f"{name} {which}" if which else name
