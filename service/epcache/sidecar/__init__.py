"""`epcache sidecar`: keep models ready in a folder, for applications in any language."""
