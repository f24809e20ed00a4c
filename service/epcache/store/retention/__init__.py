"""What leaves the store: by eviction, by collection, and for damage."""
