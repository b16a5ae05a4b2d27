"""Off-policy evaluation on a click log."""
