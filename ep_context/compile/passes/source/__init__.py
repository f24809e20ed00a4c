"""What the prepare step does besides its passes: read the source, bound it, name it, and look things up in it."""
