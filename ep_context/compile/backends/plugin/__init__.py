"""Any plugin execution provider, through ONNX Runtime's own compiler."""
