"""What one namespace has stored: each part joins rows of the index to their blobs."""
