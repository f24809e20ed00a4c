"""Routes only: parse, call, answer."""
