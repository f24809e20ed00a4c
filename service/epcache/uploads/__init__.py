"""Turn what a user sends into a model and its files on disk."""
