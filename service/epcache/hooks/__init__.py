"""Compile what a registry announces, and send callbacks when a job ends."""
