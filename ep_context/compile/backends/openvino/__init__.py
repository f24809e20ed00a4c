"""Intel's OpenVINO: its CPU targets by the `openvino` package, and all its devices by its plugin."""

PROVIDER = "OpenVINOExecutionProvider"
EXACT_ACTIVATIONS = {"DYNAMIC_QUANTIZATION_GROUP_SIZE": "0"}
"""Left to itself, OpenVINO rounds what meets quantised weights to 8 bits on some CPUs, which can ruin a small model."""
