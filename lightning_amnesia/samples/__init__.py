"""Identifies the samples in a user's data: their ids, positions and fingerprints, and loaders that leave some out."""
