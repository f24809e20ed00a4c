"""Open a source where a server has no artifact: compile it here, check it, and keep the result."""
