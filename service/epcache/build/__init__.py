"""The build loop: which routes, cuts and repairs are tried, and what is published."""
