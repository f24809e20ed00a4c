"""The child processes in which models are read, compiled and run."""
