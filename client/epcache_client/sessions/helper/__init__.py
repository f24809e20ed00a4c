"""Fetch from the server in a process of its own."""
