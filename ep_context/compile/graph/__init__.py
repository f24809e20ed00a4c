"""Read, edit and run an ONNX graph, whatever the vendor."""
