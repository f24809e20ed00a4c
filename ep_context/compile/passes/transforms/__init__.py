"""The passes. `step.py`, one folder up, has their order."""
