"""The rules: keys, proofs, targets, fitting, scheduling and errors. Nothing here does I/O."""
