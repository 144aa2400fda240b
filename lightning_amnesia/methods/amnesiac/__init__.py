"""The default method: subtracting the samples' updates where others don't feel it, and correcting the rest."""
