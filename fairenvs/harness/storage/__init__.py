"""The results directory: its manifest, its journal and its tables."""
