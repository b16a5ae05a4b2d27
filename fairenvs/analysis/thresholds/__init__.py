"""Comparison of the fairness criteria's threshold rules on a file of scores."""
