"""The index (what is there) and the blobs (its bytes)."""
