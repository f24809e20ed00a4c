"""Prove that an artifact loads and computes what its source does."""
