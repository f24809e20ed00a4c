"""Compile what a registry announces, and call out when a job ends."""
