"""Turn a source model into the small, clean graph that a compiler is given."""
