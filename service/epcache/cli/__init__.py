"""The `epcache` command."""
