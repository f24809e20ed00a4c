"""A step's own process: how it is started, and how it survives a crash."""
