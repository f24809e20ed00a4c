"""ONNX Runtime's quantiser, as its manual has it for QNN: `SCHEME MODEL CALIBRATION OUTPUT`."""

import sys
from pathlib import Path
from typing import Any

import numpy as np
from onnxruntime.quantization import CalibrationDataReader, QuantType, quantize
from onnxruntime.quantization.execution_providers.qnn import get_qnn_qdq_config, qnn_preprocess_model

scheme, model, calibration, output = sys.argv[1:]
files = iter(sorted(Path(calibration).iterdir()))


class Reader(CalibrationDataReader):  # type: ignore[misc]
    def get_next(self) -> Any:
        file = next(files, None)
        return dict(np.load(file)) if file else None


ready = f"{output}.ready.onnx"
model = ready if qnn_preprocess_model(model, ready) else model
activations = QuantType.QUInt16 if scheme == "w8a16" else QuantType.QUInt8
quantize(model, output, get_qnn_qdq_config(model, Reader(), activation_type=activations, weight_type=QuantType.QUInt8))
