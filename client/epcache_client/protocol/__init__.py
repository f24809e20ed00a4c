"""What a client and a server say to each other, and the rules for the names and options in it. It does no I/O."""
