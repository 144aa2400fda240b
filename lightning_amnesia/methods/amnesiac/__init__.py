"""Subtracting the samples' updates, and repairing the model meanwhile."""
