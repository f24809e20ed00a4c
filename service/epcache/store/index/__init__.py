"""The database, its formats, and the tables that need no blob."""
