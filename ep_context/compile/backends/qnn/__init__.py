"""Qualcomm's QNN, for the NPUs of Snapdragon chips."""

PROVIDER = "QNNExecutionProvider"
