"""Settings, and the other things that an operator sets up."""
