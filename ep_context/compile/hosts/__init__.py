"""Where a piece is compiled or run: here, under Wine, or on an agent."""
