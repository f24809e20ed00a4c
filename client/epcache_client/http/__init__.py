"""Speak to a server: the typed client, its connection, and transfers."""
