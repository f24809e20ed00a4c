"""Download only what is new: copy the chunks of a file that this machine has, and fetch the rest by range."""
