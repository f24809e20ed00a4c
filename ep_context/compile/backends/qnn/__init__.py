"""Qualcomm's QNN, for the NPUs of Snapdragon chips."""

PROVIDER = "QNNExecutionProvider"
ANY_SOC = "qnn-soc-N"
"""The template among the probed targets. Its `soc_model` is "N"."""
