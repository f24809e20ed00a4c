"""From an accepted order to a published artifact."""
