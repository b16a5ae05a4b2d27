"""Suite -> runs -> results."""
