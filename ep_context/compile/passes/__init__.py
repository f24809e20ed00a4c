"""Turn a source model into the small, clean graph that a compiler is given.

`step.py` has the list of passes and runs it, `draft.py` is their interface, and `transforms/` has the passes.
"""
