"""The compile step: place the nodes, cut the graph, compile each piece, and assemble the artifact."""
