"""The `Agent` base class, the built-in agents, and look-up by name."""
