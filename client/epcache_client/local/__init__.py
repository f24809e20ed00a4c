"""Files on this machine: models, the cache, locks, and saved results."""
