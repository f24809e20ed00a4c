"""The one way in which results are saved, in a folder or a bucket."""
