"""Quantise a float model to a budget, and judge what was compiled from it.

ONNX Runtime's quantiser holds several copies of a model, and writes it anew for each choice of types. A search needs
hundreds of such models. So its rules for scales and rounding are used here on one weight at a time, and the graph
around them is written without any weight in memory.
"""
