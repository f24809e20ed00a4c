"""The `epcache-client` command, and the bodies of the commands that `epcache` has too."""
