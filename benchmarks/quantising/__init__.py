"""Quantise real models with epcache and with ONNX Runtime's stock configuration, and compare both in QNN's emulator."""
