"""Inputs for a model: the user's samples, or ones that are generated from what the graph does with each input."""
