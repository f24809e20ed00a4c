"""The DBOS queues, the workers that serve them, and their supervisor."""
