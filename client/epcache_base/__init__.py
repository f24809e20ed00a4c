"""What the client, the library and the service share. It is private, and needs only the standard library.

It lies beside the client so that the slim distribution can be built from that folder alone.
"""
