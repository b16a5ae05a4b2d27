"""Estimation of a market from a click log or a table of ratings."""
