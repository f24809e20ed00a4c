"""One module for each way to make a blob. With `verify`, the only importers of vendor libraries."""
