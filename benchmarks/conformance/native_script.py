"""Run an artifact of one partition in `openvino` itself, where the plugin has no device: `MODEL VALUES`."""

import pickle
import struct
import sys
from pathlib import Path

import bson
import onnx
import openvino as ov

model, values = map(Path, sys.argv[1:])
(container,) = (path.read_bytes() for path in model.parent.glob("*.bin"))
table_offset, table_size = struct.unpack_from("<2Q", container, 24)
(entry,) = bson.decode(container[table_offset : table_offset + table_size])["blob_metadata_map"].values()
blob = container[entry["data_offset"] : entry["data_offset"] + entry["size"]]

compiled = ov.Core().import_model(blob, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
results = compiled(pickle.loads(values.read_bytes()))
values.write_bytes(pickle.dumps([results[output.name] for output in onnx.load(model).graph.output]))
