"""The method "relabel", from the Amnesiac ML paper: more training, with random wrong labels for the samples."""
