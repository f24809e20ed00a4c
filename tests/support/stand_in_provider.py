"""A provider that does what a test tells it, for the rules of a local compile. Its blob is a model for the CPU."""

import types
from pathlib import Path

import onnx

from epcache_client.sessions.runtime import CPU, Runtime

from . import models

NAME = "AcmeExecutionProvider"


def device(kind="npu", provider=NAME, **metadata):
    hardware = types.SimpleNamespace(type=types.SimpleNamespace(name=kind), vendor_id=1, device_id=2, metadata={})
    return types.SimpleNamespace(ep_name=provider, ep_metadata=metadata, device=hardware)


class StandIn(Runtime):
    def __init__(self, kind="npu"):
        super().__init__(CPU)
        self._devices = [device(kind)]
        self.compiles = self.source_opens = 0
        self.translate = lambda source: source
        """Makes the blob of a source; None takes no node."""
        self.ratings, self.failing = {}, set()
        """By the number of the compile, what the check says of its result, and which do not load. 0 is the source."""

    def rating(self, provider, kind, compatibility):
        return self.ratings.get(int(compatibility))

    def compile(self, model, choice, options, output):
        self.compiles += 1
        blob = self.translate(source := onnx.load(model))
        context = models.model([models.node("EPContext", ["x"], ["y"])])
        context.metadata_props.add(key=f"ep_compatibility_info.{NAME}", value=str(self.compiles))
        models.saved(context if blob else source, output)
        models.saved(blob or b"", output.with_suffix(".bin"))

    def open(self, model, choice, options):
        blob = Path(model).with_suffix(".bin")
        if choice:
            number = int(onnx.load(model).metadata_props[0].value) if blob.exists() else 0
            self.source_opens += not number
            if number in self.failing:
                raise RuntimeError("the device refuses it")
        return super().open(blob if choice and blob.exists() else model, None, options)
