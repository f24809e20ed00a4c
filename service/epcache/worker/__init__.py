"""The queue's workflows, and the child processes that they run."""
