"""Bytes by their digest, on a disk or in a bucket."""
