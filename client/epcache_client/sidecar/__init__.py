"""The `sidecar` of both commands: keep models ready in a folder, for applications in any language."""
