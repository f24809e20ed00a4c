"""Intel's OpenVINO: its CPU targets by the `openvino` package, and all its devices by its plugin."""

PROVIDER = "OpenVINOExecutionProvider"
