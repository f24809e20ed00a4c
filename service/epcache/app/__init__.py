"""The use cases, which every way in calls."""
