"""The steps of a compile, each run in a process of its own. The service enters only by the types in `messages`."""
