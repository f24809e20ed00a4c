"""Run the operator tests of the installed `onnx` package through epcache, and judge what it publishes."""
