"""Click logs: their rows, features and logging policy, which `market` and `evaluate` share."""
