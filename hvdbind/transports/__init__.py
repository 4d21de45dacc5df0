"""The libraries that carry large data for the core. Each is imported only when a job uses it."""
