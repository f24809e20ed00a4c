"""Start from a compiled model, and talk to an epcache server."""
