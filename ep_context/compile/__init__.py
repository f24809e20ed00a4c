"""The steps of a compile, each run in a process of its own: probe, prepare, compile, prove."""
