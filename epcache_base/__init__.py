"""What the client, the library and the service share. It is private, and needs only the standard library.

Only the error measure needs NumPy, which comes with any runtime whose outputs it compares.

It lies beside the client so that the slim distribution can be built from that folder alone.
"""
