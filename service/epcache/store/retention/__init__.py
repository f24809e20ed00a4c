"""What leaves the store: by eviction, and for damage."""
